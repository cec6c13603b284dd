"""Where compiled kernels are kept: for one user, on the node's own disk.

Ranks of several nodes that compile into one network folder crash on each other's half-written
files. And whoever can write to the folder can run code in the trainer, so it is private.
"""

import os
import socket
import stat
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.patching import environment
from tokenmill.train import compat

CACHE_VARIABLE, TRITON_VARIABLE = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def compile_cache() -> Path:
    named = os.environ.get(CACHE_VARIABLE)
    if named and named != compat.default_compile_cache():  # torch sets it too, to its default
        return Path(named)
    # The host's name keeps nodes apart where a cluster points TMPDIR at a shared disk.
    folder = Path(tempfile.gettempdir(), f"tokenmill-{os.getuid()}-{socket.gethostname()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise InputError(
            f"Others can write to {folder}, where compiled kernels are kept. "
            f"Remove it, or name a folder of your own in {CACHE_VARIABLE}."
        )
    return folder


def using_compile_cache() -> AbstractContextManager[None]:
    """Point Inductor at it, and Triton too, or fla-core's kernels would go to the home folder."""
    folder = compile_cache()
    for_triton = os.environ.get(TRITON_VARIABLE, str(folder / "triton"))
    return environment(**{CACHE_VARIABLE: str(folder), TRITON_VARIABLE: for_triton})
