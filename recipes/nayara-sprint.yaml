# The 350M model on one H100, on your own packed corpus (data.train) and tokenizer: 2B tokens or 205 minutes.
extends: nayara-today
output: checkpoints-sprint
data: {train: packed}
budget: {tokens: 2B, minutes: 205}
