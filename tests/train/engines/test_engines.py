"""Every engine on real processes, against one process."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from rank_pool import POOLS, LazyRuns, notes, run_on_ranks
from support import (
    HYBRID_STYLE,
    SPEEDRUN_STYLE,
    TINY,
    VOCAB,
    checkpoint_at,
    metrics,
    progress,
    recipe_file,
    same_weights,
    slow,
    tensors,
    toy,
    write_llmc,
)

from tokenmill.modeling import TokenmillForCausalLM

pytestmark = pytest.mark.xdist_group("engines")

ENGINES = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]
OFFLOADS = [("zero1", "optimizer"), ("zero2", "optimizer"), ("zero3", "optimizer"), ("zero3", "all")]
# Masked boundaries give each micro-batch another count of targets, which a mean of means would get wrong.
PLAIN = {
    "data__separator": 0,
    "data__mask_borders": True,
    "data__split": "99,1",
    "validation": {"every_steps": 4},
    "log__param_norm": True,
    "log__zero_grads": True,
}
TIED = PLAIN | {"model__tie_word_embeddings": True, "activation_checkpointing": True, "data__isolate_documents": True}
DROPOUT = {"model__hidden_dropout": 0.1, "model__attention_dropout": 0.1, "precision": "bf16"}
# Matrices of 49 rows or columns divide unevenly, and straddle the boundaries of flat partitions.
MUON = PLAIN | {
    "model": TINY | SPEEDRUN_STYLE | {"vocab_size": VOCAB, "intermediate_size": 49},
    "optimizer": {"name": "muon", "lr": 5e-3, "clip": 0.5, "lr_scale": {"embeddings": 2}},
    "schedule__momentum_warmup_steps": 4,
    "schedule__window_warmup_steps": 6,
    "batch": {"global": 12, "micro": 2},
    "budget": {"steps": 8},
}
WIDE = {"model": TINY | {"vocab_size": 8192, "hidden_size": 256}, "budget": {"steps": 2}, "log__param_norm": True}
WIDE |= {"optimizer__lr": 0}  # param_norm is read before the update, so only then is it the final weights'
OUTLIER = {"budget": {"steps": 14}, "guard__outlier_factor": 10}
SMALL_UPDATES = {
    "precision": "bf16",
    "optimizer": {"lr": 1e-5, "betas": [0, 0], "eps": 1e-12},
    "schedule": {"name": "constant", "warmup_steps": 0},
    "batch": {"global": 2},
}
DECAY_ONLY = {"optimizer": {"lr": 0.5, "eps": 1e30}, "schedule": {"name": "constant", "warmup_steps": 0}}
# With a huge epsilon and no momentum, Adam is SGD at the rate lr / eps = 1.
SGD = {
    "optimizer": {"lr": 1e6, "eps": 1e6, "betas": [0, 0], "weight_decay": 0, "clip": 0.01},
    "schedule": {"name": "constant", "warmup_steps": 0},
    "budget": {"steps": 1},
}
# Without momentum or clipping, a checkpoint's first moment is the step's gradient, summed over 8 micro-batches.
HALF = {
    "model": TINY | HYBRID_STYLE | {"vocab_size": VOCAB, "num_hidden_layers": 2, "layer_pattern": ["kda", "attention"]},
    "precision": "bf16",
    "optimizer": {"lr": 1e-2, "betas": [0, 0], "clip": None},
    "schedule": {"name": "constant", "warmup_steps": 0},
    "batch": {"global": 8, "micro": 1},
    "budget": {"steps": 2},
    "checkpoint": {"every_steps": 1},
}
MASKED = {"budget__steps": 4, "data__split": "99,1"}
MASKED_LAYOUTS = {engine: {"engine": engine} for engine in ENGINES} | {
    axis: {"parallel": {axis: 2}} for axis in ("tensor", "pipeline")
}
HALF_LAYOUTS = {engine: {"engine": engine} for engine in ENGINES} | {
    "zero2-offload": {"engine": "zero2", "offload": "optimizer"},
    "zero3-offload": {"engine": "zero3", "offload": "all"},
    "zero2-streams": {"engine": "zero2", "with_streams": True, "count_waits": True},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shard):
    root = tmp_path_factory.mktemp("engines")
    runs = LazyRuns(root)

    def add(processes, name, data=shard, **changes):
        runs.add(processes, toy(root / name, data, **changes))

    add(1, "plain", **PLAIN, batch__micro=8)
    add(1, "tied", **TIED)
    add(1, "muon", **MUON)
    add(1, "wide", **WIDE)
    add(1, "half", **HALF)
    add(1, "start", optimizer__lr=0, budget__steps=1)
    add(1, "nan", spoil=[[5]])
    add(1, "muon-nan", **MUON, spoil=[[5]])
    for engine in ENGINES:
        add(2, f"plain-{engine}", engine=engine, **PLAIN)
        add(2, f"tied-{engine}", engine=engine, **TIED)
        add(2, f"start-{engine}", engine=engine, optimizer__lr=0, budget__steps=1)
        add(2, f"nan-{engine}", engine=engine, spoil=[[5]])
        add(2, f"outlier-{engine}", engine=engine, **OUTLIER, spoil=[[12], 1e4])
        add(2, f"unbroken-{engine}", engine=engine, **DROPOUT)
        add(2, f"resumed-{engine}", engine=engine, **DROPOUT, checkpoint__pause_at_step=4)
        add(2, f"resumed-{engine}", engine=engine, **DROPOUT)
        add(2, f"small-{engine}", engine=engine, **SMALL_UPDATES)
        add(2, f"decay-{engine}", engine=engine, **DECAY_ONLY, budget__steps=1)
        add(2, f"sgd-{engine}", engine=engine, **SGD)
        add(2, f"muon-{engine}", engine=engine, **MUON, spoil=[[5]], piecemeal=True, count_waits=True)
    for engine, what in OFFLOADS:
        add(2, f"offload-{engine}-{what}", engine=engine, offload=what, **TIED)
        add(2, f"muon-{engine}-{what}", engine=engine, offload=what, **MUON)
    for engine in ENGINES:
        add(2, f"wide-{engine}", engine=engine, **WIDE)
        add(2, f"fp16-{engine}", engine=engine, precision="fp16", **PLAIN)
        add(2, f"muon-{engine}-bf16", engine=engine, precision="bf16", **MUON)
    add(2, "wide-tensor", parallel={"tensor": 2}, **WIDE)
    for name, layout in HALF_LAYOUTS.items():
        add(2, f"half-{name}", **HALF, **layout, watch_precision=True)

    masked = _with_loss_mask(root, shard)
    add(1, "masked", masked, **MASKED, batch__micro=8)
    for name, layout in MASKED_LAYOUTS.items():
        add(2, f"masked-{name}", masked, **MASKED, **layout)

    # Journeys: the processes, the engine, and the step at which each launch pauses.
    for processes, engine, pause in [(2, "zero3", 3), (1, "ddp", 5), (2, "fsdp2", None)]:
        add(processes, "moved", engine=engine, **TIED, checkpoint__pause_at_step=pause)
    for processes, engine, pause in [
        (2, "zero3", 3),
        (1, "ddp", 5),
        (4, "zero2", 7),
        (4, "zero3", 9),
        (4, "ddp", None),
    ]:
        add(processes, "wider", engine=engine, **TIED, checkpoint__pause_at_step=pause)
    any_micro_batch = MUON | {"batch": {"global": 12}}
    for processes, engine, pause in [
        (2, "zero1", 2),
        (4, "fsdp2", 3),
        (4, "zero3", 4),
        (4, "zero2", 6),
        (1, "ddp", None),
    ]:
        add(processes, "muon-moved", engine=engine, **any_micro_batch, checkpoint__pause_at_step=pause)
    for name in ("again", "and-again"):
        add(2, name, engine="fsdp2", budget__steps=1)
    add(4, "four")
    add(4, "four-resumed", checkpoint__pause_at_step=4)
    add(4, "four-resumed")

    add(2, "unshared", checkpoint__pause_at_step=3)
    add(2, "unshared", by_rank=[{}, {"blind": True}])
    spoilt = write_llmc(root / "spoilt.bin", np.where(np.arange(10**6) == 2150, 99, 1))  # in the last rank's share
    add(2, "bad-id", spoilt, engine="zero2", data__shuffle="none", budget__steps=30)
    for case in _own_copies(root, shard):
        runs.add(2, case)
    return runs


def _with_loss_mask(root, shard):
    """Some micro-batches have no target at all."""
    tokens = np.fromfile(shard, "<u2", offset=1024)
    tokens.tofile(root / "masked.ds")
    np.array([len(tokens)], "<u8").tofile(root / "masked.ds.index")
    (np.arange(len(tokens)) % 100 < 35).astype("u1").tofile(root / "masked.ds.loss")
    return root / "masked.ds"


def _own_copies(root, shard):
    """Ranks that each have the data, and a cache, to themselves."""
    import pyarrow.parquet

    tokens = np.fromfile(shard, "<u2", offset=1024)
    by_rank = []
    for rank in range(2):
        (folder := root / f"node{rank}").mkdir()
        pyarrow.parquet.write_table(
            pyarrow.table({"input_ids": tokens.reshape(-1, 100).tolist()}), folder / "a.parquet"
        )
        folder.chmod(0o555)
        by_rank.append({"data": {"seq_len": 16, "train": str(folder)}, "cache": str(root / f"cache{rank}")})
    other = {"data": {"seq_len": 16, "train": str(write_llmc(root / "other.bin", tokens[::-1]))}}
    return [toy(root / "copies", shard, by_rank=by_rank), toy(root / "unlike", shard, by_rank=[{}, other])]


def assert_follows(actual, expected, tolerance=1e-4, keys=("loss", "grad_norm", "valid_loss")):
    assert metrics(actual, "step") == metrics(expected, "step")
    assert metrics(actual, "lr") == metrics(expected, "lr")
    for key in keys:
        assert metrics(actual, key) == pytest.approx(metrics(expected, key), rel=tolerance), key


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("model", ["plain", "tied"])
def test_two_processes_follow_one(runs, engine, model):
    folder = runs[f"{model}-{engine}"]
    assert (progress(folder)["world_size"], progress(folder)["engine"]) == (2, engine)
    assert max(metrics(folder, "grad_norm")) > 0.5, "clipping must be active"
    assert_follows(folder, runs[model], 1e-5, ("loss", "grad_norm", "valid_loss", "param_norm", "zero_grads"))


@pytest.mark.parametrize("name", ["wide", "wide-fsdp2", "wide-tensor"])
def test_norms_of_large_tensors_equal_those_in_fp64(runs, name):
    assert_follows(runs[name], runs["wide-zero2"], 1e-5, ("loss", "grad_norm"))  # DeepSpeed sums in fp64
    weights = torch.cat([tensor.flatten() for tensor in tensors(runs[name] / "final").values()])
    assert metrics(runs[name], "param_norm")[-1] == pytest.approx(weights.double().norm().item(), rel=2e-6)


@pytest.mark.parametrize(("engine", "what"), OFFLOADS)
def test_offload_follows_one_process(runs, engine, what):
    assert_follows(runs[f"offload-{engine}-{what}"], runs["tied"])


@pytest.mark.parametrize("engine", ENGINES)
def test_muon_follows_one_process_through_a_skipped_step_and_shares_its_work(runs, engine):
    actual, expected = (
        [record for record in metrics(runs[name]) if record["step"] != 5] for name in (f"muon-{engine}", "muon-nan")
    )
    assert max(record["grad_norm"] for record in actual) > 0.5, "clipping must be active"
    for key in ("loss", "grad_norm", "param_norm"):
        assert [record[key] for record in actual] == pytest.approx([record[key] for record in expected], rel=1e-4)
    steps = 7 if engine.startswith("zero") else 8  # DeepSpeed itself leaves out a step that is not finite
    shares = [notes(runs[f"muon-{engine}"], rank)["orthogonalized"] / steps for rank in range(2)]
    assert shares == [8 + 3 + 3, 8 + 2 + 2]  # of 16, 5 and 5 matrices of a shape


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_the_host_waits_once_in_a_step_with_statistics_on_two_processes(runs, engine):
    assert [notes(runs[f"muon-{engine}"], rank)["waits"] for rank in range(2)] == [["tolist"]] * 2


@pytest.mark.parametrize("case", ["zero2-optimizer", "zero3-all", slow("moved"), "zero1-bf16", "fsdp2-bf16"])
def test_muon_with_offload_in_bf16_and_moving_between_layouts(runs, case):
    keys, tolerance = (["loss"], 2e-2) if "bf16" in case else (["loss", "grad_norm"], 1e-4)
    assert_follows(runs[f"muon-{case}"], runs["muon"], tolerance, keys)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_fp16_follows_fp32(runs, engine):
    assert_follows(runs[f"fp16-{engine}"], runs["plain"], 2e-2)


@pytest.mark.parametrize("engine", ENGINES)
def test_engines_shard_what_they_claim(runs, engine):
    whole, held = notes(runs["plain-ddp"])["weights"], notes(runs[f"plain-{engine}"])
    assert held["moments"] / whole == pytest.approx(1 if engine == "ddp" else 0.5, abs=0.02)
    assert held["weights"] / whole == pytest.approx(0.5 if engine in ("zero3", "fsdp2") else 1, abs=0.02)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_starts_from_the_same_weights(runs, engine):
    assert same_weights(runs[f"start-{engine}"], runs["start"])
    assert metrics(runs[f"start-{engine}"], "loss")[0] == pytest.approx(math.log(61), rel=0.02)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_is_the_plain_model_in_a_file_per_rank(runs, engine):
    checkpoint = checkpoint_at(runs[f"tied-{engine}"], 10)
    assert len(list(checkpoint.glob("model-*.safetensors"))) == 2
    model, report = TokenmillForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, expected in tensors(runs["tied"] / "final").items():
        torch.testing.assert_close(model.get_parameter(name).data, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resume_on_the_same_layout_is_exact_with_dropout_in_bf16(runs, engine):
    assert metrics(runs[f"resumed-{engine}"], "loss") == metrics(runs[f"unbroken-{engine}"], "loss")
    for pattern in ("model*.safetensors", "state/exp_avg-*", "state/exp_avg_sq-*"):
        resumed, unbroken = (
            tensors(checkpoint_at(runs[f"{n}-{engine}"], 10), pattern) for n in ("resumed", "unbroken")
        )
        assert resumed
        assert all(t.dtype == torch.float32 and t.equal(unbroken[name]) for name, t in resumed.items())


def test_ddp_is_built_without_a_deprecated_argument(tmp_path, shard):
    run_on_ranks(2, [toy(tmp_path / "run", shard, engine="ddp", budget__steps=1)])
    log = POOLS[2].log.fileno()
    assert b"broadcast_buffers" not in os.pread(log, os.fstat(log).st_size, 0)


def test_further_runs_in_one_process_start_no_further_threads(runs):
    before = notes(runs["again"])["threads"]
    assert notes(runs["and-again"])["threads"] <= before


@pytest.mark.slow
def test_a_resume_on_four_processes_is_exact(runs):
    assert same_weights(runs["four-resumed"], runs["four"])


@pytest.mark.parametrize("journey", ["moved", slow("wider")])
def test_a_run_moves_between_engines_and_process_counts(runs, journey):
    assert_follows(runs[journey], runs["tied"], 1e-5)
    assert (runs[journey] / "train.log").read_text().count("Resuming at step") == {"moved": 2, "wider": 4}[journey]


@pytest.mark.parametrize("engine", ENGINES)
def test_nan_on_one_rank_is_skipped_by_all(runs, engine):
    folder = runs[f"nan-{engine}"]
    assert [record["step"] for record in metrics(folder) if record.get("skipped")] == [5]
    assert progress(folder)["skipped_steps"] == 1
    assert metrics(folder, "loss")[5:] == pytest.approx(metrics(runs["nan"], "loss")[5:], rel=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_outlier_is_skipped_on_request(runs, engine):
    records = metrics(runs[f"outlier-{engine}"])
    assert [record["step"] for record in records if record.get("skipped")] == [12]
    assert records[-1]["loss"] == pytest.approx(metrics(runs["outlier-ddp"], "loss")[-1], rel=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_bf16_keeps_updates_that_bf16_cannot_hold(runs, engine):
    gain = tensors(checkpoint_at(runs[f"small-{engine}"], 10))["model.norm.weight"]
    assert 3e-5 < (gain - 1).abs().max() < 1.1e-4
    assert tensors(runs[f"small-{engine}"] / "final")["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("layout", HALF_LAYOUTS)
def test_in_bf16_the_decay_the_rotation_and_the_loss_stay_in_fp32(runs, layout):
    for rank in range(2):
        noted = notes(runs[f"half-{layout}"], rank)
        actual, if_rounded = zip(*noted["decay_errors"], strict=True)
        assert len(actual) == 2 * 4, "as loaded and after an update, in each micro-batch"
        assert max(actual) < 2e-6
        assert min(if_rounded) > 1e-3
        assert noted["types"].keys() == {"heads in torch.bfloat16", "cos in torch.float32", "loss in torch.float32"}


@pytest.mark.parametrize("layout", HALF_LAYOUTS)
def test_in_bf16_gradients_add_up_in_fp32_over_micro_batches_and_ranks(runs, layout):
    """The terms are those of one process, in another order. One sum in bf16 would err by about 2e-3."""
    actual, expected = (
        tensors(checkpoint_at(runs[name], 1), "state/exp_avg[-.]*safetensors") for name in (f"half-{layout}", "half")
    )
    assert "lm_head.weight" in expected
    for name, gradient in expected.items():
        tolerance = 1e-2 if ".decay." in name else 1e-6  # only under ddp are a decay's terms themselves in fp32
        assert (actual[name] - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize("layout", MASKED_LAYOUTS)
def test_a_loss_mask_applies_alike_under_every_engine(runs, layout):
    assert_follows(runs[f"masked-{layout}"], runs["masked"])
    assert metrics(runs[f"masked-{layout}"], "valid_tokens") == [4 * 35 - 1]


def test_zero2_overlaps_its_reductions_without_waiting_for_the_device(runs):
    waits = notes(runs["half-zero2-streams"])["waits"]
    assert "tolist" in waits
    assert "synchronize" not in waits


@pytest.mark.parametrize("engine", ENGINES)
def test_only_matrices_decay(runs, engine):
    start = tensors(runs["start"] / "final")
    for name, tensor in tensors(runs[f"decay-{engine}"] / "final").items():
        torch.testing.assert_close(tensor, start[name] * (0.95 if tensor.ndim == 2 else 1))


@pytest.mark.parametrize("engine", ENGINES)
def test_one_clip_setting_bounds_the_update(runs, engine):
    start, folder = tensors(runs["start"] / "final"), runs[f"sgd-{engine}"]
    update = torch.cat([(tensor - start[name]).flatten() for name, tensor in tensors(folder / "final").items()])
    assert update.norm() == pytest.approx(0.01, rel=1e-2)
    assert metrics(folder, "grad_norm")[0] > 0.1, "the norm is logged before clipping"


def test_ranks_with_their_own_copies_and_caches_agree(runs):
    assert metrics(runs["copies"], "loss")[:4] == pytest.approx(metrics(runs["nan"], "loss")[:4], rel=1e-5)
    assert all(list((runs.root / f"cache{rank}").rglob("*.idx")) for rank in range(2))


def test_a_rank_that_does_not_see_the_output_harms_nothing(runs):
    assert "Rank 1 does not see" in notes(runs["unshared"])["error"]
    assert checkpoint_at(runs["unshared"], 3).exists()
    assert progress(runs["unshared"])["step"] == 3


def test_a_bad_batch_on_one_rank_is_met_with_a_save_by_all(runs):
    assert all("token id 99" in notes(runs["bad-id"], rank)["error"] for rank in range(2))
    assert checkpoint_at(runs["bad-id"], 16).exists()
    assert progress(runs["bad-id"])["status"] == "failed"


def test_ranks_that_see_other_data_are_refused(runs):
    assert all("Rank 1 sees other data" in notes(runs["unlike"], rank)["error"] for rank in range(2))


@pytest.mark.parametrize("engine", [slow("zero3"), "fsdp2"])
def test_a_sharded_engine_runs_without_a_launcher(runs, tmp_path, shard, engine):
    recipe = recipe_file(toy(tmp_path / "run", shard, engine=engine, **TIED))
    subprocess.run([sys.executable, "-m", "tokenmill.cli", "train", recipe], check=True)
    assert_follows(tmp_path / "run", runs["tied"])
