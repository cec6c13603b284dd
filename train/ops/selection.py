"""The one place that chooses kernels: the attention, its arguments, and whether to compile."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmill import InputError
from tokenmill.modeling import fla_kernels
from tokenmill.modeling.masks import TILED
from tokenmill.release.load import DTYPES
from tokenmill.train import compat
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed import toolchain
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.ops import banded_attention, tiled_attention  # noqa: F401 - each registers itself
from tokenmill.train.ops.compile_cache import using_compile_cache
from tokenmill.train.ops.library import has_kernels

log = logging.getLogger(__name__)

FLEX = "flex_attention"
EAGER = "eager"  # a stock model's own attention, in plain matmuls
NEEDS = {
    "flash_attention_2": (
        "a GPU, bf16 or fp16, and a flash-attn that imports (`tokenmill doctor` says how to get it)"
    ),
    "flash_attention_3": (
        "a Hopper GPU, bf16 or fp16, no attention dropout, and the package flash-attn-3"
    ),
    FLEX: "a GPU, a compiler, heads of 16 or more, and no attention dropout",
}
# Shorter runs do not earn back a cold compilation.
COMPILE_PAYS_FROM_FLOPS = {"cpu": 6e13, "cuda": 2e16}  # per device
COMPILE_PAYS_FROM_MINUTES = {"cpu": 8.0, "cuda": 1.0}
DYNAMO_SETTINGS = {
    # With shortcuts and value embeddings there are more kinds of block than the 8 at which torch
    # gives up.
    "recompile_limit": 64,
    # FlashAttention reads a layer's number. As a constant, that would give each layer a graph of
    # its own.
    "allow_unspec_int_on_nn_module": True,
    # DDP would cut each graph at its buckets, to overlap the all-reduce. A graph here is one block,
    # so it overlaps.
    "optimize_ddp": False,
}


@dataclass(frozen=True)
class AttentionNeeds:
    """What a model and its data ask of the kernel."""

    head_dim: int
    length: int
    has_dropout: bool
    has_window: bool
    isolates_documents: bool

    @property
    def is_plainly_causal(self) -> bool:
        return not (self.has_window or self.isolates_documents)


def choose_attention(asked: str, needs: AttentionNeeds, device: Device, precision: str) -> str:
    usable = _gpu_kernels(needs, device, precision)
    _require_usable(asked, usable)
    if asked != "auto":
        return asked
    if device.kind == "cpu":
        return _cpu_kernel(needs, precision)
    # SDPA then runs a flash kernel of its own, which only version 3 beats.
    if needs.is_plainly_causal:
        return "flash_attention_3" if "flash_attention_3" in usable else "sdpa"
    # FlexAttention takes the window as data, so a growing window causes no recompilation.
    if needs.has_window and FLEX in usable:
        return FLEX
    if not usable:
        log.warning(
            "Documents and windows get a dense mask, which is slow on long sequences. "
            "Install flash-attn."
        )
        return "sdpa"
    return usable[0]


def choose_stock_attention(
    asked: str, supported: Collection[str], needs: AttentionNeeds, device: Device, precision: str
) -> str:
    """For a model that makes its own masks, among the kernels that its class supports."""
    usable = [*_gpu_kernels(needs, device, precision), "sdpa", EAGER]
    _require_usable(asked, usable)
    if asked != "auto":
        if asked not in supported:
            raise InputError(f"attention={asked} does not compute this model. Use attention=auto.")
        return asked
    # FlexAttention would have its mask built anew in each pass, from every pair of tokens.
    return next(kernel for kernel in usable if kernel in supported and kernel != FLEX)


def _require_usable(asked: str, usable: Collection[str]) -> None:
    if asked in NEEDS and asked not in usable:
        raise InputError(f"attention={asked} needs {NEEDS[asked]}. Or use attention=auto.")


def _gpu_kernels(needs: AttentionNeeds, device: Device, precision: str) -> list[str]:
    """Those that can run, the fastest first."""
    if device.kind != "cuda":
        return []
    kernels = [] if precision == "fp32" else list(toolchain.flash_kernels(device))
    if needs.has_dropout:
        return [kernel for kernel in kernels if kernel == "flash_attention_2"]
    if needs.head_dim >= 16 and not toolchain.missing_compiler(device):
        kernels.append(FLEX)
    return kernels


def _cpu_kernel(needs: AttentionNeeds, precision: str) -> str:
    if needs.has_dropout:
        return "sdpa"
    if has_kernels(DTYPES[precision]):
        return TILED
    suits_bands = banded_attention.SHORTEST <= needs.length <= banded_attention.LONGEST
    if suits_bands and needs.is_plainly_causal and precision == "fp32":
        return banded_attention.NAME
    return "sdpa"


def takes_document_offsets(attention: str) -> bool:
    return attention.startswith("flash")


def stock_document_arguments(
    attention: str, positions: Tensor, offsets: Tensor | None
) -> dict[str, Any]:
    """Transformers' keywords for packed documents. A model makes its own masks from them.

    `positions` is [batch, time], and restarts with each document.
    """
    arguments: dict[str, Any] = {"position_ids": positions}
    if takes_document_offsets(attention):
        arguments |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
        arguments |= dict.fromkeys(("max_length_q", "max_length_k"), positions.shape[1])
    return arguments


def document_arguments(attention: str, positions: Tensor, offsets: Tensor | None) -> dict[str, Any]:
    """The same for the native model, with a dense mask for the kernels that need one.

    Transformers could build that mask from the positions, but would make the host wait.
    """
    arguments = stock_document_arguments(attention, positions, offsets)
    if attention in (FLEX, TILED) or takes_document_offsets(attention):
        return arguments
    columns = torch.arange(positions.shape[1], device=positions.device)
    is_causal = columns <= columns[:, None]  # [query, key]
    in_document = columns >= (columns - positions)[..., None]  # [batch, query, key]
    return arguments | {"attention_mask": (is_causal & in_document)[:, None]}


def should_compile(recipe: Recipe, runtime: Runtime, device: Device, pays: bool) -> bool:
    wanted = pays if recipe.compile == "auto" else recipe.compile
    if not wanted:
        return False
    obstacle = toolchain.missing_compiler(device)
    if runtime.engine_kind.swaps_weights:
        obstacle = "ZeRO-3 swaps weights under the graph (fsdp2 compiles)"
    if obstacle:
        log.warning(f"Running eager, without torch.compile: {obstacle}.")
    return obstacle is None


def earns_back_compiling(flops_per_device: float, minutes: float | None, device: Device) -> bool:
    if minutes is not None and minutes < COMPILE_PAYS_FROM_MINUTES[device.kind]:
        return False
    return flops_per_device >= COMPILE_PAYS_FROM_FLOPS[device.kind]


def describe_recurrent_kernels(
    device_type: str, mixers: set[str], key_width: int, taps: int
) -> str:
    """What `modeling/recurrent.py` will find to run on.

    It chooses by itself, since a checkpoint stands alone.
    """
    if device_type == "cpu":
        return "chunkwise PyTorch"
    slow = "which is slow on a GPU"
    without_kernel = sorted(mixers - fla_kernels.KERNELS.keys())
    if without_kernel:
        return (
            f"chunkwise PyTorch for {', '.join(without_kernel)}, {slow}. "
            "No kernel of fla-core is named."
        )
    if key_width > fla_kernels.LONGEST_KEY:
        return f"chunkwise PyTorch, {slow}. fla-core takes keys of up to {fla_kernels.LONGEST_KEY}."
    if not fla_kernels.fla_runs_on(device_type, key_width):
        return f"chunkwise PyTorch, {slow}. For fla-core's kernels: pip install 'tokenmill[fla]'"
    if not taps:
        return "fla-core"
    if fla_kernels.has_cuda_convolution(taps):
        return "fla-core, with causal-conv1d"
    return "fla-core, with its own convolution"


@contextmanager
def kernel_settings(runtime: Runtime) -> Iterator[None]:
    """These are the whole process's, so they last only as long as the run."""
    with ExitStack() as stack:
        stack.enter_context(using_compile_cache())
        if runtime.on_gpu:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if runtime.tf32 else "highest")
        if runtime.compiled:
            stack.enter_context(compat.dynamo_settings(DYNAMO_SETTINGS))
        yield
