"""The mesh engine: FSDP2 with tensor, context, expert and pipeline parallelism.

Replicas are always FSDP2's. Under ddp they lie along the mesh's replicate axis, and under fsdp2
along its shard axis, or with `parallel.shard` along both. `fully_shard` is called directly, because
on a CPU Accelerate's FSDP plugin silently shards nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from tokenmill.release.weights import Region
from tokenmill.train.distributed.mesh import REPLICATE, SHARD, TENSOR, Mesh
from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine, total_norm
from tokenmill.train.engines.pipeline import Pipeline
from tokenmill.train.matrix_optimizer import Piece, chunk_of
from tokenmill.train.models.adapter import ModelPart
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.optim.groups import allocate_state, build_optimizer


class Slicing(NamedTuple):
    """A rank's chunk of one dimension."""

    dimension: int
    rank: int
    ranks: int


def region_after(shape: torch.Size, cuts: Sequence[Slicing]) -> Region:
    """The region that is left after each cut, of rows or of columns, has divided the last."""
    ranges = [range(size) for size in shape]
    for dimension, rank, ranks in cuts:
        ranges[dimension] = chunk_of(ranges[dimension], rank, ranks)
    rows = ranges[0]
    if len(shape) == 2 and len(ranges[1]) < shape[1]:
        return Region(rows, ranges[1], width=shape[1])
    per_row = shape[1:].numel()
    return Region(range(rows.start * per_row, rows.stop * per_row))


