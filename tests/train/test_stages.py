"""Stages with their own optimizer, schedule and frozen tensors: against a plain loop, across kills, on every engine."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from rank_pool import run_on_ranks
from support import (
    HYBRID_STYLE,
    TINY,
    VOCAB,
    checkpoint_at,
    installed,
    metrics,
    progress,
    recipe_file,
    run,
    same_weights,
    saved_steps,
    tensors,
    toy,
    write_llmc,
)

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.train.checkpoint import saver
from tokenmill.train.recipe_files import load_recipe

pytestmark = pytest.mark.xdist_group("stages")

HYBRID = TINY | HYBRID_STYLE | {"vocab_size": VOCAB, "tie_word_embeddings": True}
EARLY = {"name": "early", "budget": {"steps": 3}, "freeze": ["recurrent"], "schedule": {"name": "constant"}}
MAIN = {"budget": {"steps": 5}, "batch": {"global": 4}, "optimizer": {"name": "muon", "lr": 4e-3}}
BLD = {
    "model": HYBRID,
    "budget": {},
    "stages": [EARLY, MAIN],
    "checkpoint": {"keep": 1},
    "data__isolate_documents": True,
}
BLD |= {"data__separator": 0, "log__zero_grads": True}
THAWING = BLD | {"stages": [{"budget": {"steps": 3}, "freeze": ["kda", "layers.1.mlp"]}, {"budget": {"steps": 4}}]}
ENGINES = installed("ddp", "zero1", "zero2", "zero3", "fsdp2")


def is_recurrent(name):
    return ".layers." in name and ".layers.1." not in name


@pytest.fixture(scope="module")
def root(tmp_path_factory, shard):
    root = tmp_path_factory.mktemp("stages")
    run(toy(root / "start", shard, model=HYBRID, optimizer__lr=0, budget__steps=1))
    run(toy(root / "bld", shard, **BLD))
    run(toy(root / "thawing", shard, **THAWING))
    return root


@pytest.fixture(scope="module")
def on_engines(root, shard):
    cases = [toy(root / f"bld-{engine}", shard, engine=engine, **BLD) for engine in ENGINES]
    for engine in ENGINES[1:]:
        cases.append(toy(root / f"thawing-{engine}", shard, engine=engine, **THAWING, activation_checkpointing=True))
        cases.append(toy(root / f"bf16-{engine}", shard, engine=engine, **BLD, precision="bf16", only_stage=0))
    run_on_ranks(2, cases)
    return root


def assert_frozen(folder, start):
    boundary = checkpoint_at(folder, 3)
    weights, first = tensors(boundary), tensors(start / "final")
    assert {name for name in first if weights[name].equal(first[name])} == set(filter(is_recurrent, first))
    for moment in ("exp_avg", "exp_avg_sq"):
        held = tensors(boundary / "state", f"{moment}[-.]*safetensors")
        assert held.keys() == {name for name in first if not is_recurrent(name)}


def test_frozen_blocks_stay_as_they_were_and_then_train_under_muon(root):
    assert_frozen(root / "bld", root / "start")
    assert saved_steps(root / "bld") == [3, 8], "a boundary's checkpoint outlasts `keep`"
    boundary, last = tensors(checkpoint_at(root / "bld", 3)), tensors(root / "bld" / "final")
    assert not any(last[name].equal(boundary[name]) for name in last)
    in_adam = tensors(checkpoint_at(root / "bld", 8) / "state", "exp_avg_sq*")
    assert in_adam.keys() == {name for name, weight in last.items() if weight.dim() == 1 or "embed" in name}
    cosine = [0.1 + 0.9 * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(3)]
    assert metrics(root / "bld", "lr") == pytest.approx([0, 5e-3, 1e-2, 0, 2e-3, *(4e-3 * x for x in cosine)])


@pytest.mark.parametrize("fresh", [False, True])
def test_thawing_follows_a_plain_loop(root, shard, tmp_path, fresh):
    """torch's AdamW counts each tensor's own steps, so one that was frozen starts with Adam's first."""
    stages = [THAWING["stages"][0], THAWING["stages"][1] | {"fresh_optimizer": fresh}]
    folder = run(toy(tmp_path / "run", shard, model=HYBRID, budget={}, stages=stages))
    model, order = TokenmillForCausalLM.from_pretrained(root / "start" / "final"), Order.load(folder)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in model.parameters()]
    optimizer, tokens = torch.optim.AdamW(groups, betas=(0.9, 0.95)), np.fromfile(shard, "<u2", offset=1024)
    for record in metrics(folder):
        for module in (model.model.layers[0], model.model.layers[1].mlp):
            module.requires_grad_(record["step"] > 3)
        if fresh and record["step"] == 4:
            optimizer.state.clear()
        rows = torch.tensor(
            np.stack([tokens[at : at + 17] for _, at in order.windows(record["step"])]), dtype=torch.long
        )
        (loss := model(rows, labels=rows).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("name", "recipe"), [("bld", BLD), ("thawing", THAWING)])
def test_pauses_around_a_boundary_change_nothing(root, shard, tmp_path, name, recipe):
    for step in (2, 3, 4, None):
        run(toy(tmp_path / "run", shard, **recipe, checkpoint__pause_at_step=step))
    assert same_weights(tmp_path / "run", root / name)
    assert metrics(tmp_path / "run", "loss") == metrics(root / name, "loss")


