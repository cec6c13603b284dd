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
from tokenmill.data.files import files_under
from tokenmill.release.locate import CHECKPOINTS, METRICS, RECIPE, checkpoint_name, checkpoints_of, step_of
from tokenmill.train.checkpoint import CHECKSUMS, STATE, expired
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import changes, load_recipe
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
        self.borders: list[int] = []  # of stages; their checkpoints are kept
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

    def steps(self) -> list[int]:
        """Of the complete checkpoints."""
        names = (Path(file).parent.name for file in self.fs.glob(f"{self.root}/{CHECKPOINTS}/step-*/{CHECKSUMS}"))
        return sorted(step for step in map(step_of, names) if step is not None)

    def owner(self) -> str | None:
        path = f"{self.root}/{OWNER}"
        return json.loads(self.fs.cat_file(path))["run_id"] if self.fs.exists(path) else None

    def fetch_newer(self, after: int, below: float, run_id: str | None) -> int | None:
        """Bring the newest checkpoint between two steps into the run's folder, and return its step."""
        try:
            steps, owner = self.steps(), self.owner()
            if steps and run_id and owner != run_id:
                raise InputError(
                    f"{self.url} is the mirror of another run. Give each run a checkpoint.mirror of its own."
                )
            if (step := max((step for step in steps if after < step < below), default=None)) is not None:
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
        for file in sorted(self.fs.find(source), key=lambda file: not file.endswith(RECIPE)):
            (target := partial / Path(file).relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            self.fs.get_file(file, str(target))
            if target == partial / STATE / RECIPE and not self.folder.progress():
                self._refuse_another_experiment(target)
        partial.rename(self.folder.checkpoints / name)
        if self.fs.exists(f"{self.root}/{METRICS}"):
            self.fs.get_file(f"{self.root}/{METRICS}", str(self.folder.path / METRICS))

    def _refuse_another_experiment(self, stored: Path) -> None:
        """A new output with new settings is a variant whose recipe still names the first run's mirror."""
        try:
            changed = changes(load_recipe(stored), self.recipe)
        except InputError:  # a damaged copy, which its checksums will show
            return
        differing = [key for key in changed if not INCIDENTAL.fullmatch(key)]
        if "output" in changed and differing:
            shutil.rmtree(stored.parents[1])
            with suppress(OSError):
                self.folder.checkpoints.rmdir()
            raise InputError(
                f"{self.url} is the mirror of {changed['output'][0]}, which differs in {differing[0]}. "
                "Give each run a checkpoint.mirror of its own. To go on with that run, keep its output or its settings."
            )

    def catch_up(self, run_id: str) -> None:
        """Send what an earlier launch saved but did not live to copy."""
        self.run_id = run_id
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
                if self.steps():
                    raise FileExistsError("it holds another run")
                self.fs.makedirs(self.root, exist_ok=True)
                self.fs.pipe_file(
                    f"{self.root}/{OWNER}", json.dumps({"version": VERSION, "run_id": self.run_id}).encode()
                )
            self._remove(target)
            if (metrics := self.folder.path / METRICS).exists():
                self.fs.pipe_file(f"{self.root}/{METRICS}", metrics.read_bytes())
            for file in sorted(files_under(path), key=lambda file: file.name == CHECKSUMS):
                destination = f"{target}/{file.relative_to(path)}"
                self.fs.makedirs(destination.rpartition("/")[0], exist_ok=True)
                self.fs.put_file(str(file), destination)
            for step in expired(self.steps(), self.recipe.checkpoint, self.borders):
                self._remove(f"{self.root}/{CHECKPOINTS}/{checkpoint_name(step)}")
        except Exception as error:
            log.warning(f"{path.name} was not copied to the mirror {self.url}: {error!r}. The run goes on.")
        finally:
            self.sending = None

    def _remove(self, target: str) -> None:
        for path in (f"{target}/{CHECKSUMS}", target):
            if self.fs.exists(path):
                self.fs.rm(path, recursive=True)
