"""The files of a store, and store.json, which says what they were built from.

Arrays are bare and little-endian.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill import InputError
from tokenmill.common.files import read_versioned, write_json

Vectors = NDArray[np.float32]

VERSION = 2
NAME = "store.json"
CHUNKS = "chunks.int32"  # [chunks, chunk_length] tokens, in the order of the documents
CHUNK_DOCUMENTS = "chunk-documents.int64"  # [chunks]
# [documents] positions in the training sources, laid end to end.
DOCUMENT_STARTS = "document-starts.int64"
INDEX, TOKENIZER, EMBEDDER = "index.faiss", "tokenizer", "embedder"
NONE = -1  # padding, and a missing neighbour


@dataclass(frozen=True)
class Settings:
    """Beside the data, all that a store's content depends on."""

    tokenizer: str  # its fingerprint
    separator: int | None
    separator_first: bool
    chunk_length: int
    embedder: str  # a Hub id, or a digest of a folder's weights
    index: str
    search: str | None
    stored_neighbors: int


@dataclass(frozen=True)
class Samples:
    """A source, cut into windows of one length."""

    fingerprint: str
    tokens: int
    seq_len: int
    is_training: bool

    @property
    def windows(self) -> int:
        return -(-self.tokens // self.seq_len)


def neighbors_file(fingerprint: str, seq_len: int) -> str:
    """[windows, chunks of a window, stored_neighbors] numbers of chunks, nearest first."""
    return f"neighbors-{fingerprint}-{seq_len}.int64"


@dataclass(frozen=True)
class StoreManifest:
    settings: Settings
    samples: list[Samples]
    chunks: int
    documents: int
    factory: str  # the index, with `auto` settled
    finished: bool = False
    # Of each source's content, by its fingerprint.
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def database(self) -> dict[str, int]:
        """The tokens of each training source by its fingerprint, in the documents' order."""
        return {each.fingerprint: each.tokens for each in self.samples if each.is_training}

    @property
    def digest(self) -> str:
        """Of all that decides which neighbours a sample gets."""
        facts = [self.settings.embedder, self.factory, self.settings.search, self.database]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        write_json(folder / NAME, {"version": VERSION, **asdict(self)})

    @classmethod
    def of(cls, folder: Path) -> "StoreManifest | None":
        if not (folder / NAME).is_file():
            return None
        try:
            content = read_versioned(folder / NAME, VERSION)
            return cls(
                settings=Settings(**content["settings"]),
                samples=[Samples(**each) for each in content["samples"]],
                chunks=content["chunks"],
                documents=content["documents"],
                factory=content["factory"],
                finished=content["finished"],
                digests=content.get("digests", {}),
            )
        except InputError as error:
            raise InputError(
                f"{error} Or run `tokenmill retro build` with a new retrieval.store."
            ) from error
        except (KeyError, TypeError) as error:
            raise damaged(folder / NAME, repr(error)) from error


def damaged(path: Path, how: str) -> InputError:
    return InputError(
        f"{path} is damaged ({how}). Restore it, or run `tokenmill retro build` with a new store."
    )
