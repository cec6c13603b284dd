"""What `train` says before its first step."""

from collections.abc import Iterator
from typing import Any

from tokenmill.common.display import counted, duration
from tokenmill.common.yaml_files import flatten
from tokenmill.data.chat.rows import ConversationRows
from tokenmill.data.order import Order
from tokenmill.data.planner import ENDLESS
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.config.recipe import Stage
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.config.stages import needs_new_engine, restarts_optimizer, restarts_schedule
from tokenmill.train.inputs.longer_context import describe_extensions
from tokenmill.train.inputs.stage_data import StageData
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.optim.groups import describe_groups
from tokenmill.train.setup.job import Job


def describe_job(job: Job, state: RunState) -> Iterator[str]:
    recipe = job.recipe
    runtime = job.runtime
    yield (
        f"Model: {job.model.parameter_count:,} parameters, {runtime.number_formats}, "
        f"{runtime.attention} attention, {'compiled' if runtime.compiled else 'eager'}; "
        f"{runtime.engine} on {counted(runtime.devices, 'process')}"
    )
    if runtime.parallel.is_used:
        yield from _describe_layout(runtime, job.model.layers)
    yield from job.model.describe(runtime)
    if job.model.growth:
        yield job.model.growth.describe()
    yield _describe_budget(job.order, recipe.budget.minutes)

    for number, stage in enumerate(recipe.all_stages):
        before = recipe.all_stages[number - 1] if number else None
        micro = runtime.micro_batch_sizes[number]
        lines = _describe_stage(stage, before, micro, runtime, job.model)
        if recipe.stages:
            steps = sum(segment.steps for segment in job.order.segments if segment.stage == number)
            yield _stage_title(recipe.stage_names[number], steps, stage, before)
            lines = (f"  {line}" for line in lines)
        yield from lines
    yield from describe_extensions(job.stages, job.order, state.step)

    if recipe.sampled_softmax:
        others = recipe.sampled_softmax
        yield (
            f"Loss: estimated from each micro-batch's ids and {others:,} others; "
            "validation scores all ids"
        )
    if recipe.retrieval:
        retrieval = recipe.retrieval
        amount = f"{retrieval.neighbors} neighbours for each {retrieval.chunk_length} tokens"
        yield f"Retrieval: {amount}, from {retrieval.store}"
    yield "Sources, with their last weights:" if recipe.stages else "Sources:"
    yield from describe_sources(sources_of(job.stages, job.order))
    if any(source.stream.is_masked for stage in job.stages for source in stage.train):
        yield (
            "The budget, the weights and the epochs count all tokens. "
            "The loss is the mean over the targets."
        )
    if not any(stage.valid for stage in job.stages):
        yield "There is no validation data; data.valid or data.split would give a validation loss."
    if recipe.budget.minutes and recipe.evaluation:
        yield "The evaluation of final/ comes on top of the minutes."
    if recipe.budget.minutes and state.seconds:
        yield (
            f"Earlier launches have used {duration(state.seconds)} of the budget; "
            "a larger budget.minutes gives that back."
        )
    if job.origin:
        yield f"Resuming at step {state.step:,} from {job.origin.path}"


def _describe_layout(runtime: Runtime, layers: int) -> Iterator[str]:
    yield f"Layout: {runtime.layout_words}"
    if runtime.parallel.pipeline == 1:
        return
    for stage in range(runtime.parallel.pipeline):
        held = runtime.pipeline.layers_of(stage)
        blocks = [str(layer) for layer in held if layer < layers]
        head = ["the head"] if layers in held else []
        count = counted(len(blocks), "layer")
        yield f"  pipeline stage {stage} holds {count}: {', '.join(blocks + head)}"


def _describe_budget(order: Order, minutes: float | None) -> str:
    limits = []
    if order.steps < ENDLESS:
        limits.append(f"{order.steps:,} steps, {order.tokens_after(order.steps):,} tokens")
    if minutes:
        limits.append(duration(60 * minutes))
    return "Budget: " + ", or ".join(limits)


def _stage_title(name: str, steps: int, stage: Stage, before: Stage | None) -> str:
    length = f"{steps:,} steps" if steps < ENDLESS else "to the deadline"
    title = f"Stage {name}: {length}"
    if before is None:
        return title
    for part, restarts in (("optimizer", restarts_optimizer), ("schedule", restarts_schedule)):
        title += f"; the {part} {'restarts' if restarts(before, stage) else 'continues'}"
    return title


def _describe_stage(
    stage: Stage, before: Stage | None, micro: int, runtime: Runtime, model: ModelAdapter
) -> Iterator[str]:
    batch = stage.batch
    passes = batch.global_ // runtime.replicas // micro
    holder = "replica" if runtime.parallel.is_used else "process"
    sequences = counted(batch.global_, "sequence")
    line = (
        f"Batch: {sequences} of {stage.data.seq_len:,} tokens, as {passes} x {micro} per {holder}"
    )
    if batch.ramp:
        line += f", after growing from {batch.ramp.start} over {batch.ramp.tokens:,} tokens"
    yield line

    if stage.model:
        yield "Model: " + ", ".join(f"{key}={value}" for key, value in flatten(stage.model).items())

    trained = model.trained_names(stage.freeze)
    if stage.freeze:
        frozen = model.parameter_count - sum(model.shapes[name].numel() for name in trained)
        yield f"Frozen: {', '.join(stage.freeze)} ({frozen:,} parameters)"
    if before is None or needs_new_engine(before, stage):
        yield "Optimizer:"
        yield from describe_groups(model, stage.optimizer, trained)


def sources_of(stages: list[StageData], order: Order) -> dict[str, dict[str, Any]]:
    """Each source's tokens, its weight in the last stage that has it, and its epochs by the end."""
    read = order.tokens_by_source(order.steps)
    sources = {}
    for source in (source for stage in stages for source in stage.train):
        epochs = read.get(source.key, 0) / order.epoch_tokens(source.key)
        sources[source.name] = {
            "tokens": len(source.stream),
            "weight": source.weight,
            "target_share": source.stream.target_share,
            "epochs": epochs if order.steps < ENDLESS else None,
        }
        if isinstance(source.stream, ConversationRows):
            rows = source.stream
            sources[source.name] |= {
                "conversations": rows.kept,
                "too_long": rows.too_long,
                "padding_share": rows.padding_share,
            }
    return sources


def describe_sources(sources: dict[str, dict[str, Any]]) -> Iterator[str]:
    width = max(map(len, sources))
    for name, source in sources.items():
        weight = "by size" if source["weight"] is None else f"{source['weight']:.3f}"
        line = f"  {name:<{width}}  weight {weight}"
        if source["tokens"] is not None:
            line += f"  {source['tokens']:>17,} tokens"
        if source["epochs"] is not None:
            line += f"  {source['epochs']:.2f} epochs"
        if source["target_share"] not in (None, 1):
            line += f"  {source['target_share']:.0%} targets"
        if "conversations" in source:
            line += f"  {source['conversations']:,} conversations"
            line += f"  {source['padding_share']:.1%} padding"
        yield line
