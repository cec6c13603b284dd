"""Attention on a CPU by csrc/attention.h, as an entry of Transformers' attention interface.

Its mask is one number for each query: the first key that it sees. So windows and isolated documents
save time, and memory is linear in the length.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from tokenmill.modeling.masks import TILED
from tokenmill.train.ops.library import run_kernel

WIDTH_MULTIPLE = 32  # of a head, in the kernel


class _Heads(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("row_stride", "token_stride", "head_stride")),
    ]


class _AttentionCall(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("rows", "length", "heads", "key_heads", "width")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("first", "normalizers")),
        *((name, _Heads) for name in ("query", "key", "value", "output")),
        *((name, _Heads) for name in ("output_grad", "query_grad", "key_grad", "value_grad")),
    ]


def _run(
    kernel: str, tensors: list[Tensor], first: Tensor, normalizers: Tensor, scale: float
) -> None:
    """`tensors` follow the order of `_AttentionCall`."""
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    query, key = tensors[:2]
    sequences, length, heads, width = query.shape
    # The kernel trusts its pointers.
    assert all(each.dtype == query.dtype for each in tensors)
    assert all(each.shape[:2] == (sequences, length) for each in tensors)
    assert all(each.shape[3] == width for each in tensors) and width % WIDTH_MULTIPLE == 0
    first = first.expand(sequences, length).int().contiguous()
    call = _AttentionCall(
        sequences,
        length,
        heads,
        key.shape[2],
        width,
        scale,
        first.data_ptr(),
        normalizers.data_ptr(),
        *(_Heads(tensor.data_ptr(), *tensor.stride()[:3]) for tensor in tensors),
    )
    run_kernel(kernel, query.dtype, call)


# Custom operators, so that a compiled block stays one graph. Tensors are [batch, time, heads,
# width].
@torch.library.custom_op("tokenmill::tiled_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    output, normalizers = _empty_outputs(query)
    _run("attention_forward", [query, key, value, output], first, normalizers, scale)
    return output, normalizers


@torch.library.custom_op("tokenmill::tiled_attention_backward", mutates_args=())
def _backward(
    tensors: list[Tensor], first: Tensor, normalizers: Tensor, scale: float
) -> list[Tensor]:
    """From query, key, value, output and its gradient.

    Each gradient has a head for every query head.
    """
    gradients = _empty_gradients(tensors)
    _run("attention_backward", tensors + gradients, first, normalizers, scale)
    return gradients


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    sequences, length, heads, _width = query.shape
    output = query.new_empty(query.shape)
    normalizers = query.new_empty(sequences, heads, length, dtype=torch.float32)
    return output, normalizers


def _empty_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    query = tensors[0]
    return [query.new_empty(query.shape) for _each in range(3)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, first, ctx.scale = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(query, key, value, first, *output)


def _differentiate(ctx: Any, output_grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    query, key, value, first, output, normalizers = ctx.saved_tensors
    query_grad, key_grad, value_grad = _backward(
        [query, key, value, output, output_grad], first, normalizers, ctx.scale
    )
    if key.shape != query.shape:  # the queries of a group share a key
        key_grad, value_grad = (
            grad.unflatten(2, (key.shape[2], -1)).sum(3) for grad in (key_grad, value_grad)
        )
    return query_grad, key_grad, value_grad, None, None


_forward.register_fake(_empty_outputs)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_remember)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if mask is None or mask.dim() != 2:  # with padding or a cache, the model has made SDPA's mask
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **kwargs)
    assert not kwargs.get("dropout")
    width = query.shape[-1]
    inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    missing = -width % WIDTH_MULTIPLE
    if missing:
        inputs = [nn.functional.pad(tensor, (0, missing)) for tensor in inputs]
    output, _ = _forward(*inputs, mask, scaling)
    if missing:
        output = output[..., :width]
    return output, None


AttentionInterface.register(TILED, attend)
AttentionMaskInterface.register(TILED, sdpa_mask)
