"""Training a mixture of experts: its losses, its balancing, its layouts, and the ways in and out."""

import json

import pytest
import torch
import transformers
from rank_pool import LazyRuns, notes
from support import (
    HYBRID_STYLE,
    TINY,
    VOCAB,
    build_model,
    checkpoint_at,
    metrics,
    random_ids,
    recipe_file,
    run,
    same_weights,
    slow,
    spoil_steps,
    stock_mixture,
    tensors,
    toy,
)
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tokenmill import InputError, api
from tokenmill.modeling.experts import BIAS, Router
from tokenmill.train.engines import Engine
from tokenmill.train.optim import muon

SPARSE = TINY | {"vocab_size": VOCAB, "num_experts": 4, "initializer_range": 0.1}
SIGMOID = SPARSE | {"router": "sigmoid", "shared_expert_intermediate_size": 16, "first_k_dense_replace": 1}
SHARED = {"data__split": "99,1", "data__separator": 0, "validation": {"every_steps": 3}, "budget__steps": 6}
SHARED |= {"loss": {"z_weight": 1e-3}}
MODELS = {
    "softmax": SHARED | {"model": SPARSE, "loss__balance_weight": 0.5, "log__param_norm": True},
    "sigmoid": SHARED | {"model": SIGMOID | HYBRID_STYLE, "optimizer__name": "muon", "activation_checkpointing": True},
    # All its scores tie, so one rank's experts get no token at all.
    "idle": SHARED | {"model": SPARSE | {"num_experts_per_tok": 1}, "freeze": ["gate.weight"]},
}
EXPERT = {"expert": 2}
LAYOUTS = {
    "ddp": (2, "softmax", "ddp", {}),
    "zero3": (2, "sigmoid", "zero3", {}),
    "expert": (2, "softmax", "fsdp2", EXPERT),
    "expert-context": (2, "sigmoid", "ddp", EXPERT | {"context": 2}),
    "expert-idle": (2, "idle", "fsdp2", EXPERT),
    "pipeline": (2, "softmax", "ddp", {"pipeline": 2}),
    "zero1": (2, "sigmoid", "zero1", {}),
    "zero2": (2, "softmax", "zero2", {}),
    "zero3-idle": (2, "idle", "zero3", {}),
    "fsdp2": (2, "sigmoid", "fsdp2", {}),
    "tensor": (2, "sigmoid", "ddp", {"tensor": 2}),
    "expert-sharded": (4, "sigmoid", "fsdp2", EXPERT),
    "expert-replicated": (4, "sigmoid", "ddp", EXPERT),
    "expert-pipeline": (4, "softmax", "fsdp2", EXPERT | {"pipeline": 2}),
    "expert-tensor": (4, "softmax", "fsdp2", EXPERT | {"tensor": 2}),
}
QUICK = ("ddp", "expert", "expert-context", "expert-idle", "pipeline")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shard):
    root = tmp_path_factory.mktemp("mixture")
    runs = LazyRuns(root)
    tied = build_model(**MODELS["idle"]["model"])
    for block in tied.model.layers:
        block.mlp.gate.weight.data.zero_()
    tied.save_pretrained(root / "tied")

    def add(processes, name, model, **changes):
        origin = {"init_from": root / "tied"} if model == "idle" else {}
        runs.add(processes, toy(root / name, shard, **MODELS[model] | origin | changes))

    for model in MODELS:
        add(1, f"one-{model}", model)
    for name, (processes, model, engine, parallel) in LAYOUTS.items():
        add(processes, name, model, engine=engine, parallel=parallel)
    add(2, "moved", "softmax", parallel=EXPERT, checkpoint__pause_at_step=2)
    add(2, "moved", "softmax", engine="fsdp2", checkpoint__pause_at_step=4)
    add(1, "moved", "softmax")
    return runs


def assert_follows(actual, expected):
    for key in ("loss", "grad_norm", "valid_loss", "z_loss", "balance_loss", "router_z_loss", "expert_imbalance"):
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=1e-4), key
    torch.testing.assert_close(tensors(actual / "final"), tensors(expected / "final"), atol=1e-3, rtol=0)


