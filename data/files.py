"""Finding the files that a path names, and writing files so that a kill leaves them whole or absent."""

import errno
import glob
import hashlib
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
HELD_OUT_WORDS = {"val", "valid", "validation", "test"}


def is_glob(path: str) -> bool:
    return bool(re.search(r"[*?[]", path)) and not os.path.exists(path)


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """shard_2 before shard_10."""

    def key(path: Path) -> tuple[list[Any], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))], str(path)

    return sorted(paths, key=key)


def expand(pattern: str) -> Iterator[Path]:
    """What a glob matches. The folders that it starts with are taken as they are named, brackets and all."""
    root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder) or folder == folder.parent)
    return _globbed(str(Path(pattern).relative_to(root)), root)


def matches(path: str) -> list[Path]:
    """The file or folder at `path`, or all that it matches as a glob."""
    if is_glob(path):
        if found := natural_order(expand(path)):
            return found
        raise InputError(f"Nothing matches {path}. Check the pattern; relative paths start at {Path.cwd()}.")
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Check the path; relative paths start at {Path.cwd()}.")
    return [Path(path)]


def files_under(folder: Path) -> list[Path]:
    """Every file below `folder`, links followed, hidden ones left out. Through links, one file may come many times."""
    return natural_order(path for path in _globbed("**", folder) if not path.is_dir())


def _globbed(pattern: str, root: Path) -> Iterator[Path]:
    """A link to a folder above it is followed until the system gives up. The path at which it does is no match."""
    for name in glob.iglob(pattern, root_dir=root, recursive=True):
        try:
            (root / name).stat()
        except OSError as error:
            if error.errno == errno.ELOOP:
                continue
        yield root / name


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Of the paths that lead to one file, the one without links, or else the shortest. The order stays."""
    names_by_file: dict[object, list[Path]] = {}
    paths = list(dict.fromkeys(paths))
    for path in paths:
        status = path.stat() if path.exists() else None
        file = (status.st_dev, status.st_ino) if status and status.st_ino else path
        names_by_file.setdefault(file, []).append(path)

    def plainest(names: list[Path]) -> Path:
        return names[0] if len(names) == 1 else min(names, key=lambda name: (len(name.parts), name.is_symlink()))

    kept = {plainest(names) for names in names_by_file.values()}
    return [path for path in paths if path in kept]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*facts: Any) -> str:
    """A short name for what JSON can hold."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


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
    return "train" in words and bool(words & HELD_OUT_WORDS)


def held_out_twin(files: Iterable[Path]) -> Path | None:
    """A file that is named like a training file among them, but for its split and its numbers.

    Text has names of every kind, so there the mere words mean little.
    """
    words_by_file = {file: re.findall("[a-z]+", str(file).lower()) for file in files}
    names = {tuple(words) for words in words_by_file.values()}
    for file, words in words_by_file.items():
        for place, word in enumerate(words):
            if word in HELD_OUT_WORDS and (*words[:place], "train", *words[place + 1 :]) in names:
                return file
    return None


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """What a YAML or JSON file holds, by dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    return {k: v for key, item in value.items() for k, v in flatten(item, f"{prefix}.{key}".lstrip(".")).items()}


def sync_folder(folder: Path) -> None:
    """Put a folder's files and entries on the disk, so that a power cut after its renaming finds it whole."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
