"""Building the C++ kernels in csrc/ for this CPU, and calling them.

They include nothing of torch, so a build takes seconds and outlasts an upgrade of torch.
"""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from tokenmill.train.distributed.hardware import cpu_units
from tokenmill.train.distributed.toolchain import cpp_compiler
from tokenmill.train.ops.compile_cache import compile_cache

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
NUMBER_TYPES = {torch.float32: "float", torch.bfloat16: "Bf16"}
FLAGS = [
    "-O2",
    "-std=c++17",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-shared",
    "-fPIC",
]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
FLAGS_BY_UNITS = {
    "AVX2": AVX2,
    "AVX-512": AVX512,
    "AVX-512 bf16": [*AVX512, "-mavx512bf16"],
    "AMX": [*AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-bf16"],
}


def has_kernels(dtype: torch.dtype) -> bool:
    return dtype in NUMBER_TYPES and _library(dtype, cpu_units()) is not None


def run_kernel(name: str, dtype: torch.dtype, arguments: ctypes.Structure) -> None:
    kernel = getattr(_library(dtype, cpu_units()), name)
    kernel.restype = ctypes.c_bool
    if not kernel(ctypes.byref(arguments), torch.get_num_threads()):
        raise MemoryError(f"{name} could not allocate its buffers.")


@functools.cache
def _library(dtype: torch.dtype, units: str) -> ctypes.CDLL | None:
    command = [
        cpp_compiler(),
        *FLAGS,
        *FLAGS_BY_UNITS.get(units, []),
        f"-DSTORED={NUMBER_TYPES[dtype]}",
    ]
    try:
        return ctypes.CDLL(str(_built(command)))
    except subprocess.CalledProcessError as error:
        problem = next((line for line in error.stderr.splitlines() if "error" in line), str(error))
    except OSError as error:
        problem = str(error)
    log.warning(
        "Attention and the loss run in plain PyTorch, since their faster kernels could not be "
        f"built: {problem}. They need g++ 11 or later, "
        "or another compiler with OpenMP named in CXX."
    )
    return None


def _built(command: list[str]) -> Path:
    digest = hashlib.sha256(str(command).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    path = compile_cache() / f"cpu-kernels-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other ranks may be building the same.
        with tempfile.TemporaryDirectory(dir=path.parent) as own:
            built = Path(own, path.name)
            subprocess.run(
                [*command, SOURCES / "library.cpp", "-o", built],
                capture_output=True,
                text=True,
                check=True,
            )
            os.replace(built, path)
    return path
