"""What a machine offers: its device, its packages, and the kernels that will run."""

import platform

import torch

from tokenmill.modeling import matmul
from tokenmill.train.distributed import hardware, toolchain
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.distributed.toolchain import version_of
from tokenmill.train.ops.library import has_kernels

PACKAGES = ("tokenmill", "torch", "transformers", "accelerate", "tokenizers", "datasets")
EXTRAS = {
    "deepspeed": ("the ZeRO engines", "pip install 'tokenmill[deepspeed]'"),
    "torchao": ("FP8 training", "pip install 'tokenmill[torchao]'"),
    "gguf": ("GGUF export", "pip install 'tokenmill[gguf]'"),
    "compressed-tensors": ("quantize", "pip install 'tokenmill[quantize]'"),
    "lm-eval": ("benchmarks", "pip install 'tokenmill[eval]'"),
    "faiss-cpu": ("retro build", "pip install 'tokenmill[retro]'"),
}
INSTALLER = "python -m tokenmill.scripts.install_kernels"
# The module that loads the kernels (`fla` alone imports even without Triton), their purpose, and
# how to get them.
KERNELS = {
    "fla-core": ("fla.ops.kda", "fast recurrent mixers on a GPU", "pip install 'tokenmill[fla]'"),
    "causal-conv1d": (
        "causal_conv1d",
        "another short convolution on a GPU (optional)",
        f"{INSTALLER} causal-conv1d",
    ),
    "flash-attn": (
        "flash_attn",
        "another way to isolate documents on a GPU (optional)",
        f"{INSTALLER} flash-attn",
    ),
}


def examine() -> dict[str, str]:
    device = hardware.find_device()
    findings = {"device": str(device)}
    if device.kind == "cuda":
        findings["device"] = f"{torch.cuda.device_count()} x {device}"
    findings["python"] = platform.python_version()
    findings |= {package: version_of(package) or "missing" for package in PACKAGES}
    if device.kind == "cuda":
        findings |= _gpu_findings(device)
    else:
        findings |= _cpu_findings(device)
    findings["recurrent mixers"] = _mixer_path(device)
    obstacle = toolchain.missing_compiler(device)
    if obstacle:
        findings["torch.compile"] = f"off: {obstacle}; install it to train faster"
    else:
        findings["torch.compile"] = "available"
    findings |= {package: _kernel_state(package, device) for package in KERNELS}
    for package, (purpose, command) in EXTRAS.items():
        findings[package] = version_of(package) or f"missing; for {purpose}: {command}"
    return findings


def _gpu_findings(device: Device) -> dict[str, str]:
    peak = f"{device.peak_tflops} TFLOP/s" if device.peak_tflops else "unknown; set log.peak_tflops"
    return {
        "runtime": str(hardware.gpu_runtime()),
        "peak": peak,
        "precision": "bf16" if device.has_bf16 else "fp16 with loss scaling",
        "attention": ", ".join([*toolchain.flash_kernels(device), "sdpa", "flex_attention"]),
    }


def _cpu_findings(device: Device) -> dict[str, str]:
    dtype = torch.bfloat16 if device.has_bf16 else torch.float32
    if has_kernels(dtype):
        kernels = "compiled kernels"
    else:
        kernels = "plain PyTorch; install g++ to train faster"
    return {
        "precision": "bf16" if device.has_bf16 else "fp32",
        "large matmuls": "oneDNN" if matmul.ONEDNN_IS_FASTER else "torch's default",
        "attention and loss": kernels,
    }


def _mixer_path(device: Device) -> str:
    if device.kind != "cuda":
        return "plain PyTorch"
    if toolchain.import_failure(KERNELS["fla-core"][0]):
        return "plain PyTorch, which is slow on a GPU; see fla-core below"
    convolution = "its own" if toolchain.import_failure("causal_conv1d") else "causal-conv1d's"
    return f"fla-core's kernels, with {convolution} convolution"


def _kernel_state(package: str, device: Device) -> str:
    module, purpose, command = KERNELS[package]
    version = version_of(package)
    if not version:
        return f"missing; for {purpose}: {command}"
    failure = toolchain.import_failure(module)
    if not failure:
        return version
    if device.kind != "cuda":
        fix = "only a GPU would use it"
    elif package == "fla-core":
        fix = (
            "it needs the Triton that came with this torch, and may be too old for it: pip "
            "install -U fla-core"
        )
    else:
        fix = f"it was probably built for another torch or C++ ABI: {command}"
    return f"{version} is installed but does not import ({failure}); {fix}"
