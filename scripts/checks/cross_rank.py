"""Trains toy runs for cross_features.py.

As a script, it is one of two ranks that work through a list of them.
"""

import faulthandler
import json
import sys
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from cross_cases import Case, recipe_of

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill import InputError
from tokenmill.common.patching import replaced
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.distributed import launcher
from tokenmill.train.optim import guard
from tokenmill.train.pretrain import train

PATIENCE = 900  # seconds for one launch, after which it counts as hung
FP16_SCALE = 2.0**12  # a run this short has no steps to spend on overflows while the scale settles
LAUNCHES = "launches.json"


@dataclass(frozen=True)
class ToyLaunch:
    """One launch of a run."""

    run: str
    case: Case
    pause_at: int | None = None

    def note(self, folder: Path) -> Path:
        """The file that says how it ended."""
        return folder / "runs" / f"{self.run}.{'first' if self.pause_at else 'last'}.txt"


def train_launch(launch: ToyLaunch, folder: Path) -> str:
    """Returns the run's status, or "refused" and the reason if nothing was written yet."""
    output = folder / "runs" / launch.run
    torch.compiler.reset()  # or past its limit of graphs, a later case would silently run eager
    try:
        with replaced(guard, FIRST_SCALE=FP16_SCALE):
            checkpoint = {"pause_at_step": launch.pause_at}
            return train(recipe_of(launch.case, folder, output=str(output), checkpoint=checkpoint))
    except InputError as error:
        if RunFolder(output).progress():
            raise
        return f"refused: {error}"


def save_launches(launches: list[ToyLaunch], folder: Path) -> None:
    (folder / LAUNCHES).write_text(json.dumps([asdict(launch) for launch in launches]))


def main(folder: Path) -> None:
    for launch in (ToyLaunch(**values) for values in json.loads((folder / LAUNCHES).read_text())):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        try:
            status = train_launch(launch, folder)
        except Exception:  # the other rank may be waiting for this one, so the launch ends here
            with launch.note(folder).open("a") as note:
                note.write(traceback.format_exc())
            raise
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            launch.note(folder).write_text(status)
    launcher.leave()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
