"""The BLD recipes against the paper's tables, their scripts, and the Spaced Retrieval experiment."""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import LOOPBACK, ROOT, free_port, metrics, progress

from tokenmill import InputError
from tokenmill.data.order import Order, Segment
from tokenmill.train.optim.schedule import Schedule, ScheduleState
from tokenmill.train.recipe_files import load_recipe

PAPER = {  # parameters, and each stage's steps
    "180m": (180_744_996, 458, 2289),
    "250m": (253_815_624, 1068, 5341),
    "390m": (390_873_184, 1831, 9155),
    "510m": (507_973_264, 2747, 13733),
    "750m": (754_678_416, 4064, 20319),
    "1b": (1_014_512_856, 6104, 30518),
    "gdn-400m": (400_371_904, 1831, 9155),
    "gla-400m": (400_580_608, 1831, 9155),
}


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "experiments")


@pytest.mark.parametrize("size", PAPER)
def test_plan_gives_the_papers_counts(command, size):
    plan = json.loads(command("plan", f"bld-{size}", "--gpu", "H100", "--devices", 8, "--json")[1])
    parameters, early, main = PAPER[size]
    assert (plan["parameters"], plan["tokens"]) == (parameters, early * 262_144 + main * 524_288)
    stages = [(stage["steps"], stage["optimizer"], stage["freeze"]) for stage in plan["stages"]]
    assert stages == [(early, "adamw", ["recurrent"]), (main, "muon", [])]


def test_the_rates_are_the_papers():
    segments = [Segment(0, 0, 458, 16, 16384, {}, {}), Segment(1, 458, 2289, 32, 16384, {}, {})]
    order = Order(0, "full", 16384, {}, segments)
    schedule = Schedule(load_recipe("bld-180m"), order, ScheduleState())
    rates = []
    for step in range(1, order.steps + 1):
        rates.append(schedule.lr(step))
        schedule.advance(step, order.steps)
    cooldown = [0.05 + 0.95 * (1 + math.cos(math.pi * max(0, step - 2060) / 229)) / 2 for step in range(2289)]
    main = [1e-3 * min(1, step / 229) * height for step, height in enumerate(cooldown)]
    assert rates == pytest.approx([1e-4 * min(1, step / 23) for step in range(458)] + main, rel=1e-4)


@pytest.mark.slow
def test_the_smoke_check_passes_and_can_fail(tmp_path, monkeypatch):
    from tokenmill.scripts import bld_smoke

    data = bld_smoke.make_data(tmp_path)
    assert bld_smoke.check("kda", "bld", data, tmp_path / "a")
    assert bld_smoke.check("gla", "vanilla", data, tmp_path / "b")
    assert not bld_smoke.check("gdn", "bld", [*data, "stages.0.freeze=[linear_attn]"], tmp_path / "c")


@pytest.fixture
def variables(tmp_path, documents, tokenizer_folder, monkeypatch):
    import pyarrow.parquet

    (configs := tmp_path / "configs").mkdir()
    model = {"vocab_size": 512, "num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 32}
    model |= {"linear_num_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    tiny = {
        "extends": "bld-390m",
        "model": model,
        "precision": "fp32",
        "data": {"seq_len": 16},
        "log": {"every_steps": 1},
    }
    (configs / "bld-180m.yaml").write_text(json.dumps(tiny | {"model": model | {"head_dim": 4}}))
    values = {"TOKENIZER": tokenizer_folder, "OUTPUT_DIR": tmp_path / "out $1: x", "CONFIG_DIR": configs} | LOOPBACK
    for stage in (1, 2):
        (folder := values.setdefault(f"DCLM_STAGE{stage}", tmp_path / f"shard {stage}")).mkdir()
        pyarrow.parquet.write_table(pyarrow.table({"text": documents[stage::2]}), folder / "a.parquet")
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))
    return values


SHORT = ["stages.0.budget.steps=2", "stages.1.budget.steps=3"]


@pytest.mark.slow
def test_the_script_packs_what_is_needed_and_keeps_the_batch_on_any_count(variables):
    root, script = variables["OUTPUT_DIR"], [sys.executable, "-m", "tokenmill.scripts.bld", "180M", "bld", *SHORT]
    subprocess.run([*script, "--pack-only"], check=True)
    packed = [
        json.loads(file.read_text())["sources"]["dclm"]["tokens"] for file in sorted(root.glob("data/*/manifest.json"))
    ]
    assert 2 * 16 * 16 < packed[0] < 1500
    assert 3 * 32 * 16 < packed[1] < 2600
    without_text = {name: value for name, value in os.environ.items() if not name.startswith("DCLM")}
    more = {"NPROC": "3", "MASTER_PORT": str(free_port()), "PYTHON": sys.executable}
    assert "2 processes train" in subprocess.check_output(script, env=without_text | more, text=True)
    assert (progress(root / "180m-bld")["status"], progress(root / "180m-bld")["world_size"]) == ("finished", 2)
    assert metrics(root / "180m-bld", "batch_size") == [16, 16, 32, 32, 32]


