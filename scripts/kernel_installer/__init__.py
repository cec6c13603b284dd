"""The parts of install_kernels.py. They need only the standard library."""
