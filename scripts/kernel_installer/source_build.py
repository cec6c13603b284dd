"""The settings of a source build that is for the GPUs present and fits in memory."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tokenmill.scripts.kernel_installer.target import FLASH_ATTN, Kernel, Refusal, Target, numbers

BUILD_TOOLS = ("ninja", "packaging", "psutil", "setuptools", "wheel")
NARROW_NVCC = Path(__file__).resolve().with_name("narrow_nvcc.py")
MEMORY_PER_JOB = 9 * 2**30  # the peak that flash-attn 2.8's setup.py allows for


def build_variables(kernel: Kernel, target: Target) -> dict[str, str]:
    if not target.gpus:
        raise Refusal(
            "A build is for the GPU present, and torch sees none. Run it on a machine with that "
            "GPU."
        )
    compiler = _compiler(target)
    variables = {"MAX_JOBS": str(jobs(free_memory()))}
    # Without FORCE_BUILD, setup.py downloads a wheel and verifies nothing.
    if kernel is FLASH_ATTN:
        variables["FLASH_ATTENTION_FORCE_BUILD"] = "TRUE"
        if target.rocm:
            return variables | {"GPU_ARCHS": ";".join(target.gpus)}
        # It knows only these; code for 80 runs on 86 and 89.
        families = sorted({gpu[:-1] + "0" for gpu in target.gpus})
        return variables | {"FLASH_ATTN_CUDA_ARCHS": ";".join(families), "NVCC_THREADS": "1"}
    variables["CAUSAL_CONV1D_FORCE_BUILD"] = "TRUE"
    if target.rocm:
        return variables | {"HIP_ARCHITECTURES": ",".join(target.gpus)}
    narrowed = shlex.join([sys.executable, str(NARROW_NVCC), compiler, ",".join(target.gpus)])
    # torch writes it into a ninja file.
    return variables | {"PYTORCH_NVCC": narrowed.replace("$", "$$")}


def _compiler(target: Target) -> str:
    name, home = ("hipcc", "ROCM_HOME") if target.rocm else ("nvcc", "CUDA_HOME")
    toolkit = f"ROCm {target.rocm}" if target.rocm else f"CUDA {target.cuda}"
    fix = f"Install the {toolkit} toolkit or load its module, and set {home} to its folder."
    compiler = None
    if target.toolkit:
        compiler = shutil.which(Path(target.toolkit, "bin", name))
    if not compiler:
        raise Refusal(f"A build needs {name}. {fix}")
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise Refusal("A build needs a C++ compiler. Install g++, or name one in CXX.")
    if target.cuda:
        answer = subprocess.run(
            [compiler, "--version"], capture_output=True, text=True, check=False
        )
        release = re.search(r"release (\d+)", answer.stdout)
        major = numbers(target.cuda)[0]
        if not release or int(release[1]) != major:
            raise Refusal(f"{compiler} is not of CUDA {major}, as torch is. {fix}")
    return str(compiler)


def jobs(memory: int) -> int:
    """How many compilers fit in `memory` and on the cores. MAX_JOBS can only lower it."""
    limits = [
        memory // MEMORY_PER_JOB,
        len(os.sched_getaffinity(0)),
        *numbers(os.environ.get("MAX_JOBS", "")),
    ]
    return max(1, min(limits))


def free_memory(root: Path = Path("/")) -> int:
    """The bytes available on the machine, or the lower limit of a container or Slurm job.

    Any control group above this process's own may set that limit.
    """
    meminfo = (root / "proc/meminfo").read_text()
    limits = [1024 * int(size) for size in re.findall(r"MemAvailable: *(\d+)", meminfo)]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"  # versions 1 and 2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            limit = root / "sys/fs/cgroup" / controller / group / file
            if limit.exists():
                limits += numbers(limit.read_text())
    return min(limits)
