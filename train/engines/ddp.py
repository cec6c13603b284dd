"""One process, or a whole replica on each."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine, total_norm
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.model_setup import empty_model
from tokenmill.train.optimizer import allocate_state, build_optimizer


class DDP(Engine):
    def build(self) -> None:
        self.model = self.prepare(empty_model(self.config))
        self.wrapped = self.distribute()
        on_nccl = self.world.device.type == "cuda"  # gloo cannot average
        if on_nccl and isinstance(self.wrapped, DistributedDataParallel) and not self.wrapped._comm_hooks:
            self.wrapped.register_comm_hook(self.wrapped.process_group, _average)
        self.optimizer = build_optimizer(dict(self.model.named_parameters()), self.groups, self.settings)
        allocate_state(self.optimizer)

    def close(self) -> None:
        self.world.accelerator.free_memory()

    def distribute(self) -> torch.nn.Module:
        self.allocate()
        self.working.attach(self.model, self.model.model.layers)
        if self.world.size > 1:  # DDP moves the gradients that it finds into its buckets, so that there is one copy
            for parameter in self.model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        return self.world.accelerator.prepare_model(self.model, device_placement=False)

    def allocate(self) -> None:
        self.model.to_empty(device=self.world.device)
        self.model.tie_weights()  # new storage has undone the tie

    def stored(self, name: str, kind: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        if kind == WEIGHT:
            return parameter
        return parameter.grad if kind == GRADIENT else self.optimizer.state[parameter][kind]

    def read(self, name: str, kind: str) -> Tensor:
        return self.stored(name, kind).detach()

    def write(self, name: str, kind: str, value: Tensor) -> None:
        self.stored(name, kind).copy_(value)

    def piece(self, name: str) -> Piece:
        return Piece.of_rows(self.shapes[name], self.model.get_parameter(name), None)

    def grad_norm(self) -> Tensor:
        return total_norm(self.gradients())

    def gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.requires_grad]

    def clear_gradients(self) -> None:
        in_buckets = isinstance(self.wrapped, DistributedDataParallel)
        self.working.clear_gradients(self.model.parameters(), keep_storage=in_buckets)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.world.accelerator.no_sync(self.wrapped)


def _average(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Within the all-reduce. Left to itself, DDP would first divide every gradient in a pass of its own."""
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
