"""Documents in token streams: cutting them into chunks, and finding those of a sample again in the
database.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tokenmill.data.formats.shard import Integers, Shard, release_files
from tokenmill.data.retrieval.layout import NONE, Settings
from tokenmill.data.retrieval.store import Database
from tokenmill.data.stream import TokenStream

BLOCK = 2**18  # tokens in memory at a time


def document_starts(stream: TokenStream, position: int, count: int, settings: Settings) -> Integers:
    """The positions within a range at which documents start.

    An empty document repeats the next one's.
    """
    if stream.indexed:
        return position + np.array(stream.document_starts(position, count), np.int64)
    first = max(position, 1)
    count = min(position + count, len(stream)) - first
    marks = (
        stream.read(first if settings.separator_first else first - 1, count) == settings.separator
    )
    starts = first + np.flatnonzero(marks)
    return starts if position else np.append(0, starts)


class Cut(NamedTuple):
    """What one block of a stream adds to the database."""

    tokens_read: int
    starts: Integers
    chunks: Integers
    documents: Integers  # of each chunk, counted from the stream's first


def cut(stream: TokenStream, settings: Settings, vocab_size: int) -> Iterator[Cut]:
    """Each document, without the separator at its end or its start, in consecutive chunks.

    Its last may be short.
    """
    length, begun = settings.chunk_length, 0
    tokens = owners = np.empty(0, np.int64)
    for position in range(0, len(stream), BLOCK):
        stream.prefetch(position, BLOCK + 1)
        block = stream.read(position, BLOCK, vocab_size)
        stop = position + len(block)
        borders = document_starts(stream, position, BLOCK + 1, settings)
        starts = borders[borders < stop]
        opened = np.bincount(borders - position, minlength=len(block) + 1)
        opened[-1] += stop == len(stream)
        kept = (block != settings.separator) | (opened[:-1] + opened[1:] == 0)
        tokens = np.append(tokens, block[kept])
        owners = np.append(owners, (begun - 1 + opened[:-1].cumsum())[kept])
        begun += len(starts)

        places = np.arange(len(tokens))
        columns = (
            places - np.maximum.accumulate(places * (np.diff(owners, prepend=NONE) > 0))
        ) % length
        firsts = np.flatnonzero(columns == 0)
        chunks = np.full((len(firsts), length), NONE)
        chunks[(columns == 0).cumsum() - 1, columns] = tokens
        documents = owners[firsts]
        if stop < len(stream) and len(firsts):  # the last chunk may go on in the next block
            chunks, documents, tokens, owners = (
                chunks[:-1],
                documents[:-1],
                tokens[firsts[-1] :],
                owners[firsts[-1] :],
            )
        release_files()
        yield Cut(len(block), starts, chunks, documents)


class OwnChunks:
    """The chunks that a stream's windows must not retrieve: those of every document that has a
    token in the window.

    Windows are found by their files, since the sources of two stages, or of training and
    validation, may share some.
    """

    def __init__(
        self,
        stream: TokenStream,
        sources: Mapping[str, TokenStream],
        database: Database,
        settings: Settings,
    ) -> None:
        self.stream, self.database = stream, database
        # By file: where it starts in the database, and where its source starts and stops.
        places = defaultdict(list)
        for fingerprint, offset in database.offsets.items():
            source = sources[fingerprint]
            for shard, at in zip(source.shards, source.offsets, strict=False):
                places[_identity(shard)].append(
                    (offset + at - source.start, offset, offset + len(source))
                )
        self.places = {shard: places[_identity(shard)] for shard in stream.shards}
        self.continued = _continued(stream, settings)

    def of(self, start: int, count: int) -> list[tuple[int, int]]:
        """Ranges of chunk numbers, for `count` tokens from `start`."""
        if start < self.continued:
            start, count = -1, start + count + 1
        spans = [
            (max(file + at, low), min(file + at + length, high))
            for shard, at, length in self.stream.pieces(start, count)
            for file, low, high in self.places[shard]
        ]
        return [self.database.chunks_around(first, stop) for first, stop in spans if first < stop]


def _identity(shard: Shard) -> tuple[int, int]:
    status = shard.tokens.path.stat()
    return status.st_dev, status.st_ino


def _continued(stream: TokenStream, settings: Settings) -> int:
    """How many of a stream's first tokens belong to a document that began before it, as
    `data.split` can leave it.
    """
    whole = TokenStream(stream.shards)
    for position in range(stream.start, stream.stop, BLOCK):
        if len(starts := document_starts(whole, position, BLOCK, settings)):
            return int(starts[0]) - stream.start
    return len(stream)