class MeshEngine(Engine):
    wrapped: Any

    def build(self) -> None:
        self.mesh = Mesh(self.world, self.runtime)
        self.replicas = self.mesh.replicas
        self.shards = self.mesh.shards
        self.one_copy = self.mesh.along(SHARD, TENSOR)  # the ranks that share a split matrix
        self.split_dimensions: dict[str, int] = {}  # of the tensors that tensor parallelism cuts
        # A part holds its share of each as one tall matrix, whose rows shard evenly.
        self.stacks = self.adapter.routers.stacks if self.adapter.routers else ()
        # For those, the ranks that orthogonalise together: their shards, or else their replicas.
        self.stack_sharers = self.mesh.expert_shards
        if self.stack_sharers.size == 1:
            self.stack_sharers = self.mesh.expert_replicas()
        layout = self.runtime.pipeline
        own_layers = layout.parts_of(self.mesh.stages.rank)
        self.parts = {number: self._build_part(layers) for number, layers in own_layers.items()}
        self.model = nn.ModuleList(self.parts.values())
        self.wrapped = self.model[0]

        self.held: dict[str, Any] = {}  # DTensors
        for part in self.parts.values():
            for name, parameter in part.parameters_by_name().items():
                self.held[self.adapter.tied_names.get(name, name)] = parameter
        names_by_stage = self.mesh.stages.gather(list(self.held))
        self.stage_of = {
            name: stage for stage, names in enumerate(names_by_stage) for name in names
        }

        # The optimizer steps plain tensors that share the parameters' storage: its fused kernel
        # takes only one mesh.
        self.masters = {
            name: self.held[name].to_local().detach() for name in self.groups if self.holds(name)
        }
        self.optimizer = build_optimizer(self.masters, self.groups, self.settings)
        allocate_state(self.optimizer)

        self.pipeline: Pipeline | None = None
        # Tied tensors, of which the first and the last stage each hold a copy.
        self.at_both_ends: list[str] = []
        if layout.stages > 1:
            self.pipeline = Pipeline(
                self.parts, layout, self.mesh.stages, self.adapter.hidden_size, self.runtime.dtype
            )
            tied = self.adapter.tied_names.values()
            self.at_both_ends = [name for name in tied if name in self.groups]
        if self.at_both_ends:
            self.ends = self.mesh.pipeline_ends()

    def _build_part(self, layers: range) -> ModelPart:
        part = self.new_part(layers)
        part.spread_over(self.mesh)
        for name, parameter in part.parameters_by_name().items():
            if isinstance(parameter, DTensor) and isinstance(parameter.placements[0], Shard):
                name = self.adapter.tied_names.get(name, name)
                self.split_dimensions[name] = parameter.placements[0].dim
        # Inputs keep their type, or the rotary angles would be rounded.
        policy = MixedPrecisionPolicy(
            self.runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        # None is FSDP2's choice: every block's weights, but not the root's, which the backward pass
        # needs at once.
        reshard = False if self._keeps_weights_gathered else None
        shard = partial(fully_shard, mp_policy=policy, reshard_after_forward=reshard)
        if self.mesh.expert_neighbors.size > 1:
            for module in part.experts:
                shard(module, mesh=self.mesh.for_experts)
        for module in (*part.blocks, part):  # the root comes last
            shard(module, mesh=self.mesh.for_fsdp)
        part.allocate(self.world.device)
        return part

    @property
    def _keeps_weights_gathered(self) -> bool:
        """Whether weights stay unsharded from a step's first micro-batch to its last.

        A pipeline has too many micro-batches to gather for each, and a whole replica has the room.
        """
        return self.runtime.parallel.pipeline > 1 or not self.runtime.engine_kind.shards

    # State.

    def holds(self, name: str) -> bool:
        return name in self.held

    def read_own(self, name: str, kind: str) -> Tensor:
        if kind == WEIGHT:
            return self.held[name].to_local().detach()
        master = self.masters[name]
        if kind == GRADIENT:
            return master.grad
        return self.optimizer.state[master][kind]

    def read(self, name: str, kind: str) -> Tensor:
        stages = self.mesh.stages
        if stages.rank == self.stage_of[name]:
            like = self.held[name]
            local = self.read_own(name, kind)
            sharded = DTensor.from_local(
                local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
            )
            whole = sharded.full_tensor().contiguous()
            if name in self.stacks and self.mesh.expert_neighbors.size > 1:
                whole = self.mesh.expert_neighbors.concatenate(whole.flatten())
            whole = whole.view(self.shapes[name])
        else:
            whole = torch.empty(self.shapes[name], device=self.world.device)
        if stages.size > 1:
            dist.broadcast(whole, group=stages.group, group_src=self.stage_of[name])
        return whole

    def region(self, name: str, kind: str) -> Region:
        if name in self.stacks:
            rows = torch.Size((self.shapes[name][:-1].numel(), self.shapes[name][-1]))
            groups = (self.mesh.expert_neighbors, self.mesh.expert_shards)
            return region_after(rows, [Slicing(0, group.rank, group.size) for group in groups])
        tensor = self.mesh.tensor_neighbors
        shards = self.mesh.shards
        cuts = [Slicing(0, shards.rank, shards.size)]
        if name in self.split_dimensions:
            cuts.insert(0, Slicing(self.split_dimensions[name], tensor.rank, tensor.size))
        return region_after(self.shapes[name], cuts)

    def write(self, name: str, kind: str, value: Tensor) -> None:
        own = self.read_own(name, kind)
        own.copy_(value.reshape(own.shape))

    def piece(self, name: str) -> Piece:
        master = self.masters[name]
        region = self.region(name, WEIGHT)
        if name in self.stacks:  # counted within this rank's experts
            first = self.mesh.expert_neighbors.rank * self.matrix_shape(name).numel()
            elements = range(region.rows.start - first, region.rows.stop - first)
            return Piece(elements, master, sharers=self.stack_sharers)
        if name not in self.split_dimensions:
            sharers = self.mesh.shards if self.mesh.shards.size > 1 else None
            return Piece(region.rows, master, sharers=sharers)
        # Where the columns are cut, the blocks of the ranks before this one come first.
        start = region.columns.start * (self.shapes[name].numel() // region.width)
        start += region.rows.start * len(region.columns)
        return Piece(
            elements=range(start, start + master.numel()),
            master=master,
            sharers=self.one_copy,
            column_blocks=region.width // len(region.columns),
        )

    def matrix_shape(self, name: str) -> torch.Size:
        count, *sizes = super().matrix_shape(name)
        return torch.Size((count // self._expert_ranks(name), *sizes))

    def _expert_ranks(self, name: str) -> int:
        return self.mesh.expert_neighbors.size if name in self.stacks else 1

    # A step.

    def accumulate(self, micro_batches: list[MicroBatch], scale: Tensor) -> Tensor:
        if self.pipeline:
            loss = self.pipeline.train(micro_batches, scale)
        else:
            loss = super().accumulate(micro_batches, scale)
        self._complete_gradients()
        return loss

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Shards reduce each micro-batch, which keeps the gradients sharded.

        Their replicas, which may be on other nodes, wait for the last.
        """
        self.wrapped.set_requires_all_reduce(last or self.mesh.sizes[REPLICATE] == 1)
        if self._keeps_weights_gathered:
            self.wrapped.set_reshard_after_backward(last)
        return nullcontext()

    def _complete_gradients(self) -> None:
        """Hand the gradients to the masters, and do the reductions that FSDP2 does not know of."""
        for name, master in self.masters.items():
            master.grad = self.held[name].grad.to_local()
            # An expert has seen its neighbours' tokens too, and FSDP2 has averaged without them.
            if self._expert_ranks(name) > 1:
                master.grad.div_(self._expert_ranks(name))
            if name not in self.split_dimensions and self.adapter.has_partial_gradient(name):
                self.mesh.tensor_neighbors.sum(master.grad)
            if name in self.at_both_ends:  # last, so that both copies get the very same bits
                self.ends.sum(master.grad)

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        if self.pipeline:
            loss = self.pipeline.evaluate(micro_batches)
        else:
            loss = super().evaluate(micro_batches)
        for module in self.model.modules():
            if isinstance(module, FSDPModule):  # a forward pass alone leaves weights gathered
                module.reshard()
        return loss

    def grad_norm(self) -> Tensor:
        """Each rank adds its gradients' squares, divided by the number of ranks with a copy."""
        by_copies = defaultdict(list)
        for name in self.masters:
            by_copies[self._copies_of(name)].append(self.read_own(name, GRADIENT))
        squares = [
            total_norm(gradients).square() / copies for copies, gradients in by_copies.items()
        ]
        return self.world.sum(torch.stack(squares).sum()).sqrt()

    def _copies_of(self, name: str) -> int:
        parameter = self.held[name]
        axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        shares = math.prod(size for size, placement in axes if not placement.is_replicate())
        stages = 2 if name in self.at_both_ends else 1
        ranks_per_stage = self.world.size // self.mesh.stages.size
        return stages * ranks_per_stage // (shares * self._expert_ranks(name))

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()  # its tensors only borrow the parameters' gradients
        for parameter in self.held.values():
            parameter.grad = None
