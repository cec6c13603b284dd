"""Token files, told apart by their content.

A new format is a module here with its name in FORMATS, or a plug-in.
"""

import importlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from tokenmill import InputError
from tokenmill.common.hub import HUB, download
from tokenmill.common.paths import each_once, expand, files_under, is_glob, matches
from tokenmill.data.formats import arrays, llmc, mds, tables
from tokenmill.data.formats.shard import Shard, damaged
from tokenmill.data.held_out import names_several_splits
from tokenmill.data.remote import Location, Remote, is_url, location_of

# In the order in which they are tried. Each has the SUFFIXES by which its files are found in a
# folder, and a `read` that takes a path and the file's first bytes, and gives None for a file that
# is not its kind.
FORMATS = ("megatron", "datatrove", "llmc", "arrays", "tables")
MODULES = [importlib.import_module(f"{__name__}.{name}") for name in FORMATS]
ShardReader = Callable[[Any, bytes], Shard | None]
# By name: suffixes and `read`. They are tried first.
PLUGIN_FORMATS: dict[str, tuple[Sequence[str], ShardReader]] = {}
COMPANIONS = (".index", ".metadata", ".loss", ".targets", ".csv.gz", ".json", ".md")


def scan(path: str, dtype: str | None = None, as_in_format_1: bool = False) -> list[Shard]:
    """The shards of a file, Megatron prefix, folder, glob or URL, in natural order.

    Only headers are read. A run of format 1 goes on with what it began with: every path that
    matches, and no masks.
    """
    path = download(path) if path.startswith(HUB) else path
    samples = mds.read_folder(location_of(path), dtype)
    if samples is not None:
        return samples
    files = token_files(path, each_file_once=not as_in_format_1)
    if not as_in_format_1:
        _refuse_several_splits(files, path)
    return read_shards(files, dtype, with_masks=not as_in_format_1)


def read_shards(
    files: Sequence[Location], dtype: str | None = None, with_masks: bool = True
) -> list[Shard]:
    read = partial(read_shard, dtype=dtype, with_masks=with_masks)
    shards = list(map(read, files[:1]))
    if shards and shards[0].format in tables.FORMATS.values():
        return shards + list(map(read, files[1:]))  # conversions draw one bar at a time
    with ThreadPoolExecutor(16) as pool:  # over a network, each header is a round trip
        return shards + list(pool.map(read, files[1:]))


def read_shard(path: Location, dtype: str | None = None, with_masks: bool = True) -> Shard:
    try:
        with path.open("rb") as file:
            head = file.read(llmc.HEADER.size)
        for read in _readers(with_masks):
            shard = read(path, head)
            if shard:
                return shard if with_masks else replace(shard, loss_mask=None)
        return arrays.read_headerless(path, head, dtype)
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error}. Check the file and its permissions."
        ) from error


def _readers(with_masks: bool) -> list[ShardReader]:
    readers = [read for _, read in PLUGIN_FORMATS.values()]
    for module in MODULES:
        if module is tables:
            # A table is converted as it is read, and its padding depends on its masks.
            readers.append(partial(tables.read, with_masks=with_masks))
        else:
            readers.append(module.read)
    return readers


def token_suffixes() -> list[str]:
    by_format = [module.SUFFIXES for module in MODULES]
    by_format += [suffixes for suffixes, _ in PLUGIN_FORMATS.values()]
    return list(dict.fromkeys(suffix for suffixes in by_format for suffix in suffixes))


def is_at_hand(path: str) -> bool:
    if is_url(path):
        return not path.startswith(HUB)  # which would be downloaded
    return Path(path).exists() or _is_prefix(Path(path)) or (is_glob(path) and any(expand(path)))


def _refuse_several_splits(files: list[Location], path: str) -> None:
    folder = os.path.commonpath([str(file.parent) for file in files])
    names = [Path(str(file)).relative_to(folder) for file in files]
    # In train-no-test-00.bin and its like, the words tell no file from another.
    if names_several_splits(names) and not all(names_several_splits([name]) for name in names):
        raise InputError(
            f"{path} holds both training and held-out files, and would be read as one. "
            f"Name those that you mean, as in '{folder.replace(':/', '://')}/*train*'."
        )


def _is_prefix(path: Location) -> bool:
    """Megatron names a .bin and its .idx without the ending."""
    if path.is_file():
        return False
    return any((path.parent / f"{path.name}{suffix}").exists() for suffix in (".bin", ".idx"))


def token_files(path: str, each_file_once: bool) -> list[Location]:
    """Through links, one file may have several names."""
    place = location_of(path)
    if _is_prefix(place):
        found: Sequence[Location] = [place.parent / f"{place.name}.bin"]
    elif isinstance(place, Remote):
        found = [place] if place.exists() else place.files()
    else:
        found = [match.absolute() for match in matches(path)]
    if not found:
        raise InputError(f"Nothing is at {path}. Check the URL, and the right to list it.")

    files = []
    for match in found:
        is_named = match == place
        # What a remote pattern matches is a file, and asking again would take a request for each.
        if (is_named or isinstance(match, Path)) and match.is_dir():
            files += _files_of_folder(match)
        elif is_named or not match.name.endswith(COMPANIONS):
            files.append(_without_index(match))
    if not files:
        raise InputError(
            f"{path} holds no token files ({', '.join(token_suffixes())}). For text, run "
            "`tokenmill pack`."
        )
    local = [file for file in files if isinstance(file, Path)]
    return [*each_once(local)] if local and each_file_once else list(dict.fromkeys(files))


def _files_of_folder(folder: Location) -> list[Location]:
    saved = _files_of_saved_dataset(folder)
    if saved is not None:
        return saved
    files: Sequence[Location] = (
        folder.files() if isinstance(folder, Remote) else files_under(folder)
    )
    for file in files:
        if ".mds" in PurePath(file.name).suffixes:
            raise InputError(
                f"{file} is an MDS shard. Name the folder that has its {mds.INDEX}, and check that "
                "the index is whole."
            )
    suffixes = {*token_suffixes(), ".idx"}
    return [_without_index(file) for file in files if file.suffix in suffixes]


def _files_of_saved_dataset(folder: Location) -> list[Location] | None:
    """Of a folder from `datasets`' `save_to_disk`. None for any other."""
    splits_file, state_file = folder / "dataset_dict.json", folder / "state.json"
    try:
        if splits_file.exists():
            splits = ", ".join(sorted(json.loads(splits_file.read_bytes())["splits"]))
            raise InputError(
                f"{folder} holds several splits ({splits}). Name one, as in {folder / 'train'}."
            )
        if (folder / "dataset_info.json").exists() and state_file.exists():
            entries = json.loads(state_file.read_bytes())["_data_files"]
            return [folder / entry["filename"] for entry in entries]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise damaged(folder, f"its list of files cannot be read ({error!r})") from error
    return None


def _without_index(file: Location) -> Location:
    return file.with_suffix(".bin") if file.suffix == ".idx" else file
