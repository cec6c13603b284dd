"""Megatron's arguments as a recipe. `importer.py` is the way in, and nothing here loads torch."""
