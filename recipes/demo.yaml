# What `tokenmill demo` trains: the speedrun-cpu model, sized for a few minutes on two cores.
# On your own text: tokenmill train demo data.train=packed output=runs/mine
extends: speedrun-cpu
output: runs/demo
model:
  num_hidden_layers: 2
  value_embedding_pattern: [null, 0]
  embedding_shortcut: true
  sliding_window: 256
data: {seq_len: 256}
sampled_softmax: 1024
optimizer: {lr_scale: {head: 0.5}}
budget: {steps: null, minutes: 3}
validation: {every_steps: 500, batches: 16}
