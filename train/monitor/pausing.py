"""Why a run pauses.

A rank may have a reason of its own, so each step ends with the largest request of any rank.
"""

import signal
from enum import IntEnum
from pathlib import Path

from tokenmill.common.run_layout import STOP
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed.interrupts import Interrupts


class PauseRequest(IntEnum):
    NONE = 0
    SIGHUP = signal.SIGHUP
    SIGINT = signal.SIGINT
    SIGUSR1 = signal.SIGUSR1
    SIGTERM = signal.SIGTERM
    STOP_FILE = signal.NSIG
    BAD_DATA = signal.NSIG + 1

    @property
    def reason(self) -> str:
        if self is PauseRequest.STOP_FILE:
            return f"a file named {STOP} appeared"
        if self is PauseRequest.BAD_DATA:
            return "the next batch cannot be read"
        return f"got {self.name}"


def outside_request(run: Path, interrupts: Interrupts, is_main: bool) -> PauseRequest:
    """Only the main rank looks for the file, to spare a shared disk."""
    if is_main and (run / STOP).exists():
        return PauseRequest.STOP_FILE
    return PauseRequest(interrupts.received)


def planned_pause(
    recipe: Recipe, step: int, last_chosen_step: int, launch_seconds: float
) -> str | None:
    """The key that asks for one after this step. All ranks come to the same answer."""
    settings = recipe.checkpoint
    if recipe.only_stage is not None and step == last_chosen_step:
        return "only_stage"
    if step == settings.pause_at_step:
        return "checkpoint.pause_at_step"
    if settings.pause_after_minutes and launch_seconds >= 60 * settings.pause_after_minutes:
        return "checkpoint.pause_after_minutes"
    return None
