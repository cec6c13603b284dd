"""Mixed precision for the engines that keep whole fp32 parameters. FSDP2 and DeepSpeed bring their own.

The parameters are the masters: the optimizer steps them, and DDP reduces their gradients. Each has a working copy in
half precision, cast once a step, which takes its place during a forward pass. The copy's gradient goes straight into
the master's, so micro-batches add up in fp32.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.modeling.layers import SharedInput
from tokenmill.modeling.recurrent import Decay


@dataclass(frozen=True)
class Place:
    """Where a module looks for a weight, and the working copy that is put there."""

    holder: dict[str, Any]
    name: str
    masters: list[Tensor]  # several where their rows are joined, for one product
    copy: Tensor
    usual: Tensor | None  # what the place holds between forward passes

    def rows_by_master(self, joined: Tensor) -> Iterable[Tensor]:
        return joined.split([len(master) for master in self.masters]) if len(self.masters) > 1 else [joined]


class WorkingWeights:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.copies: dict[Tensor, Tensor] = {}  # by master
        self.stale: set[Tensor] = set()  # the masters whose gradient is the last step's

    def attach(self, root: nn.Module, blocks: Iterable[nn.Module]) -> None:
        """Each block swaps its own weights, since activation checkpointing calls it again without the root."""
        if self.dtype == torch.float32:
            return
        done = set[nn.Module]()
        for unit in (*blocks, root):
            modules = [module for module in unit.modules() if module not in done]
            self._swap_during_forward(unit, list(self._places(modules)))
            done.update(modules)

    @torch.no_grad()
    def refresh(self) -> None:
        """Call whenever the masters have changed."""
        if self.copies:
            torch._foreach_copy_(list(map(_local, self.copies.values())), list(map(_local, self.copies)))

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

    def _places(self, modules: list[nn.Module]) -> Iterator[Place]:
        joined = set[Tensor]()
        for module in modules:  # a module comes before its children
            if isinstance(module, SharedInput) and module.is_fused:
                masters: list[Tensor] = [layer.weight for layer in module.projections]
                copy = masters[0].new_empty(sum(map(len, masters)), masters[0].shape[1], dtype=self.dtype)
                place = Place(vars(module), "joined_weight", masters, copy, usual=None)
                self.copies.update(zip(masters, place.rows_by_master(copy), strict=True))
                joined.update(masters)
                yield place
            if isinstance(module, Decay):  # a rate's rounding error compounds over a sequence
                continue
            for name, master in module.named_parameters(recurse=False):
                if master not in self.copies:  # a tied weight has two places and one copy
                    self.copies[master] = torch.empty_like(master, dtype=self.dtype)
                if master not in joined:
                    yield Place(module._parameters, name, [master], self.copies[master], usual=master)

    def _swap_during_forward(self, unit: nn.Module, places: list[Place]) -> None:
        def swap_in(*_: Any) -> None:
            for place in places:
                place.holder[place.name] = _StandIn.apply(self, place, *place.masters)

        def swap_out(*_: Any) -> None:
            for place in places:
                place.holder[place.name] = place.usual

        unit.register_forward_pre_hook(swap_in)
        unit.register_forward_hook(swap_out, always_call=True)  # a recomputation ends early, by an exception


class _StandIn(torch.autograd.Function):
    """A cast of the masters that was done already."""

    @staticmethod
    def forward(ctx: Any, weights: WorkingWeights, place: Place, *masters: Tensor) -> Tensor:
        ctx.weights, ctx.place = weights, place
        return place.copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        # Handed to autograd, the gradient would be cast in one pass and added in another. DDP's hooks run either way.
        for master, rows in zip(ctx.place.masters, ctx.place.rows_by_master(gradient), strict=True):
            ctx.weights.accumulate(master, rows)
        return (None,) * len(ctx.needs_input_grad)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
