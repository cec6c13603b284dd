"""A second copy of a run's checkpoints, in a folder or at an fsspec URL, for when the machine takes its disk along."""

import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fsspec

from tokenmill import InputError
from tokenmill.data import ownership
from tokenmill.data.ownership import CHECKSUMS
from tokenmill.release.locate import CHECKPOINTS, METRICS, checkpoint_name, checkpoints_of, step_of
from tokenmill.train.checkpoint import Checkpoint
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import changes
from tokenmill.train.retention import Retention
from tokenmill.train.run_folder import RunFolder

log = logging.getLogger(__name__)

VERSION = 1
OWNER = "mirror.json"
# What may differ when a run goes on in a new output on another machine. Any other change makes it another experiment.
INCIDENTAL = re.compile(
    r"(stages\.\d+\.)?("
    r"output|tokenizer|data\.train\.\d+\.(path|name)|data\.(valid|max_epochs|skip_batches)|retrieval\.(store|embedder)"
    r"|engine|offload|parallel|batch\.micro|compile|attention|tf32|activation_checkpointing|requires"
    r"|only_stage|checkpoint|guard|log|validation|evaluation"
    r")(\..*)?"
)


class Mirror:
    """Laid out like the run. Object stores cannot rename, so a checkpoint counts once its checksums exist."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self.recipe = recipe
        self.folder = folder
        self.retention: Retention | None = None
        self.url = str(recipe.checkpoint.mirror)
        if Path(self.url).resolve().is_relative_to(folder.path.resolve()):
            raise InputError(f"checkpoint.mirror lies within {folder.path}. Name a place on another disk.")
        try:
            self.fs, root = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise InputError(f"checkpoint.mirror cannot be {self.url}: {error}. Install its fsspec package.") from None
        self.root = root.rstrip("/")
        self.thread = ThreadPoolExecutor(1)
        self.sending: Path | None = None
        self.run_id: str | None = None

    def _names_in(self, folder: str) -> list[str]:
        self.fs.invalidate_cache(folder)
        return [Path(path).name for path in self.fs.ls(folder, detail=False)] if self.fs.exists(folder) else []

    def steps(self) -> list[int]:
        """Of the complete checkpoints."""
        folder = f"{self.root}/{CHECKPOINTS}"
        names = (name for name in self._names_in(folder) if self.fs.exists(f"{folder}/{name}/{CHECKSUMS}"))
        return sorted(step for step in map(step_of, names) if step is not None)

    def _require_own(self, run_id: str | None) -> None:
        """It must be vacant, or a mirror with no other run's checkpoints. Without `run_id`, any run's will do."""
        if (owner := self.owner()) is None:
            if any(not name.startswith(".") and name != "lost+found" for name in self._names_in(self.root)):
                raise InputError(f"{self.url} already holds something else. Choose a new or empty checkpoint.mirror.")
        elif run_id and owner != run_id and self.steps():
            raise InputError(f"{self.url} is the mirror of another run. Give each run a checkpoint.mirror of its own.")

    def owner(self) -> str | None:
        path = f"{self.root}/{OWNER}"
        return json.loads(self.fs.cat_file(path))["run_id"] if self.fs.exists(path) else None

    def fetch_newer(self, after: int, below: float, run_id: str | None) -> int | None:
        """Bring the newest checkpoint between two steps into the run's folder, and return its step."""
        try:
            self._require_own(run_id)
            if (step := max((step for step in self.steps() if after < step < below), default=None)) is not None:
                self._fetch(checkpoint_name(step))
            return step
        except InputError:
            raise
        except Exception as error:  # each file system has errors of its own
            if not after:  # starting from nothing would throw away what may be there
                raise InputError(
                    f"{self.url} cannot be read ({error!r}). Mend it, or set checkpoint.mirror=null."
                ) from None
            log.warning(f"The mirror {self.url} cannot be read ({error!r}); going on from the local checkpoint.")
            return None

    def _fetch(self, name: str) -> None:
        log.info(f"Fetching {name} from {self.url}.")
        source, partial = f"{self.root}/{CHECKPOINTS}/{name}", self.folder.checkpoints / f".{name}.fetching"
        shutil.rmtree(partial, ignore_errors=True)
        files = self.fs.find(source)
        for is_tensors in (False, True):  # the small files first, since they say whose checkpoint it is
            for file in (file for file in files if file.endswith(".safetensors") == is_tensors):
                (target := partial / Path(file).relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                self.fs.get_file(file, str(target))
            if not is_tensors and (reason := self._why_another_run(Checkpoint(partial))):
                shutil.rmtree(partial)
                with suppress(OSError):
                    self.folder.checkpoints.rmdir()
                raise InputError(f"{self.url} is the mirror of {reason}. Give each run a checkpoint.mirror of its own.")
        partial.rename(self.folder.checkpoints / name)
        if self.fs.exists(f"{self.root}/{METRICS}"):
            self.fs.get_file(f"{self.root}/{METRICS}", str(self.folder.path / METRICS))

    def _why_another_run(self, stored: Checkpoint) -> str | None:
        """A run may go on in a new output. But a variant or a copy, whose recipe still names this mirror, may not."""
        try:
            changed = changes(stored.recipe, self.recipe)
            if "output" not in changed:
                return None
            if differing := [key for key in changed if not INCIDENTAL.fullmatch(key)]:
                return f"{stored.recipe.output}, which differs in {differing[0]}"
            return (
                f"{stored.recipe.output}, which still exists"
                if stored.has_original_elsewhere(self.folder.path)
                else None
            )
        except InputError:  # a damaged copy, which its checksums will show
            return None

    def catch_up(self, run_id: str, retention: Retention) -> None:
        """Send what an earlier launch saved but did not live to copy."""
        self.run_id, self.retention = run_id, retention
        for path in checkpoints_of(self.folder.path).values():
            self.send(path, unless_there=True)

    def send(self, path: Path, unless_there: bool = False) -> None:
        """Copy a folder of the run in the background."""
        self.thread.submit(self._send, path, unless_there)

    def wait(self) -> None:
        if self.sending:
            log.info(f"Waiting for the copy to {self.url}.")
        self.thread.shutdown()

    def _send(self, path: Path, unless_there: bool) -> None:
        self.sending = path
        try:
            target = f"{self.root}/{path.relative_to(self.folder.path)}"
            if not path.exists() or (unless_there and self.fs.exists(f"{target}/{CHECKSUMS}")):
                return  # a newer checkpoint has replaced it while it waited, or it is there already
            if self.owner() != self.run_id:
                self._require_own(self.run_id)
                self.fs.makedirs(self.root, exist_ok=True)
                self.fs.pipe_file(
                    f"{self.root}/{OWNER}", json.dumps({"version": VERSION, "run_id": self.run_id}).encode()
                )
            files = ownership.claimed(path)
            ownership.clear(self.fs, target, incoming=files)
            if (metrics := self.folder.path / METRICS).exists():
                self.fs.pipe_file(f"{self.root}/{METRICS}", metrics.read_bytes())
            for file in (*files, CHECKSUMS):
                destination = f"{target}/{file}"
                self.fs.makedirs(destination.rpartition("/")[0], exist_ok=True)
                self.fs.put_file(str(path / file), destination)
            assert self.retention is not None
            for step in self.retention.expired(self.steps()):
                ownership.clear(self.fs, f"{self.root}/{CHECKPOINTS}/{checkpoint_name(step)}", incoming={})
        except Exception as error:
            log.warning(f"{path.name} was not copied to the mirror {self.url}: {error!r}. The run goes on.")
        finally:
            self.sending = None
