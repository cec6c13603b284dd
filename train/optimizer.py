"""The optimizer and its parameter groups."""

import torch
from torch import Tensor, nn

from tokenmill.train.recipe import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


def is_decayed(model: nn.Module, name: str, settings: Optimizer) -> bool:
    """Only matrices decay. This goes by the owning module, since sharding may have flattened or replaced the tensor."""
    owner, _, leaf = name.rpartition(".")
    kinds = (nn.Linear, nn.Embedding) if settings.decay_embeddings else (nn.Linear,)
    return leaf == "weight" and isinstance(model.get_submodule(owner), kinds)


def build_optimizer(model: nn.Module, settings: Optimizer) -> torch.optim.Optimizer:
    """Fused AdamW. Its kernel also divides by `grad_scale` and obeys `found_inf`, both on the device."""
    groups = [
        {
            "params": [p for name, p in model.named_parameters() if is_decayed(model, name, settings) == decays],
            "weight_decay": settings.weight_decay if decays else 0.0,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)


def allocate_state(optimizer: torch.optim.Optimizer, masters: list[Tensor], updates: int) -> None:
    """Create what the first step would, so that a checkpoint has a place to be loaded into."""
    for master in masters:
        step = torch.full((), updates, dtype=torch.float32, device=master.device)
        optimizer.state[master] = {"step": step} | {moment: torch.zeros_like(master) for moment in MOMENTS}
