"""Which values of `parallel` work for a model and a batch, and the nearest ones that do.

It needs no torch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from tokenmill import InputError
from tokenmill.common.display import counted
from tokenmill.train.config.combinations import check_combinations, conflict_in
from tokenmill.train.config.pipeline import PipelineLayout, divisors
from tokenmill.train.config.recipe import ParallelConfig, Recipe
from tokenmill.train.config.rules import own_architecture
from tokenmill.train.config.spellings import architecture_module


@dataclass(frozen=True, kw_only=True)
class LayoutLimits:
    """How a model can be cut."""

    layers: int
    tensor_dimensions: dict[str, int]  # by field: what tensor parallelism must divide
    head_counts: dict[str, int]  # by field: what tensor x context parallelism must divide
    against_tensor: list[str]  # the model's features that rule this axis out
    against_pipeline: list[str]
    against_context: list[str]
    experts: int = 0  # in a layer, if expert parallelism can share them out
    # Whether tensor-parallel ranks hold only their own tokens between the blocks' matmuls.
    is_sequence_parallel: bool = False
    head_may_stand_alone: bool = False  # as a pipeline's last part

    @classmethod
    def of_native(cls, architecture: Any) -> "LayoutLimits":
        heads = ["num_attention_heads"] if "attention" in architecture.mixers else []
        divided = ["num_key_value_heads"] if heads else []
        if architecture.is_recurrent:
            heads.append("linear_num_heads")
        if len(architecture.sparse_layers) < architecture.num_hidden_layers:
            divided.append("intermediate_size")
        if architecture.shared_expert_intermediate_size:
            divided.append("shared_expert_intermediate_size")
        divided = [*heads, *divided]

        retrieval = {"retrieval": architecture.retrieval_layers}
        tables = {"value embeddings": architecture.value_tables}
        # Its gates may look across heads or tokens.
        built_in = {*architecture_module()["RECURRENT"], *architecture_module()["NOT_RECURRENT"]}
        plugin = {"a plug-in's mixer": set(architecture.mixers) - built_in}
        # These hand more than the hidden state from layer to layer.
        shortcuts = {
            f"model.{name}": getattr(architecture, name)
            for name in ("embedding_shortcut", "unet_shortcuts")
        }
        return cls(
            layers=architecture.num_hidden_layers,
            tensor_dimensions={name: getattr(architecture, name) for name in divided},
            head_counts={name: getattr(architecture, name) for name in heads},
            against_tensor=_in_use(retrieval | tables | plugin),
            against_pipeline=_in_use(retrieval | tables | shortcuts),
            against_context=_in_use(retrieval | plugin),
            experts=architecture.num_experts or 0,
            is_sequence_parallel=True,
            head_may_stand_alone=True,
        )


def own_limits(recipe: Recipe) -> LayoutLimits | None:
    """None where the recipe alone does not tell."""
    architecture = own_architecture(recipe)
    return LayoutLimits.of_native(architecture) if architecture else None


def check_layout(recipe: Recipe, model: LayoutLimits | None, processes: int) -> None:
    """Without the `model`, only what concerns the processes and the batch."""
    check_combinations(recipe)
    parallel = recipe.parallel
    if model and parallel.is_used:
        problem = _layout_problem(recipe, model, processes)
        if problem:
            raise InputError(f"{problem}. {_fix(recipe, model, processes)}")
        return
    problem = _process_problem(parallel, processes)
    if problem:
        raise InputError(f"{problem}. Change it, or the number of processes.")
    for stage in recipe.all_stages:
        stage.batch.per_process(parallel.replicas(processes))


def layout_works(recipe: Recipe, model: LayoutLimits, processes: int) -> bool:
    return not (conflict_in(recipe) or _layout_problem(recipe, model, processes))


def _layout_problem(recipe: Recipe, model: LayoutLimits, processes: int) -> str | None:
    return (
        _feature_problem(recipe.parallel, model)
        or _process_problem(recipe.parallel, processes)
        or _size_problem(recipe, model)
        or _batch_problem(recipe, model, processes)
    )


def _feature_problem(parallel: ParallelConfig, model: LayoutLimits) -> str | None:
    against = {
        "tensor": model.against_tensor,
        "pipeline": model.against_pipeline,
        "context": model.against_context,
    }
    for axis, features in against.items():
        if getattr(parallel, axis) > 1 and features:
            return f"parallel.{axis} does not combine with {features[0]}"
    if parallel.expert > 1 and not model.experts:
        return "parallel.expert needs tokenmill's own model, with model.num_experts"
    return None


def _process_problem(parallel: ParallelConfig, processes: int) -> str | None:
    if processes % parallel.per_replica:
        used = [axis for axis in ("tensor", "pipeline", "context") if getattr(parallel, axis) > 1]
        keys = " x ".join(f"parallel.{axis}" for axis in used)
        return f"{keys} ({parallel.per_replica}) does not divide the processes ({processes})"
    data_ranks = parallel.replicas(processes) * parallel.context
    if parallel.shard and data_ranks % parallel.shard:
        return (
            f"parallel.shard ({parallel.shard}) does not divide the processes that hold the same "
            f"layers ({data_ranks})"
        )
    if (parallel.shard or data_ranks) % parallel.expert:
        group = "parallel.shard" if parallel.shard else "the processes that hold the same layers"
        return (
            f"parallel.expert ({parallel.expert}) does not divide {group} "
            f"({parallel.shard or data_ranks})"
        )
    return None


def _size_problem(recipe: Recipe, model: LayoutLimits) -> str | None:
    parallel = recipe.parallel
    tensor = parallel.tensor
    context = parallel.context
    for name, size in model.tensor_dimensions.items():
        if size % tensor:
            return f"parallel.tensor ({tensor}) does not divide model.{name} ({size})"
    for name, heads in model.head_counts.items():
        if heads % (tensor * context):
            times_tensor = f" x parallel.tensor ({tensor})" if tensor > 1 else ""
            return (
                f"parallel.context ({context}){times_tensor} does not divide model.{name} ({heads})"
            )
    if model.experts % parallel.expert:
        return (
            f"parallel.expert ({parallel.expert}) does not divide model.num_experts "
            f"({model.experts})"
        )
    for stage in recipe.all_stages:
        if stage.data.seq_len % context:
            return (
                f"parallel.context ({context}) does not divide data.seq_len ({stage.data.seq_len})"
            )
    part = parallel.layers_per_virtual_stage or 1
    if parallel.pipeline * part > model.layers:
        times_part = f" x layers_per_virtual_stage ({part})" if part > 1 else ""
        return (
            f"parallel.pipeline ({parallel.pipeline}){times_part} is more than the "
            f"{model.layers} layers"
        )
    return None


def _batch_problem(recipe: Recipe, model: LayoutLimits, processes: int) -> str | None:
    replicas = recipe.parallel.replicas(processes)
    pipeline = PipelineLayout.even(recipe.parallel, costs=[1] * (model.layers + 1))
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
        parallel
        for parallel in _variants(recipe.parallel, model.layers, processes)
        if layout_works(replace(recipe, parallel=parallel), model, processes)
    ]
    if not working:
        return (
            f"No layout fits this batch on {processes} processes: {_batch_fix(recipe, processes)}"
        )
    nearest = min(working, key=lambda other: _distance(recipe.parallel, other, model.layers))
    unused = vars(ParallelConfig())
    overrides = [
        f"parallel.{key}={value or 'null'}"
        for key, value in vars(nearest).items()
        if {value, getattr(recipe.parallel, key)} != {unused[key]}
    ]
    return (
        f"The nearest layout that works on {counted(processes, 'process')}: {' '.join(overrides)}"
    )


def _batch_fix(recipe: Recipe, processes: int) -> str:
    """One micro-batch for each process, or a multiple, fills any pipeline."""
    unit = processes * math.lcm(*(stage.batch.smallest_micro for stage in recipe.all_stages))
    if recipe.stages or recipe.batch.ramp:
        return f"make each batch a multiple of {unit}."
    return f"set batch.global={math.ceil(recipe.batch.global_ / unit) * unit}."


def _variants(asked: ParallelConfig, layers: int, processes: int) -> Iterator[ParallelConfig]:
    """Without the kinds of parallelism that are costly to search and were not asked for."""
    sizes = divisors(processes)
    for tensor, pipeline in product(sizes, sizes):
        if processes % (tensor * pipeline):
            continue
        rest = divisors(processes // (tensor * pipeline))
        parts = (None, *divisors(layers))
        contexts = rest if asked.context > 1 else [1]
        shards = rest if asked.shard else [None]
        experts = rest if asked.expert > 1 else [1]
        for others in product(parts, contexts, shards, experts):
            yield ParallelConfig(tensor, pipeline, *others)


def _distance(asked: ParallelConfig, other: ParallelConfig, layers: int) -> tuple[float, int]:
    """First by the factor that the sizes are off, and then by the interleaving."""

    def factor(axis: str) -> float:
        ratio = (getattr(asked, axis) or 1) / (getattr(other, axis) or 1)
        return max(ratio, 1 / ratio)

    def part_size(parallel: ParallelConfig) -> int:
        return parallel.layers_per_virtual_stage or 2 * layers

    sizes = math.prod(map(factor, ("tensor", "pipeline", "context", "shard", "expert")))
    return sizes, abs(part_size(asked) - part_size(other))


def _in_use(features: dict[str, Any]) -> list[str]:
    return [name for name, value in features.items() if value]
