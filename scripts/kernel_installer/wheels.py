"""Finding a kernel's official wheel among its GitHub releases, and keeping a verified copy."""

import hashlib
import http.client
import json
import re
import shutil
import urllib.request
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.scripts.kernel_installer.target import Kernel, Refusal, Stop, Target, numbers

TIMEOUT = 60  # seconds of silence
TRANSFER_ERRORS = (OSError, http.client.HTTPException, ValueError)


@dataclass(frozen=True)
class Wheel:
    path: Path  # in the cache, where it may not be yet
    url: str
    sha256: str

    def is_cached(self) -> bool:
        return self.path.is_file() and sha256_of(self.path) == self.sha256


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_wheel(
    kernel: Kernel, version: str | None, target: Target, cache: Path, api: str, given: str | None
) -> Wheel:
    """The wheel of that version, or the newest.

    With the user's digest, `given`, a cached one needs no network.
    """
    versions = re.escape(version) if version else r"[\w.]+"
    suits = re.compile(f"{kernel.module}-{versions}{re.escape(target.wheel_ending)}").fullmatch
    for path in cache.glob("*.whl"):
        if given and suits(path.name):
            wheel = Wheel(path, path.as_uri(), given)
            if wheel.is_cached():
                return wheel

    # Wheels for this Python and platform but another torch, which the refusal names.
    tags = target.wheel_ending.partition("-")[2]
    for_any_torch = rf"{kernel.module}-{versions}\+cu(\d+)torch(\d\.\d+)cxx11abi\w+-{tags}"
    other_torches = set()
    for asset in _assets(kernel, api):
        name = asset["name"]
        if suits(name):
            return Wheel(cache / name, asset["browser_download_url"], _digest(kernel, asset, given))
        other = re.fullmatch(for_any_torch, name)
        if other:
            other_torches.add(f"torch {other[2]} with CUDA {other[1]}")

    message = f"There is no official wheel {kernel.module}-{version or '*'}{target.wheel_ending}. "
    if other_torches:
        newest = ", ".join(sorted(other_torches, key=numbers, reverse=True)[:3])
        message += f"The newest for this Python and platform are for {newest}. "
    raise Refusal(message + "Train without it, or compile it with --build.")


def _assets(kernel: Kernel, api: str) -> Iterator[dict[str, Any]]:
    """The files of the kernel's releases, newest release first."""
    url: str | None = f"{api.rstrip('/')}/repos/{kernel.repository}/releases"
    while url:
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
                releases = [
                    (each["tag_name"], each["assets"])
                    for each in json.load(response)
                    if not each["prerelease"]
                ]
                following = re.search(r'<([^>]+)>; rel="next"', response.headers.get("Link", ""))
        except (*TRANSFER_ERRORS, KeyError, TypeError) as error:
            raise Stop(
                f"{url} gave no list of releases ({error}). Try again later, or put the wheel in "
                f"WHEEL_DIR and give its digest with --sha256 {kernel.name}=DIGEST, which needs "
                "no network."
            ) from error
        url = following[1] if following else None
        for tag, assets in releases:
            if not re.match(r"v\d", tag):  # FlashAttention 4's are fa4-v...
                continue
            if numbers(tag) >= numbers(kernel.oldest):
                yield from assets
            else:
                url = None  # later pages hold only older releases


def _digest(kernel: Kernel, asset: dict[str, Any], given: str | None) -> str:
    stated = re.fullmatch(r"sha256:([0-9a-f]{64})", asset.get("digest") or "")
    if stated and given and stated[1] != given:
        raise Refusal(
            f"The publisher's SHA-256 of {asset['name']} is {stated[1]}, not your {given}. Check "
            "yours."
        )
    digest = stated[1] if stated else given
    if not digest:
        raise Refusal(
            f"The publisher gives no SHA-256 for {asset['name']}, so it is not installed. Give "
            f"one from a source that you trust with --sha256 {kernel.name}=DIGEST, or compile it "
            "with --build."
        )
    return digest


def download(wheel: Wheel) -> None:
    """The wheel gets its name only once it is verified."""
    partial = wheel.path.with_name(f".{uuid.uuid4().hex}.partial")  # nodes may share the cache
    try:
        with (
            partial.open("wb") as file,
            urllib.request.urlopen(wheel.url, timeout=TIMEOUT) as response,
        ):
            shutil.copyfileobj(response, file)
        found = sha256_of(partial)
        if found != wheel.sha256:
            raise Stop(
                f"The download of {wheel.path.name} has the SHA-256 {found}, not {wheel.sha256}. "
                "It was cut short or is another file, and is deleted. Check the digest, and try "
                "again."
            )
        partial.replace(wheel.path)
    except TRANSFER_ERRORS as error:
        raise Stop(
            f"The download of {wheel.url} to {wheel.path.parent} failed ({error}). Try again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
