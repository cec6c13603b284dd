"""One process, or a whole replica on each."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from tokenmill.release.weights import RegionReader, StoredTensors
from tokenmill.train import compat
from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine, total_norm
from tokenmill.train.engines.working_weights import WorkingWeights
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.models.adapter import Role
from tokenmill.train.optim.groups import allocate_state, build_optimizer


class DDP(Engine):
    def build(self) -> None:
        self.model = self.new_part()
        self.model.allocate(self.world.device)
        self.masters = self.model.parameters_by_name()
        roles = self.adapter.roles
        decays = [self.masters[name] for name, role in roles.items() if role is Role.DECAY]
        self.working = WorkingWeights(self.model, self.runtime.dtype, kept_in_fp32=decays)

        self.wrapped = self.distribute()
        if isinstance(self.wrapped, DistributedDataParallel):
            self._configure(self.wrapped)

        self.optimizer = build_optimizer(self.masters, self.groups, self.settings)
        allocate_state(self.optimizer)

    def distribute(self) -> torch.nn.Module:
        """Wrap the model for data parallelism. A subclass may register its own comm hook here."""
        # DDP moves the gradients that it finds into its buckets, so that there is one copy.
        if self.world.size > 1:
            for name in self.groups:
                self.masters[name].grad = torch.zeros_like(self.masters[name])
        return self.world.accelerator.prepare_model(self.model, device_placement=False)

    def _configure(self, wrapped: DistributedDataParallel) -> None:
        # `Buffers` keeps them alike. Set here, since torch renamed the constructor's argument
        # within the range of versions that we support, and Accelerate knows only the old name.
        wrapped.broadcast_buffers = False
        on_nccl = self.world.device.type == "cuda"
        if on_nccl and not compat.has_comm_hook(wrapped):
            wrapped.register_comm_hook(wrapped.process_group, _average)

    def close(self) -> None:
        self.world.accelerator.free_memory()

    def read(self, name: str, kind: str) -> Tensor:
        master = self.masters[name]
        if kind == WEIGHT:
            return master.detach()
        if kind == GRADIENT:
            return master.grad
        return self.optimizer.state[master][kind]

    def write(self, name: str, kind: str, value: Tensor) -> None:
        self.read(name, kind).copy_(value)

    def piece(self, name: str) -> Piece:
        return Piece(range(self.shapes[name].numel()), self.masters[name])

    def load(self, weights: RegionReader, moments: Mapping[str, StoredTensors]) -> None:
        super().load(weights, moments)
        self.working.refresh()

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.world.accelerator.no_sync(self.wrapped)

    def backward(self, loss: Tensor) -> None:
        # A checkpoint within `torch.compile` lies inside the block's own swap. Where the compiler
        # gives up on the block, it is recomputed eagerly, and must still find the working copies.
        may_recompute_inside = self.runtime.recompute and self.runtime.compiled
        with self.working.in_place() if may_recompute_inside else nullcontext():
            super().backward(loss)

    def grad_norm(self) -> Tensor:
        return total_norm(self.masters[name].grad for name in self.groups)

    def update(self) -> None:
        self.optimizer.step()
        self.working.refresh()
        in_buckets = isinstance(self.wrapped, DistributedDataParallel)
        self.working.clear_gradients(self.masters.values(), keep_storage=in_buckets)


def _average(group: dist.ProcessGroup, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket of gradients within the all-reduce.

    Left to itself, DDP would first divide every gradient in a pass of its own.

    DDP checks this function's type annotations.
    """
    work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
