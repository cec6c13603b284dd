"""The peak memory of this process.

It does not import torch, since some benchmarks show the memory of a process without it.
"""

import resource
import sys
from pathlib import Path


def peak_memory() -> int:
    """In bytes: the GPU's, if torch is using one, else the process's."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    # Getrusage would count the parent's memory, from before the exec.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
