"""Selective recomputation keeps results for later, so nothing may change them in place unseen."""

import pytest
import torch
from rank_pool import notes, run_on_ranks
from support import TINY, VOCAB, metrics, run, toy

from tokenmill.train.models.recomputation import selectively_recomputed

# Biases start at 0, so a fault with them shows only after the first update.
BIASED = {"model__attention_bias": True, "model__mlp_bias": True, "budget__steps": 5}
# Its router divides the top-k's result in place.
MIXTRAL = TINY | {"model_type": "mixtral", "vocab_size": VOCAB, "num_key_value_heads": 2, "num_local_experts": 4}


@pytest.mark.parametrize("recompute", [False, "selective", True])
def test_zero3_trains_biases_as_one_process_does_and_leaves_torch_as_it_was(tmp_path, shard, recompute):
    pytest.importorskip("deepspeed")
    linear = torch.nn.functional.linear
    plain = run(toy(tmp_path / "plain", shard, **BIASED))
    zero3 = run(toy(tmp_path / "zero3", shard, **BIASED, engine="zero3", activation_checkpointing=recompute))
    assert metrics(zero3, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-5)
    assert torch.nn.functional.linear is linear


@pytest.mark.parametrize("recompute", [False, "selective"])
def test_zero3_keeps_no_gathered_weights_for_the_backward_pass(tmp_path, shard, recompute):
    pytest.importorskip("deepspeed")
    wide = {"model__hidden_size": 512, "model__intermediate_size": 1024, "model__num_hidden_layers": 4}
    # One micro-batch only: from the second on, DeepSpeed keeps a small model gathered on purpose.
    settings = {"engine": "zero3", "activation_checkpointing": recompute, "budget__steps": 1, "batch__micro": 4}
    run_on_ranks(2, [toy(tmp_path / "run", shard, **wide, **settings, measure_activations=True)])
    down_projections = 4 * 512 * 1024 * torch.float32.itemsize
    assert notes(tmp_path / "run")["activations"] < down_projections


def test_a_stock_router_that_works_in_place_is_recomputed_rightly(tmp_path, shard):
    settings = {"model": MIXTRAL, "budget__steps": 4}
    plain = run(toy(tmp_path / "plain", shard, **settings))
    selective = run(toy(tmp_path / "selective", shard, **settings, activation_checkpointing="selective"))
    assert metrics(selective, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-5)


def test_overwriting_a_kept_matmul_raises_instead_of_giving_a_wrong_gradient():
    def block(x):
        output = x @ torch.ones(4, 4)
        output += 1
        return output.sin()

    output = selectively_recomputed(block, widest=8, keeps_top_k=False)(torch.ones(2, 3, 4, requires_grad=True))
    with pytest.raises(RuntimeError, match="has been mutated"):
        output.sum().backward()
