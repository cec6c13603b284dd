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

# Operators whose name contains one of these are never recomputed: attention under any kernel, and
# the collectives that do not enlarge an activation.
ALWAYS_KEPT = ("attention", "flash_attn", "all_to_all", "reduce_scatter")
TOP_K = "aten.topk.default"
# A matmul of a batch ends with this view of its two-dimensional result. torch does not count a
# write to the view as a write to the result, so it would recompute from overwritten values without
# a word. Keeping the view too costs no memory, and makes that an error.
UNTRACKED_VIEW = "aten._unsafe_view.default"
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


def selectively_recomputed(forward: Forward, widest: int, keeps_top_k: bool) -> Forward:
    """Attention and the matmuls are kept, except those with the `widest` output.

    Those are the MLP's inner activations, which are about half of what a block would hold.
    """
    policy = partial(_policy, widest, keeps_top_k)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return _checkpointed(forward, context_fn=contexts)


def _checkpointed(forward: Forward, **settings: Any) -> Forward:
    def forward_without_activations(*arguments: Any, **options: Any) -> Any:
        return checkpoint(forward, *arguments, use_reentrant=False, **settings, **options)

    return forward_without_activations


def _policy(
    widest: int, keeps_top_k: bool, _: Any, operator: Any, *inputs: Tensor, **__: Any
) -> CheckpointPolicy:
    name = str(operator)
    if name in MATMULS:
        place, dimension = MATMULS[name]
        is_kept = inputs[place].shape[dimension] < widest
    elif name == UNTRACKED_VIEW:
        is_kept = inputs[0].dim() == 2 and inputs[0].shape[1] < widest
    elif name == TOP_K:
        is_kept = keeps_top_k
    else:
        is_kept = any(part in name for part in ALWAYS_KEPT)
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
