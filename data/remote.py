"""A file or folder at an fsspec URL, with as much of `pathlib.Path` as the token formats use."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
import fsspec.config

from tokenmill import InputError
from tokenmill.common.display import HIDDEN, first_line, without_secrets
from tokenmill.common.files import digest_of
from tokenmill.common.paths import natural_order
from tokenmill.common.retries import with_retries

CONNECTIONS = 64
BUFFER_BYTES = 2**16  # for headers
# What the file systems call an object's version, the most exact first.
VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")


class ObjectStatus(NamedTuple):
    """As `os.stat_result`. The version stands in for the times, and the URL for the inode."""

    st_size: int
    st_mtime_ns: int
    st_ino: int
    st_ctime_ns: int = 0
    st_dev: int = 0


@dataclass(frozen=True, order=True, repr=False)
class Remote:
    base: str
    query: str = ""  # such as a signature

    @classmethod
    def at(cls, url: str) -> "Remote":
        if HIDDEN in url:
            raise InputError(
                f"{url} lacks its password or signature, which a saved recipe never holds. "
                "Give the whole URL again."
            )
        base, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
        return cls(base.rstrip("/"), mark + query)

    def __repr__(self) -> str:
        return without_secrets(self.base)

    # Names.

    @property
    def name(self) -> str:
        return self.base.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "Remote":
        above = self.base.rpartition("/")[0]
        return self if above.endswith(":/") else Remote(above, self.query)

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.base}/{name}", self.query)

    def with_name(self, name: str) -> "Remote":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Remote":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "Remote":
        return self

    # Looking.

    def exists(self) -> bool:
        return _known_info(self) is not None

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def is_dir(self) -> bool:
        return (_known_info(self) or {}).get("type") == "directory"

    def stat(self, fresh: bool = False) -> ObjectStatus:
        """Unless `fresh`, as it was first seen since `forget`."""
        info = _info(self) if fresh else _known_info(self)
        if info is None:
            raise FileNotFoundError(f"{self} does not exist")
        version = next((str(info[field]) for field in VERSION_FIELDS if info.get(field)), "")
        return ObjectStatus(
            info["size"], int(digest_of(version), 16), int(digest_of(str(self)), 16)
        )

    def require_access(self) -> None:
        """Wrong credentials and a wrong address are told at once, and not tried again."""
        try:
            files, path = self.locate()
            files.info(path)
        except FileNotFoundError:  # it may be a pattern or a prefix
            return
        except (ImportError, ValueError) as error:
            raise InputError(
                f"{self} needs its fsspec package ({first_line(error)}). "
                "For S3: pip install 'tokenmill[s3]'"
            ) from error
        except Exception as error:  # each file system has errors of its own
            raise InputError(
                f"{self} cannot be reached ({first_line(error)}). "
                "Check the URL, the endpoint and the credentials."
            ) from error

    def files(self) -> list["Remote"]:
        """Below this folder, or those that this pattern matches, without hidden ones."""
        root = self
        while set("*[?") & set(root.base.partition("://")[2]) and root != root.parent:
            root = root.parent
        files, root_path = root.locate()
        root_path = root_path.removesuffix(self.query)
        pattern = root_path + (self.base.removeprefix(root.base) or "/**")
        found = with_retries(lambda: files.glob(pattern, detail=True))
        names = [
            PurePosixPath(path.removeprefix(f"{root_path}/"))
            for path, info in found.items()
            if info["type"] != "directory"
        ]
        shown = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        return [root / name.as_posix() for name in natural_order(shown)]

    # Reading.

    def read_ranges(self, ranges: Sequence[range]) -> list[bytes]:
        """All at once. Those that fail or come short are asked for again."""
        files, path = self.locate()
        bodies = {part: b"" for part in ranges if not part}

        def fetch_the_rest() -> None:
            rest = [part for part in ranges if part not in bodies]
            starts, stops = [part.start for part in rest], [part.stop for part in rest]
            answers = files.cat_ranges([path] * len(rest), starts, stops, on_error="return")
            problem = None
            for part, answer in zip(rest, answers, strict=True):
                if isinstance(answer, BaseException):
                    problem = answer
                elif len(answer) != len(part):
                    problem = OSError(
                        f"{len(part):,} bytes were asked for, and {len(answer):,} came"
                    )
                else:
                    bodies[part] = answer
            if problem and self.stat(fresh=True).st_size < max(stops):  # no further try would help
                raise FileNotFoundError(f"{self} has been cut short")
            if problem:
                raise problem

        with_retries(fetch_the_rest)
        return [bodies[part] for part in ranges]

    def read_bytes(self) -> bytes:
        return self.read_ranges([range(self.stat().st_size)])[0]

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(_RangeReader(self), BUFFER_BYTES)

    def locate(self) -> tuple[Any, str]:
        """Its file system, and its path there."""
        options: dict[str, Any] = {"use_listings_cache": False}  # they would hide a change
        if self.base.startswith("s3"):  # its default of 10 connections would starve a GPU
            given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": CONNECTIONS} | given
        return fsspec.url_to_fs(self.base + self.query, **options)


Location = Path | Remote


def is_url(path: str) -> bool:
    return "://" in path


def location_of(path: str) -> Location:
    return Remote.at(path) if is_url(path) else Path(path).absolute()


def forget() -> None:
    _known_info.cache_clear()


def _info(file: Remote) -> dict[str, Any] | None:
    files, path = file.locate()

    def ask() -> dict[str, Any]:
        try:
            return files.info(path)
        except NotADirectoryError as error:  # a file:// path that leads through a file
            raise FileNotFoundError(path) from error
        except FileNotFoundError as error:
            # Over HTTP, fsspec says that of any failure.
            status = getattr(error.__cause__, "status", None)
            if error.__cause__ and path.startswith("http") and status not in range(400, 429):
                raise OSError(first_line(error.__cause__)) from error
            raise

    try:
        return with_retries(ask)
    # Without the right to list a bucket, a missing object is reported as forbidden.
    except (FileNotFoundError, PermissionError):
        return None


_known_info = functools.cache(_info)


class _RangeReader(io.RawIOBase):
    def __init__(self, file: Remote) -> None:
        self.file = file
        self.size = file.stat().st_size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        wanted = range(self.size)[self.position : self.position + len(buffer)]
        buffer[: len(wanted)] = self.file.read_ranges([wanted])[0]
        self.position += len(wanted)
        return len(wanted)
