"""From a recipe's sources to micro-batches on the device."""