def test_the_script_refuses_shared_or_too_little_text(variables):
    from tokenmill.scripts import bld

    with pytest.raises(InputError, match=r"DCLM_STAGE1 has [\d,]+ tokens, not the"):
        bld.main("180m", "bld", [], only_packs=True)
    shutil.copy(variables["DCLM_STAGE1"] / "a.parquet", variables["DCLM_STAGE2"] / "b.parquet")
    with pytest.raises(InputError, match="in both stages"):
        bld.main("180m", "bld", SHORT, only_packs=True)


def test_spaced_rows_and_the_model_are_the_papers():
    import spaced_retrieval
    import spaced_task

    assert spaced_retrieval.build_model(256, "kda").num_parameters() == 3_555_588
    tokens, labels = spaced_task.rows_of(torch.tensor([[3, 4, 5, 6, 7]]), torch.tensor([2]), gap=3)
    assert tokens[0].tolist() == [0, 0, 1, 3, 4, 5, 6, 7, 0, 0, 0, 1, 3, 4, 5, 6, 7] + [0] * 18
    assert labels[0].tolist() == [-100] * 12 + [3, 4, 5, 6, 7] + [-100] * 18
    keys = spaced_task.Keys.draw(np.random.default_rng(0))
    assert (keys.held_out != keys.twins).nonzero()[:, 1].equal(torch.arange(2000) % 5)
    assert not {*map(tuple, keys.training.tolist())} & {*map(tuple, keys.held_out.tolist() + keys.twins.tolist())}
    assert sum(spaced_retrieval.short_rows(step, 10) for step in range(1, 11)) == 32


@torch.no_grad()
def test_the_counterfactual_score_equals_patching_whole_passes():
    import spaced_retrieval
    import spaced_task

    model, keys = spaced_retrieval.build_model(16, "kda"), spaced_task.Keys.draw(np.random.default_rng(0))
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    expected, count = torch.zeros(4), 12
    for pair, (layer, block) in ((pair, each) for pair in range(count) for each in enumerate(model.model.layers)):
        sides, indent = torch.stack((keys.held_out[pair], keys.twins[pair])), keys.indents[pair]
        prefixes = spaced_task.rows_of(sides, indent.repeat(2), 4)[0][:, : indent + 11 + pair % 5]

        def swap(_, __, outputs):
            return torch.cat((outputs[0][:, :-1], outputs[0][:, -1:].flip(0)), 1), None

        plain = model(prefixes).logits[:, -1]
        with block.mixer.register_forward_hook(swap):
            change, (a, b) = plain - model(prefixes).logits[:, -1], sides[:, pair % 5]
        expected[layer] += (change[0, a] - change[0, b] + change[1, b] - change[1, a]) / 2 / count
    assert spaced_task.layer_scores(model, keys, 4, count) == pytest.approx(expected.tolist(), abs=1e-4)
    assert expected.abs().min() > 1e-3


def test_a_spaced_branch_freezes_and_unfreezes_at_its_steps(tmp_path, monkeypatch):
    import spaced_retrieval

    step, moved = spaced_retrieval.Branch.step, {}

    def watched(branch, *arguments):
        before = [block.mlp.up_proj.weight.clone() for block in branch.model.model.layers]
        loss = step(branch, *arguments)
        changes = [
            not block.mlp.up_proj.weight.equal(old)
            for block, old in zip(branch.model.model.layers, before, strict=True)
        ]
        moved.setdefault(id(branch), []).append(changes)
        return loss

    monkeypatch.setattr(spaced_retrieval.Branch, "step", watched)
    flags = "--width 8 --short-gap 2 --long-gap 9 --steps 4 --freeze-after 1 --unfreeze-at 4 --pairs 3"
    spaced_retrieval.main(["--output", str(tmp_path), *flags.split()])
    assert list(moved.values()) == [[[True] * 4] * 4, [[False, True] * 2] * 2 + [[True] * 4]]
    assert list(json.loads((tmp_path / "results.json").read_text())["runs"]) == ["unfrozen", "frozen after 1"]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
