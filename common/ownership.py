"""The one rule for every writer: replace or delete only what tokenmill provably wrote, and nobody
has changed since.

A new folder must be vacant. A folder that will be replaced or deleted lists its files in
checksums.json. A single file is known by its content. Whatever else is in the way is refused, or
kept under another name.
"""

import glob
import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from tokenmill import InputError
from tokenmill.common.files import sha256_of, sync_folder, write_json

log = logging.getLogger(__name__)

VERSION = 1
CHECKSUMS = "checksums.json"
# A model folder has no checksums if its copy was cut off, or if it is a final/ of format 1. Its
# files are then known by their names, apart from those that people edit.
UNEDITED_NAMES = re.compile(
    r"(model|exp_avg|exp_avg_sq)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|recipe\.yaml"
    r"|(tokenizer|training|progress|state|data_order)\.json"
    r"|products\.py"  # of the model's code in format 1
)
MODEL_CODE = Path(__file__).parents[1] / "modeling"

Digests = Mapping[str, str]  # SHA-256, by a file's path within its folder


def require_vacant(folder: Path) -> None:
    """Refuse an output folder that holds anything but hidden files."""
    if folder.exists() and (not folder.is_dir() or any(glob.iglob("*", root_dir=folder))):
        raise InputError(
            f"{folder} already holds something else. Choose a new or empty output folder."
        )


def is_replaceable(file: Path, is_ours: Callable[[Path], bool]) -> bool:
    if not file.exists():
        return True
    return file.is_file() and (file.stat().st_size == 0 or is_ours(file))


def require_replaceable(file: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """Call before the work whose result goes to `file`."""
    if not is_replaceable(file, is_ours):
        raise InputError(
            f"{file} exists, and is no {kind} that tokenmill wrote. Name another --output."
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=file.parent).close()


def free_name(name: str, exists: Callable[[str], bool]) -> str:
    candidate = name
    number = 1
    while exists(candidate):
        number += 1
        candidate = f"{name}-{number}"
    return candidate


def seal(folder: Path, known: Digests | None = None) -> None:
    """Claim every file of a folder that was just written.

    Those in `known` were hashed as they were written.
    """
    names = sorted(
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
    )
    digests = {name: (known or {}).get(name) or sha256_of(folder / name) for name in names}
    write_json(folder / CHECKSUMS, {"version": VERSION, "sha256": digests})


def claim(folder: Path, *names: str) -> None:
    """Files of a sealed folder that tokenmill has written anew."""
    digests = claimed(folder) | {name: sha256_of(folder / name) for name in names}
    write_json(folder / CHECKSUMS, {"version": VERSION, "sha256": digests})


def claimed(folder: Path) -> dict[str, str]:
    return _claimed(_local(), str(folder)) or {}


def clear(files: Any, folder: str, incoming: Digests) -> None:
    """Delete our files from a folder on an fsspec file system, and move others' out of the way of
    `incoming`.
    """
    if not files.exists(folder):
        return
    digests = _claimed(files, folder)
    if digests is None:
        ours, edited = _known_by_name(files, folder), set[str]()
    else:
        present = {name for name in digests if files.isfile(f"{folder}/{name}")}
        edited = {name for name in present if _was_edited(files, folder, name, digests[name])}
        ours = present - edited
    for name in sorted(ours):
        files.rm_file(f"{folder}/{name}")
    for name in sorted((edited | incoming.keys()) - ours - {CHECKSUMS}):
        path = f"{folder}/{name}"
        if not files.isfile(path):
            continue
        if _sha256(files, path) != incoming.get(name):
            kept = free_name(f"{path}.kept", files.exists)
            files.cp_file(path, kept)
            log.warning(
                f"{name} may hold changes of yours, so it is kept as {PurePosixPath(kept).name}."
            )
        files.rm_file(path)
    if digests is not None:
        # Last, so that a second try after a kill still knows the rest.
        files.rm_file(f"{folder}/{CHECKSUMS}")
    for empty in (f"{folder}/state", folder):
        with suppress(OSError):
            files.rmdir(empty)


def delete(folder: Path) -> bool:
    """Whether it is gone. It stays if it holds more than our files."""
    clear(_local(), str(folder), {})
    return not folder.exists()


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Gives an empty folder that takes the place of `output` only when the block ends without an
    error.

    What others have put into `output` is there afterwards too.
    """
    output = output.resolve()
    partial, replaced = (
        output.with_name(f".{output.name}.{ending}") for ending in ("partial", "replaced")
    )
    shutil.rmtree(partial, ignore_errors=True)
    if replaced.exists() and not output.exists():  # a kill came between the two renames below
        replaced.rename(output)
    _carry_over(replaced, output)
    partial.mkdir()
    try:
        yield partial
        sync_folder(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if output.exists():
        output.rename(replaced)
    partial.rename(output)
    _carry_over(replaced, output)


def _carry_over(replaced: Path, output: Path) -> None:
    if not replaced.exists():
        return
    clear(_local(), str(replaced), claimed(output))
    if replaced.exists():
        for entry in list(replaced.iterdir()):
            entry.rename(output / free_name(entry.name, lambda name: (output / name).exists()))
        replaced.rmdir()


def _local() -> Any:
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem()


def _claimed(files: Any, folder: str) -> dict[str, str] | None:
    try:
        digests = json.loads(files.cat_file(f"{folder}/{CHECKSUMS}"))["sha256"]
        # The list may come from someone else, and must not reach out of its folder.
        return {
            name: digest
            for name, digest in digests.items()
            if ".." not in PurePosixPath(name).parts
        }
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _known_by_name(files: Any, folder: str) -> set[str]:
    code = {file.name for file in MODEL_CODE.glob("*.py")}
    found = set()
    for inner in ("", "state/"):
        listed = (
            files.ls(f"{folder}/{inner}", detail=False) if files.isdir(f"{folder}/{inner}") else []
        )
        names = (PurePosixPath(path).name for path in listed)
        found |= {inner + name for name in names if UNEDITED_NAMES.fullmatch(name) or name in code}
    return found


def _was_edited(files: Any, folder: str, name: str, digest: str) -> bool:
    """A large file is read only if it is newer than its checksum."""
    path = f"{folder}/{name}"
    if files.size(path) > 2**24 and files.modified(path) <= files.modified(f"{folder}/{CHECKSUMS}"):
        return False
    return _sha256(files, path) != digest


def _sha256(files: Any, path: str) -> str:
    digest = hashlib.sha256()
    with files.open(path, "rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()