@pytest.mark.xdist_group("parallel")
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in LAYOUTS])
def test_a_layout_follows_one_process(runs, name):
    _, model, _, parallel = LAYOUTS[name]
    assert_follows(runs[name], runs[f"one-{model}"])
    if model == "idle":
        assert metrics(runs[name], "dead_experts") == [6] * 6
    if model == "softmax":
        assert metrics(runs[name], "param_norm") == pytest.approx(metrics(runs["one-softmax"], "param_norm"))
    if "expert" in parallel:
        whole = tensors(runs[name] / "final")
        in_experts = sum(tensor.numel() for key, tensor in whole.items() if ".experts." in key)
        assert notes(runs[name])["weights"] <= sum(map(torch.numel, whole.values())) - in_experts / 2


@pytest.mark.xdist_group("parallel")
def test_a_run_moves_between_layouts_of_experts(runs):
    assert_follows(runs["moved"], runs["one-softmax"])


def test_the_gradient_is_that_of_the_plain_sum_of_all_terms(tmp_path, shard, monkeypatch):
    """At a learning rate of 0, on the same batch twice, the step before has this step's load."""
    seen = {}
    forward_backward = Engine.forward_backward

    def on_the_first_batch(engine, micro_batches, scale):
        loss = forward_backward(engine, seen.setdefault("batch", micro_batches), scale)
        seen["gradients"] = {name: engine.read(name, "gradient").clone() for name in engine.shapes}
        return loss

    monkeypatch.setattr(Engine, "forward_backward", on_the_first_batch)
    weights = {"z_weight": 0.02, "router_z_weight": 0.03, "balance_weight": 0.5}
    folder = run(toy(tmp_path / "run", shard, model=SPARSE, loss=weights, optimizer__lr=0, budget__steps=2))

    model, routed = AutoModelForCausalLM.from_pretrained(folder / "final"), []
    for router in (module for module in model.modules() if isinstance(module, Router)):
        router.register_forward_hook(lambda _, __, routing: routed.append(routing.logits))
    inputs, targets = (torch.cat([micro[field] for micro in seen["batch"]]) for field in (0, 1))
    logits = model(inputs).logits
    terms = {
        "loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        "z_loss": logits.logsumexp(-1).square().mean(),
        "router_z_loss": sum(each.logsumexp(-1).square().mean() for each in routed) / 2,
        # Transformers' own is k where the load is even.
        "balance_loss": sum(load_balancing_loss_func((each,), 4, top_k=2) / 2 for each in routed) / 2,
    }
    for key, value in terms.items():
        assert metrics(folder, key)[1] == pytest.approx(value.item(), rel=1e-5), key
    in_layers = 0.03 * terms["router_z_loss"] + 0.5 * terms["balance_loss"]
    (terms["loss"] + 0.02 * terms["z_loss"] + 2 * in_layers).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(seen["gradients"], expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("model", [SPARSE, SIGMOID], ids=["softmax", "sigmoid"])
def test_resuming_validating_and_recomputing_change_nothing(tmp_path, shard, model):
    settings = {"model": model, "data__split": "99,1", "data__separator": 0, "budget__steps": 6}
    whole = run(toy(tmp_path / "whole", shard, **settings))
    settings |= {"validation__every_steps": 1, "checkpoint__pause_at_step": 3}
    run(toy(tmp_path / "parts", shard, **settings, activation_checkpointing=True))
    assert same_weights(run(toy(tmp_path / "parts", shard, **settings, activation_checkpointing="selective")), whole)
    counts = json.loads((checkpoint_at(tmp_path / "parts", 6) / "state" / "state.json").read_text())["expert_counts"]
    assert {sum(layer) for layer in counts} == {8 * 16 * 2}


def test_a_discarded_step_leaves_the_balancing_alone(tmp_path, shard, monkeypatch):
    spoil_steps(monkeypatch, [3])
    folders = [tmp_path / "before", tmp_path / "after"]
    for step, folder in enumerate(folders, 2):
        run(toy(folder, shard, model=SIGMOID, loss__balance_weight=0.1, checkpoint__pause_at_step=step))
    before, after = (checkpoint_at(folder, step) for step, folder in enumerate(folders, 2))
    assert tensors(before)[f"model.layers.1.mlp.gate.{BIAS}"].any()
    torch.testing.assert_close(tensors(before), tensors(after), atol=0, rtol=0)
    states = [json.loads((each / "state" / "state.json").read_text()) for each in (before, after)]
    assert states[0]["expert_counts"] == states[1]["expert_counts"]


def test_the_padding_of_conversations_is_not_counted(tmp_path, documents):
    from tokenmill.data.tokenizer import train_tokenizer

    train_tokenizer(documents[:20], 300).save(tmp_path / "plain")
    api.train_tokenizer((), vocab_size=None, extend=tmp_path / "plain", chat=True, output=tmp_path / "tokenizer")
    messages = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c d"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 16)
    manifest = api.pack([str(tmp_path / "chats.jsonl")], str(tmp_path / "tokenizer"), tmp_path / "packed")
    (length,) = (source.longest_conversation for source in manifest.sources.values())
    settings = {"model": TINY | {"num_experts": 4}, "data__seq_len": length + 5, "budget__steps": 1}
    folder = run(toy(tmp_path / "run", tmp_path / "packed", **settings))
    counts = json.loads((checkpoint_at(folder, 1) / "state" / "state.json").read_text())["expert_counts"]
    assert sum(counts[0]) == 8 * length * 2


def test_muon_orthogonalises_each_experts_three_matrices(tmp_path, shard, monkeypatch):
    shapes, orthogonalize = [], muon.orthogonalize
    monkeypatch.setattr(muon, "orthogonalize", lambda x: shapes.extend([x.shape[1:]] * len(x)) or orthogonalize(x))
    run(toy(tmp_path / "run", shard, model=SPARSE, optimizer__name="muon", budget__steps=1))
    assert (shapes.count((24, 32)), shapes.count((32, 24)), len(shapes)) == (2 * 4 * 2, 2 * 4, 2 * (4 * 3 + 4))


def test_a_collapse_is_said_drawn_and_cured_by_the_bias(tmp_path, shard, monkeypatch, command):
    monkeypatch.setattr("tokenmill.train.monitor.expert_load.WATCHED_STEPS", 3)
    skewed = build_model(**SIGMOID)
    getattr(skewed.model.layers[1].mlp.gate, BIAS)[:2] = 0.8
    skewed.save_pretrained(tmp_path / "skewed")
    settings = {"init_from": tmp_path / "skewed", "loss__balance_bias_rate": 0.05, "budget__steps": 18}
    folder = run(toy(tmp_path / "run", shard, model={}, **settings, optimizer__lr=1e-3))
    log = (folder / "train.log").read_text()
    assert "Routing has collapsed by step 3: in layer 1" in log
    assert "Routing has recovered" in log
    assert (metrics(folder, "dead_experts")[0], metrics(folder, "dead_experts")[-1]) == (2, 0)
    assert sum(metrics(folder, "expert_load")[-1][0]) == pytest.approx(4, abs=0.01)
    assert command("report", folder, "--output", tmp_path / "report.html")[0] == 0
    assert 'alt="Expert load at step 18' in (tmp_path / "report.html").read_text()


def logits_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(random_ids(2, 12)).logits


@pytest.mark.parametrize(
    "fields",
    [
        {"num_experts": 4},
        {"num_experts": 3, "num_experts_per_tok": 1, "first_k_dense_replace": 1},
        {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "router": "sigmoid"},
        {"num_experts": 4, "shared_expert_intermediate_size": 8},
    ],
)
def test_upcycling_keeps_the_logits(tmp_path, shard, fields):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY, vocab_size=64, initializer_range=0.2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "dense")
    values = toy(tmp_path / "run", shard, model=fields, init_from=tmp_path / "dense", optimizer__lr=0, budget__steps=1)
    folder = run(values)
    torch.testing.assert_close(logits_of(folder / "final"), logits_of(tmp_path / "dense"), atol=2e-5, rtol=1e-4)
    assert len(tensors(folder / "final")["model.layers.1.mlp.experts.down_proj"]) == fields["num_experts"]
    run(values | {"budget": {"steps": 2}})
    with pytest.raises(InputError, match="cut into slices"):
        run(values | {"output": str(tmp_path / "odd"), "model": {"num_experts": 4, "moe_intermediate_size": 16}})


