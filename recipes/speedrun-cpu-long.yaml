# The lowest loss found in a minute and a half on two cores with bf16 units; see docs/measurements.md.
# tokenmill train speedrun-cpu-long data.train=packed data.valid=valid output=runs/race
extends: demo
output: runs/speedrun-cpu-long
model: {hidden_size: 128, intermediate_size: 256}
batch: {global: 16}
sampled_softmax: 2048
optimizer: {lr_scale: {head: 0.25}}
schedule: {cooldown: 0.9}
budget: {minutes: 1.6}
