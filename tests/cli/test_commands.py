"""The demo and the doctor, as a user starts them."""

import json
import os
import subprocess
import sys

import pytest
from support import LOOPBACK, contents, metrics, progress, recipe_file, toy

from tokenmill.tools.machine_bench import outliers
from tokenmill.train.distributed.launcher import torchrun_command


def test_the_demo_goes_from_text_to_a_sample(tmp_path, command, documents, monkeypatch):
    monkeypatch.setattr("tokenmill.cli.demo.standard_library", lambda: documents)
    status, printed, _ = command("demo", "--output", tmp_path / "demo", "--minutes", 0.1)
    assert status == 0
    assert "def read(self, size):" in printed
    assert "█" in printed
    assert (tmp_path / "demo" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert metrics(tmp_path / "demo", "valid_loss")
    assert (tmp_path / "demo" / "final" / "model.safetensors").exists()
    assert command("demo", "--output", tmp_path / "demo", "--minutes", 0.1)[0] == 0
    assert command("demo", "--output", tmp_path)[0] == 2


def test_training_on_shards_needs_no_optional_package(tmp_path, shard):
    absent = ("datasets", "pyarrow", "deepspeed", "lm_eval", "pydantic", "matplotlib", "zstandard", "torchao")
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from tokenmill.train.pretrain import main"
    train = [sys.executable, "-c", f"{script}; main(sys.argv[1:])", recipe_file(toy(tmp_path / "run", shard))]
    zero = subprocess.run([*train, "engine=zero2"], capture_output=True, text=True)
    assert zero.returncode == 2
    assert "deepspeed extra" in zero.stderr
    subprocess.run([*train, "log.trackers=[tensorboard]"], check=True)
    assert progress(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_the_doctor_measures_every_rank(tmp_path, command):
    assert "torch.compile" in command("doctor")[1]
    bench = [*torchrun_command(2), "-m", "tokenmill.cli", "doctor", "--bench", "--json", "--disk", tmp_path]
    rows = json.loads(subprocess.check_output(bench, env=os.environ | LOOPBACK))["bench"]
    assert [row["rank"] for row in rows] == [0, 1]
    assert not contents(tmp_path)
    assert all(row[key] > 0 for row in rows for key in ("matmul_tflops", "all_reduce_gb_s", "write_gb_s", "free_gib"))
    slow = rows[0] | {"host": "node7", "rank": 2, "matmul_tflops": rows[0]["matmul_tflops"] / 2}
    assert outliers([rows[0], rows[0], slow]) == ["node7, rank 2: matmuls at 50% of the median"]
