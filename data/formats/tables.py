"""Parquet and Arrow files with an `input_ids` column. They cannot be mapped as tokens, so each is converted once."""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from tokenmill import InputError
from tokenmill.data.formats import megatron
from tokenmill.data.formats.shard import Shard, damaged
from tokenmill.data.progress import progress_bar

log = logging.getLogger(__name__)

SUFFIXES = (".parquet", ".arrow")
COLUMN, MASK = "input_ids", "attention_mask"
CACHE_VERSION = 1
PADDED = ".padded"  # an empty file beside the conversion, so that every launch can warn
FORMATS = {b"PAR1": "parquet", b"\xff\xff\xff\xff": "datasets"}


def cache_folder() -> Path:
    return Path(os.environ.get("TOKENMILL_CACHE") or Path.home() / ".cache" / "tokenmill")


def read(path: Path, head: bytes) -> Shard | None:
    if (kind := FORMATS.get(head[:4])) is None:
        return None
    status = path.stat()
    key = hashlib.sha256(f"{path.resolve()}/{status.st_size}/{status.st_mtime_ns}".encode()).hexdigest()[:16]
    converted = cache_folder() / f"converted-v{CACHE_VERSION}" / f"{path.stem}-{key}.bin"
    if not converted.exists():
        converted.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(converted.with_suffix(".lock")):  # of the ranks that start together, one converts
            if not converted.exists():
                log.info(f"Converting {path} once, into {converted.parent} (TOKENMILL_CACHE moves it).")
                _convert(path, kind, converted.with_suffix(""))
    if converted.with_suffix(PADDED).exists():
        log.warning(
            f"Rows in {path.parent} are padded, by their {MASK}, and the padding is read as text. "
            "Tokenize without padding, or run `tokenmill pack` on the text."
        )
    shard = megatron.read(converted, b"")
    assert shard is not None
    return dataclasses.replace(shard, format=kind)


def _convert(path: Path, kind: str, prefix: Path) -> None:
    import pyarrow

    with megatron.write(prefix, "<i4") as writer, progress_bar(f"Converting {path.name}") as update:
        try:
            for batch, done in _rows(path, kind):
                if _is_padded(batch):
                    Path(f"{prefix}{PADDED}").touch()
                ids = (rows := batch[COLUMN]).flatten()
                if ids.null_count or not pyarrow.types.is_integer(ids.type):
                    raise InputError(f"{COLUMN} in {path} holds more than integers. Tokenize the text again.")
                lengths = rows.value_lengths().fill_null(0).to_numpy()
                writer.add(ids.to_numpy(), np.cumsum(lengths[lengths > 0]))
                update(completed=done, total=1)
        except (pyarrow.ArrowException, EOFError) as error:
            raise damaged(path, str(error)) from None


def _is_padded(batch: Any) -> bool:
    if MASK not in batch.schema.names or not hasattr(batch[MASK].type, "value_type"):
        return False
    return not batch[MASK].flatten().to_numpy(zero_copy_only=False).all()


def _rows(path: Path, kind: str) -> Iterator[tuple[Any, float]]:
    """Batches of rows, each with the share of the file that has been read."""
    import pyarrow.ipc
    import pyarrow.parquet

    def check(schema: Any) -> None:
        if COLUMN not in schema.names or not hasattr(schema.field(COLUMN).type, "value_type"):
            raise InputError(
                f"{path} has no list column {COLUMN}, only {', '.join(schema.names)}. "
                "If it holds text, run `tokenmill pack` on it."
            )

    with path.open("rb") as file:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file)
            check(table.schema_arrow)
            batches = table.iter_batches(
                1024, columns=[name for name in (COLUMN, MASK) if name in table.schema_arrow.names]
            )
        else:
            batches = pyarrow.ipc.open_stream(file)
            check(batches.schema)
        while True:
            try:
                batch = next(iter(batches), None)
            except OSError as error:  # how Arrow reports a stream that ends early
                raise EOFError(error) from None
            if batch is None:
                return
            yield batch, file.tell() / path.stat().st_size
