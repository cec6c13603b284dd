"""Mixed precision for an engine that keeps whole fp32 parameters.

FSDP2 and DeepSpeed bring their own.

The parameters are the masters: the optimizer steps them, and DDP reduces their gradients. Each has
a working copy in half precision, cast once a step, which takes its place during a forward pass. The
copy's gradient goes straight into the master's, so micro-batches add up in fp32.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.train import compat
from tokenmill.train.models.adapter import ModelPart


@dataclass(frozen=True)
class Slot:
    """Where a module looks for a weight, and the working copy that is put there."""

    holder: dict[str, Any]
    name: str
    masters: list[Tensor]  # several where their rows are joined, for one matmul
    copy: Tensor
    usual: Tensor | None  # what it holds between forward passes

    def by_master(self, joined: Tensor) -> Iterable[Tensor]:
        if len(self.masters) == 1:
            return [joined]
        return joined.split([len(master) for master in self.masters])


class WorkingWeights:
    def __init__(
        self, model: ModelPart, dtype: torch.dtype, kept_in_fp32: Iterable[Tensor] = ()
    ) -> None:
        self.dtype = dtype
        self.kept_in_fp32 = set(kept_in_fp32)
        self.fused = model.fused_projections()
        self.copies: dict[Tensor, Tensor] = {}  # by master
        self.slots: list[Slot] = []
        self.stale: set[Tensor] = set()  # the masters whose gradient is the last step's
        if dtype == torch.float32:
            return
        # Each block swaps its own weights. So its gradients are ready with it, and it can be
        # recomputed alone.
        done = set[nn.Module]()
        for unit in (*model.blocks, model):
            modules = [module for module in unit.modules() if module not in done]
            slots = list(self._slots(modules))
            self._swap_during_forward(unit, slots)
            self.slots += slots
            done.update(modules)

    def in_place(self) -> AbstractContextManager[None]:
        """Within the block, every module finds its working copy."""
        return self._swapped(self.slots)

    @torch.no_grad()
    def refresh(self) -> None:
        """Call whenever the masters have changed."""
        if self.copies:
            compat.foreach_copy_(list(self.copies.values()), list(self.copies))

    def clear_gradients(self, parameters: Iterable[Tensor], keep_storage: bool) -> None:
        """A master's gradient is not even zeroed: the next backward pass overwrites it."""
        for parameter in parameters:
            if parameter in self.copies:
                self.stale.add(parameter)
            elif keep_storage and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None

    def accumulate(self, master: Tensor, gradient: Tensor) -> None:
        if master.grad is None:
            master.grad = torch.empty_like(master).copy_(gradient)
        elif master in self.stale:
            master.grad.copy_(gradient)
        else:
            master.grad.add_(gradient)
        self.stale.discard(master)

    def _slots(self, modules: list[nn.Module]) -> Iterator[Slot]:
        without_own_slot = set(self.kept_in_fp32)
        for module in modules:  # a module comes before its children
            if module in self.fused:
                masters = self.fused[module]
                rows = sum(map(len, masters))
                copy = masters[0].new_empty(rows, masters[0].shape[1], dtype=self.dtype)
                slot = Slot(vars(module), "joined_weight", masters, copy, usual=None)
                self.copies.update(zip(masters, slot.by_master(copy), strict=True))
                without_own_slot.update(masters)
                yield slot
            for name, master in module.named_parameters(recurse=False):
                if master in without_own_slot:
                    continue
                if master not in self.copies:  # a tied weight has two slots and one copy
                    self.copies[master] = torch.empty_like(master, dtype=self.dtype)
                holder = compat.parameter_slots(module)
                yield Slot(holder, name, [master], self.copies[master], usual=master)

    def _swap_during_forward(self, unit: nn.Module, slots: list[Slot]) -> None:
        """Wraps `forward` itself, since a recomputation does not run the module's hooks."""
        forward = unit.forward

        def forward_on_copies(*arguments: Any, **options: Any) -> Any:
            with self._swapped(slots):
                return forward(*arguments, **options)

        unit.forward = forward_on_copies

    @contextmanager
    def _swapped(self, slots: list[Slot]) -> Iterator[None]:
        for slot in slots:
            slot.holder[slot.name] = _StandIn.apply(self, slot, *slot.masters)
        try:
            yield
        finally:  # a recomputation ends early, by an exception
            for slot in slots:
                slot.holder[slot.name] = slot.usual


class _StandIn(torch.autograd.Function):
    """To autograd, a cast of the masters. Its result is the working copy, cast in advance."""

    @staticmethod
    def forward(ctx: Any, weights: WorkingWeights, slot: Slot, *masters: Tensor) -> Tensor:
        ctx.weights = weights
        ctx.slot = slot
        return slot.copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        # Handed to autograd, the gradient would be cast in one pass and added in another. DDP's
        # hooks run either way.
        for master, rows in zip(ctx.slot.masters, ctx.slot.by_master(gradient), strict=True):
            ctx.weights.accumulate(master, rows)
        return (None,) * len(ctx.needs_input_grad)
