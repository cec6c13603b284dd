"""Digests, locks, versioned JSON, and writing files so that a kill leaves them whole or absent."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from filelock import FileLock, Timeout

from tokenmill import InputError


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*facts: Any) -> str:
    """A short name for what JSON can hold."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("TOKENMILL_CACHE") or Path.home() / ".cache" / "tokenmill")


def made_once_in_cache(name: str, make: Callable[[Path], object]) -> Path:
    """`make` creates the path that it gets, whole or not at all.

    Of the processes that start together, one does that.
    """
    path = cache_folder() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                make(path)
    return path


@contextmanager
def locked(folder: Path, when_busy: str) -> Iterator[None]:
    """Create a folder, and keep other processes out.

    The system drops the lock with the process, even after a kill.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise InputError(when_busy) from error
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error}. Choose another folder.") from error
    with lock:
        yield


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


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: dict[str, Any] | list[Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_versioned(path: Readable, newest: int) -> dict[str, Any]:
    """Read one of our own JSON files, whose `version` may be at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or not tokenmill's ({error!r}). Restore it, or use another path."
        ) from error
    require_known_version(str(path), version, newest)
    return content


def require_known_version(location: str, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{location} has format version {version}, and this release reads {newest}. Upgrade "
            "tokenmill."
        )


def sync_folder(folder: Path) -> None:
    """Put a folder's files and entries on the disk, so that a power cut after its renaming finds it
    whole.
    """
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
