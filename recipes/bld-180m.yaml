# Better Layer Division (Shen et al., "Competing Learning in Hybrid Architectures"): a short stage with the recurrent
# blocks frozen, so that attention learns retrieval first, then the main one.
# The unfrozen baseline, in a folder of its own: stages.0.freeze=[] output=runs/vanilla
# python -m tokenmill.scripts.bld packs the data and runs this and the other bld recipes, which extend it.
output: runs/bld-180m
seed: 0
model:
  vocab_size: 153000  # Qwen3's tokenizer, padded
  layer_pattern: [attention, kda, kda, kda]
  num_hidden_layers: 8
  hidden_size: 768
  intermediate_size: 1792
  num_attention_heads: 12
  num_key_value_heads: 3
  linear_num_heads: 6
  linear_key_head_dim: 128
  linear_value_head_dim: 256
  position_embedding_type: none
  tie_word_embeddings: true
precision: bf16
validation: {batches: 4}
# From here on it is the main stage, which the early one overrides.
data: {seq_len: 16384, train: dclm-main}
batch: {global: 32}
optimizer: {name: muon, lr: 1.0e-3, eps: 1.0e-10, lr_scale: {matrices: 20}, muon_scaling: original, decay_norms: true}
schedule: {name: wsd, cooldown_shape: cosine, min_lr_ratio: 0.05, warmup_steps: 229, cooldown: 0.1000437}  # 229 steps each
stages:
  - name: early
    budget: {steps: 458}
    data: {train: dclm-early}
    batch: {global: 16}
    optimizer: {name: adamw, lr: 1.0e-4, eps: 1.0e-8, lr_scale: {matrices: 1}}
    schedule: {name: constant, warmup_steps: 23}
    freeze: [recurrent]
  - name: main
    budget: {steps: 2289}
    fresh_data: true
    fresh_optimizer: true
    fresh_schedule: true
