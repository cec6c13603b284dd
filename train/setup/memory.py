"""How much memory and disk a run needs, estimated from shapes alone."""

import math
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.train.choices import moments_of
from tokenmill.train.config.recipe import Recipe, Stage
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.models.adapter import ModelAdapter, Role
from tokenmill.train.optim.groups import group_of

MIB = 2**20
FP32 = 4  # bytes
BASE = {"cpu": 480 * MIB, "cuda": 1536 * MIB}  # libraries; the CUDA context and workspaces
# What the allocator holds beyond the activations that it hands out.
SLACK = {"cpu": 1.2, "cuda": 1.1}
MEMORY_FIXES = (
    "Lower batch.micro or data.seq_len, set activation_checkpointing=true, "
    "or shard over more devices with engine=fsdp2 or engine=zero3."
)


@dataclass(frozen=True)
class Census:
    """A model's parameters, counted once for all the layouts that are weighed."""

    by_layer: list[int]  # the embedding is with the first layer, and the head comes last
    in_experts: list[int]  # the part of `by_layer` that is in experts
    tables: int  # the embedding and the head
    moments: int  # the numbers in the optimizer's state, in the stage that has most

    @classmethod
    def of(cls, recipe: Recipe, model: ModelAdapter) -> "Census":
        sizes = {name: shape.numel() for name, shape in model.shapes.items()}
        by_layer = [0] * (model.layers + 1)
        in_experts = [0] * (model.layers + 1)
        stacks = model.routers.stacks if model.routers else ()
        for name, size in sizes.items():
            for layer in model.layers_of(name):
                by_layer[layer] += size
                in_experts[layer] += size if name in stacks else 0

        def moments_in(stage: Stage) -> int:
            return sum(
                len(moments_of(group_of(model, name, stage.optimizer).method)) * sizes[name]
                for name in model.trained_names(stage.freeze)
            )

        tables = [name for name in sizes if model.roles[name] in (Role.EMBEDDING, Role.HEAD)]
        return cls(
            by_layer=by_layer,
            in_experts=in_experts,
            tables=sum(sizes[name] for name in tables),
            moments=max(map(moments_in, recipe.all_stages)),
        )


