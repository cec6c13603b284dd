# A small model with retrieval, for a few minutes on a CPU. docs/guides/retro.md trains it plain, and then retrofits it.
output: runs/retro-cpu
model: {hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 2, qk_norm: true, zero_init: true}
data: {seq_len: 256, train: packed}
batch: {global: 8}
optimizer: {name: muon, lr: 3.0e-3, weight_decay: 0, lr_scale: {embeddings: 10}}
schedule: {name: wsd, warmup_steps: 10, cooldown: 0.6}
budget: {tokens: 1M}
log: {every_steps: 50}
retrieval: {store: stores/retro-cpu, chunk_length: 32, layers: [2, 3], encoder_layers: 1}
