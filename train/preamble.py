"""What `train` says before its first step."""

from typing import Any

from tokenmill.data.planner import ENDLESS
from tokenmill.modeling import fla_kernels
from tokenmill.modeling.architecture import RECURRENT
from tokenmill.train import layout
from tokenmill.train.freezing import trained_names
from tokenmill.train.job import Job
from tokenmill.train.model_setup import empty_model
from tokenmill.train.optimizer import describe_groups
from tokenmill.train.runtime import Runtime
from tokenmill.train.stages import needs_new_engine, restarts_optimizer, restarts_schedule


def describe_job(job: Job) -> list[str]:
    runtime, order, minutes = job.runtime, job.order, job.recipe.budget.minutes
    limits = [f"{order.steps:,} steps, {order.tokens_after(order.steps):,} tokens"] if order.steps < ENDLESS else []
    lines = [
        f"Model: {runtime.parameters:,} parameters, {runtime.number_formats}, {runtime.attention} attention, "
        f"{'compiled' if runtime.compiled else 'eager'}; {runtime.engine} on {runtime.devices} "
        f"process{'es' * (runtime.devices > 1)}",
        *([_describe_layout(runtime)] if runtime.parallel.is_used else []),
        *([f"Recurrent mixers: {_recurrent_path(runtime)}"] if runtime.config.is_recurrent else []),
        "Budget: " + ", or ".join(limits + ([f"{minutes:g} minute{'s' * (minutes != 1)}"] if minutes else [])),
        *(line for number in range(len(job.stages)) for line in _describe_stage(job, number)),
    ]
    if negatives := job.recipe.sampled_softmax:
        lines.append(f"Loss: estimated from each micro-batch's ids and {negatives:,} others; validation scores all ids")
    if retrieval := job.recipe.retrieval:
        lines.append(
            f"Retrieval: {retrieval.neighbors} neighbours for each {retrieval.chunk_length} tokens, in layers "
            f"{', '.join(map(str, runtime.config.retrieval_layers or ()))}, from {retrieval.store}"
        )
    lines += ["Sources:", *describe_sources(sources_of(job))]
    if any(source.stream.is_masked for stage in job.stages for source in stage.train):
        lines.append("The budget, the weights and the epochs count all tokens. The loss is the mean over the targets.")
    if not any(stage.valid for stage in job.stages):
        lines.append("There is no validation data; data.valid or data.split would give a validation loss.")
    if minutes and job.recipe.evaluation:
        lines.append("The evaluation of final/ comes on top of the minutes.")
    if minutes and (spent := job.state.seconds / 60):
        lines.append(f"Earlier launches have used {spent:.1f} of the minutes; a larger budget.minutes gives them back.")
    if job.origin:
        lines.append(f"Resuming at step {job.state.step:,} from {job.origin.path}")
    return lines


def _describe_layout(runtime: Runtime) -> str:
    parallel, layers = runtime.parallel, runtime.config.num_hidden_layers
    line = f"Layout: tensor {parallel.tensor} x pipeline {parallel.pipeline} x data {runtime.replicas}"
    for stage in range(parallel.pipeline) if parallel.pipeline > 1 else ():
        held = [str(layer) for part in layout.parts_of(parallel, layers, stage).values() for layer in part]
        line += f"\n  pipeline stage {stage} holds {len(held)} layers: {', '.join(held)}"
    return line


def _recurrent_path(runtime: Runtime) -> str:
    config = runtime.config
    if runtime.device == "cpu":
        return "chunkwise PyTorch"
    if others := (set(config.mixers) & set(RECURRENT)) - fla_kernels.KERNELS.keys():
        return f"chunkwise PyTorch for {', '.join(others)}, which is slow on a GPU. No kernel of fla-core is named."
    if (config.linear_key_head_dim or 0) > fla_kernels.LONGEST_KEY:
        return f"chunkwise PyTorch, which is slow on a GPU. fla-core takes keys of up to {fla_kernels.LONGEST_KEY}."
    if not fla_kernels.fla_runs_on(runtime.device, config.linear_key_head_dim or 0):
        return "chunkwise PyTorch, which is slow on a GPU. For fla-core's kernels: pip install 'tokenmill[fla]'"
    if not (width := config.linear_conv_kernel_dim):
        return "fla-core"
    return f"fla-core, with {'causal-conv1d' if fla_kernels.has_cuda_convolution(width) else 'its own convolution'}"


def _describe_stage(job: Job, number: int) -> list[str]:
    stage, before = job.stages[number].stage, job.stages[number - 1].stage if number else None
    rows, micro, model = stage.batch.global_, job.runtime.micro_rows[number], empty_model(job.runtime.config)
    holder = "replica" if job.recipe.parallel.is_used else "process"
    each = f"{rows // job.runtime.replicas // micro} x {micro} per {holder}"
    lines = [f"Batch: {rows} rows of {stage.data.seq_len:,} tokens, as {each}"]
    if ramp := stage.batch.ramp:
        lines[0] += f", after growing from {ramp.start} rows over {ramp.tokens:,} tokens"
    trained = trained_names(model, stage.freeze)
    if stage.freeze:
        frozen = job.runtime.parameters - sum(model.get_parameter(name).numel() for name in trained)
        lines.append(f"Frozen: {', '.join(stage.freeze)} ({frozen:,} parameters)")
    if before is None or needs_new_engine(before, stage):
        lines += ["Optimizer:", *describe_groups(model, stage.optimizer, trained)]
    if not job.recipe.stages:
        return lines
    steps = sum(segment.steps for segment in job.order.segments if segment.stage == number)
    title = f"Stage {job.recipe.stage_names[number]}: {f'{steps:,} steps' if steps < ENDLESS else 'to the deadline'}"
    for part, restarts in (("optimizer", restarts_optimizer), ("schedule", restarts_schedule)) if before else ():
        title += f"; the {part} {'starts afresh' if before and restarts(before, stage) else 'goes on'}"
    return [title, *(f"  {line}" for line in lines)]


def sources_of(job: Job) -> dict[str, dict[str, Any]]:
    """Each source's tokens, its weight in the last stage that has it, and its epochs by the end of the budget."""
    read, order = job.tokens_by_source(job.order.steps), job.order
    return {
        source.name: {
            "tokens": len(source.stream),
            "weight": source.weight,
            "target_share": source.stream.target_share,
            "epochs": read.get(source.key, 0) / order.epoch_tokens(source.key) if order.steps < ENDLESS else None,
        }
        for stage in job.stages
        for source in stage.train
    }


def describe_sources(sources: dict[str, dict[str, Any]]) -> list[str]:
    width = max(map(len, sources))
    return [
        f"  {name:<{width}}  weight {source['weight']:.3f}"
        + ("" if source["tokens"] is None else f"  {source['tokens']:>17,} tokens")
        + ("" if source["epochs"] is None else f"  {source['epochs']:.2f} epochs")
        + ("" if source["target_share"] in (None, 1) else f"  {source['target_share']:.0%} targets")
        for name, source in sources.items()
    ]
