"""Writing checkpoints. Training stalls only while each rank copies its share; a thread does the rest."""

import copy
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.data import ownership
from tokenmill.data.files import sync_folder
from tokenmill.release import weights
from tokenmill.release.folder import write_description
from tokenmill.release.locate import RECIPE, checkpoint_name, checkpoints_of
from tokenmill.train import checkpoint
from tokenmill.train.engines import Engine
from tokenmill.train.hardware import GIB
from tokenmill.train.job import Job
from tokenmill.train.metrics import training_of
from tokenmill.train.mirror import Mirror
from tokenmill.train.recipe_files import save_recipe
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.state import State

log = logging.getLogger(__name__)

Share = dict[str, dict[str, Tensor]]  # tensors by name, by file


class Saver:
    def __init__(self, job: Job, engine: Engine, mirror: Mirror | None) -> None:
        self.job = job
        self.engine = engine
        self.mirror = mirror
        self.world = engine.world
        self.files = {
            kind: weights.divide(
                f"{folder}/{stem}".removeprefix("./"), engine.shapes_by_kind[kind], torch.float32, self.world.size
            )
            for kind, (folder, stem) in checkpoint.PLACES.items()
        }
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[str | None] | None = None
        self.problem: str | None = None

    def save(self, state: State, progress: dict[str, Any]) -> None:
        started = time.perf_counter()
        self.wait()
        share = self._copy_share()
        self.pending = self.thread.submit(
            self._write, share, copy.deepcopy(state), progress, time.perf_counter() - started
        )

    def wait(self) -> str | None:
        """Until the last save is over. Returns why it failed, if it did."""
        if self.pending is not None:
            self.problem, self.pending = self.pending.result(), None
        return self.problem

    def _copy_share(self) -> Share:
        """Tensors are gathered one at a time and the files are dealt out, so no rank of several holds the whole."""
        share: Share = {}
        every_file = [(kind, file, shapes) for kind, files in self.files.items() for file, shapes in files.items()]
        for number, (kind, file, shapes) in enumerate(every_file):
            if is_own := number % self.world.size == self.world.rank:
                share[file] = {}
            for name in shapes:
                tensor = self.engine.read(name, kind)
                if is_own:
                    share[file][name] = tensor.to("cpu", copy=True)
        return share

    def _write(self, share: Share, state: State, progress: dict[str, Any], stall: float) -> str | None:
        started = time.perf_counter()
        path = self.job.folder.checkpoints / checkpoint_name(state.step)
        partial = path.with_name(f".{path.name}.partial")
        digests: dict[str, str] = {}

        def write_share() -> None:
            (partial / checkpoint.STATE).mkdir(parents=True, exist_ok=True)
            for file, tensors in share.items():
                shapes = {name: tensor.shape for name, tensor in tensors.items()}
                digests[file] = weights.write_file(partial / file, shapes, torch.float32, tensors.pop)

        outcomes = self.world.gather((_attempt(write_share), digests), background=True)
        problem = next((problem for problem, _ in outcomes if problem), None)
        if self.world.is_main:
            known = {file: digest for _, digests in outcomes for file, digest in digests.items()}
            if problem := problem or _attempt(lambda: self._commit(partial, path, known, state, progress)):
                shutil.rmtree(partial, ignore_errors=True)
                log.warning(f"Step {state.step} was not saved: {problem}. The earlier checkpoints are untouched.")
            else:
                log.info(
                    f"Saved step {state.step}: {stall:.2f} s of stall, {time.perf_counter() - started:.1f} s to write."
                )
                if self.mirror:
                    self.mirror.send(path)
                if failure := _attempt(self._prune):
                    log.warning(f"An old checkpoint could not be deleted: {failure}.")
        return self.world.gather(problem, background=True)[0]

    def _commit(self, partial: Path, path: Path, known: dict[str, str], state: State, progress: dict[str, Any]) -> None:
        job = self.job
        for kind, (folder, stem) in checkpoint.PLACES.items():
            weights.write_index(partial / folder, stem, self.files[kind], torch.float32)
        write_description(partial, job.runtime.config, job.assets, torch.float32)
        training_of(job, state, {}).save(partial)
        RunFolder(partial).write_progress(progress)
        state.save(partial / checkpoint.STATE)
        job.order.save(partial / checkpoint.STATE)
        save_recipe(job.recipe, partial / checkpoint.STATE / RECIPE)
        ownership.seal(partial, known)
        sync_folder(partial)
        partial.rename(path)  # only now does it count

    def _prune(self) -> None:
        existing = checkpoints_of(self.job.folder.path)
        for step in self.job.retention.expired(existing):
            if not (self.mirror and self.mirror.sending == existing[step]):
                self.job.folder.delete_checkpoint(existing[step])


def _attempt(work: Callable[[], None]) -> str | None:
    """A failure on one rank must reach the others, which are waiting for it, and must not cost the run."""
    try:
        work()
    except Exception as error:
        return str(error) or repr(error)
    return None


def warn_if_disk_is_short(job: Job) -> None:
    settings, size = job.recipe.checkpoint, job.runtime.checkpoint_bytes
    steps = job.order.steps - job.state.step
    saves = steps // settings.every_steps + 1 if settings.every_steps and not settings.every_minutes else steps
    kept = min(saves, settings.keep + 1) if settings.keep else steps // (settings.every_steps or steps or 1) + 1
    kept += steps // settings.keep_every_steps if settings.keep and settings.keep_every_steps else 0
    needed = max(1, kept - len(checkpoints_of(job.folder.path))) * size + size // 3
    if needed > (free := shutil.disk_usage(job.folder.path).free):
        log.warning(
            f"The disk of {job.folder.path} has {free / GIB:.1f} GiB free, but checkpoints of {size / GIB:.1f} GiB "
            f"and final/ will need {needed / GIB:.1f} GiB. Free space, or lower checkpoint.keep."
        )
