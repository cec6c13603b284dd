"""Explaining why a run failed, and recording that in its folder."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tokenmill import RunFailed
from tokenmill.common.exits import FAILED
from tokenmill.common.run_layout import RECIPE, Status, checkpoints_of
from tokenmill.common.terminal import stderr
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed.heartbeat import Heartbeat
from tokenmill.train.setup.memory import MEMORY_FIXES

HOW_TO_RESUME = "The same command goes on from the last checkpoint, on any hosts."


class Diverged(RunFailed):
    """Marked as such in progress.json, so that a sweep does not try the run again."""


class FailureReporter:
    def __init__(self, folder: RunFolder, rank: int) -> None:
        self.folder = folder
        self.rank = rank
        # Gives the failed run's progress.json. It is set once the launch writes to the folder.
        self.progress: Callable[[], dict[str, Any]] | None = None

    def report(self, error: BaseException, heartbeat: Heartbeat) -> None:
        """Record the failure. If there is a better message than the error's own, raise that."""
        explanation = _explain(error, heartbeat)
        if explanation:
            self._record_crash(explanation)
            raise RunFailed(explanation) from error
        # Until the launch writes to the folder, any other error is a refusal, and leaves no trace.
        if self.progress:
            progress = self.progress()
            if isinstance(error, Diverged):
                progress["diverged"] = True
            self.folder.write_failure(progress, str(error) or repr(error), self.rank)

    def give_up(self, reason: str) -> None:
        """End the process from the heartbeat's thread, as the main one may wait for a lost host."""
        self._record_crash(reason)
        stderr.print(f"Error: {reason} {HOW_TO_RESUME}", style="red")
        os._exit(FAILED)

    def _record_crash(self, message: str) -> None:
        """A crash during start-up fails a run that is under way, but not a finished one."""
        if self.progress:
            self.folder.write_failure(self.progress(), message, self.rank)
        elif self.folder.status() in (Status.RUNNING, Status.PAUSED):
            progress = (self.folder.progress() or {}) | {"status": Status.FAILED}
            self.folder.write_failure(progress, message, self.rank)


def _explain(error: BaseException, heartbeat: Heartbeat) -> str | None:
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if is_out_of_memory or "DefaultCPUAllocator" in str(error):
        return f"Out of memory. {MEMORY_FIXES}"
    is_from_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    if is_from_gloo or isinstance(error, torch.distributed.DistError):
        return heartbeat.culprit()
    return None


def advice_after_divergence(
    run: Path, recipe: Recipe, state: RunState, origin: Checkpoint | None
) -> str:
    """`origin` is the checkpoint that this launch started from."""
    saved = checkpoints_of(run)
    good = Checkpoint(saved[max(saved)]) if saved else origin
    kept = "There is no checkpoint yet."
    if good:
        kept = f"The last good checkpoint is {good.path}."
    skips = state.guard.recent_skips
    if not skips:
        return (
            f"The model has diverged: its validation loss is not finite. {kept} Lower optimizer.lr."
        )

    first_retaken = good.state().step + 1 if good else 1
    first = max(skips[0], first_retaken)
    batches = recipe.data.skip_batches.get(first, 0) + state.step - first + 1
    return (
        f"Steps {', '.join(map(str, skips))} were skipped, so the run has stopped. "
        f"{kept} If the model has diverged, lower optimizer.lr. "
        f"If the data is at fault (`tokenmill data inspect RUN --step {first}` shows it), "
        "go on past those batches with:\n"
        f"  tokenmill train {shlex.quote(str(run / RECIPE))} data.skip_batches.{first}={batches}"
    )
