"""The head's three matmuls in FP8, within the fused loss."""

import torch
from torch import Tensor

from tokenmill.modeling import fused_loss
from tokenmill.modeling.fused_loss import IGNORE, ScoreChunk
from tokenmill.train import compat

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
SIZE_MULTIPLE = 16  # of every dimension of an FP8 matmul


def head_pass(
    x: Tensor, weight: Tensor, targets: Tensor, score: ScoreChunk, weight_grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `fused_loss.head_pass`.

    Compiled, the softmax's kernel writes its gradient in FP8 straight away.
    """
    if any(size % SIZE_MULTIPLE for size in (*x.shape, len(weight))):
        return fused_loss.head_pass(x, weight, targets, score, weight_grad)
    counts = (targets != IGNORE)[:, None]
    x8, x_scale = _quantize(x * counts, x.abs().amax(), VALUES)
    weight8, weight_scale = _quantize(weight, weight.abs().amax(), VALUES)
    loss, logits_grad = score(_matmul(x8, x_scale, weight8.T, weight_scale, x.dtype), targets)
    # No logit's gradient is beyond 1, which spares a pass over them all to find the largest.
    grad8, grad_scale = _quantize(logits_grad, x.new_ones(()), GRADIENTS)
    x_grad = _matmul(grad8, grad_scale, weight8, weight_scale, x.dtype) * counts
    if weight_grad is not None:
        weight_grad += _matmul(grad8.T, grad_scale, x8, x_scale, x.dtype)
    return loss, x_grad


def _quantize(values: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives numbers that fill the format's range, and the scale by which they are the values."""
    limit = torch.finfo(dtype).max
    scale = largest.float().clamp(min=1e-12) / limit  # a head may start at 0
    return (values.float() / scale).clamp(-limit, limit).to(dtype), scale


def _matmul(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """FP8 units want both factors laid out along the summed dimension."""
    if left.is_cpu:  # where torch has FP8 matmuls only on some processors
        return ((left.float() * left_scale) @ (right.float() * right_scale)).to(dtype)
    return compat.scaled_mm(
        left.contiguous(), right.T.contiguous().T, left_scale, right_scale, out_dtype=dtype
    )
