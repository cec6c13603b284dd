"""Reading a store.

It holds no state but the shared maps of its files, so any thread may call it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill import InputError
from tokenmill.data.formats.shard import Integers, StoredArray
from tokenmill.data.identity import Content
from tokenmill.data.retrieval import layout
from tokenmill.data.retrieval.layout import NONE, Samples, StoreManifest
from tokenmill.data.stream import TokenStream

log = logging.getLogger(__name__)

Use = tuple[TokenStream, int, bool]  # a source, its seq_len, and whether it is trained on


def samples_of(uses: Sequence[Use]) -> list[Samples]:
    samples = [
        Samples(stream.fingerprint, len(stream), seq_len, is_training)
        for stream, seq_len, is_training in uses
    ]
    return list(dict.fromkeys(samples))


def digests_of(uses: Sequence[Use]) -> dict[str, str]:
    streams = {stream.fingerprint: stream for stream, _, _ in uses}
    return {fingerprint: Content.of(stream).digest for fingerprint, stream in streams.items()}


def has_other_content(manifest: StoreManifest, uses: Sequence[Use]) -> bool:
    return any(
        manifest.digests.get(fingerprint, digest) != digest
        for fingerprint, digest in digests_of(uses).items()
    )


def _stored(path: Path, dtype: str, length: int) -> StoredArray:
    expected = length * np.dtype(dtype).itemsize
    size = path.stat().st_size if path.is_file() else 0
    if size != expected:
        raise layout.damaged(path, f"it has {size:,} of {expected:,} bytes")
    return StoredArray.at(path, dtype, 0, length)


class Database:
    """The chunks of the training documents. Both count from 0."""

    def __init__(self, folder: Path, manifest: StoreManifest) -> None:
        self.size = manifest.chunks
        self.chunk_length = manifest.settings.chunk_length
        self._tokens = _stored(folder / layout.CHUNKS, "<i4", self.size * self.chunk_length)
        self._documents = _stored(folder / layout.CHUNK_DOCUMENTS, "<i8", self.size)
        self._starts = _stored(folder / layout.DOCUMENT_STARTS, "<i8", manifest.documents)
        sources = manifest.database
        self.offsets = dict(zip(sources, np.cumsum([0, *sources.values()]).tolist(), strict=False))

    def tokens(self, chunks: Integers) -> Integers:
        rows = self._tokens.view().reshape(self.size, -1).take(np.maximum(chunks, 0), axis=0)
        return np.where(chunks[..., None] == NONE, NONE, rows).astype(np.int64)

    def documents(self, chunks: Integers) -> Integers:
        return np.where(chunks == NONE, NONE, self._documents.view().take(np.maximum(chunks, 0)))

    def with_continuations(self, chunks: Integers) -> Integers:
        """Each chunk's tokens, then those of the next chunk if that is of the same document."""
        following = np.where((chunks == NONE) | (chunks == self.size - 1), NONE, chunks + 1)
        following[self.documents(following) != self.documents(chunks)] = NONE
        return np.concatenate([self.tokens(chunks), self.tokens(following)], axis=-1)

    def documents_at(self, positions: Integers) -> Integers:
        """Positions count through the training sources, each from its entry in `offsets`."""
        return np.searchsorted(self._starts.view(), positions, "right") - 1

    def own_documents(self, chunks: Integers) -> Integers:
        """For each chunk, the range of all chunks of its document."""
        documents = self.documents(chunks)
        return np.searchsorted(self._documents.view(), np.stack((documents, documents + 1), axis=1))

    def chunks_around(self, start: int, stop: int) -> tuple[int, int]:
        """The range of all chunks of the documents that have a token in a range of positions."""
        first, last = self.documents_at(np.array([start, stop - 1]))
        low, high = np.searchsorted(self._documents.view(), [first, last + 1])
        return int(low), int(high)


