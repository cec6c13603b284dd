"""The parts of `python -m tokenmill.scripts.gpu_rehearsal`.

They alter torch for good, so they need a process of their own.
"""
