# What `tokenmill demo` trains: a model sized for a few minutes on two cores.
# On your own text: tokenmill train demo data.train=packed output=runs/mine
output: runs/demo
model:
  hidden_size: 128
  num_hidden_layers: 3
  num_attention_heads: 4
  qk_norm: true
  initializer_range: 0.05
data: {seq_len: 128, train: packed}
batch: {global: 8}
optimizer: {lr: 4.0e-3}
schedule: {name: wsd, warmup_steps: 30, cooldown: 0.6, min_lr_ratio: 0.02}
budget: {minutes: 3}
log: {every_steps: 50}
validation: {every_steps: 500, batches: 32}
