# A first look at the 350M model on one H100: 50M tokens or 30 minutes.
extends: nayara-today
output: checkpoints-preview
data: {train: packed-preview}
budget: {tokens: 50M, minutes: 30}