@pytest.mark.parametrize("name", ["mixtral", "qwen3-unscaled"])
def test_a_stock_mixture_trains_natively_and_stays_what_it_was(tmp_path, shard, name):
    stock_mixture(name).save_pretrained(tmp_path / "base")
    values = toy(tmp_path / "run", shard, model={}, init_from=tmp_path / "base", optimizer__lr=0, budget__steps=2)
    run(values | {"checkpoint": {"pause_at_step": 1}})
    folder = run(values)
    assert "through tokenmill's model" in (folder / "train.log").read_text()
    torch.testing.assert_close(tensors(folder / "final"), tensors(tmp_path / "base"), atol=0, rtol=0)
    torch.testing.assert_close(logits_of(checkpoint_at(folder, 2)), logits_of(tmp_path / "base"))


EXPORTS = {
    "mixtral": {},
    "qwen3_moe": {"qk_norm": True},
    "glm4_moe": {"router": "sigmoid"},
    "glm4_moe-shared": {"router": "sigmoid", "shared_expert_intermediate_size": 64, "first_k_dense_replace": 1},
}


@pytest.fixture(scope="module", params=["mixtral", slow("qwen3_moe"), slow("glm4_moe"), "glm4_moe-shared"])
def mixture(request, tmp_path_factory, packed):
    model = TINY | {"hidden_size": 64, "num_experts": 4, "moe_intermediate_size": 32} | EXPORTS[request.param]
    values = toy(tmp_path_factory.mktemp("sparse") / "run", packed, model=model, budget__steps=15, data__seq_len=32)
    return request.param.partition("-")[0], run(values)


