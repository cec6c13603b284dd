#!/usr/bin/env python3
"""What annealing to a deadline gains over stopping at the peak learning rate when time is up.

The second run takes as many steps as the first fitted in, on a schedule made for a budget that it
never reaches.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tokenmill.common.run_layout import read_metrics


def train(recipe: str, output: Path, *overrides: str) -> dict[str, Any]:
    started = time.monotonic()
    command = [
        sys.executable,
        "-m",
        "tokenmill.cli",
        "train",
        recipe,
        f"output={output}",
        *overrides,
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return read_metrics(output / "metrics.jsonl")[-1] | {"wall": time.monotonic() - started}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="the data needs a validation part"
    )
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    gains = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seeds):
            shared = [*options.overrides, f"seed={seed}"]
            fitted = train(
                options.recipe,
                Path(folder, f"fitted-{seed}"),
                *shared,
                f"budget.minutes={options.minutes}",
            )
            stop = [
                f"budget.steps={fitted['step']}",
                "budget.minutes=null",
                "schedule.decay_steps=1B",
            ]
            cut = train(options.recipe, Path(folder, f"cut-{seed}"), *shared, *stop)
            if fitted["valid_tokens"] != cut["valid_tokens"]:
                sys.exit("The deadline shortened one run's validation. Lower validation.batches.")
            gains.append(cut["valid_loss"] - fitted["valid_loss"])
            print(
                f"seed {seed}: {fitted['step']:,} steps in "
                f"{fitted['wall'] / (60 * options.minutes):.1%} of the budget; validation loss "
                f"{fitted['valid_loss']:.3f} annealed, {cut['valid_loss']:.3f} cut"
            )
    print(f"Annealing gains {statistics.mean(gains):.3f} on average.")