@dataclass(frozen=True)
class Footprint:
    """Bytes of memory on the fullest device, or on a CPU in the whole process.

    A `rank` here is a rank of the pipeline.
    """

    recipe: Recipe
    runtime: Runtime
    model: ModelAdapter
    census: Census

    @classmethod
    def of(cls, recipe: Recipe, runtime: Runtime, model: ModelAdapter) -> "Footprint":
        return cls(recipe, runtime, model, Census.of(recipe, model))

    def under(self, **settings: Any) -> "Footprint":
        """With other fields of the runtime."""
        return replace(self, runtime=replace(self.runtime, **settings))

    def peak(self) -> int:
        by_stage = zip(self.recipe.all_stages, self.runtime.micro_batch_sizes, strict=True)
        return max(self.total(stage, micro) for stage, micro in by_stage)

    def total(self, stage: Stage, micro: int) -> int:
        """With micro-batches of `micro` sequences."""
        device = self.runtime.device_type
        pipeline = self.runtime.pipeline
        total = BASE[device] + max(
            self.state(rank) + SLACK[device] * self.activations(stage, micro, rank)
            for rank in range(pipeline.stages)
        )
        buffer_bytes = pipeline.buffer_bytes(self.hidden_bytes(stage, micro))
        total += self.round_size(stage, micro) * buffer_bytes
        # The copy that a checkpoint is written from lies in the same memory, partly in freed pages.
        if device == "cpu":
            total += self.checkpoint / self.runtime.devices / 2
        return int(total)

    def activations(self, stage: Stage, micro: int, rank: int = 0) -> float:
        layers = self.runtime.pipeline.layers_under_way(rank, self.round_size(stage, micro))
        return self.model.activation_bytes(self.runtime, micro, stage.data.seq_len, layers)

    def state(self, rank: int = 0) -> float:
        """Weights, gradients and optimizer."""
        if self.runtime.engine_kind.on_deepspeed:
            per_parameter = self._per_parameter_under_zero()
        else:
            per_parameter = self._per_parameter_under_torch()
        parameters = self.held(rank)
        if self.runtime.engine_kind.shards:  # over fewer ranks, for experts that are shared out
            parameters += (self.runtime.parallel.expert - 1) * self.held_in_experts(rank)
        return parameters * per_parameter + self._gathered(rank)

    def _per_parameter_under_torch(self) -> float:
        in_fp32 = FP32 + FP32 + self._moment_bytes  # the master, its gradient and its moments
        if self.runtime.engine_kind.shards:  # FSDP2 casts only what it has gathered
            return in_fp32 / self.runtime.shards
        has_working_copy = self.runtime.precision != "fp32" or self.runtime.parallel.is_used
        return in_fp32 + (self.itemsize if has_working_copy else 0)

    def _per_parameter_under_zero(self) -> float:
        runtime = self.runtime

        def share(sharded_from_level: int) -> float:
            return 1 / runtime.shards if runtime.engine_kind.shards >= sharded_from_level else 1

        offload = runtime.offload if runtime.on_gpu else "none"
        working_copy = 0 if offload == "all" else self.itemsize * share(3)
        if offload != "none":
            return working_copy + self.itemsize * share(2)
        masters = FP32 + FP32 + self._moment_bytes  # they have a gradient of their own
        return working_copy + FP32 * share(2) + masters * share(1)

    def _gathered(self, rank: int) -> float:
        """The whole weights and gradients that an engine with sharded weights holds at a time."""
        if self.runtime.engine_kind.shards < 3:
            return 0
        if self.runtime.pipeline.stages > 1:
            parameters = self.held(rank)
        else:
            tables = self.census.tables / self.runtime.parallel.tensor
            parameters = tables + 2 * (self.held(rank) - tables) / self.model.layers
        return (self.itemsize + FP32) * parameters

    @property
    def itemsize(self) -> int:
        return self.runtime.dtype.itemsize

    def held(self, rank: int = 0) -> float:
        """The parameters of one rank's parts, before the replicas share them out."""
        pipeline = self.runtime.pipeline
        parameters = self.model.parameter_count
        if pipeline.stages > 1:
            parameters = sum(self.census.by_layer[layer] for layer in pipeline.layers_of(rank))
        in_experts = self.held_in_experts(rank)
        others = parameters - in_experts * self.runtime.parallel.expert
        return others / self.runtime.parallel.tensor + in_experts

    def held_in_experts(self, rank: int) -> float:
        layers = self.runtime.pipeline.layers_of(rank)
        return sum(self.census.in_experts[layer] for layer in layers) / self.runtime.parallel.expert

    @property
    def checkpoint(self) -> int:
        """On disk."""
        return FP32 * (self.model.parameter_count + self.census.moments)

    @property
    def _moment_bytes(self) -> float:
        """Per parameter."""
        return FP32 * self.census.moments / self.model.parameter_count

    def hidden_bytes(self, stage: Stage, sequences: int) -> int:
        """Of one rank, between two blocks."""
        parallel = self.runtime.parallel
        sharers = parallel.context
        if self.model.layout_limits.is_sequence_parallel:
            sharers *= parallel.tensor
        tokens = math.ceil(stage.data.seq_len / sharers)
        return sequences * tokens * self.model.hidden_size * self.itemsize

    def micro_batches(self, stage: Stage, micro: int) -> int:
        return max(1, stage.batch.global_ // self.runtime.replicas // micro)

    def round_size(self, stage: Stage, micro: int) -> int:
        """The micro-batches that go through a pipeline in one run of its schedule."""
        return self.runtime.pipeline.round_size(
            self.micro_batches(stage, micro), self.hidden_bytes(stage, micro)
        )
