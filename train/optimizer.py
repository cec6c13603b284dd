"""The optimizer and its parameter groups."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tokenmill.modeling.layers import Head
from tokenmill.train.recipe import Optimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Group:
    """How a tensor is updated."""

    muon: bool
    lr_scale: float
    weight_decay: float


def moments_of(muon: bool) -> tuple[str, ...]:
    return MOMENTS[:1] if muon else MOMENTS


def group_of(model: nn.Module, name: str, settings: Optimizer) -> Group:
    """This goes by the owning module, since sharding may have flattened or replaced the tensor."""
    path, _, leaf = name.rpartition(".")
    owner, scales = model.get_submodule(path), settings.lr_scale
    if isinstance(owner, nn.Embedding):
        return Group(False, scales.embeddings, settings.weight_decay if settings.decay_embeddings else 0.0)
    if isinstance(owner, Head):
        return Group(False, scales.head, settings.weight_decay)
    if isinstance(owner, nn.Linear) and leaf == "weight":
        return Group(settings.name == "muon", scales.matrices, settings.weight_decay)
    return Group(False, scales.others, 0.0)


def groups_of(model: nn.Module, settings: Optimizer) -> dict[Group, list[str]]:
    groups = defaultdict(list)
    for name, _ in model.named_parameters():
        groups[group_of(model, name, settings)].append(name)
    return groups


def describe_groups(model: nn.Module, settings: Optimizer) -> list[str]:
    lines = []
    for group, names in groups_of(model, settings).items():
        kinds = Counter(re.sub(r"^model\.(layers\.\d+\.)?|\.\d+(?=\.)|\.weight$", "", name) for name in names)
        tensors = ", ".join(kind + f" x{count}" * (count > 1) for kind, count in kinds.items())
        method, rate = "Muon" if group.muon else "AdamW", settings.lr * group.lr_scale
        lines.append(f"  {method} at {rate:.3g}, decay {group.weight_decay:g}: {tensors}")
    return lines


def build_optimizer(model: nn.Module, settings: Optimizer) -> torch.optim.Optimizer:
    """Fused AdamW. Its kernel also divides by `grad_scale` and obeys `found_inf`, both on the device."""
    groups = [
        vars(group) | {"params": [model.get_parameter(name) for name in names]}
        for group, names in groups_of(model, settings).items()
    ]
    return torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True)


def allocate_state(optimizer: torch.optim.Optimizer, masters: list[tuple[Tensor, int]], updates: int) -> None:
    """Create what the first step would, so that a checkpoint has a place to be loaded into.

    `masters` has each tensor that is stepped, with the number of its parameter group.
    """
    for master, number in masters:
        moments = moments_of(optimizer.param_groups[number]["muon"])
        step = torch.full((), updates, dtype=torch.float32, device=master.device)
        optimizer.state[master] = {"step": step} | {moment: torch.zeros_like(master) for moment in moments}
