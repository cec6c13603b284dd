"""Checking every trial before the first starts, and adding up the cost."""

import logging
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

from tokenmill import InputError
from tokenmill.common.display import counted, duration, in_bytes
from tokenmill.data.planner import ENDLESS
from tokenmill.data.sources import Catalog
from tokenmill.tools.plan import USUAL_MFU, machine_for, peak_flops
from tokenmill.tools.sweep.grid import BESIDE_THE_POINT, Grid, Point, Trial, digest_without
from tokenmill.train.setup import disk
from tokenmill.train.setup.job import Job, prepare_job

log = logging.getLogger(__name__)


def checked_trials(grid: Grid, devices: int | None) -> list[Trial]:
    """In an order in which each comes after those that it may branch off."""
    catalog = Catalog()
    jobs = [_job_of(point, catalog, devices) for point in grid.points]
    _require_one_validation(grid.points, jobs)

    families = defaultdict(list)  # of trials that differ only in their budget
    by_length = sorted(zip(grid.points, jobs, strict=True), key=lambda pair: pair[1].order.steps)
    for point, job in by_length:
        family = digest_without(
            point.recipe, (*BESIDE_THE_POINT, "budget."), but=_beside_budget(point)
        )
        families[family].append((point, job))

    trials = []
    costs = []
    for members in families.values():
        shorter: tuple[Trial, ...] = ()
        for point, job in members:
            is_endless = job.order.steps >= ENDLESS or job.recipe.budget.minutes
            trial = Trial(
                point=point,
                parameters=job.model.parameter_count,
                tokens=None if is_endless else job.order.tokens_after(job.order.steps),
                shared_steps=_steps_before_cooldown(job, has_company=len(members) > 1),
            )
            if trial.shared_steps:
                trial = replace(trial, shorter=shorter)
                shorter = (*shorter, trial)
            trials.append(trial)
            costs.append((trial, job))
    log.info(_describe_cost(costs))
    return trials


def _job_of(point: Point, catalog: Catalog, devices: int | None) -> Job:
    recipe = point.recipe
    device, devices = machine_for(recipe, devices or recipe.parallel.fewest_processes, gpu=None)
    try:
        return prepare_job(recipe, catalog, device, devices)[0]
    except InputError as error:
        raise InputError(f"In the trial {point.name}: {error}") from error


def _beside_budget(point: Point) -> list[str]:
    return [key for key in point.overrides if not key.startswith("budget")]


def _require_one_validation(points: list[Point], jobs: list[Job]) -> None:
    def scored(job: Job) -> object:
        recipe = job.recipe
        sources = [(source.key, source.weight) for source in job.stages[-1].valid]
        is_spread = recipe.data.shuffle != "none"
        return sources, is_spread, recipe.validation.tokens, recipe.validation.span

    for point, job in zip(points, jobs, strict=True):
        if not job.stages[-1].valid:
            raise InputError(
                f"The trial {point.name} has no validation data to be ranked by. "
                "Set data.valid or data.split, or pack with --valid-fraction."
            )
        if scored(job) != scored(jobs[0]):
            raise InputError(
                f"{points[0].name} and {point.name} would be scored on different tokens. Name one "
                "data.valid for all, and do not vary `validation`, or data.shuffle to none."
            )


def _steps_before_cooldown(job: Job, has_company: bool) -> int:
    """How many steps a longer budget would take in the very same way, or 0 if that is unsure."""
    recipe = job.recipe
    schedule = recipe.schedule
    has_one_horizon = not (recipe.stages or schedule.decay_steps or schedule.restart_after_step)
    if schedule.name != "wsd" or not has_one_horizon or recipe.budget.minutes or recipe.resume_from:
        return 0
    if schedule.warmup_steps is None:
        if has_company:
            log.warning(
                "The default warm-up grows with the budget, so each budget trains from the start. "
                "With schedule.warmup_steps set, they share their steps up to the cooldown."
            )
        return 0
    order = job.order
    horizon = order.tokens_after(order.steps)
    warm_ups = (schedule.warmup_steps, schedule.momentum_warmup_steps, schedule.window_warmup_steps)
    if max(warm_ups) * recipe.batch.global_ * recipe.data.seq_len > horizon:  # it would be cut
        return 0
    steps = range(1, order.steps)
    return bisect_right(steps, horizon * (1 - schedule.cooldown), key=order.tokens_after)


def _describe_cost(costs: list[tuple[Trial, Job]]) -> str:
    left = [(trial, job) for trial, job in costs if not trial.is_done]
    words = counted(len(costs), "trial")
    if len(left) < len(costs):
        words += f", of which {len(costs) - len(left):,} are done"
    if not left:
        return f"{words}."

    first = left[0][1]
    speed = peak_flops(first.recipe, first.device, 1) * USUAL_MFU[first.device.kind]
    flops = spared = disk_bytes = 0.0
    for trial, job in left:
        disk_bytes += disk.bytes_for(1 + bool(trial.shared_steps), job.footprint.checkpoint)
        whole = job.description.flops_after(job.order.steps)
        if job.recipe.budget.minutes:
            whole = min(whole, int(60 * job.recipe.budget.minutes * speed * job.runtime.devices))
        shared = job.description.flops_after(trial.shorter[-1].shared_steps) if trial.shorter else 0
        flops += whole - shared
        spared += shared
    words += f". To train: {flops:.2e} FLOPs"
    if spared:
        words += f" (branching saves {spared / (flops + spared):.0%})"
    return (
        f"{words}, and at least {in_bytes(disk_bytes)} of disk. Estimated compute, without "
        f"start-up: {duration(flops / speed)} on one {first.device.name}."
    )
