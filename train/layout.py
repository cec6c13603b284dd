"""How a model is cut by `parallel`, which cuts work, and the nearest one that does."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tokenmill import InputError
from tokenmill.train.choices import ENGINES, OPTIMIZERS
from tokenmill.train.recipe import Parallel, Recipe

Fields = Any  # a completed `Architecture`, whose module cannot be imported here without torch
FULL_PIPELINE = 4  # micro-batches per stage, from which batch.micro=auto prefers larger ones to more
BUFFER_BYTES = 2**32


def layers_per_part(parallel: Parallel, layers: int) -> int:
    return parallel.layers_per_virtual_stage or layers // parallel.pipeline


def parts_of(parallel: Parallel, layers: int, stage: int) -> dict[int, range]:
    """The layers that one pipeline stage holds, by the number of each virtual stage. Stages take turns."""
    size = layers_per_part(parallel, layers)
    return {part: range(part * size, (part + 1) * size) for part in range(stage, layers // size, parallel.pipeline)}


def takes(parallel: Parallel, layers: int, count: int) -> bool:
    """Whether the pipeline's schedule can run a step of `count` micro-batches."""
    if parallel.pipeline == 1:
        return True
    is_interleaved = len(parts_of(parallel, layers, 0)) > 1
    return count >= parallel.pipeline and not (is_interleaved and count % (count // parallel.pipeline))


def round_size(parallel: Parallel, layers: int, count: int, buffer_bytes: int) -> int:
    """A schedule holds a buffer for each of its micro-batches, so a long step is run in rounds that still fill it."""
    if parallel.pipeline == 1:
        return count
    sizes = [size for size in _divisors(count) if takes(parallel, layers, size)]
    least = min((size for size in sizes if size >= FULL_PIPELINE * parallel.pipeline), default=count)
    return max([least, *(size for size in sizes if size * buffer_bytes <= BUFFER_BYTES)])


def bubble(parallel: Parallel, layers: int, count: int) -> float:
    """The share of a step in which a stage waits for the pipeline to fill and to drain."""
    idle = (parallel.pipeline - 1) / len(parts_of(parallel, layers, 0))
    return idle / (count + idle)


def check_layout(recipe: Recipe, model: Fields | None, processes: int) -> None:
    """Without the `model`, only what concerns the processes and the batch."""
    parallel = recipe.parallel
    if parallel.layers_per_virtual_stage and parallel.pipeline == 1:
        raise InputError("parallel.layers_per_virtual_stage needs a pipeline. Set it to null.")
    if model is None and processes % (size := parallel.tensor * parallel.pipeline):
        raise InputError(f"parallel.tensor x parallel.pipeline is {size}. Use a multiple of that many processes.")
    if model is None or not parallel.is_used:
        for stage in recipe.all_stages:
            stage.batch.rows_per_process(parallel.replicas(processes))
        return
    if (problem := _problem(recipe, model, processes)) is None:
        return
    others = [other for other in _variants(recipe, model, processes) if _problem(other, model, processes) is None]
    if not others:
        raise InputError(
            f"{problem}. No layout fits this batch on {processes} processes: {_batch_fix(recipe, processes)}"
        )
    nearest = min(others, key=lambda other: _distance(recipe, other, model.num_hidden_layers))
    keys = {f"parallel.{key}": value for key, value in vars(nearest.parallel).items()}
    keys |= {"engine": nearest.engine} if nearest.engine != recipe.engine else {}
    keys |= {"offload": nearest.offload} if nearest.offload != recipe.offload else {}
    fix = " ".join(f"{key}={'null' if value is None else value}" for key, value in keys.items())
    raise InputError(f"{problem}. The nearest layout that works on {processes} process{'es' * (processes > 1)}: {fix}")


def check_trained(parallel: Parallel, model: Fields, trained: list[str]) -> None:
    """A schedule runs the backward pass of every part."""
    layers = model.num_hidden_layers
    size, last = layers_per_part(parallel, layers), {"model.norm", "lm_head"}
    last |= {"model.embed_tokens"} if model.tie_word_embeddings else set()
    busy = {int(name.split(".")[2]) // size for name in trained if name.startswith("model.layers.")}
    busy |= {0 for name in trained if name.startswith("model.embed")}
    busy |= {layers // size - 1 for name in trained if name.rpartition(".")[0] in last}
    if idle := sorted(set(range(layers // size)) - busy):
        raise InputError(
            f"freeze leaves nothing to train in the pipeline's part that begins with layer {idle[0] * size}. "
            "Set parallel.pipeline=1 parallel.layers_per_virtual_stage=null, with engine=fsdp2 if memory is short."
        )


def _problem(recipe: Recipe, model: Fields, processes: int) -> str | None:
    parallel, layers = recipe.parallel, model.num_hidden_layers
    tensor, pipeline = parallel.tensor, parallel.pipeline
    for key, size, features in (("tensor", tensor, _against_tensor), ("pipeline", pipeline, _against_pipeline)):
        if size > 1 and (found := [name for name, is_used in features(recipe, model).items() if is_used]):
            return f"parallel.{key} does not combine with {found[0]}"
    if parallel.is_used and not _takes_parallel(recipe):
        return f"parallel combines with the engines ddp and fsdp2, not with {recipe.engine}"
    if processes % (tensor * pipeline):
        return (
            f"parallel.tensor x parallel.pipeline ({tensor} x {pipeline}) does not divide the processes ({processes})"
        )
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if getattr(model, name) % tensor:
            return f"parallel.tensor ({tensor}) does not divide model.{name} ({getattr(model, name)})"
    if parallel.layers_per_virtual_stage and pipeline == 1:
        return "parallel.layers_per_virtual_stage needs a pipeline"
    if layers % (pipeline * (size := parallel.layers_per_virtual_stage or 1)):
        each = f" x layers_per_virtual_stage ({size})" * (size > 1)
        return f"parallel.pipeline ({pipeline}){each} does not divide the {layers} layers"
    replicas = parallel.replicas(processes)
    for batch in (stage.batch for stage in recipe.all_stages):
        micro = 1 if batch.micro == "auto" else batch.micro
        for rows in batch.sizes:
            if rows % (replicas * micro):
                return f"A batch of {rows} does not divide into micro-batches of {micro} on {replicas} replicas"
            if not takes(parallel, layers, count := rows // replicas // micro):
                return (
                    f"A batch of {rows} gives each pipeline {count} micro-batches, but its {pipeline} stages need "
                    f"at least {pipeline}, and when interleaved a multiple of it (lower batch.micro for more)"
                )
    return None


def _batch_fix(recipe: Recipe, processes: int) -> str:
    """One micro-batch for each process, or a multiple, fills any pipeline."""
    unit = processes * math.lcm(*(stage.batch.micro for stage in recipe.all_stages if stage.batch.micro != "auto"))
    if recipe.stages or recipe.batch.ramp:
        return f"make each batch a multiple of {unit}."
    return f"set batch.global={-(-recipe.batch.global_ // unit) * unit}."


def _takes_parallel(recipe: Recipe) -> bool:
    return recipe.engine == "auto" or ENGINES[recipe.engine].takes_parallel


def _against_pipeline(recipe: Recipe, model: Fields) -> dict[str, Any]:
    """These hand more than the hidden state from layer to layer."""
    return {
        "retrieval": recipe.retrieval,
        "value embeddings": model.value_tables,
        "model.embedding_shortcut": model.embedding_shortcut,
        "model.unet_shortcuts": model.unet_shortcuts,
    }


def _against_tensor(recipe: Recipe, model: Fields) -> dict[str, Any]:
    return {
        "retrieval": recipe.retrieval,
        "recurrent mixers": model.is_recurrent,
        "value embeddings": model.value_tables,
        **{kind.title: kind.code for kind in (OPTIMIZERS[stage.optimizer.name] for stage in recipe.all_stages)},
        "sampled_softmax": recipe.sampled_softmax,
        "fp8": recipe.fp8,
        "fp8_head": recipe.fp8_head,
    }


def _variants(recipe: Recipe, model: Fields, processes: int) -> Iterator[Recipe]:
    sharded = recipe if _takes_parallel(recipe) else replace(recipe, engine="fsdp2", offload="none")
    for tensor in _divisors(processes):
        for pipeline in _divisors(processes // tensor):
            for size in (None, *_divisors(model.num_hidden_layers)):
                parallel = Parallel(tensor, pipeline, size)
                yield replace(sharded if parallel.is_used else recipe, parallel=parallel)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _distance(asked: Recipe, other: Recipe, layers: int) -> tuple[float, int]:
    a, b = asked.parallel, other.parallel
    ratio = max(a.tensor / b.tensor, b.tensor / a.tensor) * max(a.pipeline / b.pipeline, b.pipeline / a.pipeline)
    return ratio, abs((a.layers_per_virtual_stage or 2 * layers) - (b.layers_per_virtual_stage or 2 * layers))
