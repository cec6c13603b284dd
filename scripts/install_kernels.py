#!/usr/bin/env python3
"""Install the official flash-attn and causal-conv1d wheels for your torch, verified by SHA-256.

Run it as `python -m tokenmill.scripts.install_kernels`. Both kernels are optional. PYTHON names
the interpreter to install into (default: this one), and WHEEL_DIR the download cache (default:
outputs/wheels). torch is never changed.
"""

import argparse
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # as a file in a checkout, it also runs before tokenmill is installed
    sys.path.append(str(Path(__file__).resolve().parents[1] / "src"))

from tokenmill.scripts.kernel_installer.source_build import BUILD_TOOLS, build_variables
from tokenmill.scripts.kernel_installer.target import (
    FLASH_ATTN,
    KERNELS,
    Kernel,
    Refusal,
    Stop,
    Target,
    numbers,
)
from tokenmill.scripts.kernel_installer.wheels import download, find_wheel


@dataclass
class Installer:
    target: Target
    cache: Path
    api: str
    digests: dict[str, str]
    build: bool
    dry_run: bool

    def install(self, kernel: Kernel, version: str | None) -> None:
        target = self.target
        if kernel is FLASH_ATTN and target.cuda and target.gpus:
            newest_gpu = max(int(architecture) for architecture in target.gpus)
            if newest_gpu < 80:
                raise Refusal("It needs an Ampere GPU or a later one. Train without it.")
        if self.build:
            self.from_source(kernel, version)
        else:
            imports, found = target.load(kernel)
            if imports and is_wanted(found, kernel, version):
                say(kernel, f"{found} is installed already, and imports.")
                return
            self.from_wheel(kernel, version)
        if self.dry_run:
            return
        imports, found = target.load(kernel)
        if not imports:
            fix = "Remove it" if self.build else "Compile it with --build, or remove it"
            removal = shlex.join([target.python, "-m", "pip", "uninstall", kernel.name])
            raise Stop(f"It is installed but does not import ({found}). {fix}: {removal}")
        say(kernel, f"{found} is installed, and imports.")

    def from_wheel(self, kernel: Kernel, version: str | None) -> None:
        if self.target.rocm:
            raise Refusal(
                "The official wheels are for CUDA, not ROCm. Train without it, or compile it "
                "with --build."
            )
        given_digest = self.digests.get(kernel.name)
        wheel = find_wheel(kernel, version, self.target, self.cache, self.api, given_digest)
        say(kernel, f"{wheel.path.name}, SHA-256 {wheel.sha256}")
        if wheel.is_cached():
            say(kernel, f"The copy in {self.cache} has that digest.")
        else:
            if wheel.path.exists():
                say(kernel, f"The copy in {self.cache} has another digest, and is not used.")
            if self.dry_run:
                say(kernel, f"Would download {wheel.url}")
            else:
                say(kernel, f"Downloading {wheel.url}")
                self.make_room(wheel.path)
                download(wheel)
        self.add_missing(kernel, kernel.requires)
        self.pip(kernel, ["--force-reinstall", "--no-index", str(wheel.path)])

    def from_source(self, kernel: Kernel, version: str | None) -> None:
        variables = build_variables(kernel, self.target)
        self.add_missing(kernel, (*kernel.requires, *BUILD_TOOLS))
        # An isolated build would fetch a torch of its own, and pip's cache may hold a build for
        # another torch or GPU.
        options = [
            "--force-reinstall",
            "--verbose",
            "--no-build-isolation",
            "--no-cache-dir",
            "--no-binary=:all:",
        ]
        constraint = f"=={version}" if version else f">={kernel.oldest}"
        self.pip(kernel, [*options, kernel.name + constraint], variables)

    def make_room(self, path: Path) -> None:
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
            if path.exists():  # it may be the user's own build
                aside = (
                    path.with_name(f"{path.name}.other-{number}") for number in itertools.count(1)
                )
                path.rename(next(each for each in aside if not each.exists()))
        except OSError as error:
            raise Refusal(
                f"{self.cache} cannot hold wheels ({error.strerror}). Name a folder in WHEEL_DIR."
            ) from error

    def add_missing(self, kernel: Kernel, packages: tuple[str, ...]) -> None:
        missing = sorted(set(packages) - set(self.target.packages))
        if missing:
            self.pip(kernel, missing)

    def pip(
        self, kernel: Kernel, arguments: list[str], variables: dict[str, str] | None = None
    ) -> None:
        """Always with --no-deps, which is what keeps torch as it is."""
        command = [self.target.python, "-m", "pip", "install", "--no-deps", *arguments]
        variables = variables or {}
        settings = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
        if self.dry_run:
            say(kernel, f"Would run {settings}{shlex.join(command)}")
            return
        say(kernel, f"Running {settings}{shlex.join(command)}")
        # torch looks for ninja on the PATH.
        path = os.pathsep.join([self.target.programs, *os.get_exec_path()])
        status = subprocess.call(command, env=os.environ | variables | {"PATH": path})
        if status != 0:
            raise Stop("pip failed; its reason is above.")


