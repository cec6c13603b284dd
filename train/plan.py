"""What a recipe will do and cost, without weights and, if need be, without its data."""

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from tokenmill import InputError
from tokenmill.data.files import HUB
from tokenmill.data.formats import is_at_hand
from tokenmill.data.planner import ENDLESS
from tokenmill.data.sources import Catalog
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer
from tokenmill.modeling.architecture import Architecture
from tokenmill.release.compatibility import obstacles
from tokenmill.train import hardware
from tokenmill.train.feed import all_specs, demand_of
from tokenmill.train.hardware import GIB, Device
from tokenmill.train.job import Job, prepare_job
from tokenmill.train.model_setup import empty_model, resolve_config
from tokenmill.train.optimizer import describe_groups
from tokenmill.train.recipe import Recipe
from tokenmill.train.runtime import Runtime, resolve_runtime

log = logging.getLogger(__name__)

ASSUMED_GPU = Device("cuda", "NVIDIA H100 (assumed)", 79 * GIB, True, (9, 0))
USUAL_MFU = {"cuda": 0.4, "cpu": 0.7}  # of the bf16 peak; of the measured fp32 rate

Batches = list[list[tuple[int, int]]]  # for each stage: rows, and the steps taken with them


def plan(recipe: Recipe, devices: int | None = None, mfu: float | None = None) -> dict[str, Any]:
    device = hardware.find_device()
    if device.kind == "cpu" and (recipe.requires.cuda or (devices or 1) > torch.get_num_threads()):
        device = ASSUMED_GPU
    devices = devices or max(1, torch.cuda.device_count())
    if absent := [spec.path for spec in all_specs(recipe) if spec.path.startswith(HUB) or not is_at_hand(spec.path)]:
        log.warning(f"{absent[0]} is not at hand, so the data is not checked and the budget may yet be cut.")
        tokenizer = _tokenizer_if_at_hand(recipe)
        runtime, batches, sources = _without_data(recipe, tokenizer, device, devices)
    else:
        job = prepare_job(recipe, Catalog(), device, devices)
        runtime, sources, tokenizer = job.runtime, sources_of(job), job.tokenizer
        segments = job.order.segments
        batches = [[(s.rows, s.steps) for s in segments if s.stage == stage] for stage in range(len(job.stages))]

    model, stages = empty_model(runtime.config), recipe.all_stages
    steps, tokens = [sum(count for _, count in each) for each in batches], _tokens_by_stage(recipe, batches)
    flops = sum(n * model.flops_per_token(stage.data.seq_len) for n, stage in zip(tokens, stages, strict=True))
    peak = recipe.log.peak_tflops or device.peak_tflops
    rate = peak * 1e12 * devices if peak else hardware.matmul_flops(torch.device(device.kind), 0.4)
    rate *= devices if not peak and device.kind == "cuda" else 1  # CPU processes share one machine
    mfu = mfu or USUAL_MFU[device.kind]
    bounded = sum(steps) < ENDLESS
    return {
        "parameters": runtime.parameters,
        "steps": sum(steps) if bounded else None,
        "tokens": sum(tokens) if bounded else None,
        "flops": flops if bounded else None,
        "hours": min(flops / (rate * mfu) / 3600, (recipe.budget.minutes or math.inf) / 60),
        "assumed_mfu": mfu,
        "device": device.name,
        "devices": devices,
        "engine": runtime.engine,
        "precision": runtime.precision,
        "micro_batch": runtime.micro_rows[0],
        "memory_bytes": runtime.peak_memory(recipe),
        "checkpoint_bytes": runtime.checkpoint_bytes,
        "sources": sources,
        "export_obstacles": obstacles(runtime.config, tokenizer, is_known=not absent or tokenizer is not None),
    }


def _tokens_by_stage(recipe: Recipe, batches: Batches) -> list[int]:
    by_stage = zip(recipe.all_stages, batches, strict=True)
    return [stage.data.seq_len * sum(rows * steps for rows, steps in each) for stage, each in by_stage]


