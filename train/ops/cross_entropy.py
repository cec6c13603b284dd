"""The fused loss's softmax on a CPU, by csrc/cross_entropy.h."""

import ctypes

import torch
from torch import Tensor

from tokenmill.modeling import fused_loss
from tokenmill.train.ops.library import run_kernel


class _CrossEntropyCall(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("rows", "columns", "row_stride", "real_columns")),
        *((name, ctypes.c_void_p) for name in ("logits", "offsets", "targets", "losses")),
    ]


def score_logits(
    logits: Tensor, targets: Tensor, real_vocab_size: int, cap: float | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `fused_loss.score_logits`, in one pass over memory."""
    if cap:
        return fused_loss.score_logits(logits, targets, real_vocab_size, cap, offsets)
    targets = targets.long().contiguous()
    offsets = None if offsets is None else offsets.float().contiguous()
    # The kernel trusts its pointers.
    assert logits.stride(1) == 1
    assert logits.shape[1] >= real_vocab_size
    assert len(targets) == len(logits)
    assert offsets is None or len(offsets) >= real_vocab_size
    losses = torch.empty(len(logits), dtype=torch.float32)
    tensors = (logits, offsets, targets, losses)
    pointers = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
    call = _CrossEntropyCall(*logits.shape, logits.stride(0), real_vocab_size, *pointers)
    run_kernel("cross_entropy", logits.dtype, call)
    return losses.sum(), logits
