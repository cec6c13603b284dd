"""Fast kernels for a CPU. `train/kernels.py` puts them into a model."""
