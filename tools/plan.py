"""What a recipe will do and cost, without weights and, if need be, without its data."""

import logging
import math
import os
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any

import torch

from tokenmill import InputError
from tokenmill.common.logs import only_errors_from
from tokenmill.data.formats import is_at_hand
from tokenmill.data.planner import ENDLESS
from tokenmill.data.sources import Catalog
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer
from tokenmill.modeling.architecture import Architecture
from tokenmill.release.compatibility import obstacles
from tokenmill.release.load import field_of
from tokenmill.tools.layout_search import RunWork, fastest_layout, overrides_for, with_free_layout
from tokenmill.tools.step_cost import StepCost
from tokenmill.tools.suggestion import suggest
from tokenmill.train.checkpoint import search
from tokenmill.train.config.recipe import DataConfig, Recipe
from tokenmill.train.config.stages import needs_new_engine
from tokenmill.train.distributed import hardware
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.inputs.stage_data import all_specs, demand_of
from tokenmill.train.models import adapter_for, adapters_by_stage
from tokenmill.train.setup import disk
from tokenmill.train.setup.budgets import in_tokens
from tokenmill.train.setup.job import flops_by_stage, prepare_job
from tokenmill.train.setup.memory import Footprint
from tokenmill.train.setup.preamble import sources_of
from tokenmill.train.setup.resume import check_precision
from tokenmill.train.setup.settle import settle_runtime

log = logging.getLogger(__name__)

ASSUMED_GPU = hardware.known_device("H100")
USUAL_MFU = {"cuda": 0.4, "cpu": 0.7}  # of the bf16 peak; of the measured matmul throughput
SHAPE = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
WORTH_CHANGING = 1.02  # the estimates cannot tell a smaller speed-up

Batches = list[list[tuple[int, int]]]  # for each stage: batch sizes, and the steps taken with them


@dataclass(frozen=True)
class Outline:
    """As much of a job as can be known here."""

    footprint: Footprint
    batches: Batches
    sources: dict[str, dict[str, Any]]
    export_obstacles: dict[str, list[str]]
    flops_per_token: list[int]  # by stage

    @property
    def steps(self) -> list[int]:
        return [sum(count for _, count in stage) for stage in self.batches]


def plan(
    recipe: Recipe, devices: int | None = None, mfu: float | None = None, gpu: str | None = None
) -> dict[str, Any]:
    """`gpu` names a kind to plan for, in place of what is here."""
    device, devices = machine_for(recipe, devices, gpu)
    mfu = mfu or USUAL_MFU[device.kind]
    flops_per_second = peak_flops(recipe, device, devices) * mfu
    outline = _outline_or_advice(recipe, device, devices, flops_per_second)
    footprint = outline.footprint
    runtime = footprint.runtime

    steps = outline.steps
    tokens = _tokens_by_stage(recipe, outline.batches)
    flops = sum(count * cost for count, cost in zip(tokens, outline.flops_per_token, strict=True))
    hours = min(flops / flops_per_second / 3600, (recipe.budget.minutes or math.inf) / 60)
    length: dict[str, int | None] = {"steps": sum(steps), "tokens": sum(tokens), "flops": flops}
    if sum(steps) >= ENDLESS:  # only a deadline ends it
        length = dict.fromkeys(length)

    size = footprint.model.parameter_count - footprint.census.tables
    is_from_scratch = not (recipe.init_from or recipe.resume_from)
    last_step = StepCost(footprint, recipe.all_stages[-1], runtime.micro_batch_sizes[-1])
    suggestion = None
    if is_from_scratch and length["steps"]:
        suggestion = suggest(size, sum(tokens), flops)
    kept = _checkpoints_kept(recipe, sum(steps), hours)
    return {
        "parameters": footprint.model.parameter_count,
        "active_parameters": footprint.model.active_parameter_count,
        "size": size,
        "shape": {name: field_of(footprint.model.config, name) for name in SHAPE},
        **length,
        "suggestion": suggestion,
        "hours": hours,
        "days": hours / 24,
        "assumed_mfu": mfu,
        "device": device.name,
        "devices": devices,
        "seq_len": recipe.all_stages[0].data.seq_len,
        "engine": runtime.engine,
        "precision": runtime.precision,
        "compile": runtime.compiled,
        "micro_batch": runtime.micro_batch_sizes[0],
        "parallel": vars(recipe.parallel) | {"data": runtime.replicas},
        "layout": runtime.layout_words,
        "pipeline_bubble": last_step.bubble,
        "traffic_bytes": {kind: int(each.bytes) for kind, each in last_step.traffic().items()},
        "memory_bytes": footprint.peak(),
        "checkpoint_bytes": footprint.checkpoint,
        "checkpoints_kept": kept,
        "disk_bytes": kept and disk.bytes_for(kept, footprint.checkpoint),
        "proposal": _proposal(recipe, outline, device, devices, flops_per_second),
        "stages": [
            {
                "name": name,
                "steps": count if count < ENDLESS else None,
                "optimizer": stage.optimizer.name,
                "freeze": stage.freeze,
            }
            for name, stage, count in zip(recipe.stage_names, recipe.all_stages, steps, strict=True)
        ],
        "sources": outline.sources,
        "export_obstacles": outline.export_obstacles,
    }


