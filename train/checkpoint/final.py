"""Writing final/, the model that a run leaves."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tokenmill import InputError, RunFailed
from tokenmill.common import ownership
from tokenmill.release.card import CARD, RECORD, Training, write_card
from tokenmill.release.folder import write_description, write_weights
from tokenmill.release.identity import kept_for
from tokenmill.release.weights import Reader
from tokenmill.train.checkpoint.description import RunDescription
from tokenmill.train.checkpoint.mirror import Uploader
from tokenmill.train.engines.base import WEIGHT, Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinalWriter:
    """The main rank writes, and sends the folder to the mirror after each change."""

    path: Path
    description: RunDescription
    training: Training
    uploader: Uploader | None

    def write(self, read: Reader) -> None:
        model = self.description.model_at(self.training.step or 0)
        dtype = self.description.runtime.dtype
        try:
            with ownership.replacing(self.path) as partial:
                digests = write_weights(partial, model.weights_for_final(read), dtype)
                write_description(partial, model.final_config, self.description.assets, dtype)
                write_card(partial, self.training, scores=[])
                ownership.seal(partial, digests)
        except (OSError, ArithmeticError) as error:
            raise RunFailed(
                f"{self.path} was not written: {error}. Fix that, then run the same command."
            ) from error
        self._send()

    def rescue(self, engine: Engine) -> bool:
        """Write the engine's weights, which may fit on a disk that has no room for a checkpoint.

        All ranks call this. Returns whether it worked.
        """
        weights = {name: value.cpu() for name, value in engine.buffers.values.items()}
        for name in engine.shapes:
            tensor = engine.read(name, WEIGHT)
            if engine.world.is_main:
                weights[name] = tensor.to("cpu", self.description.runtime.dtype)
        try:
            engine.world.on_main(lambda: self.write(weights.__getitem__))
        except RunFailed:
            return False
        return True

    def add_scores_to_card(self) -> None:
        """Those that the run's folder holds for these weights."""
        try:
            write_card(self.path, self.training, kept_for(self.path, self.training.step))
            ownership.claim(self.path, CARD, RECORD)
        except (OSError, InputError) as error:
            log.warning(f"The scores did not reach the model card: {error}.")
        self._send()

    def _send(self) -> None:
        if self.uploader:
            self.uploader.send(self.path)
