"""The demo, the doctor and the scripts, as a user starts them; and the rules of the code base."""

import ast
import importlib.util
import json
import os
import subprocess
import sys

import pytest
from support import LOOPBACK, ROOT, TINY, contents, metrics, progress, recipe_file, toy

from tokenmill.release.card import Training, write_card
from tokenmill.train.doctor import outliers
from tokenmill.train.launcher import torchrun_command


def test_the_demo_goes_from_text_to_a_sample(tmp_path, command, documents, monkeypatch):
    monkeypatch.setattr("tokenmill.cli.demo.standard_library", lambda: documents)
    status, printed, _ = command("demo", "--output", tmp_path / "demo", "--minutes", 0.1)
    assert status == 0 and "def read(self, size):" in printed and "█" in printed
    assert (tmp_path / "demo" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert metrics(tmp_path / "demo", "valid_loss") and (tmp_path / "demo" / "final" / "model.safetensors").exists()
    assert command("demo", "--output", tmp_path / "demo", "--minutes", 0.1)[0] == 0
    assert command("demo", "--output", tmp_path)[0] == 2


def test_training_on_shards_needs_no_optional_package(tmp_path, shard):
    absent = ("datasets", "pyarrow", "deepspeed", "lm_eval", "pydantic", "matplotlib", "zstandard", "torchao")
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from tokenmill.train.pretrain import main"
    train = [sys.executable, "-c", f"{script}; main(sys.argv[1:])", recipe_file(toy(tmp_path / "run", shard))]
    zero = subprocess.run([*train, "engine=zero2"], capture_output=True, text=True)
    assert zero.returncode == 2 and "deepspeed extra" in zero.stderr
    subprocess.run([*train, "log.trackers=[tensorboard]"], check=True)
    assert progress(tmp_path / "run")["status"] == "finished"


def test_the_doctor_measures_every_rank(tmp_path, command):
    assert "torch.compile" in command("doctor")[1]
    bench = [*torchrun_command(2), "-m", "tokenmill.cli", "doctor", "--bench", "--json", "--disk", tmp_path]
    rows = json.loads(subprocess.check_output(bench, env=os.environ | LOOPBACK))["bench"]
    assert [row["rank"] for row in rows] == [0, 1] and not contents(tmp_path)
    assert all(row[key] > 0 for row in rows for key in ("matmul_tflops", "all_reduce_gb_s", "write_gb_s", "free_gib"))
    slow = rows[0] | {"host": "node7", "rank": 2, "matmul_tflops": rows[0]["matmul_tflops"] / 2}
    assert outliers([rows[0], rows[0], slow]) == ["node7, rank 2: matrix products at 50% of the median"]


def test_the_gpu_check_runs_at_toy_size():
    output = subprocess.check_output([sys.executable, ROOT / "scripts" / "gpu_check.py"], text=True)
    fewest = 25 if all(map(importlib.util.find_spec, ("deepspeed", "torchao"))) else 20
    assert output.count("  ok ") >= fewest and "the fastest peer: Trainer" in output and "FAILED" not in output


@pytest.fixture
def nayara(tmp_path, packed, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import nayara

    root = tmp_path / "work $HOME: 'x' #1"
    for name, value in {"WORK_ROOT": root, "PACKED_DATA": packed, "MICRO_BATCH": 2, "MAX_TOKENS": 640}.items():
        monkeypatch.setenv(f"NAYARA_{name}", str(value))
    tiny = [f"model={json.dumps(TINY)}", "data.seq_len=32", "log.every_steps=1", "schedule.warmup_steps=1"]
    return root, lambda *extra: nayara.main("today", [*tiny, *extra])


def test_the_nayara_script_refuses_a_lesser_machine(nayara):
    root, start = nayara
    with pytest.raises(ValueError, match=r"requires a CUDA GPU and bf16.*requires=null"):
        start()
    assert not (root / "checkpoints-today").exists()


def test_the_nayara_script_trains_and_adds_a_leg_on_unread_data(nayara, command, monkeypatch):
    pytest.importorskip("compressed_tensors")
    root, start = nayara
    first, leg = root / "checkpoints-today", root / "checkpoints-today-after-step-10"
    start("requires=null")
    assert (root / "final-today.txt").read_text() == f"{first / 'final'}\n"
    assert (first / "final" / "tokenizer.json").exists() and "MFU" in (root / "train-today.log").read_text()
    assert metrics(first, "batch_size") == [2] * 10
    assert "quantization_config" in (first / "int8-step-10" / "config.json").read_text()

    monkeypatch.setenv("NAYARA_RESUME", str(first / "final"))
    monkeypatch.setenv("NAYARA_PEAK_LR", "1e-4")
    start("requires=null", "checkpoint.pause_at_step=14")
    assert (root / "final-today.txt").read_text() == f"{first / 'final'}\n"
    start("requires=null")
    assert (root / "final-today.txt").read_text() == f"{leg / 'final'}\n"
    assert metrics(leg, "step") == list(range(11, 21)) and max(metrics(leg, "lr")) == pytest.approx(1e-4)
    shown = (json.loads(command("data", "inspect", leg, "--step", step, "--json")[1]) for step in range(1, 21))
    assert len({row["offset"] for batch in shown for row in batch["sources"]["code"]}) == 40


def test_names_in_the_model_card_stay_text(tmp_path):
    write_card(tmp_path, Training("<script>*", 1, {}, {"a|b\n[c](d)": 1}), [])
    card = (tmp_path / "README.md").read_text()
    assert "# &lt;script&gt;\\*" in card and "| a\\|b \\[c\\](d) | 1 |" in card


MAY_IMPORT = {
    "modeling": set(),
    "data": {"data"},
    "release": {"release", "data", "modeling"},
    "eval": {"eval", "release", "data", "modeling"},
    "train": {"train", "eval", "release", "data", "modeling"},
    "cli": {"cli", "train", "eval", "release", "data", "modeling"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way_and_through_the_package(folder):
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level <= (folder == "modeling"), f"{file} has a relative import"
                names += [f"{node.module}.{alias.name}" for alias in node.names if not node.level]
            for top, *inner in (name.split(".") for name in names):
                assert top not in MAY_IMPORT, f"{file}: a bare `{top}` would load a second copy of each class"
                if top == "tokenmill":
                    assert folder != "modeling" and not set(inner[:1]) & MAY_IMPORT.keys() - MAY_IMPORT[folder], (
                        f"{file} imports {inner}"
                    )
