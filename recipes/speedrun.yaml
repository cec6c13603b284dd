# modded-nanogpt's 1,770-step record: FineWeb to a validation loss of 3.28. docs/guides/speedrun.md lists the departures.
# Eight GPUs take one sequence each; fewer accumulate.
output: runs/speedrun
tokenizer: openai-community/gpt2
model:
  vocab_size: 50304
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 6
  layer_pattern: [attention, attention, attention, attention, attention, attention, attention, none, attention, attention, attention, attention]
  hidden_act: relu2
  gated_mlp: false
  norm_gain: false
  embedding_norm: true
  qk_norm: true
  attention_scale: 0.12
  rope_parameters: {partial_rotary_factor: 0.5, rope_theta: 1280.59} # 32 frequencies from 1 down to 1/1024
  sliding_window: 1792
  window_pattern: [1, 0.5, 0.5, 0.5, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 1]
  value_embedding_pattern: [0, 1, 2, null, null, null, null, null, null, 0, 1, 2]
  embedding_shortcut: true
  unet_shortcuts: true
  final_logit_softcapping: 15 # the record's 30 sigmoid(z / 7.5), less a constant
  zero_init: true
  initializer_range: 0.018042 # 0.5 / sqrt(768)
  embedding_initializer_range: 1
data:
  seq_len: 49152
  train: data/fineweb10B/fineweb_train_*.bin
  valid: data/fineweb10B/fineweb_val_000000.bin
  shuffle: none
  separator: 50256
  isolate_documents: true
  separator_first: true
batch: {global: 8, micro: 1}
optimizer:
  name: muon
  muon_scaling: original
  lr: 0.05
  lr_scale: {embeddings: 12, head: 0.16, others: 0.8} # 0.6, 0.008 and 0.04
  betas: [0.8, 0.95]
  eps: 1.0e-10
  weight_decay: 0
  clip: null
schedule:
  name: wsd
  warmup_steps: 0
  cooldown: 0.4
  min_lr_ratio: 0.1
  momentum_warmup_steps: 300
  window_warmup_steps: 1770
budget: {steps: 1770}
validation: {every_steps: 125, tokens: 10_485_760}
