"""What this machine has: its device, its peak rate, its compiler."""

import ctypes
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.utils._triton import has_triton

from tokenmill import InputError
from tokenmill.train.recipe import Requires

GIB = 2**30
# Dense bf16 TFLOP/s by a part of the name; the first match counts. An MI250X shows as two devices, one per die.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "B200": 2250, "A100": 312, "MI250": 191.5, "MI300X": 1307}


@dataclass(frozen=True)
class Device:
    kind: str  # cuda (ROCm too) or cpu
    name: str
    memory: int
    has_bf16: bool
    capability: tuple[int, int] = (0, 0)  # NVIDIA's, or the gfx version on ROCm

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ((9, 4) if torch.version.hip else (8, 9))

    @property
    def peak_tflops(self) -> float | None:
        known = (peak for part, peak in PEAK_TFLOPS.items() if part in self.name and "NVL" not in self.name)
        return next(known, None) if self.kind == "cuda" else None

    def __str__(self) -> str:
        return f"{self.name}, {self.memory / GIB:.0f} GiB"


def find_device() -> Device:
    if torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        gpu = torch.cuda.get_device_properties(index)
        return Device(
            "cuda", gpu.name, gpu.total_memory, bool(torch.version.hip) or gpu.major >= 8, (gpu.major, gpu.minor)
        )
    _refuse_unusable_gpu()
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's share of the memory
    memory = psutil.virtual_memory().total
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        memory = min(memory, int(text))
    return Device("cpu", f"{platform.machine()} CPU, {torch.get_num_threads()} threads", memory, False)


def _refuse_unusable_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] in ("", "-1")
    if hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    cpu_instead = 'To train on the CPU anyway, set CUDA_VISIBLE_DEVICES="".'
    build = f"torch {torch.__version__} (built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'})"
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
    variable, usual = ("CC", ["gcc", "clang"]) if device.kind == "cuda" else ("CXX", ["g++"])
    if platform.system() == "Darwin":
        usual = ["clang++"]
    candidates = [os.environ[variable]] if variable in os.environ else usual
    kind = "C" if device.kind == "cuda" else "C++"
    if not any(map(shutil.which, candidates)):
        return f"no {kind} compiler ({candidates[0]}) is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev) are not installed"
    if device.kind == "cuda" and torch.cuda.is_available() and not has_triton():
        return "Triton is not installed, or does not support this GPU"
    return None


def flash_kernels(device: Device) -> list[str]:
    """The installed versions of FlashAttention that run on the device, the fastest first."""
    is_hopper = device.capability[0] == 9 and not torch.version.hip
    modules = {"flash_attention_3": "flash_attn_interface"} if is_hopper else {}
    modules |= {"flash_attention_2": "flash_attn"} if device.kind == "cuda" else {}
    return [kernel for kernel, module in modules.items() if importlib.util.find_spec(module)]


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, which must then zero the same pages every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def matmul_flops(device: torch.device, seconds: float) -> float:
    """The best rate of square matrix products within `seconds`: bf16 on a GPU, fp32 on a CPU."""
    on_gpu = device.type == "cuda"
    size, repeats = (8192, 10) if on_gpu else (1536, 1)
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    product, best, end = torch.empty_like(a), 0.0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        for _ in range(repeats):
            torch.mm(a, a, out=product)
        product[0, 0].item()  # waits for the device
        best = max(best, repeats * 2 * size**3 / (time.perf_counter() - start))
    return best
