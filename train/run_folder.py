"""A run's folder: whose it is, who is writing to it, and how the run stands."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.data import ownership
from tokenmill.data.display import inert, without_secrets
from tokenmill.data.files import files_under, locked, write_json
from tokenmill.release.locate import CHECKPOINTS, FINAL, PROGRESS, PROGRESS_VERSION, RECIPE, progress_in
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import changes, load_recipe

log = logging.getLogger(__name__)

LOG, STOP, PROFILE, SLURM = "train.log", "STOP", "profile", "slurm"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / CHECKPOINTS
        self.final = path / FINAL

    @classmethod
    def of(cls, recipe: Recipe) -> "RunFolder":
        if recipe.output is None:
            raise InputError("`output` is missing. Name the run's folder, as in output=runs/small.")
        folder = cls(Path(recipe.output))
        folder.check_usable()
        return folder

    def progress(self) -> dict[str, Any] | None:
        return progress_in(self.path)

    def write_progress(self, progress: dict[str, Any]) -> None:
        write_json(self.path / PROGRESS, {"version": PROGRESS_VERSION, **progress})

    def write_failure(self, progress: dict[str, Any], rank: int) -> None:
        """Any rank may: on GPUs, the main one can be killed while it waits for the one that failed."""
        progress = progress | {"error": inert(without_secrets(progress["error"]))}
        with suppress(OSError, InputError):
            if (self.progress() or {}).get("status") != "failed":  # the first to fail knows the cause
                write_json(own := self.path / f".failure-{rank}", {"version": PROGRESS_VERSION, **progress})
                own.replace(self.path / PROGRESS)
            with (self.path / LOG).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"Rank {rank} failed: {progress['error']}\n")

    def recipe(self) -> Recipe | None:
        return load_recipe(self.path / RECIPE) if self.progress() and (self.path / RECIPE).is_file() else None

    def has_finished(self, recipe: Recipe) -> bool:
        """Whether this very recipe has finished here. That needs neither torch nor the data."""
        if (self.progress() or {}).get("status") != "finished" or not self.final.exists():
            return False
        earlier = self.recipe()
        return earlier is not None and not changes(earlier, recipe)

    def check_usable(self) -> None:
        # Before a run's first step on this machine, there may be only what came, or began to come, from its mirror.
        if self.progress() is None and not any(self.checkpoints.glob(f"*step-{'[0-9]' * 8}*")):
            # A job's logs come first too, and its script may have made empty folders.
            others = (entry for entry in self.path.glob("[!.]*") if entry.name not in (STOP, SLURM))
            if self.path.is_file() or any(not entry.is_dir() or files_under(entry) for entry in others):
                ownership.require_vacant(self.path)
        elif (self.path / "config.json").exists():
            raise InputError(f"{self.path} is a checkpoint. Set `output` to its run, or branch off with resume_from.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.check_usable()
        is_new = not self.path.exists()
        with locked(self.path, f"Another trainer is running in {self.path}. Stop it, or choose another output."):
            try:
                yield
            finally:
                if is_new and [entry.name for entry in self.path.iterdir()] == [".lock"]:  # refused before it began
                    with suppress(OSError):
                        (self.path / ".lock").unlink()
                        self.path.rmdir()

    def delete_checkpoint(self, path: Path) -> None:
        """Renamed first, so that a kill leaves nothing that looks like a checkpoint."""
        self._finish_deleting(path.rename(path.with_name(f".{path.name}.deleted")))

    def _finish_deleting(self, path: Path) -> None:
        if not ownership.delete(path):
            name = str(self.checkpoints / f"left-in-{path.stem[1:]}")
            left = path.rename(ownership.free_name(name, os.path.exists))
            log.warning(f"{path.stem[1:]} has expired. The files of yours that it held are now in {left}.")

    def clear_leftovers(self) -> None:
        for path in sorted(self.checkpoints.glob(".step-*")):
            if path.suffix == ".deleted":
                self._finish_deleting(path)
            elif path.suffix in (".partial", ".fetching"):
                if path.suffix == ".partial":
                    log.warning(f"The last launch ended while saving {path.stem[1:]}; that part is discarded.")
                shutil.rmtree(path)
        (self.path / STOP).unlink(missing_ok=True)
