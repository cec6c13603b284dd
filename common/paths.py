"""Finding the files that a path or a glob names."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

from tokenmill import InputError

AnyPath = TypeVar("AnyPath", bound=PurePath)


def absolute(path: str) -> str:
    """A URL stays as it is.

    Links are not followed, since another machine may lay them differently.
    """
    if "://" in path:
        return path
    return os.path.abspath(os.path.expanduser(path))


def is_glob(path: str) -> bool:
    return bool(re.search(r"[*?[]", path)) and not os.path.exists(path)


def natural_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    """shard_2 before shard_10."""

    def key(path: PurePath) -> tuple[list[Any], str]:
        return [
            int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))
        ], str(path)

    return sorted(paths, key=key)


def shortest_endings(paths: Sequence[str]) -> list[str]:
    """Names for paths: as few of their last parts as tell them apart."""
    parts = [PurePath(path).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return [str(PurePath(*each[-depth:])) for each in parts]


def expand(pattern: str) -> Iterator[Path]:
    """What a glob matches.

    The folders that it starts with are taken as they are named, brackets and all.
    """
    root = next(
        folder
        for folder in Path(pattern).parents
        if os.path.isdir(folder) or folder == folder.parent
    )
    return _globbed(str(Path(pattern).relative_to(root)), root)


def matches(path: str) -> list[Path]:
    """The file or folder at `path`, or all that it matches as a glob."""
    if is_glob(path):
        found = natural_order(expand(path))
        if found:
            return found
        raise InputError(
            f"Nothing matches {path}. Check the pattern; relative paths start at {Path.cwd()}."
        )
    if not os.path.exists(path):
        raise InputError(
            f"{path} does not exist. Check the path; relative paths start at {Path.cwd()}."
        )
    return [Path(path)]


def files_under(folder: Path) -> list[Path]:
    """Every file below `folder`, links followed, hidden ones left out.

    Through links, one file may come many times.
    """
    return natural_order(path for path in _globbed("**", folder) if not path.is_dir())


def _globbed(pattern: str, root: Path) -> Iterator[Path]:
    """A link to a folder above it is followed until the system gives up.

    The path at which it does is no match.
    """
    for name in glob.iglob(pattern, root_dir=root, recursive=True):
        try:
            (root / name).stat()
        except OSError as error:
            if error.errno == errno.ELOOP:
                continue
        yield root / name


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Of the paths that lead to one file, the one without links, or else the shortest.

    The order stays.
    """
    names_by_file: dict[object, list[Path]] = {}
    paths = list(dict.fromkeys(paths))
    for path in paths:
        status = path.stat() if path.exists() else None
        file = (status.st_dev, status.st_ino) if status and status.st_ino else path
        names_by_file.setdefault(file, []).append(path)

    def plainest(names: list[Path]) -> Path:
        return (
            names[0]
            if len(names) == 1
            else min(names, key=lambda name: (len(name.parts), name.is_symlink()))
        )

    kept = {plainest(names) for names in names_by_file.values()}
    return [path for path in paths if path in kept]