class Store:
    def __init__(self, folder: Path, manifest: StoreManifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.chunk_length = manifest.settings.chunk_length
        self.stored_neighbors = manifest.settings.stored_neighbors
        self.database = Database(folder, manifest)
        self._tables = {
            (each.fingerprint, each.seq_len): _stored(
                folder / layout.neighbors_file(each.fingerprint, each.seq_len),
                "<i8",
                each.windows * (each.seq_len // self.chunk_length) * self.stored_neighbors,
            )
            for each in manifest.samples
        }

    @classmethod
    def open(cls, folder: str | Path) -> "Store":
        folder = Path(folder).absolute()
        manifest = StoreManifest.of(folder)
        if manifest is None:
            raise InputError(
                f"There is no retrieval store at {folder}. Run `tokenmill retro build` on the "
                "recipe."
            )
        if not manifest.finished:
            raise InputError(
                f"The store {folder} is unfinished. Run the same `tokenmill retro build` to "
                "complete it."
            )
        return cls(folder, manifest)

    def check(
        self, streams: Sequence[Use], tokenizer_fingerprint: str, chunk_length: int, neighbors: int
    ) -> None:
        """Refuse a run whose samples do not all have their neighbours here."""
        if tokenizer_fingerprint != self.manifest.settings.tokenizer:
            raise self._unfit("was built with another tokenizer")
        if chunk_length != self.chunk_length:
            raise self._unfit(
                f"was built with retrieval.chunk_length {self.chunk_length}, not {chunk_length}"
            )
        self._check_count(neighbors)
        for stream, seq_len, is_training in streams:
            stored = [
                each for each in self.manifest.samples if each.fingerprint == stream.fingerprint
            ]
            lengths = [each.seq_len for each in stored if each.is_training == is_training]
            if not lengths:
                role = "training" if is_training else "validation"
                source = f"{len(stream):,} tokens from {stream.shards[0].tokens.path}"
                raise self._unfit(
                    f"was built from other data: it lacks the {role} source of {source}"
                )
            if seq_len not in lengths:
                raise self._unfit(
                    f"was built with data.seq_len {' and '.join(map(str, lengths))}, not {seq_len}"
                )
        if has_other_content(self.manifest, streams):
            raise self._unfit("was built from other data: a source has been edited since")
        trained = {stream.fingerprint for stream, _, is_training in streams if is_training}
        if trained and self.manifest.database.keys() - trained:  # as when a weight is set to 0
            log.warning(
                f"Neighbours also come from sources in {self.folder} that this recipe does not "
                "train on."
            )

    def _check_count(self, count: int) -> None:
        if count > self.stored_neighbors:
            raise self._unfit(
                f"has retrieval.stored_neighbors {self.stored_neighbors}, fewer than {count}"
            )

    def _unfit(self, why: str) -> InputError:
        return InputError(
            f"The store {self.folder} {why}. Match it, or run `tokenmill retro build` with a new "
            "retrieval.store."
        )

    def neighbor_chunks(
        self, stream: TokenStream, seq_len: int, start: int, count: int
    ) -> Integers:
        """[chunks of the window, count] numbers of chunks in the database, nearest first."""
        self._check_count(count)
        window, within = divmod(start, seq_len)
        if within or not 0 <= start < len(stream):
            raise ValueError(f"No window of {seq_len} tokens starts at {start}.")
        size = seq_len // self.chunk_length * self.stored_neighbors
        table = self._tables[stream.fingerprint, seq_len]
        return table.read(window * size, size).reshape(-1, self.stored_neighbors)[:, :count]

    def neighbors(self, stream: TokenStream, seq_len: int, start: int, count: int) -> Integers:
        """[chunks of the window, count, 2 * chunk_length] tokens, with -1 where there is none."""
        return self.database.with_continuations(self.neighbor_chunks(stream, seq_len, start, count))

    def random_neighbors(
        self, shape_chunks: int | Sequence[int], count: int, rng: np.random.Generator
    ) -> Integers:
        """As `neighbors`, but drawn evenly from the whole database."""
        shape = np.append(shape_chunks, count).tolist()
        return self.database.with_continuations(rng.integers(self.database.size, size=shape))

    def overlap(self, stream: TokenStream, seq_len: int, start: int) -> NDArray[np.float64]:
        """Per chunk of the window, its longest run in common with a neighbour, over its length."""
        neighbors = self.neighbors(stream, seq_len, start, self.stored_neighbors)
        # [chunks, neighbours, 1 + tokens]: the lengths of common runs, by where they end.
        runs = np.zeros((*neighbors.shape[:2], neighbors.shape[2] + 1), np.int32)
        longest = np.zeros(len(neighbors), np.int32)
        for tokens in window_chunks(stream, seq_len, start, self.chunk_length).T:
            is_match = (neighbors == tokens[:, None, None]) & (neighbors != NONE)
            runs[..., 1:] = (runs[..., :-1] + 1) * is_match
            longest = np.maximum(longest, runs.max(axis=(1, 2)))
        return longest / self.chunk_length


def window_chunks(
    stream: TokenStream, seq_len: int, start: int, chunk_length: int, vocab_size: int = 2**31
) -> Integers:
    """A window's inputs as [chunks, chunk_length], padded where the stream ends."""
    chunks = np.full(seq_len // chunk_length * chunk_length, NONE)
    tokens = stream.read(start, len(chunks), vocab_size)
    chunks[: len(tokens)] = tokens
    return chunks.reshape(-1, chunk_length)
