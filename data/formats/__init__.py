"""Token files, told apart by their content. A new format is a module here, and its name in FORMATS."""

import glob
import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.files import HUB, download, files_under, is_glob, matches, names_several_splits
from tokenmill.data.formats import arrays, llmc, tables
from tokenmill.data.formats.shard import Shard

# In the order in which they are tried. Each has the SUFFIXES by which its files are found in a folder, and a `read`
# that takes a path and the file's first bytes, and gives None for a file that is not its kind.
FORMATS = ("megatron", "datatrove", "llmc", "arrays", "tables")
MODULES = [importlib.import_module(f"{__name__}.{name}") for name in FORMATS]
TOKEN_SUFFIXES = tuple(dict.fromkeys(suffix for module in MODULES for suffix in module.SUFFIXES))
COMPANIONS = (".index", ".metadata", ".loss", ".csv.gz", ".json", ".md")


def scan(path: str, dtype: str | None = None) -> list[Shard]:
    """The shards of a file, Megatron prefix, folder, glob or Hub path, in natural order. Only headers are read."""
    files = token_files(download(path) if path.startswith(HUB) else path)
    shards = [read_shard(files[0], dtype)]
    if shards[0].format in tables.FORMATS.values():
        return shards + [read_shard(file, dtype) for file in files[1:]]  # conversions draw one bar at a time
    with ThreadPoolExecutor(16) as pool:  # on a network disk, each header is a round trip
        return shards + list(pool.map(lambda file: read_shard(file, dtype), files[1:]))


def read_shard(path: Path, dtype: str | None = None) -> Shard:
    try:
        with path.open("rb") as file:
            head = file.read(llmc.HEADER.size)
        for module in MODULES:
            if shard := module.read(path, head):
                return shard
        return arrays.read_headerless(path, head, dtype)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. Check the file and its permissions.") from None


def is_at_hand(path: str) -> bool:
    return Path(path).exists() or _is_prefix(path) or (is_glob(path) and any(glob.iglob(path, recursive=True)))


def _is_prefix(path: str) -> bool:
    """Megatron names a .bin and its .idx without the ending."""
    return not Path(path).is_file() and any(Path(path + suffix).exists() for suffix in (".bin", ".idx"))


def token_files(path: str) -> list[Path]:
    path += ".bin" if _is_prefix(path) else ""
    files = []
    for match in matches(path):
        if match.is_dir():
            files += _files_of_folder(match)
        elif not (is_glob(path) and match.name.endswith(COMPANIONS)):
            files.append(match.with_suffix(".bin") if match.suffix == ".idx" else match)
    if not files:
        raise InputError(f"{path} holds no token files ({', '.join(TOKEN_SUFFIXES)}). For text, run `tokenmill pack`.")
    return [file.absolute() for file in dict.fromkeys(files)]


def _files_of_folder(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = ", ".join(sorted(child.name for child in folder.iterdir() if child.is_dir()))
        raise InputError(f"{folder} holds several splits ({splits}). Name one, as in {folder / 'train'}.")
    if (folder / "dataset_info.json").exists() and (state := folder / "state.json").exists():
        return [folder / entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    files = [file for file in files_under(folder) if file.suffix in (*TOKEN_SUFFIXES, ".idx")]
    files = [file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files]
    if names_several_splits(file.relative_to(folder) for file in files):
        raise InputError(
            f"{folder} holds both training and held-out files, and would be read as one. "
            f"Name those that you mean, as in '{folder}/*train*'."
        )
    return files
