"""Writing checkpoints.

Training stalls only while each rank copies its share; a thread does the rest.
"""

import copy
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenmill.common import ownership
from tokenmill.common.files import sync_folder
from tokenmill.common.run_layout import STATE, Status, checkpoints_of
from tokenmill.release import weights
from tokenmill.release.weights import Region
from tokenmill.train.checkpoint.description import RunDescription
from tokenmill.train.checkpoint.layout import CheckpointLayout
from tokenmill.train.checkpoint.mirror import Uploader
from tokenmill.train.checkpoint.retention import Retention
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.checkpoint.stored import PLACES
from tokenmill.train.checkpoint.transfer import Key, Shipment, plan_transfers
from tokenmill.train.engines import Engine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """This rank's share of one checkpoint, as a copy that further training does not change."""

    shipment: Shipment
    state: RunState
    status: Status
    stall_seconds: float


class Saver:
    def __init__(
        self,
        engine: Engine,
        folder: RunFolder,
        description: RunDescription,
        retention: Retention,
        uploader: Uploader | None = None,
        on_saved: Callable[[RunState, Path], None] | None = None,
    ) -> None:
        """`on_saved` is called on the main rank, from the thread that saves."""
        self.engine = engine
        self.world = engine.world
        self.folder = folder
        self.description = description
        self.retention = retention
        self.uploader = uploader
        self.on_saved = on_saved

        self.layout = CheckpointLayout(engine.adapter, engine.shapes_of, self.world.size)
        transfers = plan_transfers(self.layout.writers, self.world.gather(self._own_regions()))
        rank = self.world.rank
        self.transfers = [each for each in transfers if rank in (each.sender, each.writer)]
        self.pending: Future[str | None] | None = None

    def save(self, state: RunState, status: Status) -> None:
        started = time.perf_counter()
        self.wait()
        shipment = Shipment(self.transfers, self.world, self._read_own)
        snapshot = Snapshot(shipment, copy.deepcopy(state), status, time.perf_counter() - started)

        # A thread for each save, since one that has run a torch operator keeps its OpenMP workers.
        # With more workers than cores, OpenMP sleeps between operators instead of spinning, which
        # costs a small model 40% of its throughput.
        writer = ThreadPoolExecutor(1)
        self.pending = writer.submit(self._write, snapshot)
        writer.shutdown(wait=False)

    def wait(self) -> str | None:
        """Until the last save is over. Returns why it failed, if it did."""
        return self.pending.result() if self.pending else None

    def _own_regions(self) -> dict[Key, Region]:
        engine = self.engine
        regions = {}
        for kind, name in self.layout.writers:
            if name in engine.buffers.values:  # which every rank has whole
                regions[kind, name] = Region.whole(engine.buffers.values[name].shape)
            elif engine.holds(name):
                regions[kind, name] = engine.region(name, kind)
        return regions

    def _read_own(self, key: Key) -> Tensor:
        kind, name = key
        buffers = self.engine.buffers.values
        return buffers[name] if name in buffers else self.engine.read_own(name, kind)

    def _write(self, snapshot: Snapshot) -> str | None:
        started = time.perf_counter()
        path = self.folder.checkpoint_at(snapshot.state.step)
        partial = path.with_name(f".{path.name}.partial")

        digests: dict[str, str] = {}
        shipment = snapshot.shipment
        shipment.start()
        problem = _attempt(lambda: digests.update(self._write_tensors(partial, shipment)))
        shipment.finish()
        for other_problem, other_digests in self.world.gather((problem, digests), background=True):
            problem = problem or other_problem
            digests |= other_digests

        if self.world.is_main:
            problem = problem or _attempt(lambda: self._commit(partial, path, digests, snapshot))
            if problem:
                shutil.rmtree(partial, ignore_errors=True)
                log.warning(
                    f"Step {snapshot.state.step} was not saved: {problem}. "
                    "The earlier checkpoints are untouched."
                )
            else:
                self._follow_up(path, snapshot, time.perf_counter() - started)
        return self.world.gather(problem, background=True)[0]

    def _write_tensors(self, partial: Path, shipment: Shipment) -> dict[str, str]:
        """Gives each file's checksum. A tensor is let go of as soon as it is written."""
        (partial / STATE).mkdir(parents=True, exist_ok=True)
        sets = self.layout.tensor_sets(shipment.receive)
        digests = {}
        for kind, file, shapes in self.layout.files_of(self.world.rank):
            digests[file] = weights.write_file(
                partial / file, shapes, torch.float32, sets[kind].read, sets[kind].own_types
            )
        return digests

    def _commit(
        self, partial: Path, path: Path, digests: dict[str, str], snapshot: Snapshot
    ) -> None:
        for kind, (inner, stem) in PLACES.items():
            weights.write_index(partial / inner, stem, self.layout.files[kind], torch.float32)
        self.description.write_around_tensors(partial, snapshot.state, snapshot.status)
        ownership.seal(partial, digests)
        sync_folder(partial)
        partial.rename(path)  # only now does it count

    def _follow_up(self, path: Path, snapshot: Snapshot, seconds: float) -> None:
        log.info(
            f"Saved step {snapshot.state.step}: {snapshot.stall_seconds:.2f} s of stall, "
            f"{seconds:.1f} s to write."
        )
        if self.uploader:
            self.uploader.send(path)
        if self.on_saved:
            self.on_saved(snapshot.state, path)
        problem = _attempt(self._delete_expired)
        if problem:
            log.warning(f"An old checkpoint could not be deleted: {problem}.")

    def _delete_expired(self) -> None:
        existing = checkpoints_of(self.folder.path)
        for step in self.retention.expired(existing):
            is_being_sent = self.uploader and self.uploader.sending == existing[step]
            if not is_being_sent:
                self.folder.delete_checkpoint(existing[step])


def _attempt(work: Callable[[], None]) -> str | None:
    """Return a failure as text: it must reach the waiting ranks, and must not cost the run."""
    try:
        work()
    except Exception as error:
        return str(error) or repr(error)
    return None
