"""What this machine has: its device, its peak rate, its compiler."""

import ctypes
import functools
import importlib.metadata
import logging
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil
import torch
from torch.utils._triton import has_triton

from tokenmill import InputError
from tokenmill.modeling import products
from tokenmill.train.launcher import ROCM_DRIVER
from tokenmill.train.recipe import Requires

log = logging.getLogger(__name__)

GIB = 2**30
# Dense bf16 TFLOP/s by a part of the name; the first match counts. An MI250 or MI250X is two devices, one per die.
NVIDIA_PEAKS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250, "A100": 312}
AMD_PEAKS = {
    "MI210": 181,
    "MI250X": 191.5,
    "MI250": 181,
    "MI300A": 981,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2300,
    "MI355X": 2500,
}
BF16_UNITS = ("AVX-512 bf16", "AMX")  # of a CPU. Without them, products in bf16 are up to ten times slower than in fp32
VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Device:
    kind: str  # cuda (ROCm too) or cpu
    name: str
    memory: int
    has_bf16: bool
    capability: tuple[int, int] = (0, 0)  # NVIDIA's, or the gfx version on ROCm
    is_amd: bool = False

    @property
    def has_fp8(self) -> bool:
        if self.is_amd:  # gfx10 and gfx11 are Radeons without it
            return self.capability >= (9, 4) and self.capability[0] not in (10, 11)
        return self.capability >= (8, 9)

    @property
    def peak_tflops(self) -> float | None:
        if self.kind != "cuda" or "NVL" in self.name:
            return None
        peaks = AMD_PEAKS if self.is_amd else NVIDIA_PEAKS
        return next((peak for part, peak in peaks.items() if re.search(rf"{part}(?!\d)", self.name)), None)

    def __str__(self) -> str:
        return f"{self.name}, {self.memory / GIB:.0f} GiB"


# Memory is what a process sees, rounded down.
KNOWN_DEVICES = {
    "A100": Device("cuda", "NVIDIA A100 (assumed)", 79 * GIB, True, (8, 0)),
    "H100": Device("cuda", "NVIDIA H100 (assumed)", 79 * GIB, True, (9, 0)),
    "H200": Device("cuda", "NVIDIA H200 (assumed)", 139 * GIB, True, (9, 0)),
    "B200": Device("cuda", "NVIDIA B200 (assumed)", 178 * GIB, True, (10, 0)),
    "MI250X": Device("cuda", "AMD Instinct MI250X, one die (assumed)", 63 * GIB, True, (9, 0), is_amd=True),
    "MI300X": Device("cuda", "AMD Instinct MI300X (assumed)", 191 * GIB, True, (9, 4), is_amd=True),
}


def known_device(name: str) -> Device:
    """A GPU to plan for that need not be present."""
    if name.upper() not in KNOWN_DEVICES:
        raise InputError(f"There are no figures for a device named {name!r}. Choose from {', '.join(KNOWN_DEVICES)}.")
    return KNOWN_DEVICES[name.upper()]


def find_device() -> Device:
    if torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        gpu = torch.cuda.get_device_properties(index)
        name, is_amd = gpu.name, bool(torch.version.hip)
        if "MI250" in name:  # the driver may call both "MI250X/MI250"; their dies have 110 and 104 compute units
            name = "AMD Instinct MI250X" if gpu.multi_processor_count > 104 else "AMD Instinct MI250"
        return Device("cuda", name, gpu.total_memory, is_amd or gpu.major >= 8, (gpu.major, gpu.minor), is_amd)
    _refuse_unusable_gpu()
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's share of the memory
    memory = psutil.virtual_memory().total
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        memory = min(memory, int(text))
    threads = torch.get_num_threads()
    name = f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()} CPU ({cpu_units()})"
    return Device("cpu", f"{name}, {threads} thread{'s' * (threads > 1)}", memory, cpu_units() in BF16_UNITS)


@functools.cache
def cpu_units() -> str:
    """The best arithmetic units that torch may use here. The variables that hold torch and oneDNN back count too."""
    vectors, features = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    if vectors != "AVX512":
        return "AVX2" if vectors == "AVX2" else platform.machine()
    ceiling = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    if not features.get("avx512_bf16") or not re.search("DEFAULT|ALL|AMX|16|AVX10", ceiling):
        return "AVX-512"
    return "AMX" if features.get("amx_bf16") and re.search("DEFAULT|ALL|AMX", ceiling) else "AVX-512 bf16"


