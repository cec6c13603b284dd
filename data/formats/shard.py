"""What every token format comes down to: arrays of integers at known places in files."""

import functools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import InputError

Integers = NDArray[Any]

CHUNK = 2**22  # items in memory at a time, when a whole file is read


@functools.lru_cache(maxsize=256)  # each map holds a file descriptor, and a corpus may have thousands of files
def _mapped(path: Path, modified: int) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # or the system would read far around each sample; `prefetch` asks for what counts
    return mapped


def release_maps() -> None:
    """Touched pages count as this process's memory while their map lives, and their page tables grow without end."""
    _mapped.cache_clear()


@dataclass(frozen=True)
class StoredArray:
    """`length` integers from byte `offset` of a file. It holds no handle, so one rank can send it to the others."""

    path: Path
    dtype: str
    offset: int
    length: int
    modified: int  # tells a file from an earlier one of the same name, whose map may still be open

    @classmethod
    def at(cls, path: Path, dtype: str, offset: int, length: int) -> "StoredArray":
        return cls(path, dtype, offset, length, path.stat().st_mtime_ns)

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def end(self) -> int:
        return self.offset + self.length * self.width

    def read(self, start: int, count: int) -> Integers:
        """A read-only view of the map."""
        return np.frombuffer(_mapped(self.path, self.modified), self.dtype, count, self.offset + start * self.width)

    def prefetch(self, start: int, count: int) -> None:
        """Have the system begin to read a range, without waiting for it."""
        page, within = divmod(self.offset + start * self.width, mmap.PAGESIZE)
        _mapped(self.path, self.modified).madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, within + count * self.width)

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, 1)[0])

    def chunks(self) -> Iterator[Integers]:
        """All items in order. Plain reads, since mapped pages would count as this process's memory."""
        for start in range(0, self.length, CHUNK):
            count = min(CHUNK, self.length - start)
            yield np.fromfile(self.path, self.dtype, count, offset=self.offset + start * self.width)


@dataclass(frozen=True)
class Shard:
    """Tokens without an index. A format that stores boundaries overrides the rest."""

    format: str
    tokens: StoredArray

    @property
    def documents(self) -> int | None:
        return None

    def document_start(self, index: int) -> int:
        """The token at which a document starts; for the index after the last, the shard's length."""
        raise NotImplementedError

    @property
    def sequences(self) -> int | None:
        """The units by which Megatron splits: documents, or sentences where it stores those."""
        return self.documents

    def sequence_start(self, index: int) -> int:
        return self.document_start(index)


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged: {how}. Copy or write it again.")


def require_size(path: Path, expected: int, authority: str) -> None:
    if (size := path.stat().st_size) != expected:
        cause = "it is cut short: " if size < expected else ""
        raise damaged(path, f"{cause}{authority} calls for {expected:,} bytes, and it has {size:,}")
