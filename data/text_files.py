"""Opening a text file of any compression and encoding, and telling its format from its name."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenmill import InputError

FORMATS = {
    "text": (".txt", ".text", ".md", ".rst", ".py"),
    "jsonl": (".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
}
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
LONGEST_ZSTD_WINDOW = 31  # in bits, as `zstd --long=31` writes


def _open_zstd(path: Path) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(
        path, options={zstd.DecompressionParameter.window_log_max: LONGEST_ZSTD_WINDOW}
    )


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def suffix_of(path: Path) -> str:
    """The last suffix that is no compression or part number: .jsonl for data.jsonl.1.gz."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    while suffixes and (suffixes[-1] in DECOMPRESSORS or suffixes[-1][1:].isdigit()):
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def format_by_name(path: Path) -> str | None:
    return next((name for name, suffixes in FORMATS.items() if suffix_of(path) in suffixes), None)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise InputError(
            f"There is no encoding {encoding!r}. Give one such as utf-8, cp1252 or shift_jis."
        ) from error


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """A byte order mark outranks `encoding`.

    Bad bytes become surrogates, so that their record can be named.
    """
    open_bytes = DECOMPRESSORS.get(path.suffix.lower(), io.FileIO)
    with io.BufferedReader(open_bytes(path), 2**20) as file:
        start = file.peek(4)[:4]
        if encoding is None or start.startswith(BYTE_ORDER_MARKS):
            encoding = json.detect_encoding(start)
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


@contextmanager
def read_errors(location: str | Path) -> Iterator[None]:
    """Turns whatever reading `location` raises into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each decompressor, codec and client has errors of its own
        raise InputError(
            f"{location} cannot be read: {error}\nCheck the name; copy it again if cut short."
        ) from error
