"""Fast kernels. `selection.py` chooses among them, and a model's adapter puts them in place."""