@pytest.mark.xdist_group("mixture")
def test_exports_run_in_transformers_and_quantize(mixture, tmp_path):
    kind, folder = mixture
    api.export(folder, "stock", tmp_path / "stock")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "stock").model_type == kind
    expected = logits_of(folder / "final")[..., :500]
    torch.testing.assert_close(logits_of(tmp_path / "stock"), expected, atol=2e-5, rtol=1e-4)

    pytest.importorskip("compressed_tensors")
    api.quantize(folder, 8, tmp_path / "small")
    assert "model.layers.1.mlp.experts.3.down_proj.weight_packed" in tensors(tmp_path / "small")
    assert (logits_of(tmp_path / "small")[..., :500] - expected).abs().median() < 0.02


def test_plan_counts_active_and_all_parameters(command, tmp_path, shard):
    def planned(**fields):
        values = toy(tmp_path / "run", shard, model=TINY | {"vocab_size": VOCAB} | fields)
        return json.loads(command("plan", recipe_file(values), "--json")[1])

    dense, sparse = planned(), planned(num_experts=8)
    routers, mlps = 2 * 8 * 32, 2 * 3 * 32 * 48
    assert sparse["active_parameters"] == dense["parameters"] + routers
    assert sparse["parameters"] == dense["parameters"] + routers + 3 * mlps
    assert sparse["flops"] == dense["flops"] + 6 * routers * dense["tokens"]


def test_expert_parallelism_refuses_selective_recomputation_before_step_1(tmp_path, shard):
    values = toy(tmp_path / "run", shard, model=SPARSE, parallel=EXPERT, activation_checkpointing="selective")
    with pytest.raises(InputError, match="takes activation_checkpointing=true"):
        api.plan(api.recipe_from(values), devices=2)
