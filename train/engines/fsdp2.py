"""PyTorch's FSDP2: weights, gradients and moments sharded by rows.

`fully_shard` is called directly, because on a CPU Accelerate's FSDP plugin silently shards nothing.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tokenmill.train.engines.ddp import DDP
from tokenmill.train.muon import Piece


class FSDP2(DDP):
    def distribute(self) -> torch.nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor

        self.world.ensure_process_group()
        mesh = init_device_mesh(self.runtime.device, (self.world.size,))
        # Inputs keep their type, or the rotary angles would be rounded.
        policy = MixedPrecisionPolicy(self.runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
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
        rows, columns = self.shapes[name]
        share, rank = -(-rows // self.world.size) * columns, self.world.rank
        return Piece(range(rows * columns)[share * rank : share * (rank + 1)], self.model.get_parameter(name))

    def grad_norm(self) -> Tensor:
        local = torch.nn.utils.get_total_norm([parameter.grad.to_local() for parameter in self.model.parameters()])
        return self.world.sum(local.square()).sqrt()

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the policy casts the weights

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # reducing each micro-batch keeps the gradients sharded
