"""The two kernels, and the interpreter that is to get them. It is asked in a process of its own."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass

PROBE = """
import importlib.metadata, json, platform, sys, sysconfig, torch
from torch.utils import cpp_extension
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
if torch.version.hip:
    architectures = {gpu.gcnArchName.split(":")[0] for gpu in gpus}
else:
    architectures = {f"{gpu.major}{gpu.minor}" for gpu in gpus}
print(json.dumps({
    "python_tag": "cp%d%d" % sys.version_info[:2],
    "abi_flags": getattr(sys, "abiflags", ""),
    "platform": f"{sys.platform}_{platform.machine()}",
    "torch": str(torch.__version__),
    "cuda": torch.version.cuda,
    "rocm": torch.version.hip,
    "cxx11_abi": torch._C._GLIBCXX_USE_CXX11_ABI,
    "gpus": sorted(architectures),
    "toolkit": cpp_extension.ROCM_HOME if torch.version.hip else cpp_extension.CUDA_HOME,
    "programs": sysconfig.get_path("scripts"),
    "packages": [package.name for package in importlib.metadata.distributions()],
}))
"""


class Stop(Exception):
    """The message names the cause and the fix.

    The script cannot count on tokenmill's own errors being importable.
    """

    status = 1


class Refusal(Stop):
    """Nothing was changed."""

    status = 2


@dataclass(frozen=True)
class Kernel:
    name: str
    repository: str
    oldest: str
    requires: tuple[str, ...]  # besides torch; these have no dependencies of their own

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")


FLASH_ATTN = Kernel("flash-attn", "Dao-AILab/flash-attention", "2.7", ("einops",))
CAUSAL_CONV1D = Kernel("causal-conv1d", "Dao-AILab/causal-conv1d", "1.7", ("ninja", "packaging"))
KERNELS = {kernel.name: kernel for kernel in (FLASH_ATTN, CAUSAL_CONV1D)}


def numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@dataclass(frozen=True)
class Target:
    python: str
    python_tag: str
    abi_flags: str
    platform: str
    torch: str
    cuda: str | None
    rocm: str | None
    cxx11_abi: bool
    gpus: list[str]  # architectures, as 90 or gfx942
    toolkit: str | None
    programs: str
    packages: list[str]

    @classmethod
    def of(cls, python: str) -> "Target":
        choose = "Set PYTHON to the interpreter that trains."
        try:
            answer = subprocess.run(
                [python, "-c", PROBE], capture_output=True, text=True, check=False
            )
        except OSError as error:
            raise Refusal(f"{python} does not start ({error.strerror}). {choose}") from error
        if answer.returncode or not answer.stdout:
            raise Refusal(
                f"{python} has no torch that works ({last_line(answer.stderr)}). Install it "
                f"first. {choose}"
            )
        target = cls(python, **json.loads(last_line(answer.stdout)))
        if "pip" not in target.packages:
            raise Refusal(f"{python} has no pip. Add it: {shlex.quote(python)} -m ensurepip")
        return target

    @property
    def wheel_ending(self) -> str:
        """What follows the version in the name of an official wheel."""
        torch = ".".join(self.torch.split(".")[:2])
        # NVIDIA's containers have a torch of their own, and wheels named after the container.
        if os.environ.get("NVIDIA_PRODUCT_NAME") == "PyTorch":
            torch = os.environ.get("NVIDIA_PYTORCH_VERSION", torch)
        build = f"cu{numbers(str(self.cuda))[0]}torch{torch}cxx11abi{str(self.cxx11_abi).upper()}"
        return f"+{build}-{self.python_tag}-{self.python_tag}{self.abi_flags}-{self.platform}.whl"

    def load(self, kernel: Kernel) -> tuple[bool, str]:
        """Whether the kernel imports, and its version or the error."""
        code = f"import torch, {kernel.module}; print({kernel.module}.__version__)"
        answer = subprocess.run(
            [self.python, "-c", code], capture_output=True, text=True, check=False
        )
        if answer.returncode:
            return False, last_line(answer.stderr) or f"exit status {answer.returncode}"
        return True, last_line(answer.stdout)

    def __str__(self) -> str:
        runtime = f"ROCm {self.rocm}" if self.rocm else f"CUDA {self.cuda}"
        abi = "C++11 ABI" if self.cxx11_abi else "old C++ ABI"
        return f"{self.python_tag}, torch {self.torch}, {runtime}, {abi}, {self.platform}"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
