"""PyTorch's FSDP2: weights, gradients and moments sharded by rows.

`fully_shard` is called directly, because on a CPU Accelerate's FSDP plugin silently shards nothing.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tokenmill.train.engines.base import total_norm
from tokenmill.train.engines.ddp import DDP
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.runtime import Runtime


def shard(modules: list[torch.nn.Module], mesh: Any, runtime: Runtime, regather: bool = True) -> None:
    """The root comes last. Without `regather`, weights stay whole from the forward to the backward pass."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Inputs keep their type, or the rotary angles would be rounded.
    policy = MixedPrecisionPolicy(runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=None if regather else False)


class FSDP2(DDP):
    def distribute(self) -> torch.nn.Module:
        from torch.distributed.tensor import DTensor

        shard([*self.model.model.layers, self.model], self.world.mesh((self.world.size,), ("data",)), self.runtime)
        self.allocate()
        if not all(isinstance(parameter, DTensor) for parameter in self.model.parameters()):
            raise RuntimeError("FSDP2 left parameters unsharded.")
        return self.model

    def read(self, name: str, kind: str) -> Tensor:
        self.model.reshard()  # a forward pass alone, as in validation, leaves the root's weights gathered
        sharded: Any = super().read(name, kind)
        return sharded.full_tensor()

    def write(self, name: str, kind: str, value: Tensor) -> None:
        from torch.distributed.tensor import distribute_tensor

        sharded: Any = self.stored(name, kind)
        sharded.copy_(distribute_tensor(value, sharded.device_mesh, sharded.placements, src_data_rank=None))

    def piece(self, name: str) -> Piece:
        return Piece.of_rows(self.shapes[name], self.model.get_parameter(name), self.world)

    def grad_norm(self) -> Tensor:
        local = total_norm(gradient.to_local() for gradient in self.gradients())
        return self.world.sum(local.square()).sqrt()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # reducing each micro-batch keeps the gradients sharded
