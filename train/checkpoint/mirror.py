"""A second copy of a run's checkpoints, in a folder or at an fsspec URL, in case a disk is lost."""

import functools
import json
import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from tokenmill import InputError
from tokenmill.common import ownership
from tokenmill.common.files import require_known_version
from tokenmill.common.ownership import CHECKSUMS
from tokenmill.common.policies import Incidental
from tokenmill.common.retries import with_retries
from tokenmill.common.run_layout import (
    CHECKPOINTS,
    METRICS,
    checkpoint_name,
    checkpoints_of,
    step_of,
)
from tokenmill.common.schema import policy_of
from tokenmill.data.remote import Remote
from tokenmill.train.checkpoint.retention import Retention
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.config.changes import changes
from tokenmill.train.config.recipe import Recipe

log = logging.getLogger(__name__)

VERSION = 1
QUIET_SECONDS = 0.5
OWNER = "mirror.json"
ONE_EACH = "Give each run a checkpoint.mirror of its own."


class Mirror:
    """Laid out like the run.

    Object stores cannot rename, so a checkpoint counts once its checksums exist.
    """

    def __init__(self, recipe: Recipe, run: Path) -> None:
        self.recipe = recipe
        self.run = run
        self.url = str(recipe.checkpoint.mirror)
        if Path(self.url).resolve().is_relative_to(run.resolve()):
            raise InputError(f"checkpoint.mirror lies within {run}. Name a place on another disk.")
        try:
            self.files, root = Remote.at(self.url).locate()
        except (ImportError, ValueError) as error:
            raise InputError(
                f"checkpoint.mirror cannot be {self.url}: {error}. Install its fsspec package."
            ) from error
        self.root = root.rstrip("/")

    def steps(self) -> list[int]:
        """Of the complete checkpoints."""
        folder = f"{self.root}/{CHECKPOINTS}"
        names = (
            name
            for name in self._names_in(folder)
            if self.files.exists(f"{folder}/{name}/{CHECKSUMS}")
        )
        return sorted(step for step in map(step_of, names) if step is not None)

    def _names_in(self, folder: str) -> list[str]:
        self.files.invalidate_cache(folder)
        if not self.files.exists(folder):
            return []
        return [Path(path).name for path in self.files.ls(folder, detail=False)]

    # Whose it is.

    def owner(self) -> str | None:
        path = f"{self.root}/{OWNER}"
        if not self.files.exists(path):
            return None
        # Not `read_versioned`, which would take a passing network error for damage.
        record = json.loads(self.files.cat_file(path))
        require_known_version(self.url, record["version"], VERSION)
        return record["run_id"]

    def claim(self, run_id: str) -> None:
        if self.owner() != run_id:
            self._require_own(run_id)
            self.files.makedirs(self.root, exist_ok=True)
            owner = json.dumps({"version": VERSION, "run_id": run_id})
            self.files.pipe_file(f"{self.root}/{OWNER}", owner.encode())

    def _require_own(self, run_id: str | None) -> None:
        """It must be vacant, or a mirror with no other run's checkpoints.

        Without `run_id`, any run's will do.
        """
        owner = self.owner()
        if owner is None:
            names = self._names_in(self.root)
            if any(not name.startswith(".") and name != "lost+found" for name in names):
                raise InputError(
                    f"{self.url} already holds something else. "
                    "Choose a new or empty checkpoint.mirror."
                )
        elif run_id and owner != run_id and self.steps():
            raise InputError(f"{self.url} is the mirror of another run. {ONE_EACH}")

    def _why_another_run(self, stored: Checkpoint) -> str | None:
        """Name the run that saved `stored`, unless this launch continues that run.

        A run may go on in a new output. A variant or a copy that still names its mirror may not.
        """
        try:
            changed = changes(stored.recipe, self.recipe)
        except InputError:  # a damaged copy, which its checksums will show
            return None
        if "output" not in changed:
            return None
        for key in changed:
            if policy_of(Recipe, key, Incidental) is None:
                return f"{stored.recipe.output}, which differs in {key}"
        if stored.has_original_elsewhere(self.run):
            return f"{stored.recipe.output}, which still exists"
        return None

    # Fetching.

    def fetch_newer(self, local: Checkpoint | None, below: float) -> int | None:
        """Fetch the newest checkpoint after `local` and before step `below`; return its step."""
        local_step = 0
        run_id = None
        if local:
            local_step = local.state().step
            # A copy that trains on is a run of its own.
            run_id = "a copy" if local.has_original_elsewhere(self.run) else local.state().run_id
        try:
            self._require_own(run_id)
            step = max((step for step in self.steps() if local_step < step < below), default=None)
            if step is not None:
                self._fetch(checkpoint_name(step))
            return step
        except InputError:
            raise
        except Exception as error:  # each file system has errors of its own
            if local is None:  # starting from nothing would throw away what may be there
                raise InputError(
                    f"{self.url} cannot be read ({error!r}). Fix it, or set checkpoint.mirror=null."
                ) from error
            log.warning(
                f"The mirror {self.url} cannot be read ({error!r}); "
                "going on from the local checkpoint."
            )
            return None

    def _fetch(self, name: str) -> None:
        log.info(f"Fetching {name} from {self.url}.")
        source = f"{self.root}/{CHECKPOINTS}/{name}"
        partial = self.run / CHECKPOINTS / f".{name}.fetching"
        shutil.rmtree(partial, ignore_errors=True)
        files = self.files.find(source)

        # The small files first, since they say whose checkpoint it is.
        small_files = [file for file in files if not file.endswith(".safetensors")]
        self._download(small_files, source, partial)
        other_run = self._why_another_run(Checkpoint(partial))
        if other_run:
            shutil.rmtree(partial)
            with suppress(OSError):
                partial.parent.rmdir()
            raise InputError(f"{self.url} is the mirror of {other_run}. {ONE_EACH}")
        self._download([file for file in files if file.endswith(".safetensors")], source, partial)

        partial.rename(partial.with_name(name))
        if self.files.exists(f"{self.root}/{METRICS}"):
            self.files.get_file(f"{self.root}/{METRICS}", str(self.run / METRICS))

    def _download(self, files: list[str], source: str, folder: Path) -> None:
        for file in files:
            target = folder / Path(file).relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            with_retries(functools.partial(self.files.get_file, file, str(target)))

    # Sending.

    def has(self, folder: Path) -> bool:
        return self.files.exists(f"{self._place_of(folder)}/{CHECKSUMS}")

    def upload(self, folder: Path) -> None:
        """A checkpoint or final/, and with it the metrics."""
        place = self._place_of(folder)
        digests = ownership.claimed(folder)
        ownership.clear(self.files, place, incoming=digests)
        if (self.run / METRICS).exists():
            self.files.pipe_file(f"{self.root}/{METRICS}", (self.run / METRICS).read_bytes())

        def put(name: str) -> None:
            target = f"{place}/{name}"
            self.files.makedirs(target.rpartition("/")[0], exist_ok=True)
            self.files.put_file(str(folder / name), target)

        for name in (*digests, CHECKSUMS):
            with_retries(functools.partial(put, name))

    def delete(self, step: int) -> None:
        place = f"{self.root}/{CHECKPOINTS}/{checkpoint_name(step)}"
        ownership.clear(self.files, place, incoming={})

    def _place_of(self, folder: Path) -> str:
        return f"{self.root}/{folder.relative_to(self.run)}"