def is_wanted(found: str, kernel: Kernel, version: str | None) -> bool:
    """Whether `found` is the version asked for or, if none was, recent enough."""
    if version:
        return found == version
    return numbers(found) >= numbers(kernel.oldest)


def say(kernel: Kernel, message: str) -> None:
    print(f"{kernel.name}: {message}", flush=True)


def requirement(text: str) -> tuple[Kernel, str | None]:
    match = re.fullmatch(r"([\w-]+)(?:==(\d[\w.]*))?", text)
    if not match or match[1] not in KERNELS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {' or '.join(KERNELS)}, with or without ==VERSION"
        )
    kernel = KERNELS[match[1]]
    version = match[2]
    if version and numbers(version) < numbers(kernel.oldest):
        raise argparse.ArgumentTypeError(f"{kernel.name} must be {kernel.oldest} or later")
    return kernel, version


def digest(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([\w-]+)=(?:sha256:)?([0-9a-f]{64})", text.lower())
    if not match or match[1] not in KERNELS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not {' or '.join(KERNELS)}, then = and 64 hexadecimal digits"
        )
    return match[1], match[2]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tokenmill.scripts.install_kernels", description=__doc__
    )
    parser.add_argument(
        "kernels", nargs="*", type=requirement, metavar="KERNEL[==VERSION]", help="default: both"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="say what would be done, and change nothing"
    )
    parser.add_argument(
        "--build", action="store_true", help="compile from source for the GPU present instead"
    )
    parser.add_argument(
        "--sha256",
        action="append",
        default=[],
        type=digest,
        metavar="KERNEL=DIGEST",
        help="a digest that you trust",
    )
    parser.add_argument(
        "--api", default="https://api.github.com", metavar="URL", help="GitHub's API, or a mirror"
    )
    chosen = parser.parse_args(arguments)
    if chosen.build and chosen.sha256:
        parser.error("--sha256 is for a wheel, and --build uses none")
    try:
        target = Target.of(os.environ.get("PYTHON") or sys.executable)
        if not (target.cuda or target.rocm):
            raise Refusal(
                f"torch {target.torch} is built for the CPU, where training needs neither kernel. "
                "Nothing is installed. For a GPU, first install a torch built for CUDA or ROCm."
            )
        if not target.platform.startswith("linux"):
            raise Refusal(
                f"The kernels are published for Linux, not {target.platform}. Train without them."
            )
    except Stop as stop:
        print(stop, file=sys.stderr)
        return stop.status
    print(f"{target.python}: {target}", flush=True)
    cache = Path(os.environ.get("WHEEL_DIR") or "outputs/wheels").expanduser().absolute()
    installer = Installer(
        target=target,
        cache=cache,
        api=chosen.api,
        digests=dict(chosen.sha256),
        build=chosen.build,
        dry_run=chosen.dry_run,
    )
    status = 0
    for kernel, version in chosen.kernels or map(requirement, KERNELS):
        try:
            installer.install(kernel, version)
        except Stop as stop:  # the other kernel may still have a wheel
            print(f"{kernel.name}: {stop}", file=sys.stderr)
            status = status or stop.status
    return status


if __name__ == "__main__":
    # An exit, so that a partial download is removed.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
