"""Finding the checkpoint that a run goes on from."""

import logging
import math
import os
from functools import partial
from pathlib import Path

from tokenmill import InputError
from tokenmill.common import ownership
from tokenmill.common.run_layout import FINAL, STATE, checkpoints_of
from tokenmill.train.checkpoint.mirror import Mirror
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)


def find_own(run: Path, mirror: Mirror | None, world: World) -> Checkpoint | None:
    """The run's newest valid checkpoint, from its own folder or its mirror."""
    below = math.inf
    while True:
        found = _newest_valid(run, world)
        if mirror is None:
            return found
        fetched = world.on_main(partial(mirror.fetch_newer, found, below))
        if fetched is None:
            return found
        below = fetched  # if that one proves damaged, the next turn takes the one before


def _newest_valid(run: Path, world: World) -> Checkpoint | None:
    """Those that fail their checksums are set aside on the way."""
    for path in reversed(world.on_main(partial(checkpoints_of, run)).values()):
        damage = Checkpoint(path).damage(world)
        if damage is None:
            return Checkpoint(path)
        world.on_main(partial(_set_aside, path, damage))
    return None


def _set_aside(path: Path, damage: str) -> None:
    wanted = path.with_name(f"damaged-{path.name}")
    aside = path.rename(ownership.free_name(str(wanted), os.path.exists))
    log.warning(
        f"{path} is damaged: {damage}. "
        f"It is set aside as {aside.name}, and the run goes back before it."
    )


def branch_point(resume_from: str) -> Checkpoint:
    """A run or its final/ stands for its newest checkpoint."""
    path = Path(resume_from)
    if path.name == FINAL:
        path = path.parent
    path = next(reversed(checkpoints_of(path).values()), path)
    if not (path / STATE).is_dir():
        raise InputError(
            f"{resume_from} is no checkpoint or run. Name one, or use init_from for weights alone."
        )
    return Checkpoint(path)


def require_intact_branch_point(resume_from: str, world: World) -> None:
    damage = branch_point(resume_from).damage(world)
    if damage:
        raise InputError(f"{resume_from} is damaged: {damage}. Name an earlier checkpoint.")


def likely_origin(recipe: Recipe) -> Checkpoint | None:
    """For commands that do not train: the checkpoint which a launch would go on from.

    Its tensors are not checked.
    """
    own = checkpoints_of(Path(recipe.output)) if recipe.output else {}
    if own:
        return Checkpoint(own[max(own)])
    if recipe.resume_from and Path(recipe.resume_from).exists():
        return branch_point(recipe.resume_from)
    return None


def began_in_format_1(origin: Checkpoint | None) -> bool:
    return origin is not None and origin.order.begun_as == 1
