"""What a recipe will do and cost, without weights and, if need be, without its data."""

import logging
import math
import os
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
from tokenmill.train import hardware, layout, resume
from tokenmill.train.hardware import Device
from tokenmill.train.job import prepare_job
from tokenmill.train.model_setup import flops_by_stage, resolve_config
from tokenmill.train.preamble import sources_of
from tokenmill.train.recipe import Recipe
from tokenmill.train.retro import with_neighbors
from tokenmill.train.runtime import Runtime, resolve_runtime
from tokenmill.train.stage_data import all_specs, demand_of

log = logging.getLogger(__name__)

ASSUMED_GPU = hardware.known_device("H100")
USUAL_MFU = {"cuda": 0.4, "cpu": 0.7}  # of the bf16 peak; of the measured fp32 rate

Batches = list[list[tuple[int, int]]]  # for each stage: rows, and the steps taken with them


def plan(
    recipe: Recipe, devices: int | None = None, mfu: float | None = None, gpu: str | None = None
) -> dict[str, Any]:
    """`gpu` names a kind to plan for, in place of what is here."""
    device = hardware.known_device(gpu) if gpu else hardware.find_device()
    devices = devices or max(recipe.parallel.tensor * recipe.parallel.pipeline, 0 if gpu else torch.cuda.device_count())
    if device.kind == "cpu" and (recipe.requires.cuda or devices > torch.get_num_threads()):
        device = ASSUMED_GPU
    origin = resume.likely_origin(recipe)
    if recipe.precision == "auto" and origin and (trained_in := origin.precision):
        resume.check_precision(trained_in, recipe.precision, device)
        recipe = replace(recipe, precision=trained_in)  # type: ignore[arg-type]
    if absent := [spec.path for spec in all_specs(recipe) if spec.path.startswith(HUB) or not is_at_hand(spec.path)]:
        log.warning(f"{absent[0]} is not at hand, so the data is not checked and the budget may yet be cut.")
        tokenizer = _tokenizer_if_at_hand(recipe)
        runtime, batches, sources = _without_data(recipe, tokenizer, device, devices)
    else:
        job = prepare_job(recipe, Catalog(as_in_format_1=resume.began_in_format_1(origin)), device, devices)
        runtime, sources, tokenizer = job.runtime, sources_of(job), job.tokenizer
        if recipe.retrieval and not os.path.exists(recipe.retrieval.store):
            log.warning(
                f"There is no store at {recipe.retrieval.store} yet. Run `tokenmill retro build` before training."
            )
        else:
            with_neighbors(recipe, job.stages, tokenizer)
        segments = job.order.segments
        batches = [[(s.rows, s.steps) for s in segments if s.stage == stage] for stage in range(len(job.stages))]

    steps, tokens = [sum(count for _, count in each) for each in batches], _tokens_by_stage(recipe, batches)
    flops = sum(n * each for n, each in zip(tokens, flops_by_stage(recipe, runtime.config), strict=True))
    peak = recipe.log.peak_tflops or device.peak_tflops
    rate = peak * 1e12 * devices if peak else hardware.matmul_flops(torch.device(device.kind), 0.4)
    rate *= devices if not peak and device.kind == "cuda" else 1  # CPU processes share one machine
    mfu = mfu or USUAL_MFU[device.kind]
    bounded = sum(steps) < ENDLESS
    hours = min(flops / (rate * mfu) / 3600, (recipe.budget.minutes or math.inf) / 60)
    last, micro = recipe.all_stages[-1], runtime.micro_rows[-1]
    passes = runtime.round_size(last.batch.global_ // runtime.replicas // micro, micro, last.data.seq_len)
    return {
        "parameters": runtime.parameters,
        "steps": sum(steps) if bounded else None,
        "tokens": sum(tokens) if bounded else None,
        "flops": flops if bounded else None,
        "hours": hours,
        "days": hours / 24,
        "assumed_mfu": mfu,
        "device": device.name,
        "devices": devices,
        "engine": runtime.engine,
        "precision": runtime.precision,
        "compile": runtime.compiled,
        "micro_batch": runtime.micro_rows[0],
        "parallel": vars(recipe.parallel) | {"data": runtime.replicas},
        "pipeline_bubble": layout.bubble(recipe.parallel, runtime.config.num_hidden_layers, passes),
        "traffic_bytes": runtime.traffic(last.batch.global_, micro, last.data.seq_len),
        "memory_bytes": runtime.peak_memory(recipe),
        "checkpoint_bytes": runtime.checkpoint_bytes,
        "stages": [
            {
                "name": name,
                "steps": count if count < ENDLESS else None,
                "optimizer": stage.optimizer.name,
                "freeze": stage.freeze,
            }
            for name, stage, count in zip(recipe.stage_names, recipe.all_stages, steps, strict=True)
        ],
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
        where = recipe.tokenizer.get("vocab") if isinstance(recipe.tokenizer, dict) else recipe.tokenizer
        log.warning(f"The tokenizer {where} is not at hand.")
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
            sources[spec.name or spec.path] = {
                "tokens": None,
                "weight": weight / sum(weights),
                "epochs": None,
                "target_share": None,
            }
    return resolve_runtime(recipe, config, sum(_tokens_by_stage(recipe, batches)), device, devices), batches, sources
