"""Muon in one process, against torch's. test_engines.py has it on several."""

import numpy as np
import pytest
import torch
from support import checkpoint_at, metrics, run, same_weights, spoil_steps, tensors, toy

from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.train.optim import muon

CONSTANT = {"name": "constant", "warmup_steps": 0}


@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
def test_it_follows_torchs_muon_with_adamw_for_the_rest(tmp_path, shard, scaling):
    settings = {"name": "muon", "lr": 4e-3, "muon_scaling": scaling, "clip": 0.5}
    settings["lr_scale"] = {"matrices": 2, "embeddings": 3, "head": 0.5, "others": 4}
    shared = {"schedule": CONSTANT | {"momentum_warmup_steps": 4, "momentum_start": 0.55}, "data__shuffle": "none"}
    start = run(toy(tmp_path / "start", shard, **shared, optimizer__lr=0, budget__steps=1)) / "final"
    folder = run(toy(tmp_path / "run", shard, **shared, optimizer=settings, budget__steps=6))

    model = TokenmillForCausalLM.from_pretrained(start)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    theirs = torch.optim.Muon(matrices, lr=8e-3, weight_decay=0.1, adjust_lr_fn=scaling)
    groups = [
        {"params": [model.model.embed_tokens.weight], "lr": 12e-3},
        {"params": [model.lm_head.weight], "lr": 2e-3},
        {"params": [p for p in model.parameters() if p.ndim == 1], "lr": 16e-3, "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1)
    rows = torch.from_numpy(np.fromfile(shard, "<u2", offset=1024).astype(np.int64)).unfold(0, 17, 16)
    losses = []
    for batch, momentum in zip(rows.split(8), [0.55, 0.65, 0.75, 0.85, 0.95, 0.95], strict=False):
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        theirs.param_groups[0]["momentum"] = momentum
        theirs.step()
        adamw.step()
        model.zero_grad()

    assert metrics(folder, "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-3)
    first = tensors(start)
    for name, trained in tensors(folder / "final").items():
        expected = model.get_parameter(name).data - first[name]
        assert (trained - first[name] - expected).norm() < 0.1 * expected.norm(), name  # torch works in bf16


@pytest.mark.parametrize("shape", [(3, 24, 40), (3, 40, 24)])
def test_in_fp32_it_is_the_polynomial_of_the_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(muon.orthogonalize(matrices), (left * values[:, None] @ right).float())


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_runs_precision_is_that_of_the_orthogonalisation(tmp_path, shard, monkeypatch, precision, dtype):
    seen = set()
    monkeypatch.setattr(muon, "orthogonalize", lambda matrices: seen.add(matrices.dtype) or matrices)
    run(toy(tmp_path / "run", shard, optimizer__name="muon", precision=precision, budget__steps=1))
    assert seen == {dtype}


@pytest.mark.parametrize("shape", [(2, 96, 256), (2, 256, 96)])
def test_in_bf16_it_comes_as_near_the_orthogonal_factor_as_in_fp64(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, shape[2])
    left, _, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    low, high = ((muon.orthogonalize(x) - left @ right).norm() for x in (matrices.bfloat16(), matrices.double()))
    assert low.item() == pytest.approx(high.item(), rel=0.05)


def test_rounds_bound_the_memory_and_compile_once_as_rate_and_momentum_change(tmp_path, shard, monkeypatch):
    spoil_steps(monkeypatch, [3])
    settings = {"optimizer__name": "muon", "schedule__momentum_warmup_steps": 8, "budget__steps": 5}
    settings |= {"model__num_key_value_heads": 4, "model__intermediate_size": 32, "model__gated_mlp": False}
    whole = run(toy(tmp_path / "whole", shard, **settings))

    graphs, stacks, compile_, orthogonalize = [], set(), torch.compile, muon.orthogonalize

    def compile_only_muon(function, **options):
        if function not in (muon.look_ahead, muon.descend):
            return function
        return compile_(function, **options, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", compile_only_muon)
    monkeypatch.setattr("tokenmill.train.distributed.toolchain.missing_compiler", lambda device: None)
    monkeypatch.setattr(muon, "orthogonalize", lambda x: stacks.add(x.shape) or orthogonalize(x))
    monkeypatch.setattr(muon, "ROUND_ELEMENTS", 5 * 32 * 32)
    in_rounds = run(toy(tmp_path / "in-rounds", shard, **settings, compile=True))
    assert stacks == {(4, 32, 32)}, "12 matrices, in rounds that are alike"
    assert len(graphs) == 2
    torch.testing.assert_close(tensors(in_rounds / "final"), tensors(whole / "final"))


def test_a_skipped_step_changes_nothing_and_a_resume_is_exact(tmp_path, shard, monkeypatch):
    spoil_steps(monkeypatch, [4])
    settings = {"optimizer__name": "muon", "schedule__momentum_warmup_steps": 8, "sampled_softmax": 8}
    unbroken = run(toy(tmp_path / "unbroken", shard, **settings))
    for pause in (3, 4, None):
        folder = run(toy(tmp_path / "run", shard, **settings, checkpoint__pause_at_step=pause))
    before, after = (tensors(checkpoint_at(folder, step), "**/*.safetensors") for step in (3, 4))
    assert before
    assert all(before[name].equal(after[name]) for name in before)
    assert same_weights(folder, unbroken)

    second_moments = tensors(checkpoint_at(folder, 3), "state/exp_avg_sq*")
    assert "lm_head.weight" in second_moments
    assert not any("proj" in name for name in second_moments)
    held = next(line for line in (folder / "train.log").read_text().splitlines() if "Muon at" in line)
    assert "self_attn.q_proj x2" in held
    assert "mlp.down_proj x2" in held
    assert "lm_head" not in held