def machine_for(recipe: Recipe, devices: int | None, gpu: str | None) -> tuple[Device, int]:
    fewest = recipe.parallel.fewest_processes
    if gpu:
        return hardware.known_device(gpu), devices or fewest
    device = hardware.find_device()
    devices = devices or max(fewest, torch.cuda.device_count())
    is_meant_for_gpus = recipe.requires.cuda or devices > torch.get_num_threads()
    if device.kind == "cpu" and is_meant_for_gpus:
        return ASSUMED_GPU, devices
    return device, devices


def peak_flops(recipe: Recipe, device: Device, devices: int) -> float:
    """Of all devices together, per second."""
    peak_tflops = recipe.log.peak_tflops or device.peak_tflops
    if peak_tflops:
        return peak_tflops * 1e12 * devices
    measured = hardware.measure_flops_per_second(torch.device(device.kind), seconds=0.4)
    # CPU processes share one machine.
    return measured * devices if device.kind == "cuda" else measured


def _checkpoints_kept(recipe: Recipe, steps: int, hours: float) -> int | None:
    """None if their number grows with the steps, and only a deadline ends the run."""
    grows_with_steps = recipe.checkpoint.keep is None or recipe.checkpoint.keep_every_steps
    if steps >= ENDLESS and grows_with_steps:
        return None
    at_boundaries = sum(starmap(needs_new_engine, pairwise(recipe.all_stages)))
    return disk.checkpoints_at_once(recipe.checkpoint, steps, hours) + at_boundaries


def _tokens_by_stage(recipe: Recipe, batches: Batches) -> list[int]:
    by_stage = zip(recipe.all_stages, batches, strict=True)
    return [
        stage.data.seq_len * sum(size * steps for size, steps in own) for stage, own in by_stage
    ]


def _proposal(
    recipe: Recipe, outline: Outline, device: Device, devices: int, flops_per_second: float
) -> dict[str, Any] | None:
    """The fastest layout, by estimate.

    None if the device's links are unknown. Its `overrides` are None if no layout fits.
    """
    links = hardware.links_of(device)
    if links is None:
        return None
    matmul_seconds = [
        stage.batch.global_ * stage.data.seq_len * flops / flops_per_second
        for stage, flops in zip(recipe.all_stages, outline.flops_per_token, strict=True)
    ]
    workload = RunWork(outline.steps, matmul_seconds, links)
    own = outline.footprint
    found = fastest_layout(own, workload, device, devices)
    if found is None:
        return {"overrides": None}
    own_fits = own.runtime.devices == devices and own.peak() <= device.memory
    speedup = workload.seconds(own) / workload.seconds(found) if own_fits else None
    is_worth_it = speedup is None or speedup > WORTH_CHANGING
    best = found if is_worth_it else own
    return {
        "overrides": overrides_for(recipe, found.recipe) if is_worth_it else [],
        "layout": best.runtime.layout_words,
        "engine": best.runtime.engine,
        "memory_bytes": best.peak(),
        "speedup": speedup if is_worth_it else 1.0,
    }


