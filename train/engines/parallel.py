"""Tensor and pipeline parallelism, beside replicas that all-reduce (ddp) or shard (fsdp2).

Ranks are numbered as in Megatron: tensor neighbours first, so that they share a node, and pipeline stages last.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from tokenmill.modeling.fused_loss import IGNORE
from tokenmill.train import layout
from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine, count_targets, total_norm
from tokenmill.train.engines.fsdp2 import shard
from tokenmill.train.engines.parts import EMBEDDING, HEAD, PER_HEAD, Part
from tokenmill.train.engines.pipeline import Pipeline
from tokenmill.train.feed import MicroBatch
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.model_setup import empty_model
from tokenmill.train.optimizer import allocate_state, build_optimizer

VALIDATION_MICRO_BATCHES = 4  # at a time, for each pipeline stage


class Parallel(Engine):
    def build(self) -> None:
        parallel, self.is_sharded = self.runtime.parallel, self.runtime.kind.shards > 0
        sizes = (parallel.pipeline, parallel.replicas(self.world.size), parallel.tensor)
        self.mesh = self.world.mesh(sizes, ("pipeline", "data", "tensor"))
        self.replicas, self.stage = (
            self.world.within(self.mesh["data"].get_group()),
            self.mesh["pipeline"].get_local_rank(),
        )
        numbered = layout.parts_of(parallel, self.config.num_hidden_layers, self.stage)
        self.parts = {number: self._build_part(layers) for number, layers in numbered.items()}
        self.model = nn.ModuleList(self.parts.values())
        tied = {HEAD: EMBEDDING} if self.config.tie_word_embeddings else {}
        self.held = {tied.get(name, name): p for part in self.parts.values() for name, p in part.named_parameters()}
        self.stage_of = {
            name: stage for stage, names in self.world.gather((self.stage, list(self.held))) for name in names
        }
        # The optimizer steps plain tensors that share the parameters' storage: its fused kernel takes only one mesh.
        self.masters = {name: _local(p).detach() for name, p in self.held.items() if name in self.groups}
        self.optimizer = build_optimizer(self.masters, self.groups, self.settings)
        allocate_state(self.optimizer)
        self.ends = None
        if tied and parallel.pipeline > 1 and EMBEDDING in self.groups:  # the first and last stage each hold a copy
            self.ends, _ = dist.new_subgroups_by_enumeration(self.mesh.mesh[[0, -1]].flatten(1).T.tolist())
        if parallel.pipeline > 1:
            self.pipeline = Pipeline(
                self.parts, self.mesh["pipeline"].get_group(), self.world.device, self.runtime.dtype
            )

    def _build_part(self, layers: range) -> Part:
        part = Part(self.prepare(empty_model(self.config)), layers)
        if self.runtime.parallel.tensor > 1:
            part.split_over(self.mesh["tensor"])
        if self.is_sharded:  # in a pipeline, weights stay gathered over a step's micro-batches
            shard([*part.blocks, part], self.mesh["data"], self.runtime, regather=self.runtime.parallel.pipeline == 1)
        part.to_empty(device=self.world.device).tie()
        if not self.is_sharded:  # FSDP casts the weights itself
            self.working.attach(part, part.blocks)
        return part

    def holds(self, name: str) -> bool:
        return name in self.held

    def forward_backward(self, micro_batches: list[MicroBatch], loss_scale: float) -> Tensor:
        targets = count_targets(micro_batches, self.replicas)
        # FSDP averages over the replicas, and our own all-reduce adds.
        scale, count = loss_scale * (self.replicas.size if self.is_sharded else 1) / targets, len(micro_batches)
        size = self.runtime.round_size(count, *micro_batches[0]["input_ids"].shape)
        total = torch.stack([self._run(micro_batches[n : n + size], scale) for n in range(0, count, size)]).sum()
        pending = []
        for name, master in self.masters.items():
            master.grad = _local(self.held[name].grad)
            if name.endswith(PER_HEAD):
                dist.all_reduce(master.grad, group=self.mesh["tensor"].get_group())
            if not self.is_sharded and self.replicas.size > 1:
                pending.append(dist.all_reduce(master.grad, group=self.replicas.group, async_op=True))
        for work in pending:
            work.wait()
        if self.ends is not None and self.holds(EMBEDDING):  # last, so that both copies get the very same bits
            dist.all_reduce(self.masters[EMBEDDING].grad, group=self.ends)
        return self.world.sum(total) / self.runtime.parallel.tensor / targets

    def _run(self, micro_batches: list[MicroBatch], scale: Tensor | None) -> Tensor:
        if self.runtime.parallel.pipeline > 1:
            return self.pipeline.run(micro_batches, scale)
        total = torch.zeros((), device=self.world.device)
        for micro in micro_batches:
            loss = self.parts[0](None, micro).sum()
            if scale is not None:
                (loss * scale).backward()
            total += loss.detach()
        return total

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for group in _groups(iter(micro_batches), self.runtime.parallel.pipeline):
            total += self._run(group, None)
        for module in self.model.modules() if self.is_sharded else ():
            if isinstance(module, FSDPModule):  # a forward pass alone leaves weights gathered
                module.reshard()
        dist.all_reduce(total, group=self.mesh["pipeline"].get_group())
        return total

    def grad_norm(self) -> Tensor:
        """Each rank adds the squares of what it holds, divided by the number of ranks that hold the same."""
        squares = []
        for name in self.masters:
            copies = self.mesh.size(1) * self.mesh.size(2) // _shards(self.held[name])
            copies *= 2 if name == EMBEDDING and self.ends is not None else 1
            squares.append(total_norm([self._stored(name, GRADIENT)]).square() / copies)
        return self.world.sum(torch.stack(squares).sum()).sqrt()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()  # its tensors only borrow the parameters' gradients
        self.working.clear_gradients(self.model.parameters(), keep_storage=False)

    def _stored(self, name: str, kind: str) -> Tensor:
        if kind == WEIGHT:
            return _local(self.held[name]).detach()
        master: Any = self.masters[name]
        return master.grad if kind == GRADIENT else self.optimizer.state[master][kind]

    def read(self, name: str, kind: str) -> Tensor:
        if self.stage != self.stage_of[name]:
            whole = torch.empty(self.shapes[name], device=self.world.device)
        elif isinstance(like := self.held[name], DTensor):
            own, mesh = self._stored(name, kind), like.device_mesh
            whole = DTensor.from_local(own, mesh, like.placements, shape=like.shape, stride=like.stride()).full_tensor()
        else:
            whole = self._stored(name, kind)
        whole = whole.contiguous()
        dist.broadcast(whole, group=self.mesh["pipeline"].get_group(), group_src=self.stage_of[name])
        return whole

    def write(self, name: str, kind: str, value: Tensor) -> None:
        if isinstance(like := self.held[name], DTensor):
            value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).to_local()
        self._stored(name, kind).copy_(value)

    def piece(self, name: str) -> Piece:
        return Piece.of_rows(self.shapes[name], self.masters[name], self.replicas if self.is_sharded else None)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shards(tensor: Any) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(tensor.device_mesh.size(n) for n, each in enumerate(tensor.placements) if not each.is_replicate())


def _groups(micro_batches: Iterator[MicroBatch], stages: int) -> Iterator[list[MicroBatch]]:
    """Of sizes that the schedules take. The last is filled up with micro-batches that have no targets."""
    while group := list(islice(micro_batches, VALIDATION_MICRO_BATCHES * stages)):
        idle = group[0] | {"shift_labels": torch.full_like(group[0]["shift_labels"], IGNORE)}
        yield group + [idle] * (-len(group) % stages)
