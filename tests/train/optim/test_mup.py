"""`model.size`, budgets, and `transfer` with its coordinate check."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import VOCAB, metrics, recipe_file, run, same_weights, slow, toy, write_llmc
from transformers import AutoModelForCausalLM

from tokenmill import InputError
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.train.models import adapter_for
from tokenmill.train.models.native_config import empty_model
from tokenmill.train.optim import groups
from tokenmill.train.recipe_files import recipe_from

BASE = {"hidden_size": 64, "num_hidden_layers": 2}
BOUND = 0.25
MUON = {"optimizer__name": "muon"}
HYBRID = {"layer_pattern": ["kda", "gdn", "gla"], "num_hidden_layers": 3, "linear_key_head_dim": 16}
KINDS = {
    "adamw": ({}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "muon": ({}, MUON),
    "muon-original": ({"tie_word_embeddings": True}, MUON | {"optimizer__muon_scaling": "original"}),
    "hybrid": (HYBRID, {}),
    "hybrid-muon": (HYBRID, MUON),
    "experts": ({"num_experts": 4}, {}),
    "experts-muon": ({"num_experts": 4, "router": "sigmoid"}, MUON),
}
QUICK = ("adamw", "tied", "muon", "hybrid")
# With few different tokens, a gradient's rank is below even the narrowest width, as the rules assume.
PHRASE = np.arange(2, 6)


@pytest.fixture
def phrases(tmp_path):
    return write_llmc(tmp_path / "phrases.bin", np.tile(PHRASE, 500))


def changes(folder, shard, fields, **settings):
    """How far three steps move each mixer's and MLP's output, the residual stream and the logits."""
    model = (
        BASE | {"vocab_size": VOCAB, "head_dim": 16, "intermediate_size": 2 * fields.get("hidden_size", 64)} | fields
    )
    base = BASE | {"num_hidden_layers": 3} if "layer_pattern" in fields else BASE
    # What a moving embedding does to every layer is alike at all widths, and would hide a wrong rule.
    optimizer = {"lr": 1e-3, "clip": 0, "lr_scale": {"embeddings": 0.01}}
    steady = {"optimizer": optimizer, "schedule": {"name": "constant", "warmup_steps": 0}}
    values = toy(folder, shard, **steady, model=model, budget__steps=3, batch__micro=8, **{"transfer": base} | settings)
    trained = AutoModelForCausalLM.from_pretrained(run(values) / "final")
    start, recipe = TokenmillForCausalLM(trained.config), recipe_from(values)
    draw = adapter_for(recipe, None).initial_weights(recipe)
    start.load_state_dict({name: draw(name) for name, _ in start.named_parameters()}, strict=False)

    def outputs(model):
        found = {}
        for name, module in model.named_modules():
            if name.endswith(("mlp", "_attn", "lm_head")) or module is model.model.layers[-1]:
                name = "stream" if module is model.model.layers[-1] else name
                module.register_forward_hook(
                    lambda _, __, y, name=name: found.update({name: y[0] if type(y) is tuple else y})
                )
        with torch.no_grad():
            model(torch.tensor(np.tile(PHRASE, 4))[None])
        return found

    before, after = outputs(start), outputs(trained)
    return {name: (after[name] - before[name]).square().mean().sqrt().item() for name in before}


def slopes(tmp_path, shard, kind, axis="hidden_size", sizes=(64, 512), **more):
    fields, settings = KINDS[kind]
    small, large = (changes(tmp_path / str(size), shard, fields | {axis: size}, **settings | more) for size in sizes)
    return {name: math.log(large[name] / small[name], sizes[1] / sizes[0]) for name in small}


def in_layers(found):
    return max(abs(slope) for name, slope in found.items() if name != "lm_head")


@pytest.mark.parametrize("kind", [kind if kind in QUICK else slow(kind) for kind in KINDS])
def test_no_layers_change_grows_with_the_width(tmp_path, phrases, kind):
    found = slopes(tmp_path, phrases, kind)
    assert in_layers(found) < BOUND, found
    assert abs(found["lm_head"]) < BOUND, found


@pytest.mark.parametrize("kind", ["adamw", slow("muon")])
def test_nor_does_the_streams_with_the_depth(tmp_path, phrases, kind):
    depths = {"axis": "num_hidden_layers", "sizes": (2, 12)}
    assert abs(slopes(tmp_path / "with", phrases, kind, **depths)["stream"]) < BOUND
    assert slopes(tmp_path / "without", phrases, kind, **depths, transfer=None)["stream"] > BOUND


@pytest.mark.parametrize(("kind", "exponent"), [("adamw", None), ("muon", 0), ("muon", 1)])
def test_the_wrong_rules_fail_the_check(tmp_path, phrases, monkeypatch, kind, exponent):
    """One rate for all widths under AdamW; and under Muon one rate, or AdamW's rule."""
    if exponent is None:
        assert in_layers(slopes(tmp_path, phrases, kind, transfer=None)) > BOUND
        return
    monkeypatch.setattr(
        "tokenmill.train.engines.base.matrix_scale", lambda model, name, _: model.carried[name].inputs ** -exponent
    )
    assert in_layers(slopes(tmp_path, phrases, kind)) > BOUND


