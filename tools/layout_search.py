"""The fastest layout that fits, by the estimates of memory, bubble and traffic."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tokenmill import InputError
from tokenmill.tools.step_cost import RECOMPUTED, StepCost
from tokenmill.train.config.layout import LayoutLimits, layout_works
from tokenmill.train.config.pipeline import PipelineLayout, divisors
from tokenmill.train.config.recipe import ParallelConfig, Recipe
from tokenmill.train.distributed.hardware import Device, Links
from tokenmill.train.setup.memory import Footprint
from tokenmill.train.setup.settle import USABLE_MEMORY, pipeline_layout, with_micro_batches

LONGEST_PIPELINE = 16
PARTS_PER_STAGE = (2, 4)  # when interleaved


@dataclass(frozen=True)
class RunWork:
    """By stage: its steps, and the seconds that all devices need for the FLOPs of one."""

    steps: Sequence[int]
    matmul_seconds: Sequence[float]
    links: Links

    def seconds(self, footprint: Footprint, with_bubble: bool = True) -> float:
        stages = zip(footprint.recipe.all_stages, footprint.runtime.micro_batch_sizes, strict=True)
        costs = [StepCost(footprint, stage, micro) for stage, micro in stages]
        return sum(
            steps * cost.seconds(seconds, self.links, cost.bubble if with_bubble else 0.0)
            for cost, steps, seconds in zip(costs, self.steps, self.matmul_seconds, strict=True)
        )


def fastest_layout(
    base: Footprint, workload: RunWork, device: Device, devices: int
) -> Footprint | None:
    """`base` is the same job in any layout."""
    best = None
    least = float("inf")
    # Working out memory and the bubble is slow, so those that may be fastest come first.
    candidates = list(_candidates(base, devices, workload.links))
    bounds = [workload.seconds(each, with_bubble=False) for each in candidates]
    for bound, candidate in sorted(zip(bounds, candidates, strict=True), key=lambda pair: pair[0]):
        if bound >= least:
            break
        candidate = with_micro_batches(candidate, device)
        if candidate.peak() > USABLE_MEMORY[device.kind] * device.memory:
            continue
        seconds = workload.seconds(candidate)
        if seconds < least:
            with suppress(InputError):
                candidate.model.check(candidate.recipe, candidate.runtime)
                best, least = candidate, seconds
    return best


def with_free_layout(recipe: Recipe) -> Recipe:
    """Without any choice of how the work is divided."""
    stages = [
        replace(each, batch=replace(each.batch, micro="auto")) for each in recipe.stages or ()
    ]
    return replace(
        recipe,
        parallel=ParallelConfig(),
        engine="auto",
        offload="none",
        batch=replace(recipe.batch, micro="auto"),
        stages=stages or None,
    )


def overrides_for(recipe: Recipe, found: Recipe) -> list[str]:
    """What to add to a command."""

    def keys_of(each: Recipe) -> dict[str, Any]:
        keys = {f"parallel.{key}": value for key, value in vars(each.parallel).items()}
        keys |= {
            key: getattr(each, key) for key in ("engine", "offload", "activation_checkpointing")
        }
        for number, stage in enumerate(each.all_stages):
            where = f"stages.{number}." if each.stages else ""
            keys[f"{where}batch.micro"] = stage.batch.micro
        return keys

    given = keys_of(recipe)
    return [
        f"{key}={'null' if value is None else str(value).lower()}"
        for key, value in keys_of(found).items()
        if value != given[key]
    ]


def _candidates(base: Footprint, devices: int, links: Links) -> Iterator[Footprint]:
    """Each with the largest micro-batches that its batch allows."""
    free = with_free_layout(base.recipe)
    model = base.model

    @functools.cache
    def balanced(stages: int, layers_per_part: int | None) -> PipelineLayout | None:
        parallel = ParallelConfig(pipeline=stages, layers_per_virtual_stage=layers_per_part)
        with suppress(InputError):
            return pipeline_layout(replace(free, parallel=parallel), model)
        return None

    layouts = _layouts(devices, model.layout_limits, links.per_node)
    for (engine, parallel), recompute in product(layouts, RECOMPUTED):
        recipe = replace(free, parallel=parallel, engine=engine, activation_checkpointing=recompute)
        if not layout_works(recipe, model.layout_limits, devices):
            continue
        pipeline = balanced(parallel.pipeline, parallel.layers_per_virtual_stage)
        if pipeline is None:
            continue
        sequences = [each.batch.global_ // parallel.replicas(devices) for each in recipe.all_stages]
        yield replace(base, recipe=recipe).under(
            devices=devices,
            engine=engine,
            offload="none",
            parallel=parallel,
            pipeline=pipeline,
            recompute=recompute,
            micro_batch_sizes=[max(1, count // parallel.pipeline) for count in sequences],
        )


def _layouts(
    devices: int, model: LayoutLimits, per_node: int
) -> Iterator[tuple[str, ParallelConfig]]:
    """Tensor and expert parallelism stay within a node, and a group of shards has whole nodes."""
    sizes = divisors(devices)
    for tensor, pipeline, context in product(sizes, repeat=3):
        data_ranks, rest = divmod(devices, tensor * pipeline)
        if rest or data_ranks % context or tensor > per_node or pipeline > LONGEST_PIPELINE:
            continue
        parts: set[int | None] = {None}
        if pipeline > 1:
            parts |= {model.layers // (pipeline * count) or None for count in PARTS_PER_STAGE}
        groups = [size for size in divisors(data_ranks)[1:-1] if size * tensor % per_node == 0]
        experts = divisors(math.gcd(model.experts or 1, data_ranks, per_node // tensor))
        for part, expert in product(parts, experts):
            parallel = ParallelConfig(tensor, pipeline, part, context, expert=expert)
            yield "ddp", parallel
            if data_ranks > 1:
                yield from (("fsdp2", replace(parallel, shard=size)) for size in (None, *groups))
