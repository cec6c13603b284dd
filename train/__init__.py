"""The trainer. Read `loop.py` first; `pretrain.py` is the script that launchers start."""
