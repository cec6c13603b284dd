"""A checkpoint on disk: a model folder, the training state under state/, and checksums.

Nothing in it tells which engine or how many processes wrote it, apart from the number of files.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill import InputError
from tokenmill.common import ownership
from tokenmill.common.files import read_versioned, sha256_of
from tokenmill.common.ownership import CHECKSUMS
from tokenmill.common.run_layout import RECIPE, STATE, checkpoints_of
from tokenmill.data.order import Order
from tokenmill.release.card import Training
from tokenmill.release.weights import StoredTensors
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.choices import MOMENTS
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed.world import World
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.recipe_files import read_as_saved

# Where each kind of tensor lies: the folder within the checkpoint, and the stem of its files.
PLACES = {WEIGHT: (".", "model")} | {moment: (STATE, moment) for moment in MOMENTS}


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @cached_property
    def recipe(self) -> Recipe:
        return read_as_saved(self.path / STATE / RECIPE)

    @cached_property
    def order(self) -> Order:
        return Order.load(self.path / STATE)

    @cached_property
    def precision(self) -> str | None:
        """What its last step computed in. Its recipe may only say `auto`."""
        recorded = self.state().precision
        if recorded:
            return recorded
        # Format 1 has it only among the facts for its card.
        trained_on = Training.of(self.path, self.path.name).facts.get("Trained on", "")
        found = re.search(r", in (fp32|bf16|fp16)$", trained_on)
        return found[1] if found else None

    def state(self) -> RunState:
        return RunState.load(self.path / STATE)

    def has_original_elsewhere(self, run: Path) -> bool:
        """Whether `run` is a copy: the run that saved this still stands in another folder."""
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
        # Any other read error is the disk's, and may pass: it must not cost a valid checkpoint.
        try:
            digests = json.loads((self.path / CHECKSUMS).read_bytes())
            int(digests["version"])
            files = sorted(digests["sha256"].items())[share]
        except (
            FileNotFoundError,
            NotADirectoryError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
        ):
            return f"{CHECKSUMS} is missing or unreadable"
        # One from a later release is not damaged.
        read_versioned(self.path / CHECKSUMS, ownership.VERSION)
        for name, digest in files:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if sha256_of(self.path / name) != digest:
                return f"{name} does not match its checksum"
        return None
