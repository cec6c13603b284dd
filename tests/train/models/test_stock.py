"""Transformers' own classes and a plug-in's, against a plain loop. scripts/checks/walk_models.py tries them all."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from rank_pool import run_on_ranks
from support import (
    TINY,
    VOCAB,
    checkpoint_at,
    installed,
    largest_tensor_during,
    metrics,
    run,
    same_weights,
    slow,
    spoil_steps,
    tensors,
    toy,
)

from tokenmill import InputError, api
from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.train import compat
from tokenmill.train.models import adapter_for
from tokenmill.train.models.adapter import Role
from tokenmill.train.optim import muon

SHAPE = TINY | {"vocab_size": VOCAB, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
OWN = {"plugins": [Path(__file__).with_name("own_model.py")], "model": {"model_type": "own", "vocab_size": VOCAB}}
MODELS = {
    "qwen3_moe": SHAPE | EXPERTS | BALANCED,
    "gemma2": SHAPE | {"sliding_window": 5, "final_logit_softcapping": 2, "attn_logit_softcapping": 0.1},
    "granite": {name: SHAPE[name] for name in SHAPE.keys() - {"head_dim"}} | {"logits_scaling": 3},
    "phi": TINY | {"vocab_size": VOCAB},  # whose head has a bias
}


def stock(output, shard, kind, **changes):
    settings = {"model": {"model_type": kind} | MODELS[kind], "budget__steps": 4, "data__shuffle": "none"}
    return toy(output, shard, **settings | changes)


def adapter(values):
    return adapter_for(api.recipe_from(values), None)


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_from_scratch_has_the_loss_and_the_gradient_of_the_class_itself(kind, shard, tmp_path):
    values = stock(tmp_path / "run", shard, kind, batch={"global": 8}, budget__steps=1, seed=3)
    (record,) = metrics(run(values))
    config = tf.AutoConfig.from_pretrained(checkpoint_at(tmp_path / "run", 1))
    torch.manual_seed(3)
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ids = torch.from_numpy(np.fromfile(shard, "<u2", 129, offset=1024).astype(np.int64))
    inputs, targets = ids[:-1].view(8, 16), ids[1:].view(8, 16)
    loss = model(inputs, labels=inputs, shift_labels=targets).loss
    loss.backward()
    assert record["loss"] + record.get("aux_loss", 0) == pytest.approx(loss.item(), rel=1e-5)
    assert ("aux_loss" in record) == (kind == "qwen3_moe")
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(("kind", "holds_all"), [("gemma2", False), ("granite", False), ("phi", True)])
def test_the_logits_are_held_whole_only_where_the_head_is_no_plain_matmul(
    kind, holds_all, shard, tmp_path, monkeypatch
):
    monkeypatch.setattr("tokenmill.modeling.fused_loss.chunk_tokens", lambda *_: 32)
    model = {"model_type": kind} | MODELS[kind] | {"vocab_size": 1000}
    values = stock(tmp_path / "run", shard, kind, model=model, batch={"global": 16}, budget__steps=1)
    assert (largest_tensor_during(lambda: run(values)) >= 16 * 16 * 1000) == holds_all


@pytest.mark.parametrize("engine", installed("fsdp2", "zero3"))
def test_experts_under_muon_on_two_processes_follow_one(engine, shard, tmp_path):
    settings = {"optimizer__name": "muon", "activation_checkpointing": True}
    alone = run(stock(tmp_path / "alone", shard, "qwen3_moe", **settings))
    values = stock(tmp_path / "sharded", shard, "qwen3_moe", **settings, engine=engine)
    run_on_ranks(2, [values | {"checkpoint": {"pause_at_step": 2}}, values])
    for key in ("loss", "aux_loss", "grad_norm"):
        assert metrics(tmp_path / "sharded", key) == pytest.approx(metrics(alone, key), rel=1e-4)
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in tensors(tmp_path / "sharded" / "final"), "as published"


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"pipeline": 2}])
def test_the_models_own_plans_follow_one_process(parallel, shard, tmp_path):
    model = {"model_type": "gemma3_text"} | SHAPE | {"sliding_window": 5}
    alone = run(toy(tmp_path / "alone", shard, model=model, budget__steps=3))
    run_on_ranks(2, [toy(tmp_path / "split", shard, model=model, budget__steps=3, parallel=parallel)])
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "split", key) == pytest.approx(metrics(alone, key), rel=1e-4)


@pytest.mark.parametrize("kind", [slow("qwen3_moe"), slow("gemma2")])
def test_compiled_blocks_follow_eager_ones(kind, shard, tmp_path):
    eager = run(stock(tmp_path / "eager", shard, kind))
    graphs = compat.compile_counters["stats"]["unique_graphs"]
    compiled = run(stock(tmp_path / "compiled", shard, kind, compile=True, activation_checkpointing=True))
    # One for each kind of block, unless Transformers' recording of the routers cuts them up.
    assert 0 < compat.compile_counters["stats"]["unique_graphs"] - graphs <= (2 if kind == "gemma2" else 8)
    for key in ("loss", "grad_norm"):
        assert metrics(compiled, key) == pytest.approx(metrics(eager, key), rel=1e-4)


def test_muon_takes_each_expert_alone_and_leaves_routers_and_heads(shard, tmp_path, monkeypatch):
    values = stock(tmp_path / "run", shard, "qwen3_moe", optimizer__name="muon", budget__steps=1)
    roles = adapter(values).roles
    assert roles["model.layers.0.mlp.gate.weight"] is Role.OTHER_MATRIX
    assert roles["lm_head.weight"] is Role.HEAD
    shapes, orthogonalize = set(), muon.orthogonalize
    monkeypatch.setattr(muon, "orthogonalize", lambda each: shapes.add(each.shape[1:]) or orthogonalize(each))
    run(values)
    assert shapes == {(32, 32), (16, 32), (32, 16)}


def test_plan_counts_the_active_parameters_and_the_flops_of_our_own_llama(shard, tmp_path):
    sparse = api.plan(api.recipe_from(stock(tmp_path / "run", shard, "qwen3_moe")))
    assert sparse["parameters"] - sparse["active_parameters"] == 2 * 2 * 3 * 16 * 32
    ours = api.plan(api.recipe_from(toy(tmp_path / "run", shard, model=SHAPE)))
    theirs = api.plan(api.recipe_from(toy(tmp_path / "run", shard, model=SHAPE | {"model_type": "llama"})))
    assert (theirs["flops"], theirs["parameters"]) == (ours["flops"], ours["parameters"])


def test_stages_freeze_and_a_changed_field_stops_a_resume(shard, tmp_path):
    stages = [
        {"budget": {"steps": 2}, "freeze": ["layers.*", "norm"]},
        {"budget": {"steps": 2}, "freeze": ["embeddings"]},
    ]
    values = stock(tmp_path / "run", shard, "granite", stages=stages, budget={})
    run(values | {"checkpoint": {"pause_at_step": 2}})
    with pytest.raises(InputError, match=r"model\.logits_scaling was 3 and is now 2"):
        run(values | {"model": values["model"] | {"logits_scaling": 2}})
    before, after = tensors(checkpoint_at(run(values), 2)), tensors(tmp_path / "run" / "final")
    assert {name for name in before if before[name].equal(after[name])} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }


def test_the_language_model_is_taken_out_of_a_multimodal_checkpoint(shard, tmp_path):
    vision = {"model_type": "clip_vision_model"} | TINY
    config = tf.LlavaConfig(text_config={"model_type": "llama"} | SHAPE, vision_config=vision, image_token_index=99)
    whole = tf.LlavaForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path / "base")
    run(toy(tmp_path / "run", shard, init_from=tmp_path / "base", model={}, optimizer__lr=0, budget__steps=1))
    ids = torch.arange(VOCAB)[None]
    text = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "final")
    torch.testing.assert_close(text(ids).logits, whole(ids).logits)


def test_experts_are_quantized_too(shard, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = {"model_type": "qwen3_moe"} | SHAPE | EXPERTS | {"num_experts": 16, "moe_intermediate_size": 64}
    source = run(toy(tmp_path / "run", shard, model=model, budget__steps=1))
    (tokens := tmp_path / "few.npy").touch()
    np.save(tokens, np.arange(200, dtype=np.uint16) % VOCAB)
    cost = api.quantize(source, 8, tmp_path / "small", tokens=str(tokens))
    assert cost["bytes"] < 0.36 * cost["fp32_bytes"]
    assert 0 < abs(cost["perplexity_after"] / cost["perplexity_before"] - 1) < 0.02


@pytest.mark.parametrize(
    ("model", "changes", "named"),
    [
        ({"model_type": "gemma3_txt"}, {}, "Did you mean gemma3_text"),
        ({"model_type": "gemma3"}, {}, "model_type=gemma3_text"),
        ({"model_type": "t5"}, {}, "no causal language model"),
        ({"model_type": "llama", "hiden_size": 8}, {}, "Did you mean model.hidden_size"),
        ({"model_type": "llama"} | SHAPE | {"hidden_size": "wide"}, {}, "hidden_size"),
        ({"model_type": "bert", "is_decoder": False} | MODELS["phi"], {}, "looks at later tokens"),
        ({"model_type": "gpt2", "n_positions": 8, "vocab_size": VOCAB}, {}, "positions for 8 tokens"),
        ({"model_type": "phi"} | MODELS["phi"], {"sampled_softmax": 8}, "one matmul"),
        ({"model_type": "gemma2"} | SHAPE, {"attention": "sdpa"}, "does not compute this model"),
        (
            {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "num_key_value_heads": 2} | MODELS["phi"],
            {"data__isolate_documents": True, "data__separator": 0},
            "does not keep the documents of a sequence apart",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_before_anything_is_written(model, changes, named, shard, tmp_path):
    with pytest.raises(InputError, match=named):
        run(toy(tmp_path / "run", shard, model=model, **changes))
    assert not (tmp_path / "run").exists()


# A plug-in's own class.


@pytest.mark.parametrize("engine", [*installed("ddp", "fsdp2", "zero2"), slow("zero3")])
def test_idle_and_routed_weights_of_an_own_class_hang_no_engine(engine, shard, tmp_path):
    settings = OWN | {"batch": {"global": 4, "micro": 1}, "budget__steps": 4}
    alone = run(toy(tmp_path / "alone", shard, **settings))
    run_on_ranks(2, [toy(tmp_path / "two", shard, **settings, engine=engine)])
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-4)
    torch.manual_seed(42)
    start = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(alone / "final"))
    assert tensors(tmp_path / "two" / "final")["blocks.0.idle.weight"].equal(start.blocks[0].idle.weight), "undecayed"


@pytest.mark.parametrize("calls", [{"loops": 2}, {"by_keyword": True}], ids=["looped", "by-keyword"])
def test_zero3_refuses_blocks_whose_backward_hook_would_run_too_early(calls, shard, tmp_path):
    pytest.importorskip("deepspeed")
    with pytest.raises(InputError, match="Use engine=fsdp2"):
        run(toy(tmp_path / "run", shard, **OWN | {"model": OWN["model"] | calls}, engine="zero3"))


def test_its_buffers_are_state_that_a_resume_keeps_and_a_skipped_step_does_not_change(shard, tmp_path, monkeypatch):
    spoil_steps(monkeypatch, [2])
    whole = run(toy(tmp_path / "whole", shard, **OWN, budget__steps=4))
    run(toy(tmp_path / "paused", shard, **OWN, budget__steps=4, checkpoint__pause_at_step=3))
    assert same_weights(whole, run(toy(tmp_path / "paused", shard, **OWN, budget__steps=4)))
    assert tensors(whole / "final")["blocks.1.seen"] == 3 * 4, "three steps of four passes"
    with pytest.raises(InputError, match="would do so twice"):
        run(toy(tmp_path / "recomputed", shard, **OWN, activation_checkpointing=True))


def test_its_own_penalty_on_the_logits_is_trained_on_and_a_look_ahead_is_refused(shard, tmp_path):
    def values(name, **fields):
        return toy(tmp_path / name, shard, **OWN | {"model": OWN["model"] | fields}, budget__steps=1)

    (plain,), (penalized,) = metrics(run(values("plain"))), metrics(run(values("penalized", penalty=0.5)))
    assert penalized["loss"] == pytest.approx(plain["loss"], rel=1e-5)
    assert penalized["aux_loss"] == pytest.approx(0.5 * np.log(VOCAB) ** 2, rel=0.01)
    assert penalized["grad_norm"] != pytest.approx(plain["grad_norm"], rel=0.01)
    assert json.loads((tmp_path / "plain" / "final" / "config.json").read_text())["model_type"] == "own"
    with pytest.raises(InputError, match="looks at later tokens"):
        run(values("peeking", peeks=True))


@pytest.mark.parametrize("trusts", [None, True])
def test_transformers_splits_text_as_the_run_did_whatever_the_type(trusts, packed, documents, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    model = TINY | {"model_type": "qwen2", "num_key_value_heads": 2}
    final = run(toy(tmp_path / "run", packed, model=model, budget__steps=1, validation__tokens=16)) / "final"
    theirs, ours = (
        tf.AutoTokenizer.from_pretrained(final, trust_remote_code=trusts),
        load_tokenizer(packed / "tokenizer"),
    )
    assert all(theirs(text).input_ids == ours.backend.encode(text).ids for text in documents[:50])


@pytest.mark.parametrize("engine", [slow(name) for name in installed("fsdp2", "zero1", "zero2", "zero3")])
def test_in_bf16_every_engine_follows_one_process_with_rope_in_fp32(engine, shard, tmp_path):
    alone = run(stock(tmp_path / "alone", shard, "gemma2", precision="bf16", budget__steps=2))
    run_on_ranks(2, [stock(tmp_path / "two", shard, "gemma2", precision="bf16", budget__steps=2, engine=engine)])
    assert metrics(tmp_path / "two", "loss")[0] == pytest.approx(metrics(alone, "loss")[0], rel=1e-6)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-2)


def test_final_has_the_older_spellings_and_generates_for_a_padded_batch(shard, tmp_path):
    final = run(stock(tmp_path / "sparse", shard, "qwen3_moe", budget__steps=1)) / "final"
    assert json.loads((final / "config.json").read_text())["num_experts"] == 4
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]])
    assert tf.AutoModelForCausalLM.from_pretrained(final).generate(
        mask, attention_mask=mask, max_new_tokens=2
    ).shape == (2, 5)

    scaled = {"rope_type": "linear", "factor": 8.0}
    ropes = {
        "full_attention": scaled | {"rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    }
    for kind in ("gemma3_text", "olmo3"):
        model = {"model_type": kind, "rope_parameters": ropes} | SHAPE
        final = run(toy(tmp_path / kind, shard, model=model, budget__steps=1)) / "final"
        assert json.loads((final / "config.json").read_text())["rope_scaling"] == scaled
        assert tf.AutoConfig.from_pretrained(final).rope_parameters == ropes
