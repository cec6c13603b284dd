"""The parts of scripts/gpu_rehearsal.py.

They alter torch for good, so they need a process of their own.
"""
