"""How much memory, disk and traffic a run needs, estimated from shapes alone."""

from dataclasses import dataclass
from functools import cached_property

from tokenmill.train.choices import moments_of
from tokenmill.train.config.pipeline import PipelineLayout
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
class Footprint:
    """In bytes, for one device: a pipeline's first and fullest, or on a CPU the whole process."""

    recipe: Recipe
    runtime: Runtime
    model: ModelAdapter

    def peak(self) -> int:
        by_stage = zip(self.recipe.all_stages, self.runtime.micro_batch_sizes, strict=True)
        return max(self.total(stage, micro) for stage, micro in by_stage)

    def total(self, stage: Stage, micro: int) -> int:
        """With micro-batches of `micro` sequences."""
        device = self.runtime.device_type
        total = BASE[device] + self.state() + SLACK[device] * self.activations(stage, micro)
        buffer_bytes = self.pipeline.buffer_bytes(self._hidden_bytes(stage, micro))
        total += self.round_size(stage, micro) * buffer_bytes
        # The copy that a checkpoint is written from lies in the same memory, partly in freed pages.
        if device == "cpu":
            total += self.checkpoint / self.runtime.devices / 2
        return int(total)

    def activations(self, stage: Stage, micro: int) -> float:
        return self.model.activation_bytes(
            self.runtime, micro, stage.data.seq_len, self.pipeline.layers_under_way
        )

    def state(self) -> float:
        """Weights, gradients and optimizer."""
        if self.runtime.engine_kind.on_deepspeed:
            return self.held * self._per_parameter_under_zero() + self._gathered()
        return self.held * self._per_parameter_under_torch() + self._gathered()

    def _per_parameter_under_torch(self) -> float:
        in_fp32 = FP32 + FP32 + self._moment_bytes  # the master, its gradient and its moments
        if self.runtime.engine_kind.shards:  # FSDP2 casts only what it has gathered
            return in_fp32 / self.runtime.replicas
        has_working_copy = self.runtime.precision != "fp32" or self.runtime.parallel.is_used
        return in_fp32 + (self.itemsize if has_working_copy else 0)

    def _per_parameter_under_zero(self) -> float:
        runtime = self.runtime

        def share(sharded_from_level: int) -> float:
            return 1 / runtime.replicas if runtime.engine_kind.shards >= sharded_from_level else 1

        offload = runtime.offload if runtime.on_gpu else "none"
        working_copy = 0 if offload == "all" else self.itemsize * share(3)
        if offload != "none":
            return working_copy + self.itemsize * share(2)
        masters = FP32 + FP32 + self._moment_bytes  # they have a gradient of their own
        return working_copy + FP32 * share(2) + masters * share(1)

    def _gathered(self) -> float:
        """The whole weights and gradients that an engine with sharded weights holds at a time."""
        if self.runtime.engine_kind.shards < 3:
            return 0
        if self.pipeline.stages > 1:
            parameters = self.held
        else:
            per_block = (self.model.parameter_count - self._tables) / self.model.layers
            parameters = (self._tables + 2 * per_block) / self.runtime.parallel.tensor
        return (self.itemsize + FP32) * parameters

    @property
    def itemsize(self) -> int:
        return self.runtime.dtype.itemsize

    @property
    def pipeline(self) -> PipelineLayout:
        return PipelineLayout(self.runtime.parallel, self.model.layers)

    @property
    def held(self) -> float:
        """The parameters of one rank's part, before the replicas share them out."""
        parameters: float = self.model.parameter_count
        if self.pipeline.stages > 1:
            in_blocks = (parameters - self._tables) / self.pipeline.stages
            parameters = in_blocks + self._count(Role.EMBEDDING)
        return parameters / self.runtime.parallel.tensor

    @cached_property
    def checkpoint(self) -> int:
        """On disk."""
        return FP32 * (self.model.parameter_count + self._moments)

    @cached_property
    def _tables(self) -> int:
        return self._count(Role.EMBEDDING) + self._count(Role.HEAD)

    def _count(self, role: Role) -> int:
        return sum(
            shape.numel()
            for name, shape in self.model.shapes.items()
            if self.model.roles[name] is role
        )

    @cached_property
    def _moments(self) -> int:
        """The numbers in the optimizer's state, in the stage that has most."""
        return max(map(self._moments_in, self.recipe.all_stages))

    def _moments_in(self, stage: Stage) -> int:
        total = 0
        for name in self.model.trained_names(stage.freeze):
            method = group_of(self.model.roles[name], stage.optimizer).method
            total += len(moments_of(method)) * self.model.shapes[name].numel()
        return total

    @property
    def _moment_bytes(self) -> float:
        """Per parameter."""
        return FP32 * self._moments / self.model.parameter_count

    def _hidden_bytes(self, stage: Stage, sequences: int) -> int:
        return sequences * stage.data.seq_len * self.model.hidden_size * self.itemsize

    def _micro_batches(self, stage: Stage, micro: int) -> int:
        return max(1, stage.batch.global_ // self.runtime.replicas // micro)

    def round_size(self, stage: Stage, micro: int) -> int:
        """The micro-batches that go through a pipeline in one run of its schedule."""
        return self.pipeline.round_size(
            self._micro_batches(stage, micro), self._hidden_bytes(stage, micro)
        )

    def traffic(self, stage: Stage, micro: int) -> dict[str, int]:
        """What one device sends in a step, by kind of parallelism, with ring collectives."""
        runtime = self.runtime
        hidden = self._hidden_bytes(stage, stage.batch.global_ // runtime.replicas)
        # Four in each block, and a ring all-reduce sends its tensor twice.
        tensor_all_reduces = 4 * 2 * self.model.layers // self.pipeline.stages
        per_parameter = self._sent_per_parameter(stage, micro)
        return {
            "data": int(_ring_share(runtime.replicas) * per_parameter * self.held),
            "pipeline": self.pipeline.buffer_bytes(hidden),
            "tensor": int(_ring_share(runtime.parallel.tensor) * tensor_all_reduces * hidden),
        }

    def _sent_per_parameter(self, stage: Stage, micro: int) -> int:
        """Gradients travel in fp32, and weights in the run's precision."""
        passes = self._micro_batches(stage, micro)
        level = self.runtime.engine_kind.shards
        if level == 3 and self.pipeline.stages > 1:  # gathered and reduced once a round
            return (FP32 + self.itemsize) * passes // self.round_size(stage, micro)
        return {
            0: 2 * FP32,
            1: 2 * FP32 + self.itemsize,
            2: FP32 * passes + self.itemsize,
            3: (FP32 + 2 * self.itemsize) * passes,
        }[level]


def _ring_share(ranks: int) -> float:
    return (ranks - 1) / ranks
