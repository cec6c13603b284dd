"""Text to tokens to batches. Nothing here imports torch."""