def _outline_or_advice(
    recipe: Recipe, device: Device, devices: int, flops_per_second: float
) -> Outline:
    """A recipe that does not divide over the devices is refused with a layout that does."""
    try:
        return _outline(recipe, device, devices)
    except InputError as error:
        if devices == 1 or hardware.links_of(device) is None:
            raise
        with only_errors_from("tokenmill"):
            alone = _outline(with_free_layout(recipe), device, 1)  # any other fault recurs here
        proposal = _proposal(recipe, alone, device, devices, flops_per_second)
        if not (proposal and proposal["overrides"]):
            raise
        overrides = " ".join(proposal["overrides"])
        raise InputError(
            f"{error}\nThe fastest layout that fits, by estimate: {overrides}"
        ) from error


def _outline(recipe: Recipe, device: Device, devices: int) -> Outline:
    origin = search.likely_origin(recipe)
    if recipe.precision == "auto" and origin and origin.precision:
        check_precision(origin.precision, recipe.precision, device)
        recipe = replace(recipe, precision=origin.precision)  # type: ignore[arg-type]
    for spec in all_specs(recipe):
        if not is_at_hand(spec.path):
            log.warning(
                f"{spec.path} is not at hand, so the data is not checked and the budget may yet "
                "be cut."
            )
            return _outline_without_data(recipe, device, devices)

    has_store = recipe.retrieval is None or os.path.exists(recipe.retrieval.store)
    if recipe.retrieval and not has_store:
        log.warning(
            f"There is no store at {recipe.retrieval.store} yet. Run `tokenmill retro build` "
            "before training."
        )
    catalog = Catalog(as_in_format_1=search.began_in_format_1(origin))
    job, _ = prepare_job(recipe, catalog, device, devices, opens_store=has_store)
    batches: Batches = [[] for _ in job.stages]
    for segment in job.order.segments:
        if segment.stage < len(batches):
            batches[segment.stage].append((segment.batch_size, segment.steps))
    in_the_way = obstacles(job.models[-1].saved_config, job.assets.tokenizer)
    sources = sources_of(job.stages, job.order)
    return Outline(job.footprint, batches, sources, in_the_way, job.flops_per_token)


def _outline_without_data(recipe: Recipe, device: Device, devices: int) -> Outline:
    tokenizer = _tokenizer_if_at_hand(recipe)
    if not (tokenizer or recipe.init_from or "vocab_size" in recipe.model):
        log.warning(
            f"A vocabulary of {Architecture.vocab_size:,} is assumed; model.vocab_size sets "
            "another."
        )
        recipe = replace(recipe, model=recipe.model | {"vocab_size": Architecture.vocab_size})
    model = adapter_for(recipe, tokenizer)
    batches = [demand_of(in_tokens(stage, model, ())).batches_left() for stage in recipe.all_stages]
    tokens = sum(_tokens_by_stage(recipe, batches))
    runtime = settle_runtime(recipe, model, device, devices=devices, tokens=tokens)

    unknown = dict.fromkeys(("tokens", "epochs", "target_share"))
    sources = {}
    for stage in recipe.all_stages:
        for name, weight in _weights_without_data(stage.data).items():
            sources[name] = unknown | {"weight": weight}
    models = adapters_by_stage(recipe, model)
    in_the_way = obstacles(models[-1].saved_config, tokenizer, is_known=tokenizer is not None)
    footprint = Footprint.of(recipe, runtime, model)
    return Outline(footprint, batches, sources, in_the_way, flops_by_stage(recipe, models))


def _weights_without_data(data: DataConfig) -> dict[str, float | None]:
    """Each source's share of the blend. None where that follows from the sources' sizes."""
    given = {spec.name or spec.shown_path: spec.weight for spec in data.train}
    goes_by_size = all(weight is None for weight in given.values() if weight != 0)
    if goes_by_size and len(given) > 1 and not data.weights:
        return given
    weights = data.weights or {
        name: 1.0 if weight is None else weight for name, weight in given.items()
    }
    total = sum(weights.values())
    return {name: weight / total if total else None for name, weight in weights.items()}


def _tokenizer_if_at_hand(recipe: Recipe) -> Tokenizer | None:
    if recipe.tokenizer is None:
        return None
    try:
        return load_tokenizer(recipe.tokenizer)
    except InputError:
        named = recipe.tokenizer
        where = named.get("vocab") if isinstance(named, dict) else named
        log.warning(f"The tokenizer {where} is not at hand.")
        return None
