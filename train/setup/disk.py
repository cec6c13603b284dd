"""Checks of the run's disk: that all ranks share it, and that the checkpoints fit."""

import logging
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.run_layout import checkpoints_of
from tokenmill.train.config.recipe import CheckpointConfig
from tokenmill.train.distributed.hardware import GIB
from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)


def require_shared_folder(run: Path, world: World) -> None:
    """To a node that cannot see the folder, every checkpoint would look damaged."""
    if world.size == 1:
        return
    with ExitStack() as stack:
        probe = world.on_main(
            lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=run))
        )
        sees_it = world.gather(Path(probe).exists())
    if not all(sees_it):
        raise InputError(
            f"Rank {sees_it.index(False)} does not see {run}. Put `output` on a shared disk."
        )


def checkpoints_at_once(settings: CheckpointConfig, steps: int, hours: float | None = None) -> int:
    """The most that `steps` further steps have on the disk together.

    An old one goes only once the new one is whole.
    """
    by_steps = steps // settings.every_steps + 1 if settings.every_steps else 1
    if settings.keep is None:
        by_time = 0
        if hours and settings.every_minutes:
            by_time = int(60 * hours / settings.every_minutes)
        return min(steps, by_steps + by_time)
    saves = steps if settings.every_minutes else by_steps
    for_good = steps // settings.keep_every_steps if settings.keep_every_steps else 0
    return min(saves, settings.keep + 1) + for_good + len(settings.keep_at_steps)


def bytes_for(checkpoints: int, checkpoint_bytes: int) -> int:
    """With final/, which has no moments."""
    return checkpoints * checkpoint_bytes + checkpoint_bytes // 3


def warn_if_disk_is_short(
    run: Path, settings: CheckpointConfig, steps_left: int, checkpoint_bytes: int
) -> None:
    further = max(1, checkpoints_at_once(settings, steps_left) - len(checkpoints_of(run)))
    needed = bytes_for(further, checkpoint_bytes)
    free = shutil.disk_usage(run).free
    if needed > free:
        log.warning(
            f"The disk of {run} has {free / GIB:.1f} GiB free, but checkpoints of "
            f"{checkpoint_bytes / GIB:.1f} GiB and final/ will need {needed / GIB:.1f} GiB. "
            "Free space, or lower checkpoint.keep."
        )
