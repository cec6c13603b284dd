"""A checkpoint on disk: a model folder, with the training state under state/ and a checksum for every file.

Nothing in it tells which engine or how many processes wrote it, apart from the number of files.
"""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill import InputError
from tokenmill.data import ownership
from tokenmill.data.files import read_versioned, sha256_of
from tokenmill.data.order import Order
from tokenmill.data.ownership import CHECKSUMS
from tokenmill.release.card import Training
from tokenmill.release.locate import RECIPE, checkpoints_of
from tokenmill.release.weights import StoredTensors
from tokenmill.train import recipe as keys
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.optimizer import MOMENTS
from tokenmill.train.recipe_files import stored_recipe
from tokenmill.train.state import State
from tokenmill.train.world import World

log = logging.getLogger(__name__)

STATE = "state"
# Where each kind of tensor lies: the folder within the checkpoint, and the stem of its files.
PLACES = {WEIGHT: (".", "model")} | {moment: (STATE, moment) for moment in MOMENTS}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def recipe(self) -> keys.Recipe:
        return stored_recipe(self.path / STATE / RECIPE)

    @cached_property
    def order(self) -> Order:
        return Order.load(self.path / STATE)

    @cached_property
    def precision(self) -> str | None:
        """What its last step computed in. Its recipe may only say `auto`, but the facts for its card are definite."""
        trained_on = Training.of(self.path, self.path.name).facts.get("Trained on", "")
        found = re.search(r", in (fp32|bf16|fp16)$", trained_on)
        return found[1] if found else None

    def state(self) -> State:
        return State.load(self.path / STATE)

    def has_original_elsewhere(self, run: Path) -> bool:
        """Whether the run that saved it still stands in another folder, so that `run` is a copy of that."""
        original = Path(str(self.recipe.output))
        if original.resolve() == run.resolve():
            return False
        for path in reversed(checkpoints_of(original).values()):
            with suppress(InputError):
                return Checkpoint(path).state().run_id == self.state().run_id
        return False

    def tensors(self, kind: str) -> StoredTensors:
        folder, stem = PLACES[kind]
        return StoredTensors(self.path / folder, stem)

    def damage(self, world: World) -> str | None:
        """What is wrong with it, if anything. The ranks share the reading."""
        own = world.together(lambda: self._damage(slice(world.rank, None, world.size)))
        return next(filter(None, world.gather(own)), None)

    def _damage(self, share: slice) -> str | None:
        try:  # any other failure to read is the disk's, and may pass: it must not cost a sound checkpoint
            digests = json.loads((self.path / CHECKSUMS).read_bytes())
            _, files = int(digests["version"]), sorted(digests["sha256"].items())[share]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            return f"{CHECKSUMS} is missing or unreadable"
        read_versioned(self.path / CHECKSUMS, ownership.VERSION)  # one from a later release is not damaged
        for name, digest in files:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if sha256_of(self.path / name) != digest:
                return f"{name} does not match its checksum"
        return None


def newest_sound(run: Path, world: World) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums. Damaged ones are set aside on the way."""
    for path in reversed(world.on_main(lambda: checkpoints_of(run)).values()):
        if (damage := Checkpoint(path).damage(world)) is None:
            return Checkpoint(path)
        world.on_main(lambda: _set_aside(path, damage))  # noqa: B023 - called within this turn
    return None


def _set_aside(path: Path, damage: str | None) -> None:
    aside = path.rename(ownership.free_name(str(path.with_name(f"damaged-{path.name}")), os.path.exists))
    log.warning(f"{path} is damaged: {damage}. It is set aside as {aside.name}, and the run goes back before it.")
