"""MosaicML Streaming's folders: an index.json, and shards of samples with a column of tokens.

A sample's tokens are not aligned, and other bytes lie between two samples. So each shard gets a
small table in the cache, of where its samples' tokens lie, and is read in place by that. Only a
compressed shard is copied there, unpacked.
"""

import bz2
import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import InputError
from tokenmill.common.files import digest_of, made_once_in_cache, write_bytes
from tokenmill.data.formats.shard import Integers, Shard, StoredArray, damaged, require_size
from tokenmill.data.formats.tables import LABELS, PADDING, TARGET_COLUMNS
from tokenmill.data.remote import Location
from tokenmill.data.storage import Stamp, opened

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

INDEX = "index.json"
FORMAT = "mds"
CACHE = "mds-v1"
COLUMNS = ("tokens", "input_ids")
DECOMPRESSORS = {"zstd": zstd.decompress, "gz": gzip.decompress, "bz2": bz2.decompress}


@dataclass(frozen=True)
class SampleTokens(StoredArray):
    """The tokens of all samples, as if they lay end to end."""

    starts: StoredArray  # each sample's first token, and then the count of all
    places: StoredArray  # the byte at which that lies

    @property
    def is_unchanged(self) -> bool:
        return super().is_unchanged and self.starts.is_unchanged

    def bytes_of(self, start: int, count: int) -> range:
        pieces = self._pieces(start, count)
        return range(pieces[0].start, pieces[-1].stop)

    def read(self, start: int, count: int) -> Integers:
        pieces = self._pieces(start, count)
        first = pieces[0].start
        data = opened(self.path, self.stamp).read(range(first, pieces[-1].stop))
        joined = b"".join(data[piece.start - first : piece.stop - first] for piece in pieces)
        return np.frombuffer(joined, self.dtype, count)

    def _pieces(self, start: int, count: int) -> list[range]:
        """The bytes, in each sample that the tokens touch."""
        starts = self.starts.view()
        first, last = np.searchsorted(starts, [start, start + count - 1], side="right") - 1
        begins = starts[first : last + 1]
        places = self.places.view()[first : last + 1]
        lows = places + (np.maximum(begins, start) - begins) * self.width
        ends = starts[first + 1 : last + 2]
        highs = places + (np.minimum(ends, start + count) - begins) * self.width
        return list(map(range, lows.tolist(), highs.tolist()))


@dataclass(frozen=True)
class DocumentSamples(Shard):
    tokens: SampleTokens

    @property
    def documents(self) -> int:
        return self.tokens.places.length

    def document_start(self, index: int) -> int:
        return self.tokens.starts[index]


