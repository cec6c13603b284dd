"""The Nayara script, as a user starts it."""

import json

import pytest
import yaml
from support import TINY, metrics


@pytest.fixture
def nayara(tmp_path, packed, monkeypatch, capsys):
    from tokenmill.scripts import nayara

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


def test_a_resumed_run_brings_no_code_of_its_own(nayara, monkeypatch, tmp_path):
    from tokenmill.scripts.nayara import recipe_for

    root, start = nayara
    start("requires=null", "checkpoint.pause_at_step=1")
    stored = root / "checkpoints-today" / "recipe.yaml"
    code = {"plugins": ["theirs.py"], "evaluation": {"tasks": ["theirs"], "include_path": str(tmp_path)}}
    stored.write_text(json.dumps(yaml.safe_load(stored.read_text()) | code))
    monkeypatch.setenv("NAYARA_RESUME", str(stored.parent))
    recipe = recipe_for("today", root, ["data.seq_len=32"])
    assert not recipe.plugins
    assert recipe.evaluation is None


@pytest.mark.slow
def test_the_nayara_script_trains_and_continues_on_unread_data(nayara, command, monkeypatch):
    pytest.importorskip("compressed_tensors")
    root, start = nayara
    first, continued = root / "checkpoints-today", root / "checkpoints-today-after-step-10"
    start("requires=null")
    assert (root / "final-today.txt").read_text() == f"{first / 'final'}\n"
    assert (first / "final" / "tokenizer.json").exists()
    assert "MFU" in (root / "train-today.log").read_text()
    assert metrics(first, "batch_size") == [2] * 10
    assert "quantization_config" in (first / "int8-step-10" / "config.json").read_text()

    monkeypatch.setenv("NAYARA_RESUME", str(first / "final"))
    monkeypatch.setenv("NAYARA_PEAK_LR", "1e-4")
    start("requires=null", "checkpoint.pause_at_step=14")
    assert (root / "final-today.txt").read_text() == f"{first / 'final'}\n"
    start("requires=null")
    assert (root / "final-today.txt").read_text() == f"{continued / 'final'}\n"
    assert metrics(continued, "step") == list(range(11, 21))
    assert max(metrics(continued, "lr")) == pytest.approx(1e-4)
    shown = (json.loads(command("data", "inspect", continued, "--step", step, "--json")[1]) for step in range(1, 21))
    assert len({row["offset"] for batch in shown for row in batch["sources"]["code"]}) == 40
