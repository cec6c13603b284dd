"""What is installed on this machine: compilers, and packages of kernels."""

import functools
import importlib.metadata
import logging
import os
import platform
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch

from tokenmill.train import compat
from tokenmill.train.distributed.hardware import Device

log = logging.getLogger(__name__)


def cpp_compiler() -> str:
    """The one that `torch.compile` uses on a CPU."""
    return os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")


def missing_compiler(device: Device) -> str | None:
    """What `torch.compile` lacks here, if anything."""
    if device.kind == "cuda":  # Triton builds its launchers in C
        language = "C"
        candidates = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    else:
        language = "C++"
        candidates = [cpp_compiler()]
    if not any(map(shutil.which, candidates)):
        return f"no {language} compiler ({candidates[0]}) is installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev) are not installed"
    if device.kind == "cuda" and torch.cuda.is_available() and not compat.has_triton():
        return "Triton is not installed, or does not support this GPU"
    return None


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def import_failure(module: str) -> str | None:
    """Why a module does not import, if it does not.

    Kernels built for another torch install well and fail only here.
    """
    try:
        # fla warns that it finds no GPU, which the caller knows.
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)
    except Exception as error:  # loaders and Triton raise OSError, RuntimeError and more
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


@functools.cache  # so that a broken one is reported once
def flash_kernels(device: Device) -> list[str]:
    """The versions of FlashAttention that import and run on the device, the fastest first."""
    generation = device.capability[0]
    packages = {}
    if generation == 9 and not device.is_amd:
        packages["flash_attention_3"] = ("flash-attn-3", "flash_attn_interface")
    if generation >= 8:
        packages["flash_attention_2"] = ("flash-attn", "flash_attn")
    kernels = []
    for kernel, (package, module) in packages.items():
        # By the package, as Transformers goes: flash-attn-4 also has a flash_attn module.
        if not version_of(package):
            continue
        failure = import_failure(module)
        if failure:
            log.warning(
                f"{module} is installed but does not import ({failure}), so it is not used."
            )
        else:
            kernels.append(kernel)
    return kernels
