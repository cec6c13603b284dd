#!/usr/bin/env python3
"""Train toy runs on the CPU that between them hold every pair of features.

Exits with 1 if one fails.

Each is paused on two processes and finished on another layout, compared with one eager process in
fp32, exported and quantized. Or it is refused before anything is written, as docs/supported.md
says.
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from cross_cases import (
    AXES,
    AXIS_OF,
    BOUNDARY,
    EXTRAS,
    MAIN,
    RESUME,
    Case,
    cases_for,
    ordered,
    with_needs,
    without,
)
from cross_checks import (
    Failure,
    check_curves,
    check_exports,
    check_quantized,
    make_data,
    make_store,
    served_by_s3,
)
from cross_rank import ToyLaunch, save_launches, train_launch
from cross_table import ask

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.train.distributed.launcher import torchrun_command
from tokenmill.train.ops.compile_cache import CACHE_VARIABLE

# Two steps follow: the first shows the weights that were read, the second the optimizer's state.
PAUSE = BOUNDARY + 2
# These axes must not change the loss curve, so the reference goes without them.
SAME_CURVE = ("engine", "offload", "fp8", "precision", "compile", "recompute", "storage", "resume")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # the tolerances are a CPU's
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def is_refused(case: Case) -> bool:
    return ask(without(case, "resume")).refusal is not None


def launches_of(case: Case, seed: int) -> tuple[ToyLaunch, ToyLaunch]:
    """The launch that pauses, and its continuation."""
    name = ",".join(case)
    case = with_needs(case)
    alone = without(case, "engine", "offload")
    if "resumed-elsewhere" not in case or is_refused(case):
        return ToyLaunch(name, case, PAUSE), ToyLaunch(name, alone)
    others = [ordered(*alone, engine) for engine in AXES["engine"] if engine not in case]
    random.Random(f"{seed} {name}").shuffle(others)
    elsewhere = next(other for other in others if not is_refused(other))
    return ToyLaunch(name, case, PAUSE), ToyLaunch(name, elsewhere)


def train_on_ranks(launches: list[ToyLaunch], folder: Path) -> None:
    """All in one launch, which costs more than a toy run.

    After a crash, another launch takes the runs that remain.
    """
    while launches:
        save_launches(launches, folder)
        with (folder / "ranks.log").open("w") as log:
            command = [
                *torchrun_command(2),
                str(Path(__file__).with_name("cross_rank.py")),
                str(folder),
            ]
            status = subprocess.run(command, stdout=log, stderr=log).returncode
        crashed = next(
            (launch for launch in launches if not _ended_well(launch, folder)),
            launches[-1] if status else None,
        )
        if crashed is None:
            return
        if _ended_well(crashed, folder) or not crashed.note(folder).exists():  # killed, or hung
            crashed.note(folder).write_text(
                "The launch died:\n" + (folder / "ranks.log").read_text()[-6000:]
            )
        launches = [
            launch for launch in launches[launches.index(crashed) :] if launch.run != crashed.run
        ]


def _ended_well(launch: ToyLaunch, folder: Path) -> bool:
    note = launch.note(folder)
    return note.exists() and note.read_text().startswith(("paused", "finished", "refused"))


def judge(first: ToyLaunch, last: ToyLaunch, folder: Path) -> str:
    """Returns what was seen, or raises."""
    case = first.case
    run = folder / "runs" / first.run
    status = first.note(folder).read_text()
    if is_refused(case):
        if not status.startswith("refused"):
            raise Failure(f"The table refuses it, but the trainer says: {status}")
        return status
    if status != "paused":
        raise Failure(f"Before the pause: {status}")
    if "resumed-elsewhere" in case:
        status = last.note(folder).read_text()
    else:
        status = train_launch(last, folder)
    layout = next((name for name in last.case if AXIS_OF[name] == "engine"), "one process")
    if status != "finished":
        raise Failure(f"Resumed on {layout}: {status}")
    plain = without(case, *SAME_CURVE)
    reference = ToyLaunch(",".join(("reference", *plain)), plain)
    train_launch(reference, folder)  # returns at once if it is finished already
    output = folder / "released" / first.run
    output.mkdir(parents=True)
    curves = check_curves(case, run, folder / "runs" / reference.run)
    exports = check_exports(run / "final", output)
    quantized = check_quantized(run / "final", output)
    return f"finished on {layout}; {curves}; {exports}; {quantized}"


def cross(cases: list[Case], folder: Path, seed: int) -> int:
    """Returns the number of failures."""
    (folder / "runs").mkdir(parents=True)
    os.environ.setdefault(CACHE_VARIABLE, str(folder / "compile-cache"))
    runs = [launches_of(case, seed) for case in cases]
    terminal = sys.stdout
    failures = 0
    on_ranks = []
    for first, last in runs:
        on_ranks.append(first)
        if "resumed-elsewhere" in first.case:
            on_ranks.append(last)
    print(
        f"Training {len(cases)} cases on two processes. Their log: {folder / 'ranks.log'}",
        flush=True,
    )
    with (
        (folder / "alone.log").open("w") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        contextlib.ExitStack() as servers,
    ):
        make_data(folder)
        if any("retro" in case for case in cases):
            make_store(folder)
        if any("remote" in case for case in cases):
            servers.enter_context(served_by_s3(folder))
        train_on_ranks(on_ranks, folder)
        for first, last in runs:
            try:
                verdict = f"ok      {first.run}: {judge(first, last, folder)}"
            except Exception as error:
                failures += 1
                reason = str(error) if isinstance(error, Failure) else traceback.format_exc()
                verdict = f"FAILED  {first.run}: {reason}"
            print(verdict, file=terminal, flush=True)
    print(f"{failures} of {len(cases)} cases failed.")
    return failures


def named_case(text: str) -> Case:
    names = text.split(",")
    if len({AXIS_OF[name] for name in names if name in AXIS_OF}) != len(names):
        choices = "; ".join("|".join(axis) for axis in AXES.values())
        raise argparse.ArgumentTypeError(
            f"{text} is no case. Join with commas at most one of each: {choices}"
        )
    return with_needs(ordered(*names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", type=named_case, help="Only these, as in kda,zero2,muon,compiled."
    )
    parser.add_argument(
        "--sample",
        type=int,
        metavar="N",
        help="Only N of the cases that train, and N that are refused.",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="Another seed gives other cases with the same pairs."
    )
    parser.add_argument(
        "--no-compiled",
        action="store_true",
        help="Leave out the cases that compile, which are slow.",
    )
    parser.add_argument(
        "--extras",
        action="store_true",
        help="Also offload, FP8, sampled softmax, isolated documents.",
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="A new folder in which the runs are kept."
    )
    options = parser.parse_args()
    if options.sample is not None and options.sample < 1:
        parser.error("--sample must be at least 1.")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists. Name a new folder.")
    os.environ.update(ENVIRONMENT)
    axes = (EXTRAS if options.extras else {}) | MAIN | RESUME
    cases = list(dict.fromkeys(options.cases)) or cases_for(
        axes, is_refused, options.seed, not options.no_compiled
    )
    if options.sample:
        random.Random(options.seed).shuffle(cases)
        by_kind = ([case for case in cases if is_refused(case) == kind] for kind in (False, True))
        cases = [case for kind in by_kind for case in kind[: options.sample]]
    if any("remote" in case for case in cases) and not shutil.which("minio"):
        parser.error("Remote data needs MinIO. conda-forge has it as minio-server.")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(1 if cross(cases, (options.keep or Path(scratch)).absolute(), options.seed) else 0)


if __name__ == "__main__":
    main()
