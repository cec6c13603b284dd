"""The groups of `python -m tokenmill.scripts.gpu_check`."""
