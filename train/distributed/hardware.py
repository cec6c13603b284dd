"""What this machine has: its device, and how fast that multiplies matrices."""

import functools
import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil
import torch

from tokenmill import InputError
from tokenmill.common.display import counted
from tokenmill.modeling import matmul
from tokenmill.train.config.recipe import RequiresConfig
from tokenmill.train.distributed.launcher import ROCM_DRIVER

GIB = 2**30
# Dense bf16 TFLOP/s by a part of the name; the first match counts. An MI250 or MI250X is two
# devices, one per die.
NVIDIA_PEAKS = {
    "H100 PCIe": 756,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
}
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
# A CPU's units for bf16. Without them, matmuls in bf16 are up to ten times slower than in fp32.
BF16_UNITS = ("AVX-512 bf16", "AMX")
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
        return next(
            (peak for part, peak in peaks.items() if re.search(rf"{part}(?!\d)", self.name)), None
        )

    def __str__(self) -> str:
        return f"{self.name}, {self.memory / GIB:.0f} GiB"


# Memory is what a process sees, rounded down.
KNOWN_DEVICES = {
    "A100": Device("cuda", "NVIDIA A100 (assumed)", 79 * GIB, True, (8, 0)),
    "H100": Device("cuda", "NVIDIA H100 (assumed)", 79 * GIB, True, (9, 0)),
    "H200": Device("cuda", "NVIDIA H200 (assumed)", 139 * GIB, True, (9, 0)),
    "B200": Device("cuda", "NVIDIA B200 (assumed)", 178 * GIB, True, (10, 0)),
    "MI250X": Device(
        "cuda", "AMD Instinct MI250X, one die (assumed)", 63 * GIB, True, (9, 0), is_amd=True
    ),
    "MI300X": Device("cuda", "AMD Instinct MI300X (assumed)", 191 * GIB, True, (9, 4), is_amd=True),
}


@dataclass(frozen=True)
class Links:
    """A usual node's interconnect, in nominal bytes a second that one device sends."""

    within_node: float
    between_nodes: float
    per_node: int = 8


KNOWN_LINKS = {
    "A100": Links(300e9, 25e9),
    "H100": Links(450e9, 50e9),
    "H200": Links(450e9, 50e9),
    "B200": Links(900e9, 50e9),
    "MI250X": Links(100e9, 12.5e9),
    "MI300X": Links(448e9, 50e9),
}


def links_of(device: Device) -> Links | None:
    return next((links for name, links in KNOWN_LINKS.items() if name in device.name), None)


def known_device(name: str) -> Device:
    """A GPU to plan for that need not be present."""
    if name.upper() not in KNOWN_DEVICES:
        raise InputError(
            f"There are no figures for a device named {name!r}. "
            f"Choose from {', '.join(KNOWN_DEVICES)}."
        )
    return KNOWN_DEVICES[name.upper()]


def find_device() -> Device:
    if torch.cuda.is_available() and not _cpu_was_asked_for():
        return _own_gpu()
    _refuse_unusable_gpu()
    return _own_cpu()


def _cpu_was_asked_for() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def _own_gpu() -> Device:
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    gpu = torch.cuda.get_device_properties(index)
    is_amd = bool(torch.version.hip)
    name = gpu.name
    # The driver may call both "MI250X/MI250"; their dies have 110 and 104 compute units.
    if "MI250" in name:
        name = "AMD Instinct MI250X" if gpu.multi_processor_count > 104 else "AMD Instinct MI250"
    has_bf16 = is_amd or gpu.major >= 8
    return Device(
        "cuda", name, gpu.total_memory, has_bf16, capability=(gpu.major, gpu.minor), is_amd=is_amd
    )


def _own_cpu() -> Device:
    memory = psutil.virtual_memory().total
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and container_limit.read_text().strip().isdigit():
        memory = min(memory, int(container_limit.read_text()))
    model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    name = f"{model} CPU ({cpu_units()}), {counted(torch.get_num_threads(), 'thread')}"
    return Device("cpu", name, memory, has_bf16=cpu_units() in BF16_UNITS)


@functools.cache
def cpu_units() -> str:
    """The best arithmetic units that torch may use here.

    The variables that hold torch and oneDNN back count too.
    """
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors == "AVX2":
        return "AVX2"
    if vectors != "AVX512":
        return platform.machine()
    features = torch.cpu.get_capabilities()
    ceiling = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    if not features.get("avx512_bf16") or not re.search("DEFAULT|ALL|AMX|16|AVX10", ceiling):
        return "AVX-512"
    if not features.get("amx_bf16") or not re.search("DEFAULT|ALL|AMX", ceiling):
        return "AVX-512 bf16"
    return "AMX"


def gpu_runtime() -> str | None:
    """What torch was built for."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else None


def _refuse_unusable_gpu() -> None:
    hidden = any(
        os.environ.get(variable, "0").split(",")[0] in ("", "-1") for variable in VISIBLE_DEVICES
    )
    if hidden or _cpu_was_asked_for():
        return
    cpu_instead = 'To train on the CPU anyway, set CUDA_VISIBLE_DEVICES="".'
    build = f"torch {torch.__version__} (built for {gpu_runtime() or 'no CUDA or ROCm'})"
    if shutil.which("rocm-smi") and ROCM_DRIVER.exists():
        raise InputError(
            f"This machine has an AMD GPU that {build} cannot use. Install a torch build for its "
            f"ROCm version, and join the group that may open {ROCM_DRIVER} (usually render). "
            f"{cpu_instead}"
        )
    if not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if "mismatch" in answer.stdout:
        raise InputError(
            f"{build} cannot use the GPU: {answer.stdout.strip()}. Reboot to load it. {cpu_instead}"
        )
    if answer.returncode == 0 and answer.stdout.strip():
        name, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
        raise InputError(
            f"This machine has a GPU, {name} with driver {driver}, that {build} cannot use. "
            "Install a torch build for the CUDA version that nvidia-smi shows, "
            f"or update the driver. {cpu_instead}"
        )


def check_requirements(requires: RequiresConfig, device: Device) -> None:
    memory_gib = requires.memory_gib or 0
    lacking = {
        "a CUDA GPU": requires.cuda and device.kind != "cuda",
        "bf16": requires.bf16 and not device.has_bf16,
        f"{memory_gib:g} GiB of device memory": device.memory < memory_gib * GIB,
    }
    missing = [need for need, lacks in lacking.items() if lacks]
    if missing:
        raise InputError(
            f"The recipe requires {' and '.join(missing)}, but this is {device}, with torch "
            f"{torch.__version__}. "
            "Move to such a machine, or add requires=null to run here anyway."
        )


def measure_flops_per_second(
    device: torch.device, seconds: float, dtype: torch.dtype | None = None
) -> float:
    """The best FLOP/s of square matmuls within `seconds`, by default in the faster dtype."""
    on_gpu = device.type == "cuda"
    size, repeats = (8192, 10) if on_gpu else (2048, 1)
    if dtype is None:
        has_bf16 = on_gpu or cpu_units() in BF16_UNITS
        dtype = torch.bfloat16 if has_bf16 else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)

    libraries: Iterator[Callable[..., torch.Tensor]] = cycle([torch.mm, matmul.linear])
    best = 0.0
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        multiply = next(libraries)
        start = time.perf_counter()
        for _ in range(repeats):
            result = multiply(matrix, matrix)
        result[0, 0].item()  # waits for the device
        best = max(best, repeats * 2 * size**3 / (time.perf_counter() - start))
    return best
