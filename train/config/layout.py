"""Which values of `parallel` work for a model and a batch, and the nearest ones that do.

It needs no torch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill import InputError
from tokenmill.common.display import counted
from tokenmill.train.choices import ENGINES, OPTIMIZERS
from tokenmill.train.config.pipeline import PipelineLayout, divisors
from tokenmill.train.config.recipe import ParallelConfig, Recipe
from tokenmill.train.config.rules import own_architecture


@dataclass(frozen=True)
class LayoutLimits:
    """How a model can be cut."""

    layers: int
    tensor_dimensions: dict[str, int]  # by field: what tensor parallelism must divide
    against_tensor: list[str]  # its features that rule that out
    against_pipeline: list[str]

    @classmethod
    def of_native(cls, architecture: Any) -> "LayoutLimits":
        divided = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
        everywhere = {
            "retrieval": architecture.retrieval_layers,
            "value embeddings": architecture.value_tables,
        }
        # These hand more than the hidden state from layer to layer.
        shortcuts = {
            f"model.{name}": getattr(architecture, name)
            for name in ("embedding_shortcut", "unet_shortcuts")
        }
        return cls(
            layers=architecture.num_hidden_layers,
            tensor_dimensions={name: getattr(architecture, name) for name in divided},
            against_tensor=_in_use(everywhere | {"recurrent mixers": architecture.is_recurrent}),
            against_pipeline=_in_use(everywhere | shortcuts),
        )


def own_limits(recipe: Recipe) -> LayoutLimits | None:
    """None where the recipe alone does not tell."""
    architecture = own_architecture(recipe)
    return LayoutLimits.of_native(architecture) if architecture else None


def check_layout(recipe: Recipe, model: LayoutLimits | None, processes: int) -> None:
    """Without the `model`, only what concerns the processes and the batch."""
    parallel = recipe.parallel
    if parallel.layers_per_virtual_stage and parallel.pipeline == 1:
        raise InputError("parallel.layers_per_virtual_stage needs a pipeline. Set it to null.")
    if model and parallel.is_used:
        problem = _problem(recipe, model, processes)
        if problem:
            raise InputError(f"{problem}. {_fix(recipe, model, processes)}")
        return
    per_replica = parallel.tensor * parallel.pipeline
    if processes % per_replica:
        raise InputError(
            f"parallel.tensor x parallel.pipeline is {per_replica}. "
            "Use a multiple of that many processes."
        )
    for stage in recipe.all_stages:
        stage.batch.per_process(parallel.replicas(processes))


def _problem(recipe: Recipe, model: LayoutLimits, processes: int) -> str | None:
    return (
        _feature_problem(recipe, model)
        or _size_problem(recipe.parallel, model, processes)
        or _batch_problem(recipe, model, processes)
    )


def _feature_problem(recipe: Recipe, model: LayoutLimits) -> str | None:
    parallel = recipe.parallel
    retrieval = _in_use({"retrieval": recipe.retrieval})
    optimizers = [OPTIMIZERS[stage.optimizer.name] for stage in recipe.all_stages]
    against_tensor = retrieval + model.against_tensor
    against_tensor += [kind.title for kind in optimizers if kind.code]
    against_tensor += [
        key for key in ("sampled_softmax", "fp8", "fp8_head") if getattr(recipe, key)
    ]
    against_pipeline = retrieval + model.against_pipeline

    if parallel.tensor > 1 and against_tensor:
        return f"parallel.tensor does not combine with {against_tensor[0]}"
    if parallel.pipeline > 1 and against_pipeline:
        return f"parallel.pipeline does not combine with {against_pipeline[0]}"
    if parallel.is_used and not _takes_parallel(recipe):
        return f"parallel combines with the engines ddp and fsdp2, not with {recipe.engine}"
    return None


def _size_problem(parallel: ParallelConfig, model: LayoutLimits, processes: int) -> str | None:
    tensor = parallel.tensor
    pipeline = parallel.pipeline
    if processes % (tensor * pipeline):
        return (
            f"parallel.tensor x parallel.pipeline ({tensor} x {pipeline}) does not divide the "
            f"processes ({processes})"
        )
    for name, size in model.tensor_dimensions.items():
        if size % tensor:
            return f"parallel.tensor ({tensor}) does not divide model.{name} ({size})"
    if parallel.layers_per_virtual_stage and pipeline == 1:
        return "parallel.layers_per_virtual_stage needs a pipeline"
    part = parallel.layers_per_virtual_stage or 1
    if model.layers % (pipeline * part):
        times_part = f" x layers_per_virtual_stage ({part})" if part > 1 else ""
        return (
            f"parallel.pipeline ({pipeline}){times_part} does not divide the {model.layers} layers"
        )
    return None


def _batch_problem(recipe: Recipe, model: LayoutLimits, processes: int) -> str | None:
    replicas = recipe.parallel.replicas(processes)
    pipeline = PipelineLayout(recipe.parallel, model.layers)
    for stage in recipe.all_stages:
        micro = stage.batch.smallest_micro
        for size in stage.batch.sizes:
            count, rest = divmod(size, replicas * micro)
            if rest:
                return (
                    f"A batch of {size} does not divide into micro-batches of {micro} on "
                    f"{replicas} replicas"
                )
            if not pipeline.takes(count):
                return (
                    f"A batch of {size} gives each pipeline {count} micro-batches, "
                    f"but its {pipeline.stages} stages need at least {pipeline.stages}, "
                    "and when interleaved a multiple of it (lower batch.micro for more)"
                )
    return None


def _fix(recipe: Recipe, model: LayoutLimits, processes: int) -> str:
    working = [
        other
        for other in _variants(recipe, model, processes)
        if not _problem(other, model, processes)
    ]
    if not working:
        return (
            f"No layout fits this batch on {processes} processes: {_batch_fix(recipe, processes)}"
        )
    nearest = min(
        working, key=lambda other: _distance(recipe.parallel, other.parallel, model.layers)
    )
    overrides = [
        f"parallel.{key}={value or 'null'}" for key, value in vars(nearest.parallel).items()
    ]
    for key in ("engine", "offload"):
        if getattr(nearest, key) != getattr(recipe, key):
            overrides.append(f"{key}={getattr(nearest, key)}")
    return (
        f"The nearest layout that works on {counted(processes, 'process')}: {' '.join(overrides)}"
    )


def _batch_fix(recipe: Recipe, processes: int) -> str:
    """One micro-batch for each process, or a multiple, fills any pipeline."""
    unit = processes * math.lcm(*(stage.batch.smallest_micro for stage in recipe.all_stages))
    if recipe.stages or recipe.batch.ramp:
        return f"make each batch a multiple of {unit}."
    return f"set batch.global={math.ceil(recipe.batch.global_ / unit) * unit}."


def _variants(recipe: Recipe, model: LayoutLimits, processes: int) -> Iterator[Recipe]:
    on_a_mesh = recipe
    if not _takes_parallel(recipe):
        on_a_mesh = replace(recipe, engine="fsdp2", offload="none")
    for tensor in divisors(processes):
        for pipeline in divisors(processes // tensor):
            for part in (None, *divisors(model.layers)):
                parallel = ParallelConfig(
                    tensor=tensor, pipeline=pipeline, layers_per_virtual_stage=part
                )
                yield replace(on_a_mesh if parallel.is_used else recipe, parallel=parallel)


def _distance(asked: ParallelConfig, other: ParallelConfig, layers: int) -> tuple[float, int]:
    """First by the factor that the two sizes are off, and then by the interleaving."""

    def factor(a: int, b: int) -> float:
        return max(a / b, b / a)

    def part_size(parallel: ParallelConfig) -> int:
        return parallel.layers_per_virtual_stage or 2 * layers

    sizes = factor(asked.tensor, other.tensor) * factor(asked.pipeline, other.pipeline)
    return sizes, abs(part_size(asked) - part_size(other))


def _takes_parallel(recipe: Recipe) -> bool:
    return recipe.engine == "auto" or ENGINES[recipe.engine].takes_parallel


def _in_use(features: dict[str, Any]) -> list[str]:
    return [name for name, value in features.items() if value]