@pytest.mark.parametrize("step", [3, 4])
def test_a_kill_in_or_after_the_boundaries_save_resumes(root, shard, tmp_path, monkeypatch, step):
    values, save = toy(tmp_path / "run", shard, **BLD, checkpoint__every_steps=2), saver.Saver.save

    def die(self, state, *rest):
        if state.step == step:
            self.wait()
            raise KeyboardInterrupt
        save(self, state, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saver.Saver, "save", die)
        run(values)
    assert max(saved_steps(tmp_path / "run")) == step - 1
    assert same_weights(run(values), root / "bld")


def test_one_stage_at_a_time(root, shard, tmp_path):
    with pytest.raises(InputError, match="earlier stages first"):
        run(toy(tmp_path / "run", shard, **BLD, only_stage=1))
    for _ in range(2):
        folder = run(toy(tmp_path / "run", shard, **BLD, only_stage="early"))
        assert (progress(folder)["status"], progress(folder)["step"]) == ("paused", 3)
    assert same_weights(run(toy(tmp_path / "other", shard, **BLD, only_stage=1, resume_from=folder)), root / "bld")
    assert same_weights(run(toy(folder, shard, **BLD, only_stage=1)), root / "bld")


def test_a_stage_that_is_extended_from_its_boundary_keeps_its_rate(shard, tmp_path):
    for steps in (3, 5):
        stages = [EARLY | {"budget": {"steps": steps}, "freeze": []}, MAIN]
        folder = run(toy(tmp_path / "run", shard, budget={}, stages=stages, only_stage=0))
    assert metrics(folder, "lr") == pytest.approx([0, 5e-3, 1e-2, 1e-2, 1e-2])


def test_the_baseline_cannot_be_mistaken_for_a_finished_run(root, shard):
    with pytest.raises(InputError, match="that stage is over"):
        run(toy(root / "bld", shard, **BLD | {"stages": [EARLY | {"freeze": []}, MAIN]}))


def test_an_override_on_a_stored_recipe_reaches_the_stages_that_inherit(root):
    stages = load_recipe(root / "bld" / "recipe.yaml", ["optimizer.lr=0.5"]).stages
    assert [(stage.optimizer.name, stage.optimizer.lr) for stage in stages] == [("adamw", 0.5), ("muon", 4e-3)]


def test_stages_that_must_not_share_data_are_checked(shard, tmp_path):
    def staged(second):
        stages = [{"budget": {"steps": 1}}, {"budget": {"steps": 1}, "fresh_data": True, "data": {"train": second}}]
        return toy(tmp_path / "run", shard, budget={}, stages=stages)

    tokens = np.fromfile(shard, "<u2", offset=1024)
    for twin in (shard, shutil.copy(shard, tmp_path / "copy.bin"), write_llmc(tmp_path / "cut.bin", tokens[:9000])):
        with pytest.raises(InputError, match="fresh_data"):
            run(staged(twin))
    assert progress(run(staged(write_llmc(tmp_path / "other.bin", tokens[::-1]))))["step"] == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("stages.0.freeze=[recurent]", "Use attention, kda, gdn, gla, recurrent"),
        ("stages.0.freeze=base", "nothing to train"),
        ("stages.1.fresh_optimizer=false", "another optimizer"),
        ("stages.1.fresh_schedule=false", "another schedule"),
        ("only_stage=late", "Choose from early, 1"),
    ],
)
def test_what_cannot_work_is_refused_before_step_1(shard, tmp_path, command, override, words):
    status, _, error = command("plan", recipe_file(toy(tmp_path / "run", shard, **BLD)), override)
    assert status == 2
    assert words in error


@pytest.mark.parametrize("decay_norms", [False, True])
def test_the_decays_own_parameters_never_decay(root, shard, tmp_path, decay_norms):
    optimizer = {"lr": 0.5, "eps": 1e30, "decay_norms": decay_norms}
    schedule = {"name": "constant", "warmup_steps": 0}
    folder = run(toy(tmp_path / "run", shard, model=HYBRID, optimizer=optimizer, schedule=schedule, budget__steps=1))
    before, after = tensors(root / "start" / "final"), tensors(folder / "final")
    for name, weight in before.items():
        decays = weight.dim() == 2 or (decay_norms and not name.endswith(("A_log", "dt_bias")))
        torch.testing.assert_close(after[name], weight * (0.95 if decays else 1))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_every_engine_follows_one_process_through_the_stages(on_engines, engine):
    for name in ("bld", "thawing")[: 1 if engine == "ddp" else 2]:
        for key in ("loss", "grad_norm", "zero_grads"):
            slack = 2 if key == "zero_grads" else 0  # two ranks' shares of a gradient can cancel by chance
            assert metrics(on_engines / f"{name}-{engine}", key) == pytest.approx(
                metrics(on_engines / name, key), rel=1e-4, abs=slack
            )
    assert_frozen(on_engines / f"bld-{engine}", on_engines / "start")


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.slow
def test_in_bf16_frozen_tensors_keep_every_bit_and_take_no_moments(on_engines, engine):
    assert_frozen(on_engines / f"bf16-{engine}", on_engines / "start")
    trained = sum(w.numel() for name, w in tensors(on_engines / "start" / "final").items() if not is_recurrent(name))
    held = sum(json.loads((on_engines / f"bf16-{engine}.rank{rank}.json").read_text())["moments"] for rank in (0, 1))
    assert trained <= held < trained + 100
