# A 341M model on one H100: 300M tokens or 90 minutes, whichever ends first.
# The learning rate decays either way.
# python -m tokenmill.scripts.nayara runs this and the other nayara profiles, which extend it.
output: checkpoints-today
model:
  hidden_size: 1024
  intermediate_size: 2816
  num_hidden_layers: 24
  num_attention_heads: 16
  tie_word_embeddings: true
  zero_init: true
data: {seq_len: 1024, train: packed-today, max_epochs: 1}
batch: {global: 64, micro: 64}
optimizer: {name: muon, lr: 6.0e-4, lr_scale: {matrices: 2, embeddings: 2}}
schedule: {name: wsd, cooldown: 0.6}
budget: {tokens: 300M, minutes: 90}
activation_checkpointing: false
checkpoint: {every_steps: 2000, every_minutes: 15}
log: {peak_tflops: 989}
validation: {batches: 20}
requires: {cuda: true, bf16: true, memory_gib: 70}
