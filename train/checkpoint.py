"""A checkpoint on disk: a model folder, with the training state under state/ and a checksum for every file.

Nothing in it tells which engine or how many processes wrote it, apart from the number of files.
"""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from tokenmill.data.files import read_versioned, write_json
from tokenmill.data.order import Order
from tokenmill.release.card import Training
from tokenmill.release.locate import RECIPE, checkpoints_of
from tokenmill.release.weights import StoredTensors
from tokenmill.train import recipe as keys
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.optimizer import MOMENTS
from tokenmill.train.recipe_files import load_recipe
from tokenmill.train.state import State
from tokenmill.train.world import World

log = logging.getLogger(__name__)

VERSION = 1
CHECKSUMS, STATE = "checksums.json", "state"
# Where each kind of tensor lies: the folder within the checkpoint, and the stem of its files.
PLACES = {WEIGHT: (".", "model")} | {moment: (STATE, moment) for moment in MOMENTS}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def recipe(self) -> keys.Recipe:
        return load_recipe(self.path / STATE / RECIPE)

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

    def tensors(self, kind: str) -> StoredTensors:
        folder, stem = PLACES[kind]
        return StoredTensors(self.path / folder, stem)

    def seal(self, known: dict[str, str]) -> None:
        """Record every file's checksum. Those in `known` were hashed as they were written."""
        files = sorted(str(file.relative_to(self.path)) for file in self.path.rglob("*") if file.is_file())
        digests = {file: known.get(file) or _sha256(self.path / file) for file in files}
        write_json(self.path / CHECKSUMS, {"version": VERSION, "sha256": digests})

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
        read_versioned(self.path / CHECKSUMS, VERSION)  # one from a later release is not damaged
        for name, digest in files:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _sha256(self.path / name) != digest:
                return f"{name} does not match its checksum"
        return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def newest_sound(run: Path, world: World) -> Checkpoint | None:
    """The newest checkpoint that passes its checksums. Damaged ones are set aside on the way."""
    for path in reversed(world.on_main(lambda: checkpoints_of(run)).values()):
        if (damage := Checkpoint(path).damage(world)) is None:
            return Checkpoint(path)
        world.on_main(lambda: _set_aside(path, damage))  # noqa: B023 - called within this turn
    return None


def _set_aside(path: Path, damage: str | None) -> None:
    places = (path.with_name(f"damaged-{path.name}" + f"-{n}" * (n > 1)) for n in range(1, 10**6))
    aside = path.rename(next(place for place in places if not place.exists()))
    log.warning(f"{path} is damaged: {damage}. It is set aside as {aside.name}, and the run goes back before it.")


def expired(steps: Iterable[int], settings: keys.Checkpoint, borders: Collection[int] = ()) -> list[int]:
    """The steps that are not among the last `keep`, no `borders`, and not kept for `keep_every_steps`.

    That keeps the first from each multiple on, since a skipped step postpones its save.
    """
    steps, every = sorted(steps), settings.keep_every_steps
    kept = {step for earlier, step in pairwise([0, *steps]) if every and step // every > earlier // every}
    return [step for step in steps[: -settings.keep] if step not in (*kept, *borders)] if settings.keep else []


def delete(path: Path) -> None:
    """Renamed first, so that a kill leaves nothing that looks like a checkpoint."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.deleted")))
