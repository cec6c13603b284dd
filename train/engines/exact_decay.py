"""The recurrent mixers' decay in fp32, under the engines that round every parameter to half precision.

A rate's rounding error compounds over a sequence. But FSDP2 casts a block as a whole, and ZeRO keeps flat buffers of
one type. Taking a `Decay` out of those would need hooks within the compiled block. So each is told what the rounding
took from its parameters, and adds that back, which restores the fp32 values to the bit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tokenmill.modeling.recurrent import Decay
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.world import World


class ExactDecay:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is what the engine rounds a decay's parameters to."""
        self.dtype, self.device = dtype, device
        self.errors: dict[str, Tensor] = {}  # by parameter name

    def attach(self, model: nn.Module, shapes: Mapping[str, torch.Size]) -> None:
        """`shapes` are those of the whole parameters, which ZeRO-3 has sharded by now."""
        if self.dtype == torch.float32:
            return
        for name, shape in shapes.items():
            path, _, leaf = name.rpartition(".")
            if isinstance(owner := model.get_submodule(path), Decay):
                error = torch.zeros(shape, device=self.device)
                owner.rounding_errors[leaf] = self.errors.setdefault(name, error)  # a pipeline's parts share them

    def write(self, name: str, value: Tensor) -> None:
        """Take note of a whole parameter's new value, if it is a decay's."""
        if name in self.errors:
            self.errors[name].copy_(self._error_of(value))

    @torch.no_grad()
    def refresh(self, pieces: Mapping[str, Piece], sharers: World) -> None:
        """After an update, from the masters. `pieces` has this rank's part of those that `sharers` divide up."""
        if not pieces:
            return
        errors = [self.errors[name] for name in pieces]
        sizes = [len(error) for error in errors]
        values = torch.zeros(sum(sizes), device=self.device)
        for whole, piece in zip(values.split(sizes), pieces.values(), strict=True):
            whole[piece.elements.start : piece.elements.stop].copy_(piece.within(piece.master))
        torch._foreach_copy_(errors, self._error_of(sharers.sum(values)).split(sizes))

    def _error_of(self, values: Tensor) -> Tensor:
        return values - values.to(self.dtype)