def _tokenizer_if_at_hand(recipe: Recipe) -> Tokenizer | None:
    try:
        return load_tokenizer(recipe.tokenizer) if recipe.tokenizer else None
    except InputError:
        log.warning(f"The tokenizer {recipe.tokenizer} is not at hand.")
        return None


def _without_data(
    recipe: Recipe, tokenizer: Tokenizer | None, device: Device, devices: int
) -> tuple[Runtime, Batches, dict[str, Any]]:
    if not (tokenizer or recipe.init_from or "vocab_size" in recipe.model):
        log.warning(f"A vocabulary of {Architecture.vocab_size:,} is assumed; model.vocab_size sets another.")
        recipe = replace(recipe, model=recipe.model | {"vocab_size": Architecture.vocab_size})
    config = resolve_config(recipe, tokenizer, recipe.init_from)
    batches, sources = [demand_of(stage, {}, {}).batches_left() for stage in recipe.all_stages], {}
    for stage in recipe.all_stages:
        weights = [1.0 if spec.weight is None else spec.weight for spec in stage.data.train]
        for spec, weight in zip(stage.data.train, weights, strict=True):
            sources[spec.name or spec.path] = {"tokens": None, "weight": weight / sum(weights), "epochs": None}
    return resolve_runtime(recipe, config, sum(_tokens_by_stage(recipe, batches)), device, devices), batches, sources


def sources_of(job: Job) -> dict[str, dict[str, Any]]:
    """Each source's tokens, its weight in the last stage that has it, and its epochs by the end of the budget."""
    read, order = job.tokens_by_source(job.order.steps), job.order
    return {
        source.name: {
            "tokens": len(source.stream),
            "weight": source.weight,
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
        for name, source in sources.items()
    ]


def describe_job(job: Job) -> list[str]:
    """What `train` says before its first step."""
    runtime, order, minutes = job.runtime, job.order, job.recipe.budget.minutes
    limits = [f"{order.steps:,} steps, {order.tokens_after(order.steps):,} tokens"] if order.steps < ENDLESS else []
    lines = [
        f"Model: {runtime.parameters:,} parameters, {runtime.number_formats}, {runtime.attention} attention, "
        f"{'compiled' if runtime.compiled else 'eager'}; {runtime.engine} on {runtime.devices} "
        f"process{'es' * (runtime.devices > 1)}",
        "Budget: " + ", or ".join(limits + ([f"{minutes:g} minutes"] if minutes else [])),
    ]
    for data, micro in zip(job.stages, runtime.micro_rows, strict=True):
        rows, passes = data.stage.batch.global_, data.stage.batch.global_ // runtime.devices // micro
        lines.append(f"Batch: {rows} rows of {data.rows.seq_len:,} tokens, as {passes} x {micro} per process")
        if ramp := data.stage.batch.ramp:
            lines[-1] += f", after growing from {ramp.start} rows over {ramp.tokens:,} tokens"
    if negatives := job.recipe.sampled_softmax:
        lines.append(f"Loss: estimated from each micro-batch's ids and {negatives:,} others; validation scores all ids")
    lines += ["Optimizer:", *describe_groups(empty_model(runtime.config), job.recipe.optimizer)]
    lines += ["Sources:", *describe_sources(sources_of(job))]
    if not all(stage.valid for stage in job.stages):
        lines.append("There is no validation data; data.valid or data.split would give a validation loss.")
    if minutes and job.recipe.evaluation:
        lines.append("The evaluation of final/ comes on top of the minutes.")
    if minutes and (spent := job.state.seconds / 60):
        lines.append(f"Earlier launches have used {spent:.1f} of the minutes; a larger budget.minutes gives them back.")
    if job.origin:
        lines.append(f"Resuming at step {job.state.step:,} from {job.origin.path}")
    return lines
