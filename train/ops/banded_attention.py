"""Causal attention for a CPU without a C++ compiler, for Transformers' attention interface.

SDPA's CPU kernel computes much of the masked half, and all the scores again in the backward pass.
For sequences up to LONGEST tokens it is faster to go through the queries in bands, skip what is
masked, and keep the probabilities.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from tokenmill.train import compat

NAME = "tokenmill_banded"
BAND = 64
SHORTEST, LONGEST = 128, 1024


def _bands(length: int) -> list[tuple[int, int]]:
    return [(start, min(start + BAND, length)) for start in range(0, length, BAND)]


# Custom operators, so that `torch.compile` calls these loops instead of unrolling them. Shapes:
# [heads, time, dim].
@torch.library.custom_op("tokenmill::banded_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The output, then each band's probabilities."""
    future = query.new_full((BAND, BAND), -torch.inf).triu(1)
    results = [query.new_empty(query.shape)]
    for start, end in _bands(query.shape[1]):
        scores = query[:, start:end] @ key[:, :end].mT
        scores[:, :, start:] += future[: end - start, : end - start]
        results.append(torch.softmax(scores, -1, out=scores))
        results[0][:, start:end] = scores @ value[:, :end]
    return results


@torch.library.custom_op("tokenmill::banded_attention_backward", mutates_args=())
def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bands: list[Tensor]
) -> list[Tensor]:
    grad = grad.contiguous()
    query_grad, key_grad, value_grad = (query.new_zeros(query.shape) for _ in range(3))
    for (start, end), probabilities in zip(_bands(query.shape[1]), bands, strict=True):
        band_grad = grad[:, start:end]
        value_grad[:, :end] += probabilities.mT @ band_grad
        scores_grad = compat.softmax_backward(
            band_grad @ value[:, :end].mT, probabilities, -1, grad.dtype
        )
        query_grad[:, start:end] = scores_grad @ key[:, :end]
        key_grad[:, :end] += scores_grad.mT @ query[:, start:end]
    return [query_grad, key_grad, value_grad]


@_forward.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    bands = [query.new_empty(len(query), end - start, end) for start, end in _bands(query.shape[1])]
    return [query.new_empty(query.shape), *bands]


@_backward.register_fake
def _backward_shapes(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bands: list[Tensor]
) -> list[Tensor]:
    return [query.new_empty(query.shape) for _ in range(3)]


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *output[1:])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, ...]:
    query, key, value, *bands = ctx.saved_tensors
    return tuple(_backward(grads[0], query, key, value, bands))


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
    if mask is not None or kwargs.get("dropout") or query.shape[2] != key.shape[2]:
        return sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, **kwargs)
    groups = query.shape[1] // key.shape[1]
    inputs = (query * scaling, repeat_kv(key, groups), repeat_kv(value, groups))
    mixed = _forward(*(tensor.flatten(0, 1) for tensor in inputs))[0]
    return mixed.view(query.shape).transpose(1, 2), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
