"""Activation checkpointing: what a block drops in the forward pass, and computes again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

Forward = Callable[..., Any]

# Operators whose name contains one of these are never recomputed: attention under any kernel, the
# collectives that do not enlarge an activation, and a router's top-k, which might break a tie
# another way.
ALWAYS_KEPT = ("attention", "flash_attn", "all_to_all", "reduce_scatter", "topk")
# By operator: which argument is the weight, and which of its dimensions counts the outputs. On
# some CPUs a linear layer runs as a convolution.
MATMULS = {
    "aten.mm.default": (1, 1),
    "aten.addmm.default": (2, 1),
    "aten._scaled_mm.default": (1, 1),
    "aten.convolution.default": (1, 0),
}
# For memory estimates, in blocks' activations. One block is recomputed at a time, but its
# gradients and fragmentation add to that.
RECOMPUTED_BLOCKS = 3


def fully_recomputed(forward: Forward) -> Forward:
    """Only its inputs are kept."""
    return _checkpointed(forward)


def selectively_recomputed(forward: Forward, widest: int) -> Forward:
    """Attention and the matmuls are kept, except those with the `widest` output.

    Those are the MLP's inner activations, which are about half of what a block would hold.
    """
    contexts = partial(create_selective_checkpoint_contexts, partial(_policy, widest))
    return _checkpointed(forward, context_fn=contexts)


def _checkpointed(forward: Forward, **settings: Any) -> Forward:
    def forward_without_activations(*arguments: Any, **options: Any) -> Any:
        return checkpoint(forward, *arguments, use_reentrant=False, **settings, **options)

    return forward_without_activations


def _policy(widest: int, _: Any, operator: Any, *inputs: Tensor, **__: Any) -> CheckpointPolicy:
    name = str(operator)
    is_kept = any(part in name for part in ALWAYS_KEPT)
    if name in MATMULS:
        place, dimension = MATMULS[name]
        is_kept = inputs[place].shape[dimension] < widest
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
