"""One launch of a run, from the checks before the loop to final/ after it."""

import gc
import logging
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import transformers

from tokenmill import InputError, RunFailed, __version__
from tokenmill.data.progress import progress_bar, stdout
from tokenmill.data.sources import Catalog
from tokenmill.release.locate import checkpoint_name
from tokenmill.train import ending, evaluations, hardware, resume
from tokenmill.train.checkpoint import Checkpoint
from tokenmill.train.engines import ENGINES, Engine
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.feed import all_specs
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job, prepare_job
from tokenmill.train.kernels import kernel_settings
from tokenmill.train.logs import Messages
from tokenmill.train.loop import Loop
from tokenmill.train.metrics import Recorder, check_trackers, progress_of
from tokenmill.train.mirror import Mirror
from tokenmill.train.model_setup import empty_model, starting_weights
from tokenmill.train.plan import describe_job
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import save_recipe
from tokenmill.train.run_folder import COMPILE_CACHE, LOG, RECIPE, STOP, RunFolder
from tokenmill.train.runtime import MEMORY_FIXES
from tokenmill.train.saver import Saver, warn_if_disk_is_short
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
    mirror = Mirror(recipe, folder) if recipe.checkpoint.mirror else None

    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        _require_shared_folder(folder, world)
        job = _prepare(recipe, folder, device, world, mirror)
        progress = world.on_main(folder.progress) or {}
        if not job.steps_left and progress.get("status") == "finished" and folder.final.exists():
            log.info(f"This run is finished, and the recipe leaves nothing more to train: {folder.final}")
            return "finished"
        job.state.seconds = max(job.state.seconds, progress.get("seconds", 0.0))  # minutes lost to a kill count too
        for line in describe_job(job):
            log.info(line)
        recorder = None
        try:
            stack.enter_context(kernel_settings(job.runtime, folder.path / COMPILE_CACHE))
            engine = _build_engine(job, world)
            world.on_main(lambda: _open_folder(job, messages))
            recorder = stack.enter_context(closing(Recorder(job, world.is_main)))
            if mirror and world.is_main:
                mirror.catch_up(job.state.run_id)
                stack.callback(mirror.wait)
            status = _train(job, engine, recorder, mirror, interrupts, began)
        except BaseException as error:
            problem = RunFailed(f"Out of memory. {MEMORY_FIXES}") if _is_out_of_memory(error) else error
            if recorder:
                folder.write_failure(progress_of(job, "failed") | {"error": str(problem) or repr(problem)}, world.rank)
            if problem is error:
                raise
            raise problem from None
    if status == "paused":
        log.info(f"Paused at step {job.state.step}. The same command goes on from there, and will write {folder.final}")
    else:
        log.info(
            f"Finished {job.state.step:,} steps in {job.state.seconds / 60:.1f} minutes. The model: {folder.final}"
        )
    return status


def _prepare(recipe: Recipe, folder: RunFolder, device: hardware.Device, world: World, mirror: Mirror | None) -> Job:
    def scan() -> Catalog:
        catalog = Catalog()
        for spec in all_specs(recipe):
            catalog.scan(spec)
        return catalog

    catalog = Catalog(world.on_main(scan).scans)
    own = resume.find_checkpoint(folder, mirror, world)
    if own is None and recipe.resume_from and (damage := resume.branch_point(recipe.resume_from).damage(world)):
        raise InputError(f"{recipe.resume_from} is damaged: {damage}. Name an earlier checkpoint.")
    recipe = resume.with_remembered_skips(recipe, world.on_main(folder.recipe))
    job = world.together(lambda: prepare_job(recipe, catalog, device, world.size, own))
    if own is None and folder.final.exists():
        raise InputError(f"{folder.path} has a final model but no checkpoint. Choose a new output, with init_from.")
    # Ranks may read copies of the data, which must be the same data.
    views = world.gather((job.order.request, [source.key for stage in job.stages for source in stage.valid]))
    if odd := [rank for rank, view in enumerate(views) if view != views[0]]:
        raise InputError(f"Rank {odd[0]} sees other data or another recipe than rank 0. Copy them to its node again.")
    return job


def _build_engine(job: Job, world: World) -> Engine:
    if job.origin:
        readers = job.origin.readers()
    else:
        first = world.together(lambda: starting_weights(job.recipe, empty_model(job.runtime.config)))
        readers = {WEIGHT: first}
    engine = ENGINES[job.runtime.engine](job.runtime, job.recipe.optimizer, world, job.state.updates)
    engine.load(readers)
    return engine


def _open_folder(job: Job, messages: Messages) -> None:
    """The first change to the folder: all checks have passed by now."""
    folder = job.folder
    if not job.origin and (earlier := folder.progress()) and earlier["step"]:
        log.warning(f"The last launch reached step {earlier['step']} but left no sound checkpoint; starting afresh.")
    folder.write_progress(progress_of(job, "running"))
    save_recipe(job.recipe, folder.path / RECIPE)
    job.order.save(folder.path)
    messages.file = folder.path / LOG
    folder.clear_leftovers()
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


def _train(
    job: Job, engine: Engine, recorder: Recorder, mirror: Mirror | None, interrupts: Interrupts, began: float
) -> str:
    world, earlier_seconds, status = engine.world, job.state.seconds, "finished"
    if job.steps_left:  # or else the last launch ended between its last checkpoint and final/
        saver = Saver(job, engine, mirror)
        loop = Loop(job, engine, saver, recorder, interrupts, lambda: time.monotonic() - began)
        gc.freeze()  # spares each later collection the libraries' million objects, a pause that ranks would wait out
        try:
            with progress_bar("Training", stdout, show=world.is_main) as update:
                status = loop.run(update)
        finally:
            gc.unfreeze()
        problem = saver.wait()
        if status == "failed":
            raise RunFailed(ending.failure_message(job))
        if problem:
            rescued = status == "finished" and ending.rescue_final(job, engine, recorder, mirror)
            raise RunFailed(
                f"The last checkpoint was not saved: {problem}. "
                + (f"The model is whole in {job.folder.final}." if rescued else "Mend that, then run the same command.")
            )
    if status == "finished":
        last = Checkpoint(job.folder.checkpoints / checkpoint_name(job.state.step))
        world.on_main(lambda: ending.release(job, engine, recorder, mirror, last.readers()[WEIGHT]))
        if job.recipe.evaluation:
            world.on_main(lambda: ending.score_final(job, recorder, mirror, interrupts))
        if mirror:  # a run that says "finished" is left alone, so nothing would complete the copy later
            mirror.wait()
    if world.is_main:
        (job.folder.path / STOP).unlink(missing_ok=True)
    job.state.seconds = earlier_seconds + time.monotonic() - began
    recorder.report(status)
    return status


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