class Uploader:
    """Keeps a mirror up to date from a thread of the main rank. A failure never costs the run."""

    def __init__(self, mirror: Mirror, run_id: str, retention: Retention) -> None:
        self.mirror = mirror
        self.run_id = run_id
        self.retention = retention
        self.sending: Path | None = None
        self.is_closed = False
        self.is_abandoned = False
        # Each folder, and whether a copy that is there already will do. None ends the thread.
        self.queue: SimpleQueue[tuple[Path, bool] | None] = SimpleQueue()
        # An earlier launch may have ended before it copied these. The newest matters most.
        for path in reversed(checkpoints_of(mirror.run).values()):
            self.queue.put((path, True))
        # A daemon, so that the process can end in the middle of a file.
        self.thread = threading.Thread(target=self._keep_sending, daemon=True)
        self.thread.start()

    def send(self, folder: Path) -> None:
        self.queue.put((folder, False))

    def close(self, is_out_of_time: Callable[[], bool]) -> bool:
        """Wait for the copies, unless time runs out. Returns whether they have all been tried."""
        if self.is_closed:
            return not self.is_abandoned
        self.is_closed = True
        self.queue.put(None)
        self.thread.join(QUIET_SECONDS)
        if self.thread.is_alive() and not is_out_of_time():
            log.info(f"Waiting for the copy to {self.mirror.url}.")
        while self.thread.is_alive():
            if is_out_of_time():
                log.info(f"Time is up, so the next launch completes the copy to {self.mirror.url}.")
                self.is_abandoned = True
                return False
            self.thread.join(QUIET_SECONDS)
        return True

    def _keep_sending(self) -> None:
        for folder, unless_there in iter(self.queue.get, None):
            if self.is_abandoned:
                return
            self.sending = folder
            try:
                self._send(folder, unless_there)
            except Exception as error:
                log.warning(
                    f"{folder.name} was not copied to the mirror {self.mirror.url}: {error!r}. "
                    "The run goes on."
                )
            self.sending = None

    def _send(self, folder: Path, unless_there: bool) -> None:
        mirror = self.mirror
        has_expired = not folder.exists()  # while it waited
        if has_expired or (unless_there and mirror.has(folder)):
            return
        mirror.claim(self.run_id)
        mirror.upload(folder)
        for step in self.retention.expired(mirror.steps()):
            mirror.delete(step)
