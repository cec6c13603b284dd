"""The arithmetic of a pipeline: which stage holds which layers, and what its schedule can run.

A stage here is a pipeline's rank, not one of a recipe's `stages`. It holds one part of the model,
or several in turn. The head counts as one more layer, after the last.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from tokenmill.train.config.recipe import ParallelConfig

# With this many micro-batches per stage, the bubble is small. Beyond that, batch.micro=auto
# prefers larger micro-batches to more of them.
FULL_PIPELINE = 4
BUFFER_BYTES = 2**32  # for what a stage receives within one round
FORWARD_SHARE = 1 / 3  # of a layer's cost


class Pass(NamedTuple):
    """Of one micro-batch through one part."""

    is_forward: bool
    part: int
    micro_batch: int


@dataclass(frozen=True)
class PipelineLayout:
    stages: int
    sizes: tuple[int, ...]  # each part's layers, without the head
    costs: tuple[float, ...]  # each layer's, and the head's

    @classmethod
    def even(cls, parallel: ParallelConfig, costs: Sequence[float]) -> "PipelineLayout":
        """By the count of layers. The first parts take what is left over."""
        layers = len(costs) - 1
        parts = parallel.pipeline * parts_per_stage(parallel, layers)
        size, rest = divmod(layers, parts)
        sizes = tuple(size + (number < rest) for number in range(parts))
        return cls(parallel.pipeline, sizes, tuple(costs))

    @property
    def parts_per_stage(self) -> int:
        return len(self.sizes) // self.stages

    @cached_property
    def parts(self) -> list[range]:
        """Each one's layers. The last has the head, and may have nothing else."""
        starts = [0, *accumulate(self.sizes[:-1]), len(self.costs)]
        return [range(start, stop) for start, stop in pairwise(starts)]

    def parts_of(self, stage: int) -> dict[int, range]:
        """By the part's number in the whole model."""
        return dict(list(enumerate(self.parts))[stage :: self.stages])

    def layers_of(self, stage: int) -> list[int]:
        return [layer for part in self.parts_of(stage).values() for layer in part]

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

    # A model of torch's 1F1B schedules.

    def passes(self, stage: int, micro_batches: int) -> list[Pass]:
        """In the order of one round: a warm-up, and then a forward and a backward pass in turn."""
        parts = list(self.parts_of(stage))
        later_stages = self.stages - 1 - stage
        if len(parts) == 1:
            group = micro_batches
            warm_up = later_stages
        else:
            group = micro_batches // max(1, micro_batches // self.stages)
            warm_up = (len(parts) - 1) * group + 2 * later_stages

        def in_groups(is_forward: bool, order: Sequence[int]) -> list[Pass]:
            places = product(range(0, micro_batches, group), order, range(group))
            return [Pass(is_forward, part, first + within) for first, part, within in places]

        forward = in_groups(True, parts)
        backward = in_groups(False, parts[::-1])
        steady = forward[warm_up:]
        in_turn = [each for pair in zip(steady, backward, strict=False) for each in pair]
        return forward[:warm_up] + in_turn + backward[len(steady) :]

    def layers_under_way(self, stage: int, micro_batches: int) -> int:
        """The most forward passes of a layer that await their backward pass."""
        return _layers_under_way(self, stage, 1 if self.stages == 1 else micro_batches)

    def bubble(self, micro_batches: int) -> float:
        """The share of a round that the stages wait: to fill, to drain, and for a slower one."""
        if self.stages == 1:
            return 0.0
        busy = micro_batches * sum(self.costs) / self.stages
        return 1 - busy / _duration(self, micro_batches)

    # Balancing.

    def balanced(self, allows: Callable[[range], bool]) -> "PipelineLayout":
        """Moves layers off the busiest stage while that evens the loads, and keeps the fastest.

        `allows` says whether some layers can be a part.
        """

        def bubble(layout: PipelineLayout) -> float:
            return layout.bubble(FULL_PIPELINE * self.stages)

        visited = [self]
        while True:
            last = visited[-1]
            better = [
                other
                for other in last.with_a_layer_moved()
                if other.sorted_loads < last.sorted_loads and all(map(allows, other.parts))
            ]
            if not better:
                return min(
                    visited, key=lambda each: (not all(map(allows, each.parts)), bubble(each))
                )
            visited.append(min(better, key=bubble))

    def with_a_layer_moved(self) -> Iterator["PipelineLayout"]:
        busiest = self._loads.index(max(self._loads))
        idlest = self._loads.index(min(self._loads))
        for source, target in product(self.parts_of(busiest), self.parts_of(idlest)):
            if len(self.parts[source]) > 1:
                sizes = list(self.sizes)
                sizes[source] -= 1
                sizes[target] += 1
                yield replace(self, sizes=tuple(sizes))

    @cached_property
    def _loads(self) -> list[float]:
        return [self.cost_of(self.layers_of(stage)) for stage in range(self.stages)]

    @property
    def sorted_loads(self) -> list[float]:
        return sorted(self._loads, reverse=True)

    def cost_of(self, layers: Sequence[int]) -> float:
        return sum(self.costs[layer] for layer in layers)


# The search for a layout asks for these again and again.
@lru_cache(maxsize=4096)
def _layers_under_way(layout: PipelineLayout, stage: int, micro_batches: int) -> int:
    changes = (
        layout.sizes[each.part] if each.is_forward else -layout.sizes[each.part]
        for each in layout.passes(stage, micro_batches)
    )
    return max(accumulate(changes))


@lru_cache(maxsize=4096)
def _duration(layout: PipelineLayout, micro_batches: int) -> float:
    """Of a round, in the unit of the costs, if sending takes no time."""

    def needed_for(own: Pass) -> Pass:
        if own.is_forward:
            return Pass(True, own.part - 1, own.micro_batch)
        if own.part == len(layout.parts) - 1:
            return Pass(True, own.part, own.micro_batch)
        return Pass(False, own.part + 1, own.micro_batch)

    costs = [layout.cost_of(part) for part in layout.parts]
    waiting = [deque(layout.passes(stage, micro_batches)) for stage in range(layout.stages)]
    clocks = [0.0] * layout.stages
    ends = {Pass(True, -1, number): 0.0 for number in range(micro_batches)}  # the inputs
    while any(waiting):
        for stage, passes in enumerate(waiting):
            while passes and (needed := needed_for(passes[0])) in ends:
                own = passes.popleft()
                share = FORWARD_SHARE if own.is_forward else 1 - FORWARD_SHARE
                clocks[stage] = max(clocks[stage], ends[needed]) + share * costs[own.part]
                ends[own] = clocks[stage]
    return max(clocks)


def parts_per_stage(parallel: ParallelConfig, layers: int) -> int:
    if parallel.layers_per_virtual_stage is None:
        return 1
    return max(1, layers // (parallel.pipeline * parallel.layers_per_virtual_stage))


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
