"""The bf16 step: working weights, fused products and sums in fp32, against autograd on a plain bf16 copy."""

import copy
from dataclasses import replace

import pytest
import torch
from support import HYBRID_STYLE, SPEEDRUN_STYLE, TINY, build_model, metrics, random_ids, run, toy
from transformers import GPT2Config, GPT2LMHeadModel

from tokenmill.modeling import matmul
from tokenmill.modeling.layers import look_up
from tokenmill.tools.plan import plan
from tokenmill.train.distributed import hardware
from tokenmill.train.engines.working_weights import WorkingWeights
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.models.native_kernels import fuse_projections
from tokenmill.train.models.native_part import NativePart
from tokenmill.train.recipe_files import recipe_from


def mean_loss(part, ids):
    return part(MicroBatch(ids[:, :-1], ids[:, 1:])) / ids[:, 1:].numel()


@pytest.mark.parametrize("style", [{"tie_word_embeddings": True, "attention_bias": True}, SPEEDRUN_STYLE])
def test_masters_get_the_fp32_sum_of_a_bf16_models_gradients(style):
    model, batches = build_model(**style), random_ids(3, 2, 12)
    plain, expected = copy.deepcopy(model).bfloat16(), {}
    part = NativePart(model, "sdpa", range(len(model.model.layers) + 1))  # and the head
    fuse_projections(part)
    working = WorkingWeights(part, torch.bfloat16)
    working.refresh()
    hidden_types = []
    model.model.norm.register_forward_hook(lambda _module, _inputs, hidden: hidden_types.append(hidden.dtype))
    mean_loss(part, batches[0]).backward()  # an earlier step, which must leave nothing behind
    working.clear_gradients(model.parameters(), keep_storage=False)
    for ids in batches:
        loss = mean_loss(part, ids)
        loss.backward()
        plain.zero_grad()
        plain(ids, labels=ids).loss.backward()
        expected = {name: expected.get(name, 0) + each.grad.float() for name, each in plain.named_parameters()}
    assert (set(hidden_types), loss.dtype) == ({torch.bfloat16}, torch.float32)
    for name, master in model.named_parameters():
        assert master.dtype == master.grad.dtype == torch.float32
        assert (master.grad - expected[name]).norm() < 0.05 * expected[name].norm() + 1e-2, name


def test_recomputing_a_block_in_bf16_changes_no_gradient(tmp_path, shard):
    kept, recomputed = (
        run(toy(tmp_path / str(on), shard, precision="bf16", activation_checkpointing=on)) for on in (False, True)
    )
    assert metrics(recomputed, "grad_norm") == metrics(kept, "grad_norm")


def test_a_block_that_the_compiler_gives_up_on_is_recomputed_on_its_working_copies(tmp_path, shard):
    settings = {"precision": "bf16", "compile": True, "budget__steps": 3}
    with torch.compiler.set_stance("force_eager"):
        kept, recomputed = (
            run(toy(tmp_path / str(on), shard, activation_checkpointing=on, **settings)) for on in (False, True)
        )
    assert "compiled" in (recomputed / "train.log").read_text()
    assert metrics(recomputed, "grad_norm") == metrics(kept, "grad_norm")


def test_fused_matmuls_keep_no_copy_of_their_weights_and_change_no_gradient():
    plain, ids = build_model(attention_bias=True), random_ids(1, 4)
    fused = copy.deepcopy(plain)
    fuse_projections(fused)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        hidden = fused.model(ids).last_hidden_state
    own = {parameter.untyped_storage().data_ptr() for parameter in fused.parameters()}
    assert max(tensor.numel() for tensor in kept if tensor.untyped_storage().data_ptr() not in own) < 32 * 32
    hidden[..., 0].sum().backward()
    plain.model(ids).last_hidden_state[..., 0].sum().backward()
    torch.testing.assert_close(*([each.grad for each in model.model.parameters()] for model in (fused, plain)))


def test_a_frequent_tokens_gradient_does_not_stop_growing():
    table = torch.zeros(3, 2, dtype=torch.bfloat16, requires_grad=True)
    look_up(torch.ones(4096, dtype=torch.long), table).sum().backward()
    assert table.grad.tolist() == [[0, 0], [4096, 4096], [0, 0]]


def test_a_hybrid_in_bf16_follows_fp32(tmp_path, shard):
    model = TINY | HYBRID_STYLE | {"vocab_size": 64}
    half, full = (run(toy(tmp_path / name, shard, model=model, precision=name)) for name in ("bf16", "fp32"))
    assert metrics(half, "loss") == pytest.approx(metrics(full, "loss"), rel=1e-2)


def test_auto_takes_bf16_where_there_are_units_and_compiles_only_what_gains(tmp_path, shard, monkeypatch):
    def chosen(has_bf16, **changes):
        monkeypatch.setattr(hardware, "find_device", lambda: replace(device, has_bf16=has_bf16))
        long_run = toy(tmp_path, shard, budget__steps=10**8, data__max_epochs=None, **changes)
        figures = plan(recipe_from(long_run))
        return figures["precision"], figures["compile"]

    device = hardware.find_device()
    assert chosen(True) == ("bf16", False)
    assert chosen(False, model__hidden_act="gelu") == ("fp32", True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_scoring_by_onednn_gives_the_same_logits_also_after_a_weight_changes(monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)
    plain, ids = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=256, n_head=4, vocab_size=512)).eval(), random_ids(2, 80)
    fast = copy.deepcopy(plain)
    matmul.use_onednn(fast, packed_bytes=2**21)  # for some of its layers
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(fast(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)
            for model in (fast, plain):
                model.transformer.h[0].attn.c_attn.weight.mul_(3)
    assert "packed" in vars(fast.transformer.h[0].attn.c_attn)
    assert "packed" not in vars(fast.lm_head)
