"""The C allocator's settings.

They are the whole process's, so only a command or a run makes them.
"""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which must then zero the same
    pages every step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
