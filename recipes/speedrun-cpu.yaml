# The quickest way found to the stock Trainer's loss on the reference workload; see docs/guides/speedrun.md.
# tokenmill train speedrun-cpu data.train=packed data.valid=valid output=runs/quick
output: runs/speedrun-cpu
model:
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 1
  hidden_act: relu2
  gated_mlp: false
  qk_norm: true
  embedding_norm: true
  partial_rotary_factor: 0.5
  rope_theta: 1024
  key_shift: true
  value_embedding_pattern: [0]
  sliding_window: 128 # so that longer text looks like the sequences that it was trained on
  max_position_embeddings: 2048
  zero_init: true
  initializer_range: 0.06
  embedding_initializer_range: 1
data: {seq_len: 128, train: packed}
batch: {global: 8}
sampled_softmax: 640
optimizer:
  name: muon
  muon_scaling: original
  lr: 0.02
  lr_scale: {embeddings: 15}
  momentum: 0.9
  betas: [0.8, 0.99]
  eps: 1.0e-10
  weight_decay: 0
  clip: null
schedule: {name: wsd, warmup_steps: 0, cooldown: 0.6, min_lr_ratio: 0.02}
budget: {steps: 240}
compile: false
log: {every_steps: 50}
validation: {batches: 8}
