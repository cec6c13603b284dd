"""A rank that is slow, hangs or dies is named with its host."""

import os
import socket
import subprocess
import sys

import pytest
from support import LOOPBACK, free_port, progress, recipe_file, toy

# Rank 1 computes slowly, hangs for a while within step 3, and is killed in step 5.
RANK = """
import os, signal, sys, time
from tokenmill.train import engines, loop, pretrain
from tokenmill.train.distributed import hardware, heartbeat, stragglers
stragglers.FIRST_PROBE_SECONDS, heartbeat.BEAT_SECONDS, heartbeat.STALL_REPORTED = 0, 0.3, 2 / 600
is_faulty, step = os.environ["RANK"] == "1", loop.Loop.step
hardware.measure_flops_per_second = lambda *_, **__: 1 if is_faulty else 4

def faulty(self, micro_batches):
    if is_faulty and self.state.step == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    hangs.append(is_faulty and self.state.step == 2)
    return step(self, micro_batches)

def hanging(self, loss):
    time.sleep(4 if hangs and hangs.pop() else 0)
    backward(self, loss)

hangs, backward = [], engines.Engine.backward
loop.Loop.step, engines.Engine.backward = faulty, hanging
pretrain.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_slow_a_hung_and_a_dead_rank_are_named(tmp_path, shard):
    command, host = [sys.executable, "-c", RANK, recipe_file(toy(tmp_path / "run", shard))], socket.gethostname()
    group = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [subprocess.Popen(command, env=group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [1, -9]
    finally:
        for rank in ranks:
            rank.kill()
    log = (tmp_path / "run" / "train.log").read_text()
    assert f"Rank 1 on {host} computes at 25% of the median speed" in log
    assert f"Rank 1 on {host} is alive, but has not reached the others" in log
    assert progress(tmp_path / "run")["error"].startswith(f"Rank 1 on {host} does not answer")
