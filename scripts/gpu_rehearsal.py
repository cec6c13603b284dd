#!/usr/bin/env python3
"""Run a recipe's training step at full size on a fake H100, and count the work that it asks for.

Run it as `python -m tokenmill.scripts.gpu_rehearsal`. It needs no GPU, data or output folder.
Times and MFU are estimates. docs/rehearsal.md says what is counted.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.exits import exit_on_errors
from tokenmill.common.logs import messages_to
from tokenmill.common.terminal import stderr
from tokenmill.scripts.rehearsal import shim
from tokenmill.train.recipe_files import load_recipe


def measure(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    if options.devices < 1:
        raise InputError(f"--devices is {options.devices}. Give 1 or more.")
    # Caches of its own, so that no real run picks up these graphs.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    recipe = load_recipe(options.recipe, options.overrides)
    # The shim has to load before torch, which the modules below import.
    shim.import_torch()
    from tokenmill.scripts.rehearsal import building, report, step

    rehearsal = step.rehearse(recipe, options.devices, scratch)
    figures = report.figures_of(rehearsal)
    if options.build:
        figures["built_kernels"] = list(
            building.build_kernels(rehearsal.graphs, options.build, scratch)
        )
        failed = [row for row in figures["built_kernels"] if "error" in row]
        figures["problems"] += [
            "{kernel} does not build for {target}: {error}".format(**row) for row in failed
        ]
    if options.save_code:
        options.save_code.mkdir(parents=True, exist_ok=True)
        for number, graph in enumerate(rehearsal.graphs):
            name = re.sub(r"\W+", "-", graph.name)
            (options.save_code / f"{number:02}-{name}.py").write_text(graph.code)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tokenmill.scripts.gpu_rehearsal", description=__doc__
    )
    parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="rehearse the first of this many ranks"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument(
        "--check", action="store_true", help="exit with status 1 if a problem is found"
    )
    parser.add_argument(
        "--build",
        action="append",
        choices=("sm_90", "gfx90a"),
        help="also build the kernels for this",
    )
    parser.add_argument(
        "--save-code", type=Path, metavar="DIR", help="write the code that Inductor generates there"
    )
    options = parser.parse_intermixed_args()
    with (
        exit_on_errors(),
        messages_to(stderr),
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as scratch,
    ):
        figures = measure(options, Path(scratch))
    from tokenmill.scripts.rehearsal.report import describe

    print(json.dumps(figures) if options.json else describe(figures))
    if options.check and figures["problems"]:
        sys.exit(1)


if __name__ == "__main__":
    main()
