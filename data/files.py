"""Finding the files that a path names, and writing files so that a kill leaves them whole or absent."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from tokenmill import InputError

HUB = "hf://"


def is_glob(path: str) -> bool:
    return bool(re.search(r"[*?[]", path)) and not os.path.exists(path)


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """shard_2 before shard_10."""

    def key(path: Path) -> tuple[list[Any], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))], str(path)

    return sorted(paths, key=key)


def matches(path: str) -> list[Path]:
    """The file or folder at `path`, or all that it matches as a glob."""
    if is_glob(path):
        if found := glob.glob(path, recursive=True):
            return natural_order(map(Path, found))
        raise InputError(f"Nothing matches {path}. Check the pattern; relative paths start at {Path.cwd()}.")
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Check the path; relative paths start at {Path.cwd()}.")
    return [Path(path)]


def files_under(folder: Path) -> list[Path]:
    """Every file below `folder`, links followed, hidden ones left out."""
    found = glob.glob("**", root_dir=folder, recursive=True)
    return natural_order(path for name in found if not (path := folder / name).is_dir())


@contextmanager
def locked(folder: Path, when_busy: str) -> Iterator[None]:
    """Create a folder, and keep other processes out. The system drops the lock with the process, even after a kill."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(when_busy) from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error}. Choose another folder.") from None
    with lock:
        yield


def download(url: str) -> str:
    """Fetch hf://[datasets/]OWNER/NAME[@REVISION][/PATH] into the Hub's cache, and give the same path there."""
    from huggingface_hub import snapshot_download

    match = re.fullmatch(r"hf://(datasets/)?([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", url)
    if match is None:
        raise InputError(f"{url} is no Hub path. Write it as hf://datasets/OWNER/NAME[@REVISION]/PATH.")
    is_dataset, repository, revision, inner = match.groups()
    stem = re.sub(r"\.(bin|idx|ds)$", "", inner.rstrip("/"))  # a shard needs its index too
    try:
        root = snapshot_download(
            repository,
            repo_type="dataset" if is_dataset else "model",
            revision=revision,
            allow_patterns=[stem, f"{stem}.*", f"{stem}/*"] if inner else None,
        )
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        raise InputError(
            f"{url} cannot be fetched: {error}\nCheck the name, the network and `hf auth login`."
        ) from None
    return os.path.join(root, inner)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears at `path`, on the disk, only when the block ends without an error."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our own JSON files, whose `version` may be at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or not tokenmill's ({error!r}). Restore it, or use another path."
        ) from None
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this release reads {newest}. Upgrade tokenmill.")
    return content


def names_several_splits(files: Iterable[Path]) -> bool:
    """Whether these paths, within one folder, speak of both training and held-out data."""
    words = {word for file in files for word in re.findall("[a-z]+", str(file).lower())}
    return "train" in words and bool(words & {"val", "valid", "validation", "test"})


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """What a YAML or JSON file holds, by dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    return {k: v for key, item in value.items() for k, v in flatten(item, f"{prefix}.{key}".lstrip(".")).items()}


def require_vacant(folder: Path) -> None:
    """Refuse an output folder that holds anything but hidden files."""
    if folder.exists() and (not folder.is_dir() or any(glob.iglob("*", root_dir=folder))):
        raise InputError(f"{folder} already holds something else. Choose a new or empty output folder.")


def sync_folder(folder: Path) -> None:
    """Put a folder's files and entries on the disk, so that a power cut after its renaming finds it whole."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
