"""The attention kernels that only a machine with a GPU has, as operators with their shapes."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, modeling_flash_attention_utils

from tokenmill.scripts.rehearsal.runtime_api import replace, returning
from tokenmill.train.distributed import toolchain

FLASH_MODULE = "flash_attn_interface"


def install_sdpa() -> None:
    """Torch chooses among its fused kernels in CUDA code.

    Without that, it would write the whole score matrix.
    """
    replace(torch.nn.functional, scaled_dot_product_attention=_fused_sdpa)


def _fused_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    aten = torch.ops.aten
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (each.to(dtype) for each in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"Attention got queries in {query.dtype}, keys in {key.dtype} and values in "
            f"{value.dtype}."
        )
    if attn_mask is None and query.dtype != torch.float32:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def install_flash(kernel: str) -> None:
    """Make `kernel` seem installed. All of Transformers' code around the kernel runs as it is."""
    package = module_from_spec(ModuleSpec(FLASH_MODULE, None))
    replace(
        package,
        flash_attn_func=_flash,
        flash_attn_varlen_func=_flash_varlen,
        flash_attn_with_kvcache=None,
    )
    sys.modules[FLASH_MODULE] = package
    utilities: Any = modeling_flash_attention_utils
    load = utilities._lazy_imports
    replace(
        utilities,
        _lazy_imports=lambda name, *args, **kwargs: load("flash_attention_3", *args, **kwargs),
    )
    replace(PreTrainedModel, _check_and_adjust_attn_implementation=_accept)
    replace(toolchain, flash_kernels=returning([kernel]))
    utilities.lazy_import_flash_attention(kernel)


def _accept(
    model: PreTrainedModel, attn_implementation: str | None, *args: Any, **kwargs: Any
) -> str:
    return attn_implementation or "sdpa"


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    return _flash_attention(q, k, v, None, window_size[0])


def _flash_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> Tensor:
    return _flash_attention(q, k, v, cu_seqlens_q, window_size[0])


@torch.library.custom_op("rehearsal::flash_attention", mutates_args=())
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor | None, window: int
) -> Tensor:
    raise NotImplementedError("This stand-in takes only fake tensors.")


@torch.library.custom_op("rehearsal::flash_attention_backward", mutates_args=())
def _flash_attention_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor
) -> list[Tensor]:
    raise NotImplementedError("This stand-in takes only fake tensors.")


@_flash_attention.register_fake
def _output_shape(
    q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor | None, window: int
) -> Tensor:
    if not q.dtype == k.dtype == v.dtype or q.element_size() != 2:
        raise RuntimeError(
            f"FlashAttention takes one 16-bit type, and got {q.dtype}, {k.dtype} and {v.dtype}."
        )
    return q.new_empty(q.shape)


@_flash_attention_backward.register_fake
def _gradient_shapes(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (q, k, v)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_flash_attention_backward(gradient, *ctx.saved_tensors), None, None


_flash_attention.register_autograd(_backward, setup_context=_save)
