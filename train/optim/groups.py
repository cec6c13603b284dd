"""Which parameter is updated how, and the one torch optimizer that holds them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.train.choices import OPTIMIZERS, moments_of
from tokenmill.train.config.recipe import OptimizerConfig
from tokenmill.train.models.adapter import ModelAdapter, Role
from tokenmill.train.models.transfer import Carried
from tokenmill.train.optim.muon import SCALINGS

ADAMW = "adamw"
# What the log leaves out of a parameter's name, so that all layers' tensors of a kind read alike.
OMITTED_FROM_NAMES = re.compile(
    r"^model\.(layers\.\d+\.)?|\.\d+(?=\.)|\.weight$|(?<=retrieval)\..*"
)


@dataclass(frozen=True)
class Group:
    """How a tensor is updated."""

    method: str
    lr_scale: float
    weight_decay: float
    updates: int = 0  # that its moments have seen, for Adam's bias correction
    eps_scale: float = 1.0

    def with_lr_times(self, factor: float) -> "Group":
        """The weight decay is divided by `factor`, so a step shrinks the weights as before."""
        return replace(
            self, lr_scale=self.lr_scale * factor, weight_decay=self.weight_decay / factor
        )


def group_of(model: ModelAdapter, name: str, settings: OptimizerConfig, updates: int = 0) -> Group:
    """Under `transfer`, another optimizer keeps its one group, and gets `matrix_scale` instead."""
    group = _usual_group(model.roles[name], settings, updates)
    if name not in model.carried or group.method != ADAMW:
        return group
    carried = model.carried[name]
    return replace(group.with_lr_times(_elementwise_scale(carried)), eps_scale=carried.gradient)


def matrix_scale(model: ModelAdapter, name: str, settings: OptimizerConfig) -> float:
    """The factor on a matrix's learning rate under `transfer`, for optimizers other than AdamW."""
    if name not in model.carried:
        return 1.0
    carried = model.carried[name]
    if settings.name != "muon":
        return _elementwise_scale(carried)
    # An update's spectral norm must go as sqrt(outputs / inputs), under any of Muon's scalings.
    rows, columns = model.as_matrices(name)[-2:]
    scaling = SCALINGS[settings.muon_scaling]
    own = scaling(rows, columns) / scaling(rows / carried.outputs, columns / carried.inputs)
    return carried.folded * (carried.outputs / carried.inputs) ** 0.5 / own


def _elementwise_scale(carried: Carried) -> float:
    """Each entry moves by about the learning rate, and an output sums over all its inputs."""
    return carried.folded / carried.inputs


def _usual_group(role: Role, settings: OptimizerConfig, updates: int) -> Group:
    scales = settings.lr_scale
    if role is Role.MATRIX:
        # Only Adam counts its updates, and another optimizer needs all its matrices in one group.
        counted = updates if settings.name == ADAMW else 0
        return Group(settings.name, scales.matrices, settings.weight_decay, counted)
    lr_scale, decays = {
        Role.EMBEDDING: (scales.embeddings, settings.decay_embeddings),
        Role.HEAD: (scales.head, True),
        Role.OTHER_MATRIX: (scales.matrices, True),
        Role.UNREACHED: (scales.others, False),
        Role.DECAY: (scales.others, False),
        Role.OTHER: (scales.others, settings.decay_norms),
    }[role]
    return Group(ADAMW, lr_scale, settings.weight_decay if decays else 0.0, updates)


def _members(groups: Mapping[str, Group]) -> dict[Group, list[str]]:
    members = defaultdict(list)
    for name, group in groups.items():
        members[group].append(name)
    return members


def describe_groups(
    model: ModelAdapter, settings: OptimizerConfig, trained: Sequence[str]
) -> list[str]:
    """A line for the log on each set of tensors that are updated alike."""
    groups = {name: _effective_group(model, name, settings) for name in trained}
    lines = []
    for group, names in _members(groups).items():
        title = OPTIMIZERS[group.method].title
        lr = settings.lr * group.lr_scale
        lines.append(f"  {title} at {lr:.3g}, decay {group.weight_decay:.3g}: {_summary(names)}")
    return lines


def _effective_group(model: ModelAdapter, name: str, settings: OptimizerConfig) -> Group:
    """With `matrix_scale` in it, and without what the log does not show."""
    group = replace(group_of(model, name, settings), eps_scale=1.0)
    if group.method == ADAMW:
        return group
    # Rounded, or scales that differ in their last bits would each get a line.
    return group.with_lr_times(round(matrix_scale(model, name, settings), 9))


def _summary(names: Sequence[str]) -> str:
    """Such as `embed_tokens, mlp.up_proj x12`."""
    kinds = Counter(OMITTED_FROM_NAMES.sub("", name) for name in names)
    return ", ".join(kind if count == 1 else f"{kind} x{count}" for kind, count in kinds.items())


def build_optimizer(
    tensors: Mapping[str, Tensor], groups: Mapping[str, Group], settings: OptimizerConfig
) -> torch.optim.Optimizer:
    """Fused AdamW, whose kernel can also unscale gradients and discard a step on the device."""
    members = _members({name: group for name, group in groups.items() if name in tensors})
    listed = [
        vars(group)
        | {"params": [tensors[name] for name in names], "eps": settings.eps * group.eps_scale}
        for group, names in members.items()
    ]
    return torch.optim.AdamW(
        listed, lr=settings.lr, betas=settings.betas, eps=settings.eps, fused=True
    )


def allocate_state(
    optimizer: torch.optim.Optimizer, masters: list[tuple[Tensor, int]] | None = None
) -> None:
    """Create what the first step would, so that a checkpoint has a place to be loaded into.

    `masters` has each tensor that is stepped, with the number of its group, where those are not the
    groups' own.
    """
    groups = optimizer.param_groups
    if masters is None:
        masters = [
            (master, number) for number, group in enumerate(groups) for master in group["params"]
        ]
    for master, number in masters:
        step = torch.full((), groups[number]["updates"], dtype=torch.float32, device=master.device)
        kinds = moments_of(groups[number]["method"])
        moments = {kind: torch.zeros_like(master) for kind in kinds}
        optimizer.state[master] = {"step": step} | moments
