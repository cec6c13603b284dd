"""The arithmetic of a pipeline: which stage holds which layers, and what its schedule can run.

A stage here is a pipeline's rank, not one of a recipe's `stages`. It holds one part of the model,
or several in turn.
"""

from dataclasses import dataclass

from tokenmill.train.config.recipe import ParallelConfig

# micro-batches per stage, from which batch.micro=auto prefers larger ones to more.
FULL_PIPELINE = 4
BUFFER_BYTES = 2**32  # for what a stage receives within one round


@dataclass(frozen=True)
class PipelineLayout:
    parallel: ParallelConfig
    layers: int

    @property
    def stages(self) -> int:
        return self.parallel.pipeline

    @property
    def layers_per_part(self) -> int:
        return self.parallel.layers_per_virtual_stage or self.layers // self.stages

    @property
    def parts_per_stage(self) -> int:
        return self.layers // self.layers_per_part // self.stages

    @property
    def layers_under_way(self) -> int:
        """On the first stage, the most layer forward passes that await their backward pass."""
        if self.parts_per_stage == 1:
            return self.layers_per_part * self.stages
        warm_up = (self.parts_per_stage - 1) * self.stages + 2 * (self.stages - 1)
        return self.layers_per_part * (warm_up + 1)

    def parts_of(self, stage: int) -> dict[int, range]:
        """The layers of each of its parts, by the part's number in the whole model."""
        size = self.layers_per_part
        numbers = range(stage, self.layers // size, self.stages)
        return {number: range(number * size, (number + 1) * size) for number in numbers}

    def takes(self, micro_batches: int) -> bool:
        """Whether the schedule can run so many."""
        if self.stages == 1:
            return True
        if micro_batches < self.stages:
            return False
        # The interleaved schedule cuts them into equal groups.
        return self.parts_per_stage == 1 or micro_batches % (micro_batches // self.stages) == 0

    def buffer_bytes(self, hidden_bytes: int) -> int:
        """What a stage receives for one micro-batch: a hidden state and a gradient per part."""
        if self.stages == 1:
            return 0
        return 2 * self.parts_per_stage * hidden_bytes

    def round_size(self, micro_batches: int, hidden_bytes: int) -> int:
        """A schedule buffers each micro-batch, so a long step runs in rounds that still fill it."""
        if self.stages == 1:
            return micro_batches
        sizes = [size for size in divisors(micro_batches) if self.takes(size)]
        filling = [size for size in sizes if size >= FULL_PIPELINE * self.stages]
        fitting = [size for size in sizes if size * self.buffer_bytes(hidden_bytes) <= BUFFER_BYTES]
        return max([min(filling, default=micro_batches), *fitting])

    def bubble(self, micro_batches: int) -> float:
        """The share of a round in which a stage waits for the pipeline to fill and to drain."""
        idle = (self.stages - 1) / self.parts_per_stage
        return idle / (micro_batches + idle)


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
