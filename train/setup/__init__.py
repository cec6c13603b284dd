"""All that is checked and settled before the first tensor exists."""
