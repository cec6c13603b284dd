"""Imported recipes against megatron-core's own scheduler, batch ramp, split and padding."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import write_megatron

from tokenmill.data.formats import scan
from tokenmill.data.order import KnownSource, Order
from tokenmill.data.planner import plan_order
from tokenmill.data.split import split
from tokenmill.data.stream import TokenStream
from tokenmill.tools.megatron.importer import import_flags
from tokenmill.train.inputs.stage_data import demand_of
from tokenmill.train.optim.schedule import Schedule, ScheduleState
from tokenmill.train.recipe_files import load_recipe

pytestmark = [pytest.mark.xdist_group("megatron"), pytest.mark.filterwarnings("ignore")]  # it misses its GPU libraries

BASE = "--num-layers 2 --hidden-size 64 --num-attention-heads 8 --seq-length 16 --data-path a --vocab-size 99"


def core(module):
    return pytest.importorskip(f"megatron.core.{module}", reason=f"megatron.core.{module} is not installed")


def imported(flags):
    return import_flags(f"{BASE} --lr 3e-4 --global-batch-size 12 {flags}".split()).recipe


def our_steps(recipe):
    """Each step's rows and rate."""
    demand = replace(demand_of(recipe.all_stages[0]), weights={"a": 1.0}, max_epochs={"a": float("inf")})
    order = Order(0, "full", recipe.data.seq_len)
    order = plan_order(order, 0, {"a": KnownSource("a", "a", 10**6, "")}, [demand], {})
    schedule = Schedule(recipe, order, ScheduleState())
    for step in range(1, order.steps + 1):
        yield order.segment_of(step).batch_size, schedule.lr(step)
        schedule.advance(step, order.steps)


def their_scheduler(peak, floor, warmup, decay, style, cooldown=None):
    group = {}
    scheduler = core("optimizer_param_scheduler").OptimizerParamScheduler(
        *(SimpleNamespace(param_groups=[group]), 0.0, peak, floor, warmup, decay, style, 0.0, 0.0, 1, "constant"),
        wsd_decay_steps=cooldown,
        lr_wsd_decay_style="linear",
    )
    return scheduler, group


@given(
    style=st.sampled_from(["cosine", "linear", "constant", "WSD"]),
    unit=st.sampled_from([("iters", 12), ("samples", 1)]),
    floor=st.sampled_from([0, 7e-5]),
    ramp=st.none() | st.tuples(st.sampled_from([2, 4, 8]), st.sampled_from([1, 2]), st.integers(1, 200)),
    data=st.data(),
)
def test_batch_and_rate_by_step(style, unit, floor, ramp, data):
    name, size = unit
    length, decay = (data.draw(st.integers(240 // size, 1200 // size)) for _ in range(2))
    warmup, cooldown = data.draw(st.integers(0, decay // 2)), data.draw(st.integers(1, decay // 2))
    flags = f"--train-{name} {length} --lr-decay-style {style} --min-lr {floor} --lr-wsd-decay-style linear"
    flags += f" --lr-wsd-decay-{name} {cooldown} --lr-decay-{name} {decay}"
    flags += data.draw(st.sampled_from([f" --lr-warmup-{name} {warmup}", f" --lr-warmup-fraction {warmup / decay}"]))
    flags += " --rampup-batch-size {} {} {}".format(*ramp) if ramp else ""
    scheduler, group = their_scheduler(3e-4, floor, warmup * size, decay * size, style, cooldown * size)
    calculators = core("num_microbatches_calculator")
    calculator = calculators._build_num_microbatches_calculator(0, ramp and list(ramp), 12, 1, 1, False)
    steps = list(our_steps(imported(flags)))
    for rows, rate in steps:
        calculator.update(scheduler.num_steps, True)
        assert (rows, rate) == (calculator.get_current_global_batch_size(), pytest.approx(group["lr"], abs=1e-13))
        scheduler.step(rows)
    assert len(steps) == length if name == "iters" else 0 <= length - scheduler.num_steps < 12


def test_the_rate_of_retro_at_every_step():
    scheduler, group = their_scheduler(6e-4, 6e-5, 20_000, 2_000_000, "cosine")
    for rows, rate in our_steps(load_recipe("retro")):
        assert abs(rate - group["lr"]) < 1e-13
        scheduler.step(rows)
    assert scheduler.num_steps == 2_037_248


@given(
    count=st.integers(2, 400), shares=st.lists(st.integers(0, 99), min_size=1, max_size=2), first=st.integers(1, 999)
)
def test_the_split(tmp_path_factory, count, shares, first):
    text = ",".join(map(str, [first, *shares]))
    prefix = write_megatron(tmp_path_factory.mktemp("split") / "a", [[n] * (1 + n % 5) for n in range(count)])
    config = core("datasets.blended_megatron_dataset_config")
    matrix = config.convert_split_vector_to_split_matrix(config.parse_and_normalize_split(text))
    dataset = SimpleNamespace(
        build_low_level_dataset=lambda path, _: core("datasets.indexed_dataset").IndexedDataset(path),
        numel_low_level_dataset=core("datasets.gpt_dataset").GPTDataset.numel_low_level_dataset,
    )
    # Their builder reads the index and cuts it. This keeps the documents that it would hand to each dataset.
    builder = SimpleNamespace(cls=dataset, config=None, is_built_on_rank=lambda: True)
    builder.build_generic_dataset = lambda *arguments: arguments[5].tolist()
    build = core("datasets.blended_megatron_dataset_builder").BlendedMegatronDatasetBuilder
    theirs = build._build_megatron_dataset_splits(builder, str(prefix), matrix, [1, 1, 1])
    assume([] not in theirs[:2])  # there Megatron fails, and ours cuts within a document

    shares = imported(f"--train-iters 1 --split {text}").data.shares
    parts = split(TokenStream(scan(str(prefix))), shares, None, "a")
    assert [np.unique(part.read(0, len(part))).tolist() for part in parts] == [part or [] for part in theirs]


@given(size=st.integers(1, 300_000), divisor=st.sampled_from([1, 64, 100, 128]), tensor=st.sampled_from([1, 2, 8]))
def test_the_padding_of_the_vocabulary(size, divisor, tensor):
    pad = core("tokenizers.utils.build_tokenizer").vocab_size_with_padding  # in the package from 0.17, for Python 3.12
    flags = f"--vocab-size {size} --make-vocab-size-divisible-by {divisor} --tensor-model-parallel-size {tensor}"
    theirs = pad(size, SimpleNamespace(make_vocab_size_divisible_by=divisor, tensor_model_parallel_size=tensor, rank=1))
    assert imported(f"--train-iters 1 {flags}").model["vocab_size"] == theirs
