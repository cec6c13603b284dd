"""The memory that `tokenmill plan` expects, beside the peak of a real run with its checkpoints."""

import contextlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tokenmill.scripts.measure.peak import peak_memory
from tokenmill.scripts.measure.throughput import Workload, write_tokens
from tokenmill.tools.plan import plan
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import recipe_from


def measure(values: dict[str, Any]) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        train(recipe_from(values))
    return peak_memory()


def compare(shapes: dict[str, tuple[Workload, dict[str, Any]]]) -> list[float]:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_tokens(None, Path(folder, "tokens.bin"))
        for number, (name, (workload, settings)) in enumerate(shapes.items()):
            values = settings | {
                "output": f"{folder}/{number}",
                "model": workload.model,
                "data": {"seq_len": workload.seq_len, "train": str(tokens), "max_epochs": None},
                "batch": {"global": workload.micro_batch, "micro": workload.micro_batch},
                "budget": {"steps": 4},
                "checkpoint": {"every_steps": 2},
            }
            planned = plan(recipe_from(values), devices=1)["memory_bytes"]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                measured = fresh_process.submit(measure, values).result()
            ratios.append(planned / measured)
            print(
                f"{name:24} planned {planned >> 20:7,} MiB, measured {measured >> 20:7,} MiB: "
                f"{ratios[-1] - 1:+.0%}"
            )
    return ratios
