"""One launch of a run, with the checks before its training and the word on how it ended."""

import logging
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from tokenmill import InputError, RunFailed, __version__
from tokenmill.data.sources import Catalog
from tokenmill.release.locate import RECIPE
from tokenmill.release.scores import set_aside_after
from tokenmill.train import evaluations, hardware, resume
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job, prepare_job
from tokenmill.train.kernels import kernel_settings
from tokenmill.train.logs import Messages
from tokenmill.train.loop import Launch
from tokenmill.train.metrics import Recorder, progress_of
from tokenmill.train.mirror import Mirror
from tokenmill.train.preamble import describe_job
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import save_recipe, with_remembered
from tokenmill.train.retro import note_store, with_neighbors
from tokenmill.train.run_folder import LOG, RunFolder
from tokenmill.train.runtime import MEMORY_FIXES
from tokenmill.train.saver import warn_if_disk_is_short
from tokenmill.train.session import Session
from tokenmill.train.stage_data import scan_all
from tokenmill.train.trackers import check_trackers
from tokenmill.train.watch import Watch
from tokenmill.train.world import World

log = logging.getLogger(__name__)


def launch(recipe: Recipe, folder: RunFolder, messages: Messages, interrupts: Interrupts, began: float) -> str:
    """Returns "finished" or "paused". `began` is the launch's start on the monotonic clock."""
    device = hardware.find_device()
    log.info(
        f"tokenmill {__version__}, torch {torch.__version__}, transformers {transformers.__version__}, on {device}"
    )
    hardware.check_requirements(recipe.requires, device)
    check_trackers(recipe.log.trackers)
    if device.kind == "cpu":
        hardware.keep_freed_memory()
    world = World(device, recipe.guard.timeout_minutes)
    device = replace(device, has_bf16=all(world.gather(device.has_bf16)))  # unlike nodes must choose one precision
    mirror = Mirror(recipe, folder) if recipe.checkpoint.mirror else None

    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        _require_shared_folder(folder, world)
        job = _prepare(recipe, folder, device, world, mirror)
        progress = world.on_main(folder.progress) or {}
        if not job.steps_left and progress.get("status") == "finished" and folder.final.exists():
            log.info(f"This run is finished, and the recipe leaves nothing more to train: {folder.final}")
            return "finished"
        if job.steps_left and job.state.step >= job.last_chosen_step:
            log.info(
                f"Stage {recipe.only_stage} is done. Choose the next with only_stage, or all with only_stage=null."
            )
            return "paused"
        job.state.seconds = max(job.state.seconds, progress.get("seconds", 0.0))  # minutes lost to a kill count too
        for line in describe_job(job):
            log.info(line)
        recorder = None
        watch = stack.enter_context(closing(Watch(world, recipe.guard.timeout_minutes * 60 / 2)))
        try:
            stack.enter_context(kernel_settings(job.runtime))
            session = Session(job, world, mirror)
            world.on_main(lambda: _open_folder(job))
            messages.file = folder.path / LOG
            messages.share(world.gather)
            recorder = stack.enter_context(closing(Recorder(job, world.is_main)))
            if mirror and world.is_main:
                mirror.catch_up(job.state.run_id, job.retention)
                stack.callback(mirror.wait)
            status = session.train(
                Launch(recorder, interrupts, watch, lambda: time.monotonic() - began, job.state.seconds)
            )
            messages.share(world.gather)
        except BaseException as error:
            problem = _explained(error, watch)
            if recorder:
                folder.write_failure(progress_of(job, "failed") | {"error": str(problem) or repr(problem)}, world.rank)
            if problem is error:
                raise
            raise problem from None
    if status == "paused" and job.state.step == job.last_chosen_step:
        log.info(f"Stage {recipe.only_stage} ended at step {job.state.step}. The later ones will write {folder.final}")
    elif status == "paused":
        log.info(f"Paused at step {job.state.step}. The same command goes on from there, and will write {folder.final}")
    else:
        log.info(
            f"Finished {job.state.step:,} steps in {job.state.seconds / 60:.1f} minutes. The model: {folder.final}"
        )
    return status


def _prepare(recipe: Recipe, folder: RunFolder, device: hardware.Device, world: World, mirror: Mirror | None) -> Job:
    own = resume.find_checkpoint(folder, mirror, world)
    if own is None and recipe.resume_from and (damage := resume.branch_point(recipe.resume_from).damage(world)):
        raise InputError(f"{recipe.resume_from} is damaged: {damage}. Name an earlier checkpoint.")
    recipe = with_remembered(recipe, world.on_main(folder.recipe))
    is_old = resume.began_in_format_1(own or resume.likely_origin(recipe))
    catalog = Catalog(world.on_main(lambda: scan_all(recipe, is_old)), is_old)
    job = world.together(lambda: prepare_job(recipe, catalog, device, world.size, own))
    job = replace(job, stages=world.together(lambda: with_neighbors(job.recipe, job.stages, job.tokenizer)))
    note_store(job.stages, job.state)
    if own is None and folder.final.exists():
        raise InputError(f"{folder.path} has a final model but no checkpoint. Choose a new output, with init_from.")
    # Ranks may read copies of the data, which must be the same data.
    views = world.gather((job.order.request, {key: each.content.digest for key, each in job.order.seen.items()}))
    if odd := [rank for rank, view in enumerate(views) if view != views[0]]:
        raise InputError(f"Rank {odd[0]} sees other data or another recipe than rank 0. Copy them to its node again.")
    return job


def _open_folder(job: Job) -> None:
    """The first change to the folder: all checks have passed by now."""
    folder = job.folder
    if not job.origin and (earlier := folder.progress()) and earlier["step"]:
        log.warning(f"The last launch reached step {earlier['step']} but left no sound checkpoint; starting afresh.")
    folder.clear_leftovers()  # first, since on a full disk that may make room
    folder.write_progress(progress_of(job, "running"))
    save_recipe(job.recipe, folder.path / RECIPE, with_secrets=True)
    job.order.save(folder.path)
    set_aside_after(folder.path, job.state.step if job.origin and job.origin.path.is_relative_to(folder.path) else 0)
    warn_if_disk_is_short(job)
    if job.recipe.evaluation:
        evaluations.warn_if_it_will_fail(job.recipe.evaluation)


def _require_shared_folder(folder: RunFolder, world: World) -> None:
    """Comes first: to a node that cannot see the folder, every checkpoint would look damaged."""
    if world.size == 1:
        return
    with ExitStack() as stack:
        probe = world.on_main(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=folder.path)))
        seen = world.gather(Path(probe).exists())
    if not all(seen):
        raise InputError(f"Rank {seen.index(False)} does not see {folder.path}. Put `output` on a shared disk.")


def _explained(error: BaseException, watch: Watch) -> BaseException:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        return RunFailed(f"Out of memory. {MEMORY_FIXES}")
    if isinstance(error, torch.distributed.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error)):
        return RunFailed(missing) if (missing := watch.missing()) else error
    return error
