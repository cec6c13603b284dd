"""Blends, shuffles, splits, and the cap that keeps data from repeating."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import metrics, progress, run, toy, write_llmc, write_megatron

from tokenmill import InputError
from tokenmill.data.batches import SequenceFormat
from tokenmill.data.blend import Blend
from tokenmill.data.formats import scan
from tokenmill.data.order import KnownSource, Order
from tokenmill.data.planner import Demand, plan_order
from tokenmill.data.shuffle import RUN_LENGTH, permute, shuffled
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.split import split
from tokenmill.data.stream import TokenStream
from tokenmill.train.engines import Engine

WEIGHTS = st.lists(st.floats(1e-4, 1), min_size=1, max_size=30)


def demand(steps, weights, rows=1, seq_len=4, epochs=1.0):
    shares = {key: weight / sum(weights.values()) for key, weight in weights.items()}
    return Demand(rows, seq_len, steps, None, shares, dict.fromkeys(weights, epochs))


def plan(tokens, *demands, earlier=None, step=0, shuffle="full", skips=None):
    sources = {key: KnownSource(key, key, count) for key, count in tokens.items()}
    start = earlier or Order(0, shuffle, max(one.seq_len for one in demands))
    return plan_order(start, step, sources, demands, skips or {})


def windows(order):
    return [window for step in range(1, order.steps + 1) for window in order.windows(step)]


@given(WEIGHTS, st.integers(0, 10**12))
def test_each_share_is_within_two_samples_and_grows_by_the_located_sample(weights, samples):
    blend = Blend(weights)
    counts = blend.counts(samples)
    assert all(abs(count - samples * w / sum(weights)) < 2 for count, w in zip(counts, weights, strict=True))
    source, index = blend.locate(samples)
    assert index == counts[source]
    assert blend.counts(samples + 1) == [count + (i == source) for i, count in enumerate(counts)]


@given(st.integers(1, 700), st.sampled_from(["full", "block", "none"]), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(size, shuffle, key):
    assert sorted(shuffled(index, size, shuffle, key) for index in range(size)) == list(range(size))


def test_the_shuffle_mixes_and_blocks_keep_runs():
    full = np.array([permute(index, 10_000, "key") for index in range(10_000)])
    assert abs(np.corrcoef(full, np.arange(10_000))[0, 1]) < 0.04 > abs(np.corrcoef(full[1:], full[:-1])[0, 1])
    runs = np.array([shuffled(index, 6400, "block", "key") for index in range(6400)]).reshape(-1, RUN_LENGTH)
    assert (np.diff(runs) == 1).all()
    assert (np.diff(runs[:, 0]) < 0).sum() > 30


def test_the_order_of_version_one_never_changes():
    """Stored runs resume by these values."""
    order = plan({"a": 4000, "b": 40_000}, demand(2, {"a": 1, "b": 2}, rows=3))
    assert windows(order) == [("b", 10692), ("a", 3128), ("b", 28800), ("b", 17240), ("a", 364), ("b", 32612)]


def test_the_order_depends_on_neither_budget_nor_batch_nor_ranks():
    tokens, weights = {"a": 9000, "b": 9000}, {"a": 3, "b": 1}
    first, *others = (plan(tokens, demand(steps, weights, rows)) for steps, rows in [(100, 8), (200, 8), (100, 4)])
    assert all(windows(other)[:64] == windows(first)[:64] for other in others)
    assert first.windows(7, range(4)) + first.windows(7, range(4, 8)) == first.windows(7)


def test_each_epoch_has_every_window_once_in_a_fresh_order():
    starts = [start for _, start in windows(plan({"a": 403}, demand(300, {"a": 1}, epochs=3)))]
    assert all(sorted(starts[at : at + 100]) == list(range(0, 400, 4)) for at in (0, 100, 200))
    assert starts[:100] != starts[100:200] != starts[200:]


@pytest.mark.parametrize("how", ["stages", "resume"])
def test_new_weights_go_on_from_each_sources_cursor(how):
    tokens, even, uneven = {"a": 999, "b": 999}, {"a": 1, "b": 1}, {"a": 2, "b": 1}
    if how == "stages":
        order = plan(tokens, demand(100, even), demand(90, uneven), shuffle="none")
    else:
        order = plan(tokens, demand(190, uneven), earlier=plan(tokens, demand(150, even), shuffle="none"), step=100)
    for key, count in (("a", 110), ("b", 80)):
        assert [start for source, start in windows(order) if source == key] == list(range(0, 4 * count, 4))


STAGES = st.tuples(st.integers(1, 30), st.floats(0.05, 0.95), st.integers(1, 4), st.sampled_from([2, 4, 8]))


@given(
    st.lists(STAGES, min_size=1, max_size=4),
    st.integers(100, 900),
    st.dictionaries(st.integers(2, 40), st.integers(1, 5)),
)
def test_no_token_comes_twice_whatever_the_stages_and_skips(stages, size, skips):
    demands = [demand(steps, {"a": share, "b": 1 - share}, rows, seq_len) for steps, share, rows, seq_len in stages]
    order, seen = plan({"a": size, "b": 700}, *demands, skips=skips), Counter()
    for step in range(1, order.steps + 1):
        seen.update((key, at + i) for key, at in order.windows(step) for i in range(order.segment_of(step).seq_len))
    assert set(seen.values()) == {1}
    assert len(seen) == order.tokens_after(order.steps)
    assert all(position < {"a": size, "b": 700}[key] for key, position in seen)


def test_a_skip_passes_over_exactly_those_batches():
    plain, skipping = (windows(plan({"a": 999}, demand(20, {"a": 1}, rows=2), skips=s)) for s in (None, {4: 3}))
    assert skipping[:34] == plain[:6] + plain[12:]


def test_the_budget_is_cut_once_with_a_notice(caplog):
    tokens, wanted = {"small": 400, "large": 40_000}, demand(1000, {"small": 1, "large": 1})
    order = plan(tokens, wanted)
    assert order.steps == 196
    assert all(part in caplog.text for part in ("small", "4,000 tokens", "784 tokens", "max_epochs"))
    assert plan(tokens, wanted, earlier=order, step=100) == order
    assert plan(tokens, demand(2000, wanted.weights), earlier=order, step=195).steps >= 196
    assert plan(tokens, demand(1000, {"small": 1, "large": 1}, epochs=math.inf)).steps == 1000


def test_the_cap_counts_what_a_resumed_run_has_used():
    tokens = {"a": 400, "b": 40_000}
    earlier = plan(tokens, demand(100, {"a": 1, "b": 1}))
    assert plan(tokens, demand(9999, {"a": 1, "b": 3}), earlier=earlier, step=100).steps == 100 + int(0.98 * 50 * 4)


def test_an_exact_fit_is_not_cut_and_its_last_target_is_masked(tmp_path):
    assert [plan({"a": tokens}, demand(100, {"a": 1})).steps for tokens in (400, 399)] == [100, 97]
    stream = TokenStream(scan(str(write_llmc(tmp_path / "a.bin", range(8)))))
    batch = SequenceFormat(4, 8).read([(stream, 0), (stream, 4)])
    assert batch.inputs.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert batch.targets.tolist() == [[1, 2, 3, 4], [5, 6, 7, -100]]


def test_stored_boundaries_beat_the_separator(tmp_path):
    stream = TokenStream(scan(str(write_megatron(tmp_path / "a", [[5, 0, 5], [6, 6], [7, 7, 0]]))))
    batch = SequenceFormat(6, 8, separator=0, isolate_documents=True, mask_borders=True).read([(stream, 1)])
    assert batch.positions.tolist() == [[0, 1, 0, 1, 0, 1]]
    assert batch.targets.tolist() == [[5, -100, 6, -100, 7, 0]]


@pytest.mark.parametrize(("count", "shares", "expected"), [(100, [969, 30, 1], [97, 3, 0]), (10, [1, 1, 1], [3, 4, 3])])
def test_an_indexed_source_splits_by_megatrons_rule(tmp_path, count, shares, expected):
    documents = [[number] * (1 + number % 7) for number in range(count)]
    write_megatron(tmp_path / "a", documents[:4])
    write_megatron(tmp_path / "b", documents[4:])
    parts = split(TokenStream(scan(str(tmp_path))), shares, None, "a")
    assert [len(set(part.read(0, len(part)))) for part in parts] == expected


def test_any_other_splits_at_the_next_separator_or_says_that_it_cannot(tmp_path, caplog):
    stream = TokenStream(scan(str(write_llmc(tmp_path / "a.bin", [1, 1, 1, 1, 1, 1, 0] * 10))))
    assert [len(part) for part in split(stream, [75, 25, 0], 0, "a")] == [56, 14, 0]
    assert not caplog.text
    assert [len(part) for part in split(stream, [80, 20, 0], None, "a")] == [56, 14, 0]
    assert "cuts it within one" in caplog.text


def test_blends_weigh_by_size_unless_told_and_refuse_one_file_twice(tmp_path):
    a, b = (str(write_llmc(tmp_path / name, range(size))) for name, size in (("a.bin", 30), ("b.bin", 10)))
    assert [source.weight for source in Catalog().open([SourceSpec(a), SourceSpec(b)])] == [0.75, 0.25]
    assert [source.weight for source in Catalog().open([SourceSpec(a), SourceSpec(b, 4)])] == [0.2, 0.8]
    with pytest.raises(InputError, match=r"a\.bin is in two sources"):
        Catalog().open([SourceSpec(a), SourceSpec(str(tmp_path))])


def test_another_rank_reads_no_headers(shard, monkeypatch):
    first = Catalog()
    first.scan(SourceSpec(str(shard)))
    monkeypatch.setattr("tokenmill.data.formats.read_shard", None)
    assert len(Catalog(first.scans).open([SourceSpec(str(shard))])[0].stream) == 40_000


def test_a_cut_run_anneals_and_plan_and_inspect_tell_the_truth(tmp_path, shard, command, monkeypatch):
    small = write_megatron(tmp_path / "small", [np.arange(16 * 40) % 60])
    values = toy(tmp_path / "run", f"0.5 {shard} 0.5 {small}", budget={"steps": 99}, batch={"global": 8})
    seen, summed_loss = [], Engine.summed_loss
    monkeypatch.setattr(Engine, "summed_loss", lambda e, micro: seen.append(micro.input_ids) or summed_loss(e, micro))
    run(values | {"checkpoint": {"pause_at_step": 4}})
    folder = run(values)
    assert progress(folder)["step"] == 9
    assert metrics(folder, "lr")[-1] < 1.5e-3

    planned = json.loads(command("plan", folder / "recipe.yaml", "--json")[1])
    assert (planned["steps"], planned["sources"]["small"]) == (
        9,
        {"tokens": 640, "weight": 0.5, "target_share": 1.0, "epochs": 0.9},
    )
    shown = json.loads(command("data", "inspect", folder, "--step", 6, "--json")[1])["sources"]
    rows = sorted((row for rows in shown.values() for row in rows), key=lambda row: row["row"])
    assert [row["tokens"][:16] for row in rows] == seen[5].tolist()
    assert len(shown["small"]) == 4

    values["data"]["train"] = [{"path": str(shard), "weight": 1}, {"path": str(small), "weight": 1, "max_epochs": 2}]
    assert progress(run(values))["step"] == 19
