"""The trainer.

Read `loop.py` first, then `trainer.py`; `pretrain.py` is the script that launchers start.
"""
