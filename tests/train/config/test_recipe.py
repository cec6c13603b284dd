"""Reading recipes, and refusing bad ones before any compute."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import contents, progress, recipe_file, saved_steps, toy, write_llmc

from tokenmill import InputError
from tokenmill.common import schema
from tokenmill.train.config.changes import changes
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed import hardware
from tokenmill.train.recipe_files import load_recipe, recipe_from, save_recipe, shipped_recipes

CLEAN = "output: runs/é\ndata:\n  train: packed\nbudget: {tokens: 2B}\noptimizer:\n  lr: 3e-4\n"


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN, "utf-8")
    return tmp_path / "clean.yaml"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("---\n\n" + CLEAN.replace("\n", "  # note\n\n") + "log:\nstages:\n").encode(),
        CLEAN.replace("2B", "2_000_000_000").replace("3e-4", "'0.0003'").encode(),
        CLEAN.replace("2B", "2.0e+9").replace("packed", "[{path: packed}]").encode(),
    ],
)
def test_recipes_as_people_save_them(tmp_path, clean, content):
    (tmp_path / "other.yaml").write_bytes(content)
    recipe = load_recipe(tmp_path / "other.yaml")
    assert recipe == load_recipe(clean)
    assert (recipe.budget.tokens, recipe.optimizer.lr) == (2 * 10**9, 3e-4)


def test_extends_overrides_and_paths(tmp_path, clean, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "child.yaml").write_text("extends: ../clean.yaml\noptimizer: {clip: 2}\nseed: 010\n")
    monkeypatch.chdir(tmp_path)
    overrides = [
        "data.train=0.7 a 0.3 b",
        "data.valid=*.bin",
        "output=a #1: x",
        "data.split=null",
        "budget={steps: 2k}",
    ]
    recipe = load_recipe("sub/child.yaml", overrides)
    assert (recipe.optimizer.lr, recipe.optimizer.clip, recipe.seed) == (3e-4, 2, 10)
    assert [(s.path, s.weight) for s in recipe.data.train] == [(str(tmp_path / "a"), 0.7), (str(tmp_path / "b"), 0.3)]
    assert (recipe.data.valid[0].path, recipe.output) == (str(tmp_path / "*.bin"), str(tmp_path / "a #1: x"))
    assert (recipe.budget.steps, recipe.budget.tokens) == (2000, 2 * 10**9)
    save_recipe(recipe, tmp_path / "saved.yaml")
    monkeypatch.chdir("/")
    assert not changes(recipe, load_recipe(tmp_path / "saved.yaml"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is given twice"),
        ("data:\n\ttrain: a\n", "line 2"),
        ("extends: bad.yaml", "extends itself"),
        ("- a", "keys and values"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("a: &a [*a, *a]", "values"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_recipe(tmp_path / "bad.yaml")


def all_keys(cls=Recipe, prefix=""):
    for key, kind in schema.fields_of(cls).items():
        yield from all_keys(kind, f"{prefix}{key}.") if hasattr(kind, "__dataclass_fields__") else [prefix + key]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.sampled_from(["", "auto", "x", "1 a", "2B"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["path", "data", "budget"]), inner),
    max_leaves=3,
)


@given(VALUES)
def test_any_value_for_any_key_gives_a_recipe_or_a_message(value):
    for key in [*all_keys(), "data", "batch", "model.hidden_size", "model.rope_parameters"]:
        try:
            assert isinstance(recipe_from(toy("out", "in", **{key.replace(".", "__"): value})), Recipe)
        except InputError as error:
            assert str(error).endswith((".", "?"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("model.hiden_size=8", "Did you mean model.hidden_size?"),
        ("schedule.warmup=8", "Did you mean schedule.warmup_steps?"),
        ("logs_to=x", "The keys there are output,"),
        ("lora.r=8", "PEFT"),
        ("model.lora_alpha=8", "PEFT"),
        ("batch.micro=3", "Set batch.global=9"),
        ("model.num_attention_heads=5", "does not divide hidden_size (32). Use 4 heads"),
        ("model.hidden_act=swishy", "hidden_act 'swishy'"),
        ("model.rope_scaling={type: stretchy}", "stretchy"),
        ("model.vocab_size=50", "train.bin has the token id 60"),
        ("data.train=absent.bin", "absent.bin does not exist"),
        ("data.train=absent*.bin", "Nothing matches"),
        ("data.train=empty.bin", "empty.bin is empty"),
        ("data.train=-1 a.bin 2 b.bin", "a.bin has the weight -1"),
        ("data.seq_len=50000", "less than one sample"),
        ("data.isolate_documents=true", "data.separator"),
        ("output=taken", "already holds something else"),
        ("output=taken/notes.txt/run", "Choose another"),
        ("budget.steps=0", "at least 1"),
        ("precision=fp8", "fp32 or bf16 or fp16 or auto"),
        ("offload=optimizer", "needs engine=zero1, zero2 or zero3"),
        ("attention=flash_attention_2", "a flash-attn that imports"),
        ("requires.cuda=true", "requires=null"),
        ("log.trackers=[wandbb]", "tensorboard"),
        ("tokenizer=absent/tokenizer.json", "No tokenizer"),
        ("resume_from=taken", "no checkpoint"),
        ("lr", "KEY=VALUE"),
    ],
)
def test_bad_input_exits_with_2_and_touches_nothing(tmp_path, shard, command, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    write_llmc(tmp_path / "empty.bin", [])
    recipe = recipe_file(toy(tmp_path / "run", shard))
    before = contents(tmp_path)
    status, _, error = command("train", recipe, override)
    assert (status, contents(tmp_path), (tmp_path / "run").exists()) == (2, before, False)
    assert message in error


def test_an_id_that_the_sample_missed_is_caught_in_its_batch(tmp_path, command):
    tokens = np.ones(10**6, np.uint16)
    tokens[2100] = 61
    values = toy(tmp_path / "run", write_llmc(tmp_path / "a.bin", tokens), data__shuffle="none", budget__steps=30)
    status, _, error = command("train", recipe_file(values))
    assert status == 2
    assert "a.bin has the token id 61 at position 2,100" in error
    assert (saved_steps(tmp_path / "run"), progress(tmp_path / "run")["status"]) == ([16], "failed")
    assert command("train", recipe_file(values), re.search(r"data.skip_batches\S+", error)[0])[0] == 0


def test_a_gpu_that_torch_cannot_use_is_an_error(tmp_path, shard, command, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.find_device().kind == "cpu", "hiding the GPU is the way to ask for the CPU"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    status, _, error = command("train", recipe_file(toy(tmp_path / "run", shard)))
    assert status == 2
    assert "470.57" in error
    assert torch.__version__ in error


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["train", "demo", "modl=1"],
        ["train", "demo", "output=run", "offload=all"],
        ["plan", "demo", "model.head_dim=3"],
        ["plan", "demo", "engine=zero3", "fp8=true"],
        ["sweep", "demo", "--vary", "engine=ddp,zero2", "parallel.tensor=2", "--output", "grid"],
    ],
)
def test_help_and_recipe_errors_come_before_torch(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill.cli", *arguments]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path)
    assert done.returncode == (0 if arguments == ["--help"] else 2)
    assert not re.search(rb"\| +(torch|transformers)\b|Traceback", done.stderr)


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_can_be_planned_without_their_data(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, _ = command("plan", name, "--json")
    planned = json.loads(printed)
    assert status == 0
    assert planned["hours"] > 0
    if name in ("demo", "bld-180m", "retro", "viking-7b", "moe-1b-7b"):  # one of each kind
        assert command("plan", name)[0] == 0
    if name.startswith("nayara"):
        tokens = {"preview": 5e7, "today": 3e8}.get(name[7:], 2e9)
        assert planned["steps"] == tokens // (64 * 1024)
        assert 340e6 < planned["parameters"] < 360e6
        assert planned["memory_bytes"] < 79 * 2**30
        tables_and_gains = 32000 * 1024 + 49 * 1024  # only these have a second moment
        assert planned["checkpoint_bytes"] == 8 * planned["parameters"] + 4 * tables_and_gains


def test_an_automatic_micro_batch_is_the_largest_that_fits(command):
    def planned(*overrides):
        return json.loads(command("plan", "nayara-today", "--json", "batch.global=768", *overrides)[1])

    chosen = planned("batch.micro=auto")
    next_up = min(rows for rows in range(chosen["micro_batch"] + 1, 769) if 768 % rows == 0)
    assert chosen["memory_bytes"] <= 0.9 * 79 * 2**30 < planned(f"batch.micro={next_up}")["memory_bytes"]
    large = ("--devices=8", "batch.micro=1", "model.hidden_size=4096")
    by_engine = [planned(*large, f"engine={engine}")["memory_bytes"] for engine in ("ddp", "zero1", "zero2", "zero3")]
    assert by_engine == sorted(by_engine, reverse=True)


def test_an_m_after_minutes_is_their_unit(tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN, "utf-8")
    recipe = load_recipe(
        tmp_path / "clean.yaml", ["budget={minutes: 30m, tokens: 30m}", "checkpoint.every_minutes=5 M"]
    )
    assert (recipe.budget.minutes, recipe.checkpoint.every_minutes, recipe.budget.tokens) == (30, 5, 30_000_000)
