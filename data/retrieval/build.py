"""Building a store: chunks, vectors, the index, neighbours.

Each phase is skipped once its files are there.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch

from tokenmill import InputError
from tokenmill.common.files import atomic_write, locked
from tokenmill.data.formats.shard import Integers
from tokenmill.data.retrieval import layout
from tokenmill.data.retrieval.documents import OwnChunks
from tokenmill.data.retrieval.embedder import Embedder
from tokenmill.data.retrieval.index import TARGET_RECALL, Index, exact_nearest
from tokenmill.data.retrieval.layout import NONE, Samples, Settings, StoreManifest, Vectors
from tokenmill.data.retrieval.parts import Parts, progress
from tokenmill.data.retrieval.prepare import earlier_build, prepare
from tokenmill.data.retrieval.store import Database, Store, Use, window_chunks
from tokenmill.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Result = TypeVar("Result")

BATCH = 2**11  # chunks
RECALL_QUERIES = 512
UNFINISHED = "unfinished"


class Team(Protocol):
    """The processes of a build. Both methods wait for all of them."""

    rank: int
    size: int
    device: torch.device

    def together(self, work: Callable[[], Result]) -> Result: ...
    def on_main(self, work: Callable[[], Result]) -> Result: ...


def build(
    folder: Path,
    settings: Settings,
    uses: Sequence[Use],
    tokenizer: Tokenizer,
    encoder: str,
    team: Team,
) -> dict[str, float]:
    """Gives the chunks per second of each phase that had work left.

    Every process must see the same `folder`.
    """

    def begin() -> StoreManifest:
        earlier = earlier_build(folder, settings, uses)
        if earlier is None or not earlier.finished:
            busy = f"Another process is building {folder}. Wait for it, or choose another store."
            cleanup.enter_context(locked(folder, busy))
            # Another build may have held the lock until now.
            earlier = earlier_build(folder, settings, uses)
        if earlier and (earlier.finished or (folder / layout.CHUNKS).exists()):
            return earlier
        return prepare(folder, settings, uses, tokenizer, encoder)

    with ExitStack() as cleanup:
        manifest = team.on_main(begin)
        if manifest.finished:
            Store(folder, manifest)  # notices files that are missing or cut short
            log.info("This store is finished already.")
            return {}
        log.info(
            f"{manifest.documents:,} documents, {manifest.chunks:,} chunks, index "
            f"{manifest.factory}"
        )
        builder = team.together(lambda: _Builder(folder, manifest, uses, tokenizer, team))
        if not team.on_main((folder / layout.INDEX).exists):
            builder.make_index()
        builder.find_neighbors()
        team.on_main(builder.finish)
        return builder.throughputs


class _Builder:
    def __init__(
        self,
        folder: Path,
        manifest: StoreManifest,
        uses: Sequence[Use],
        tokenizer: Tokenizer,
        team: Team,
    ) -> None:
        if not (folder / layout.CHUNKS).exists():
            raise InputError(
                f"Process {team.rank} does not see {folder}. Put the store on a disk that all "
                "share."
            )
        self.folder = folder
        self.manifest = manifest
        self.settings = manifest.settings
        self.team = team
        # Training streams come last, so they win where a fingerprint is in both roles.
        training_last = sorted(uses, key=lambda use: use[2])
        self.streams = {stream.fingerprint: stream for stream, _, _ in training_last}
        self.database = Database(folder, manifest)
        self.embedder = Embedder(folder / layout.EMBEDDER, tokenizer, team.device)
        self.throughputs: dict[str, float] = {}  # chunks per second, by phase

    @contextmanager
    def _timed(self, phase: str, chunks: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if chunks:
            seconds = time.perf_counter() - began
            throughput = chunks / seconds
            self.throughputs[phase] = throughput
            log.info(
                f"{phase}: {chunks:,} chunks in {seconds:,.1f} s, "
                f"{throughput:,.0f} chunks per second"
            )

    def make_index(self) -> None:
        team = self.team
        parts = Parts(self.folder / UNFINISHED / "vectors", items=self.database.size, batch=BATCH)

        def embed(chunks: range) -> Vectors:
            return self.embedder(self.database.tokens(np.array(chunks)))

        with self._timed("Embedding", team.on_main(parts.items_left)):
            team.together(lambda: parts.write(embed, "Embedding", team.rank, team.size))
        with self._timed("Indexing", parts.items):
            team.on_main(lambda: self._write_index(parts))

    def _write_index(self, parts: Parts) -> None:
        dimensions = self.embedder.dimensions
        index = Index.empty(self.manifest.factory, self.settings.search, dimensions)

        def batches() -> Iterator[Vectors]:
            for batch in parts.read(4 * dimensions):
                yield np.frombuffer(batch, np.float32).reshape(-1, dimensions)

        with progress("Indexing", parts.items) as advance:
            index.fit(batches(), parts.items)
            for vectors in batches():
                index.add(vectors)
                advance(len(vectors))
        if self.manifest.factory != "Flat":
            self._check_recall(index, batches())
        with atomic_write(self.folder / layout.INDEX) as file:
            index.write(file)
        shutil.rmtree(parts.folder)

    def _check_recall(self, index: Index, batches: Iterator[Vectors]) -> None:
        """On evenly spaced chunks as queries. As in training, none may find its own document."""
        size = self.database.size
        count = self.settings.stored_neighbors
        chunks = np.unique(np.arange(RECALL_QUERIES) * size // RECALL_QUERIES)
        queries = self.embedder(self.database.tokens(chunks))
        excluded = self.database.own_documents(chunks)[:, None]  # [queries, 1, 2]
        exact = exact_nearest(queries, batches, count, excluded)
        measure = index.recall if self.settings.search else index.widen_for
        recall = measure(queries, exact, excluded)
        finding = (
            f"The index finds {recall:.0%} of the nearest {count}, for {len(chunks)} chunks "
            "against exact search."
        )
        if recall >= TARGET_RECALL:
            log.info(finding)
        else:
            if self.settings.search:
                limit = "retrieval.search=null would search more of it"
            else:
                limit = "its codes are too short"
            log.warning(f"{finding} That is below {TARGET_RECALL:.0%}: {limit}.")

    def find_neighbors(self) -> None:
        index = self.team.together(
            lambda: Index.load(self.folder / layout.INDEX, self.settings.search)
        )
        tables = {
            layout.neighbors_file(each.fingerprint, each.seq_len): each
            for each in self.manifest.samples
        }
        names = self.team.on_main(
            lambda: [name for name in tables if not (self.folder / name).exists()]
        )
        # Chunks per window.
        widths = {name: tables[name].seq_len // self.settings.chunk_length for name in names}
        parts = {}
        for name in names:
            batch = max(1, BATCH // widths[name])
            parts[name] = Parts(self.folder / UNFINISHED / name, tables[name].windows, batch)

        def chunks_left() -> int:
            return sum(parts[name].items_left() * widths[name] for name in names)

        with self._timed("Searching", self.team.on_main(chunks_left)):
            for number, name in enumerate(names, 1):
                label = f"Searching, source {number} of {len(names)}"
                self._write_table(index, tables[name], parts[name], label)

    def _write_table(self, index: Index, samples: Samples, parts: Parts, label: str) -> None:
        team = self.team
        stream = self.streams[samples.fingerprint]
        seq_len = samples.seq_len
        length = self.settings.chunk_length
        count = self.settings.stored_neighbors
        own = OwnChunks(stream, self.streams, self.database, self.settings)

        def search(windows: range) -> Integers:
            starts = [window * seq_len for window in windows]
            vocab_size = self.embedder.tokenizer.size
            stream.prefetch(starts[0], len(starts) * seq_len)
            queries = np.concatenate(
                [window_chunks(stream, seq_len, start, length, vocab_size) for start in starts]
            )
            # The inputs, and the last target.
            ranges = [own.of(start, seq_len + 1) for start in starts]
            # [windows, ranges, 2], padded with empty ranges.
            excluded = np.zeros((len(starts), max(map(len, ranges)), 2), np.int64)
            for row, each in zip(excluded, ranges, strict=True):
                row[: len(each)] = np.reshape(each, (-1, 2))
            whole = queries[:, -1] != NONE  # a chunk cut short by the stream's end finds nothing
            found = np.full((len(queries), count), NONE, "<i8")
            excluded = excluded.repeat(seq_len // length, axis=0)[whole]
            found[whole], _ = index.nearest(self.embedder(queries[whole]), count, excluded)
            return found

        def join() -> None:
            with atomic_write(self.folder / parts.folder.name) as file:
                file.writelines(parts.read(8 * count * (seq_len // length)))
            shutil.rmtree(parts.folder)

        team.together(lambda: parts.write(search, label, team.rank, team.size))
        team.on_main(join)

    def finish(self) -> None:
        Store(self.folder, self.manifest)  # notices files that are missing or cut short
        shutil.rmtree(self.folder / UNFINISHED, ignore_errors=True)
        replace(self.manifest, finished=True).save(self.folder)