def cpp_compiler() -> str:
    """The one that `torch.compile` uses on a CPU."""
    return os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")


def gpu_runtime() -> str | None:
    """What torch was built for."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else None


def _refuse_unusable_gpu() -> None:
    hidden = any(os.environ.get(variable, "0").split(",")[0] in ("", "-1") for variable in VISIBLE_DEVICES)
    if hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return
    cpu_instead = 'To train on the CPU anyway, set CUDA_VISIBLE_DEVICES="".'
    build = f"torch {torch.__version__} (built for {gpu_runtime() or 'no CUDA or ROCm'})"
    if shutil.which("rocm-smi") and ROCM_DRIVER.exists():
        raise InputError(
            f"This machine has an AMD GPU that {build} cannot use. Install a torch build for its ROCm version, and "
            f"join the group that may open {ROCM_DRIVER} (usually render). {cpu_instead}"
        )
    if not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if "mismatch" in answer.stdout:
        raise InputError(f"{build} cannot use the GPU: {answer.stdout.strip()}. Reboot to load it. {cpu_instead}")
    if answer.returncode == 0 and answer.stdout.strip():
        name, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
        raise InputError(
            f"This machine has a GPU, {name} with driver {driver}, that {build} cannot use. Install a torch build "
            f"for the CUDA version that nvidia-smi shows, or update the driver. {cpu_instead}"
        )


def check_requirements(requires: Requires, device: Device) -> None:
    lacking = {
        "a CUDA GPU": requires.cuda and device.kind != "cuda",
        "bf16": requires.bf16 and not device.has_bf16,
        f"{requires.memory_gib or 0:g} GiB of device memory": device.memory < (requires.memory_gib or 0) * GIB,
    }
    if missing := [need for need, lacks in lacking.items() if lacks]:
        raise InputError(
            f"The recipe requires {' and '.join(missing)}, but this is {device}, with torch {torch.__version__}. "
            "Move to such a machine, or add requires=null to run here anyway."
        )


def missing_compiler(device: Device) -> str | None:
    """What `torch.compile` lacks here, if anything."""
    kind, candidates = "C++", [cpp_compiler()]
    if device.kind == "cuda":
        kind, candidates = "C", [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, candidates)):
        return f"no {kind} compiler ({candidates[0]}) is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev) are not installed"
    if device.kind == "cuda" and torch.cuda.is_available() and not has_triton():
        return "Triton is not installed, or does not support this GPU"
    return None


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def import_failure(module: str) -> str | None:
    """Why a module does not import, if it does not. Kernels built for another torch install well and fail only here."""
    try:
        importlib.import_module(module)
    except Exception as error:  # loaders and Triton raise OSError, RuntimeError and more
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


@functools.cache  # so that a broken one is reported once
def flash_kernels(device: Device) -> list[str]:
    """The versions of FlashAttention that import and run on the device, the fastest first."""
    generation, kernels = device.capability[0], []
    packages = {}
    if generation == 9 and not device.is_amd:
        packages["flash_attention_3"] = ("flash-attn-3", "flash_attn_interface")
    if generation >= 8:
        packages["flash_attention_2"] = ("flash-attn", "flash_attn")
    for kernel, (package, module) in packages.items():
        if not version_of(package):  # by the package, as Transformers goes: flash-attn-4 also has a flash_attn module
            continue
        if failure := import_failure(module):
            log.warning(f"{module} is installed but does not import ({failure}), so it is not used.")
        else:
            kernels.append(kernel)
    return kernels


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which must then zero the same pages every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def matmul_flops(device: torch.device, seconds: float, dtype: torch.dtype | None = None) -> float:
    """The best rate of square matrix products within `seconds`, by default in the device's faster number format."""
    on_gpu = device.type == "cuda"
    size, repeats = (8192, 10) if on_gpu else (2048, 1)
    faster = torch.bfloat16 if on_gpu or cpu_units() in BF16_UNITS else torch.float32
    a = torch.randn(size, size, device=device, dtype=dtype or faster)
    ways: Iterator[Callable[..., torch.Tensor]] = cycle([torch.mm, products.linear])
    best, end = 0.0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        multiply = next(ways)
        for _ in range(repeats):
            product = multiply(a, a)
        product[0, 0].item()  # waits for the device
        best = max(best, repeats * 2 * size**3 / (time.perf_counter() - start))
    return best
