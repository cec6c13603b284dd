#!/usr/bin/env python3
"""SIGKILL a run at random moments, and check that it ends bit for bit like an unbroken run.

The run has dropout and saves every other step, so that many kills land in a save.
"""

import argparse
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.common.run_layout import checkpoints_of, read_metrics
from tokenmill.data.formats import llmc
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import recipe_from

SAVE_EVERY = 2
context = multiprocessing.get_context("forkserver")
# Or most kills would land in `import torch`.
context.set_forkserver_preload(["tokenmill.train.trainer"])


def rank_main(values: dict[str, Any], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    train(recipe_from(values))


def start(values: dict[str, Any], processes: int) -> list[Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(processes),
        }
    places = [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
    ranks = [
        context.Process(target=rank_main, args=(values, place if processes > 1 else {}))
        for place in places
    ]
    for rank in ranks:
        rank.start()
    return ranks


def finish(ranks: list[Any]) -> None:
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit("FAILED: a launch that was left alone did not finish.")


def saved_step(run: Path) -> int:
    return max(checkpoints_of(run), default=0)


def main(folder: Path, kills: int, seed: int, processes: int, engine: str) -> None:
    ids = np.random.default_rng(seed).integers(512, size=100_000, dtype=np.uint16)
    (folder / "tokens.bin").write_bytes(llmc.header("<u2", len(ids)) + ids.tobytes())
    values = {
        "model": {
            "vocab_size": 512,
            "hidden_size": 128,
            "num_hidden_layers": 2,
            "hidden_dropout": 0.1,
        },
        "data": {"seq_len": 64, "train": str(folder / "tokens.bin"), "max_epochs": None},
        "batch": {"global": 8, "micro": 2},
        "budget": {"steps": 12 * kills + 10},
        "checkpoint": {"every_steps": SAVE_EVERY, "keep": 2},
        "log": {"every_steps": 1, "trackers": []},
        "engine": engine,
    }
    unbroken, broken, chance = folder / "unbroken", folder / "broken", random.Random(seed)
    finish(start(values | {"output": str(unbroken)}, processes))
    pace = float(
        np.median([record["step_seconds"] for record in read_metrics(unbroken / "metrics.jsonl")])
    )

    in_saves = most_lost = 0
    for _ in range(kills):
        before, ranks = saved_step(broken), start(values | {"output": str(broken)}, processes)
        if chance.random() < 0.8:  # the rest land while the run starts up and loads
            while saved_step(broken) == before and ranks[0].is_alive():
                time.sleep(0.002)
        time.sleep(chance.uniform(0, 6 * pace))
        for rank in chance.sample(ranks, processes):
            rank.kill()
        for rank in ranks:
            rank.join()
        if not any(rank.exitcode == -9 for rank in ranks) or saved_step(broken) < before:
            sys.exit("FAILED: the run ended before its kill, or lost a checkpoint.")
        in_saves += any((broken / "checkpoints").glob(".step-*.partial"))
        reached = max(
            (record["step"] for record in read_metrics(broken / "metrics.jsonl")), default=0
        )
        most_lost = max(most_lost, reached - saved_step(broken))
    finish(start(values | {"output": str(broken)}, processes))

    losses = [
        [(r["step"], r["loss"]) for r in read_metrics(run / "metrics.jsonl")]
        for run in (unbroken, broken)
    ]
    weights = [(run / "final" / "model.safetensors").read_bytes() for run in (unbroken, broken)]
    if (
        losses[0] != losses[1]
        or weights[0] != weights[1]
        or any((broken / "checkpoints").glob("damaged-*"))
    ):
        sys.exit(
            "FAILED: the killed run differs from the unbroken one, or left a damaged checkpoint."
        )
    print(
        f"{kills} kills, {in_saves} in a save, at most {most_lost} steps lost: weights and losses "
        "are identical."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--engine", default="ddp")
    # Only a CPU is exact to the bit.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
