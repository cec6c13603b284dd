"""Runs across hosts that lose power, a link or their speed."""

import time

import pytest
from hosts import cluster_of
from support import VOCAB, metrics, progress, recipe_file, run, same_weights, toy, wait_for_step

from tokenmill.train.distributed import network

TIMEOUT = 15  # seconds
HOSTS = ["node-a", "node-b", "node-c"]
MODEL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCAB}
# It waits in step 6 while a file is there, so that a fault comes at a known point.
RANK = """
import pathlib, sys, time
from tokenmill.train import loop, pretrain
step = loop.Loop.step

def held(self, micro_batches):
    while self.state.step == 5 and pathlib.Path(sys.argv[1]).with_name("hold").exists():
        time.sleep(0.05)
    return step(self, micro_batches)

loop.Loop.step = held
pretrain.main(sys.argv[1:])
"""


def values_for(output, data, **changes):
    settings = {"model": MODEL, "batch": {"global": 6, "micro": 1}, "checkpoint__every_steps": 3}
    return toy(output, data, **settings, guard__timeout_minutes=TIMEOUT / 60, engine="fsdp2", **changes)


def copy_to_each(cluster, shard):
    for host in cluster.hosts.values():
        host.do(f"cp {shard} /mnt/train.bin")
    return "/mnt/train.bin"


def ends(ranks, seconds):
    deadline = time.monotonic() + seconds
    return [rank.wait(max(0, deadline - time.monotonic())) for rank in ranks]


def lose_power(cluster, name):
    cluster.cut(name)
    cluster.hosts[name].stop()


FAULTS = {
    "dies": (lambda cluster: lose_power(cluster, "node-c"), "Rank 2 on node-c does not answer"),
    "is-cut-off": (lambda cluster: cluster.cut("node-c"), "Rank 2 on node-c does not answer"),
    "has-a-slow-link": (lambda cluster: cluster.throttle("node-c", "16kbit"), "Rank 2 on node-c"),
    "is-the-first": (lambda cluster: lose_power(cluster, "node-a"), "lost contact with node-a"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_host_at_fault_is_named_and_the_others_go_on(tmp_path, shard, fault):
    strike, words = FAULTS[fault]
    with cluster_of(*HOSTS) as cluster:
        data = copy_to_each(cluster, shard)
        recipe = recipe_file(values_for(tmp_path / "run", data))
        (tmp_path / "hold").touch()
        ranks = cluster.launch(HOSTS, "-c", RANK, recipe, port=29500)
        wait_for_step(tmp_path / "run", ranks[0], step=5)
        while not (tmp_path / "run" / "checkpoints" / "step-00000003").exists():
            time.sleep(0.05)
        strike(cluster)
        (tmp_path / "hold").unlink()
        # A slow link still carries a collective or two before one times out.
        assert all(ends(ranks, (4 if "slow" in fault else 1) * TIMEOUT + 3))
        assert progress(tmp_path / "run")["status"] == "failed"
        assert words in progress(tmp_path / "run")["error"]

        left = ["node-b", "node-c"] if fault == "is-the-first" else ["node-a", "node-b"]
        if fault == "dies":  # as many ranks as before give the very same bits
            left.append("node-b")
            whole = recipe_file(values_for(tmp_path / "whole", data))
            assert ends(cluster.launch(left, "-c", RANK, whole, port=29502), 120) == [0] * 3
        assert not any(ends(cluster.launch(left, "-c", RANK, recipe, port=29501), 120))
    assert "Resuming at step 3" in (tmp_path / "run" / "train.log").read_text()
    alone = run(values_for(tmp_path / "alone", shard) | {"engine": "ddp"})
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-5)
    assert fault != "dies" or same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_a_host_that_never_starts_ends_the_wait(tmp_path, shard, capfd):
    with cluster_of(*HOSTS[:2]) as cluster:
        recipe = recipe_file(values_for(tmp_path / "run", copy_to_each(cluster, shard)))
        first, second = cluster.launch(HOSTS[:2], "-c", RANK, recipe, port=29500)
        second.kill()
        assert first.wait(60) == 1
    assert "Missing are the ranks 1; the others are on node-a" in " ".join(capfd.readouterr().err.split())


def test_on_one_host_gloo_listens_only_on_loopback():
    route = network.Route("laptop", "127.0.0.1", "127.0.1.1")
    assert network.interface_for(route, [route, route]) in ("lo", "lo0")


def test_nccl_over_tcp_is_said(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(network.NCCL_LOG, str(tmp_path / "nccl.log"))
    for name, is_slow in (("AWS Libfabric", False), ("Socket", True)):
        (tmp_path / "nccl.log").write_text(f"node:1:2 [0] NCCL INFO Using network {name}\n")
        with caplog.at_level("INFO", "tokenmill"):
            network.report_transport(hosts=2)
        assert f"hosts: {name}" in caplog.text
        assert ("plain TCP" in caplog.text) == is_slow