def read_folder(folder: Location, dtype: str | None) -> list[Shard] | None:
    """None for a folder of another kind.

    Samples that all have one length were cut from joined text, so they say nothing of documents.
    """
    if not (folder / INDEX).is_file():
        return None
    try:
        entries = json.loads((folder / INDEX).read_bytes())["shards"]
        formats = {entry["format"] for entry in entries}
    except (ValueError, KeyError, TypeError):
        return None
    if formats != {FORMAT}:
        raise InputError(f"{folder} holds {', '.join(formats) or 'no'} shards. Only mds is read.")
    try:
        with ThreadPoolExecutor(16) as pool:
            arrays = list(pool.map(partial(_read_shard, folder, dtype), entries))
    except InputError:  # which is a ValueError, and says more
        raise
    except (LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        raise damaged(folder, f"a shard does not agree with {INDEX} ({error!r})") from error

    # A shard's last sample may be a shorter remainder.
    lengths = (np.diff(each.starts.view())[:-1] for each in arrays)
    are_documents = any(len(np.unique(own)) > 1 for own in lengths)
    shard_class = DocumentSamples if are_documents else Shard
    return [shard_class(FORMAT, each) for each in arrays]


def _read_shard(folder: Location, dtype: str | None, entry: dict[str, Any]) -> SampleTokens:
    column = _token_column(folder, entry["column_names"])
    kind = _dtype_of(folder, entry["column_encodings"][column], dtype)
    path = _unpacked(folder, entry)
    require_size(path, entry["raw_data"]["bytes"], INDEX)
    if kind is None:
        kind = _stored_dtype(path, entry, column)

    def write_table(target: Path) -> None:
        places, sizes = _locate_tokens(path, entry, column, kind)
        if (sizes % kind.itemsize).any():
            raise damaged(path, f"its samples are no whole numbers of {kind.name} tokens")
        starts = np.append(0, (sizes // kind.itemsize).cumsum())
        write_bytes(target, np.concatenate((starts, places)).astype("<i8").tobytes())

    stamp = Stamp.of(path.stat())
    table = made_once_in_cache(f"{CACHE}/{_name_for(path, kind.str)}.table", write_table)
    starts = StoredArray.at(table, "<i8", 0, entry["samples"] + 1)
    places = StoredArray.at(table, "<i8", starts.end, entry["samples"])
    return SampleTokens(path, kind.str, 0, starts[entry["samples"]], stamp, starts, places)


def _token_column(folder: Location, names: list[str]) -> int:
    masks = {LABELS, PADDING, *TARGET_COLUMNS}.intersection(names)
    if masks:
        raise InputError(
            f"{folder} has the column {min(masks)}, which is not read from MDS, so padding and "
            "prompts would be trained on. Write the samples as Parquet, where it is."
        )
    for name in COLUMNS:
        if name in names:
            return names.index(name)
    raise InputError(
        f"{folder} has no column {' or '.join(COLUMNS)}, only {', '.join(names)}. "
        "If it holds text, write that as JSON lines, and run `tokenmill pack` on those."
    )


def _dtype_of(folder: Location, encoding: str, given: str | None) -> np.dtype[Any] | None:
    """None where each sample says it."""
    kind, *details = encoding.split(":")
    if kind == "bytes":
        if given is None:
            raise InputError(
                f"{folder} stores its tokens as bare bytes. Give their type as `dtype` beside "
                "`path` in the recipe, or as --dtype. LLM Foundry wrote int64."
            )
        return np.dtype(given)
    if kind != "ndarray" or (details and np.dtype(details[0]).kind not in "iu"):
        reason = "Pickles are never loaded. " if kind == "pkl" else ""
        raise InputError(
            f"{folder} stores its tokens as {encoding}. {reason}Write them as ndarray:int32."
        )
    return np.dtype(details[0]) if details else None


def _stored_dtype(path: Location, entry: dict[str, Any], column: int) -> np.dtype[Any]:
    places, _ = _locate_column(path, entry, column)
    code = StoredArray.at(path, "|u1", int(places[0]), 1)[0]
    bits, kind = code & ~3, code & 3
    if kind > 1:
        raise InputError(f"{path} holds numbers that are no integers. Write the ids as integers.")
    return np.dtype(f"<{'ui'[kind]}{bits // 8}")


def _unpacked(folder: Location, entry: dict[str, Any]) -> Location:
    names = [each["basename"] for each in (entry["raw_data"], entry["zip_data"]) if each]
    if any(name.startswith("/") or ".." in Path(name).parts for name in names):
        raise damaged(folder / INDEX, "it names a file outside its folder")
    raw, packed = folder / names[0], folder / names[-1]
    if raw.exists() or raw == packed:
        return raw
    method = entry["compression"].partition(":")[0]
    if method not in DECOMPRESSORS:
        raise InputError(
            f"{packed} is compressed with {method}. Write it plain, or with "
            f"{', '.join(DECOMPRESSORS)}."
        )

    def unpack(target: Path) -> None:
        compressed = packed.read_bytes()
        try:
            content = DECOMPRESSORS[method](compressed)
        except Exception as error:  # each decompressor has errors of its own
            raise damaged(packed, f"it does not decompress ({error})") from error
        write_bytes(target, content)

    return made_once_in_cache(f"{CACHE}/{_name_for(packed)}.mds", unpack)


def _name_for(path: Location, *facts: str) -> str:
    return digest_of(str(path.resolve()), vars(Stamp.of(path.stat())), facts)


def _locate_column(path: Location, entry: dict[str, Any], column: int) -> tuple[Integers, Integers]:
    """Its first byte and its size in each sample.

    A sample has a length for each column of variable size, and then all the columns.
    """
    count = entry["samples"]
    offsets = StoredArray.at(path, "<u4", 4, count + 1).read(0, count + 1).astype(np.int64)
    if offsets[-1] != entry["raw_data"]["bytes"]:
        raise damaged(path, f"its offsets do not agree with {INDEX}")
    fixed = entry["column_sizes"]
    variable = [number for number, size in enumerate(fixed) if size is None]
    sizes = np.tile([size or 0 for size in fixed], (count, 1))  # [samples, columns]
    if len(variable) == 1:  # which takes the rest, so no sample need be read
        sizes[:, variable[0]] = np.diff(offsets) - 4 - sizes.sum(1)
    elif variable:
        data = path.read_bytes()
        sizes[:, variable] = [np.frombuffer(data, "<u4", len(variable), at) for at in offsets[:-1]]
    return offsets[:-1] + 4 * len(variable) + sizes[:, :column].sum(1), sizes[:, column]


def _locate_tokens(
    path: Location, entry: dict[str, Any], column: int, kind: np.dtype[Any]
) -> tuple[Integers, Integers]:
    """As `_locate_column`, past the header that an array of variable shape has.

    That is a byte for the type unless the index has it, a byte for the dimensions, and the length
    in as few bytes as hold it.
    """
    places, sizes = _locate_column(path, entry, column)
    name, *details = entry["column_encodings"][column].split(":")
    if name == "bytes" or len(details) == 2:
        return places, sizes
    prefix = 2 - len(details)
    dimensions = StoredArray.at(path, "|u1", int(places[0]) + prefix - 1, 1)[0] >> 2
    if dimensions != 1:
        raise InputError(f"{path} holds arrays of {dimensions} dimensions. Write flat ones.")
    headers = np.full(len(sizes), prefix + 1)
    for width in (1, 2):  # a length that does not fit in it takes twice as many bytes
        too_long = sizes - prefix - width >= 256**width * kind.itemsize
        headers[too_long] = prefix + 2 * width
    return places + headers, sizes - headers