def test_at_the_tuned_shape_nothing_changes_and_decay_takes_the_same_share(tmp_path, shard):
    own = {"hidden_size": 32, "num_hidden_layers": 2}
    assert same_weights(run(toy(tmp_path / "a", shard, **MUON)), run(toy(tmp_path / "b", shard, **MUON, transfer=own)))
    recipe = recipe_from(toy("run", shard, transfer={"hidden_size": 8, "num_hidden_layers": 1}))
    group = groups.group_of(adapter_for(recipe, None), "model.layers.0.mlp.down_proj.weight", recipe.optimizer)
    assert (group.lr_scale, group.lr_scale * group.weight_decay) == pytest.approx((1 / 8, 0.1))


@given(
    exponent=st.floats(6, 10.5),  # below 1M, one step of the width changes the proportions too much
    fields=st.sampled_from(
        [{}, {"num_experts": 8}, {"layer_pattern": ["kda", "gdn", "attention"]}, {"gated_mlp": False}, {"head_dim": 32}]
    ),
)
def test_a_size_gives_a_model_of_that_size_and_of_usual_proportions(exponent, fields):
    size = int(10**exponent)
    config = TokenmillConfig(**recipe_from(toy("run", "data", model=fields | {"size": size})).model)
    if size < 1e9:  # larger ones take long to lay out
        blocks = sum(parameter.numel() for parameter in empty_model(config).model.layers.parameters())
        assert blocks == pytest.approx(size, rel=0.08)
    assert 10 <= config.hidden_size / config.num_hidden_layers <= 220
    assert all(getattr(config, name) == value for name, value in fields.items())


def test_plan_derives_the_shape_and_the_budget_and_says_when_it_extrapolates(tmp_path, shard, command):
    recipe = recipe_file(toy(tmp_path / "run", shard, model={"size": "124M", "vocab_size": VOCAB}, budget={}))

    def planned(*overrides):
        return json.loads(command("plan", recipe, "data.max_epochs=null", *overrides, "--gpu", "H100", "--json")[1])

    plan = planned("budget.tokens_per_parameter=20")
    assert plan["size"] == pytest.approx(124e6, rel=0.02)
    assert plan["tokens"] == pytest.approx(20 * plan["parameters"], abs=128)
    assert plan["suggestion"]["extrapolates"] == []
    assert planned("budget.flops=1e18")["flops"] == pytest.approx(1e18, rel=1e-4)
    large = planned("model.size=1B", "budget.tokens=20B")["suggestion"]
    assert (large["lr"], large["batch_tokens"]) == pytest.approx((1.0e-3, 0.44e6), rel=0.03)
    assert "extrapolates in tokens" in command("plan", recipe, "budget.steps=5", "--gpu", "H100")[1]
    assert "both say how many" in command("plan", recipe, "budget={tokens: 1B, epochs: 1}")[2]
    with pytest.raises(InputError, match="nearest shape"):
        recipe_from(toy("run", shard, model=BASE | {"size": "1B"}))


def test_epochs_may_repeat_the_data_and_the_mean_loss_covers_every_step(tmp_path, shard):
    settings = {"budget": {"epochs": 2.5}, "batch": {"global": 512}}
    folder = run(toy(tmp_path / "run", shard, **settings, log__every_steps=4))
    assert metrics(folder, "tokens")[-1] == 100_000 // 8192 * 8192
    assert "Note" not in (folder / "train.log").read_text()
    losses = metrics(run(toy(tmp_path / "each", shard, **settings)), "loss")
    assert metrics(folder, "mean_loss")[2] == pytest.approx(sum(losses[4:8]) / 4)
