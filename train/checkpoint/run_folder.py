"""A run's folder: whose it is, who is writing to it, and how the run stands."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common import ownership
from tokenmill.common.display import inert, without_secrets
from tokenmill.common.files import locked, write_json
from tokenmill.common.paths import files_under
from tokenmill.common.run_layout import (
    CHECKPOINTS,
    FINAL,
    LOG,
    PROGRESS,
    PROGRESS_VERSION,
    RECIPE,
    SLURM,
    STOP,
    Status,
    checkpoint_name,
    progress_in,
)
from tokenmill.train.config.changes import changes
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.recipe_files import read_back

log = logging.getLogger(__name__)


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

    def checkpoint_at(self, step: int) -> Path:
        return self.checkpoints / checkpoint_name(step)

    def progress(self) -> dict[str, Any] | None:
        return progress_in(self.path)

    def status(self) -> str | None:
        return (self.progress() or {}).get("status")

    def write_progress(self, progress: dict[str, Any]) -> None:
        write_json(self.path / PROGRESS, {"version": PROGRESS_VERSION, **progress})

    def write_failure(self, progress: dict[str, Any], error: str, rank: int) -> None:
        """Any rank calls this: on GPUs, the main one may be killed while it waits for another."""
        error = inert(without_secrets(error))
        with suppress(OSError, InputError):
            if self.status() != Status.FAILED:  # the first to fail knows the cause
                own = self.path / f".failure-{rank}"
                write_json(own, {"version": PROGRESS_VERSION, **progress, "error": error})
                own.replace(self.path / PROGRESS)
            with (self.path / LOG).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"Rank {rank} failed: {error}\n")

    def recipe(self) -> Recipe | None:
        if self.progress() is None or not (self.path / RECIPE).is_file():
            return None
        return read_back(self.path / RECIPE)

    @property
    def is_finished(self) -> bool:
        return self.status() == Status.FINISHED and self.final.exists()

    def has_finished(self, recipe: Recipe) -> bool:
        """Whether this very recipe has finished here. That needs neither torch nor the data."""
        if not self.is_finished:
            return False
        earlier = self.recipe()
        return earlier is not None and not changes(earlier, recipe)

    def check_usable(self) -> None:
        """Refuse a folder that is neither vacant nor a run's."""
        # A run that was fetched from its mirror, even in part, has no progress.json yet.
        has_checkpoints = any(self.checkpoints.glob(f"*step-{'[0-9]' * 8}*"))
        if self.progress() is not None or has_checkpoints:
            if (self.path / "config.json").exists():
                raise InputError(
                    f"{self.path} is a checkpoint. "
                    "Set `output` to its run, or branch off with resume_from."
                )
            return
        # A Slurm job writes its logs before the run begins, and may have made empty folders.
        others = (entry for entry in self.path.glob("[!.]*") if entry.name not in (STOP, SLURM))
        if self.path.is_file() or any(not entry.is_dir() or files_under(entry) for entry in others):
            ownership.require_vacant(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.check_usable()
        is_new = not self.path.exists()
        refusal = f"Another trainer is running in {self.path}. Stop it, or choose another output."
        with locked(self.path, refusal):
            try:
                yield
            finally:
                # The run was refused before it began.
                if is_new and os.listdir(self.path) == [".lock"]:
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
            log.warning(
                f"{path.stem[1:]} has expired. The files of yours that it held are now in {left}."
            )

    def clear_leftovers(self) -> None:
        for path in sorted(self.checkpoints.glob(".step-*")):
            if path.suffix == ".deleted":
                self._finish_deleting(path)
            elif path.suffix in (".partial", ".fetching"):
                if path.suffix == ".partial":
                    log.warning(
                        f"The last launch ended while saving {path.stem[1:]}; "
                        "that part is discarded."
                    )
                shutil.rmtree(path)
        (self.path / STOP).unlink(missing_ok=True)
