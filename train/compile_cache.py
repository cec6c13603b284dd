"""Where compiled kernels are kept: for one user, on the node's own disk.

Ranks of several nodes that compile into one network folder crash on each other's half-written files. And whoever can
write to the folder can run code in the trainer, so it is private.
"""

import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from tokenmill import InputError

CACHE_VARIABLE, TRITON_VARIABLE = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def compile_cache() -> Path:
    named = os.environ.get(CACHE_VARIABLE)
    if named and named != default_cache_dir():  # torch sets it too, to its default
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


@contextmanager
def using_compile_cache() -> Iterator[None]:
    """Points Inductor at it, and Triton too: left alone, fla-core's kernels would go to the home folder."""
    before = {name: os.environ.get(name) for name in (CACHE_VARIABLE, TRITON_VARIABLE)}
    folder = compile_cache()
    os.environ[CACHE_VARIABLE] = str(folder)
    os.environ.setdefault(TRITON_VARIABLE, str(folder / "triton"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
