# The 350M model on one H100 overnight: 2B tokens or 9 hours.
extends: nayara-today
output: checkpoints-overnight
data: {train: packed-overnight}
budget: {tokens: 2B, minutes: 540}
