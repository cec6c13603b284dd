"""Real processes on gloo that stay up between tests, since starting them costs more than a toy run. See ranks.py."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import LOOPBACK, ROOT, free_port, run, spoil_steps

PATIENCE = 300  # seconds for one launch
POOLS = {}  # by size


class RankPool:
    def __init__(self, size):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - until close
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        meeting |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        self.ranks = [
            subprocess.Popen(
                [sys.executable, ROOT / "tests" / "ranks.py"],
                env=os.environ | LOOPBACK | meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=self.log,
                stderr=self.log,
                text=True,
            )
            for rank in range(size)
        ]

    def train(self, case):
        """False if a rank has died or hangs."""
        notes = [notes_file(case["output"], rank) for rank in range(len(self.ranks))]
        for file in notes:
            file.unlink(missing_ok=True)
        for rank in self.ranks:
            print(json.dumps(case), file=rank.stdin, flush=True)
        end = time.monotonic() + PATIENCE
        while not all(file.exists() for file in notes):
            if time.monotonic() > end or any(rank.poll() is not None for rank in self.ranks):
                return False
            time.sleep(0.02)
        return True

    def close(self):
        """Gives the end of what the ranks have printed."""
        for rank in self.ranks:
            rank.kill()
            rank.communicate()
        with self.log:
            self.log.seek(0)
            return self.log.read()[-8000:].decode(errors="replace")


def run_on_ranks(processes, cases):
    """Train each recipe in turn."""
    for case in cases:
        if processes not in POOLS:
            POOLS[processes] = RankPool(processes)
        if not POOLS[processes].train(case):
            pytest.fail(f"{case['output']} did not end:\n{POOLS.pop(processes).close()}", pytrace=False)


def close_all():
    while POOLS:
        POOLS.popitem()[1].close()


def notes_file(output, rank):
    return Path(f"{output}.rank{rank}.json")


def notes(output, rank=0):
    """What a rank noted of its last launch of that run."""
    return json.loads(notes_file(output, rank).read_text())


class LazyRuns:
    """Named runs, each trained when a test first asks for its folder. So a test pays only for its own."""

    def __init__(self, root):
        self.root = root
        self.waiting = {}

    def add(self, processes, values):
        """A further launch of the run in `values["output"]`."""
        self.waiting.setdefault(Path(values["output"]).name, []).append((processes, values))

    def __getitem__(self, name):
        if any(values.get("engine", "").startswith("zero") for _, values in self.waiting.get(name, ())):
            pytest.importorskip("deepspeed")
        for processes, values in self.waiting.pop(name, ()):
            if processes > 1:
                run_on_ranks(processes, [values])
                continue
            with pytest.MonkeyPatch.context() as patch:
                if "spoil" in values:
                    spoil_steps(patch, *values.pop("spoil"))
                run(values)
        return self.root / name
