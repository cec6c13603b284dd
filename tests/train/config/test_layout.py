"""Layouts that are refused, and the plan for Viking's against one of its 512 ranks."""

import json
import re
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import HYBRID_STYLE, ROOT, TINY, recipe_file, run, toy

from tokenmill import InputError
from tokenmill.train.config.layout import check_layout, own_limits
from tokenmill.train.config.pipeline import PipelineLayout
from tokenmill.train.config.recipe import ParallelConfig
from tokenmill.train.recipe_files import load_recipe, recipe_from


def test_layers_are_dealt_out_as_in_megatron():
    layout = PipelineLayout.even(ParallelConfig(1, 4, 2), [1] * 16 + [0])
    assert [layout.layers_of(stage) for stage in (0, 3)] == [[0, 1, 8, 9], [6, 7, 14, 15, 16]]
    assert layout.bubble(8) == pytest.approx(3 / (2 * 8 + 3)), "as in Megatron's formula"


@given(stages=st.integers(2, 4), parts=st.integers(1, 4), costs=st.lists(st.floats(0.5, 6), min_size=17, max_size=30))
def test_balancing_keeps_every_layer_and_never_slows(stages, parts, costs):
    even = PipelineLayout.even(ParallelConfig(1, stages, (len(costs) - 1) // (stages * parts)), costs)
    balanced = even.balanced(lambda part: True)
    assert [layer for part in balanced.parts for layer in part] == list(range(len(costs)))
    assert all(balanced.parts)
    assert balanced.bubble(4 * stages) <= even.bubble(4 * stages)


@pytest.mark.parametrize(("stages", "parts", "micro_batches"), [(4, 4, 8), (2, 2, 6), (3, 2, 4)])
def test_the_schedule_is_torchs_and_gathers_each_part_once(stages, parts, micro_batches):
    from torch.distributed.pipelining import ScheduleInterleaved1F1B

    from tokenmill.train import compat

    own = [
        MagicMock(stage_index=index, num_stages=stages * parts, group_size=stages, group_rank=0)
        for index in range(0, stages * parts, stages)
    ]
    schedule = ScheduleInterleaved1F1B(own, micro_batches, loss_fn=print)
    compat.keep_weights_gathered(schedule)
    layout = PipelineLayout.even(ParallelConfig(1, stages, 1), [1] * (stages * parts + 1))
    for stage, actions in schedule.pipeline_order_with_comms.items():
        by_kind = [(action.computation_type.name, action.stage_index, action.microbatch_index) for action in actions]
        passes = [(kind == "FORWARD", *rest) for kind, *rest in by_kind if kind in ("FORWARD", "FULL_BACKWARD")]
        assert passes == layout.passes(stage, micro_batches)
        for part in layout.parts_of(stage):
            kinds = [kind for kind, index, _ in by_kind if index == part and kind in ("FORWARD", "RESHARD")]
            assert kinds == ["FORWARD"] * micro_batches + ["RESHARD"]


@given(
    tensor=st.integers(1, 9),
    pipeline=st.integers(2, 9),
    size=st.sampled_from(["null", 1, 2, 3]),
    processes=st.sampled_from([1, 2, 8, 64, 512]),
    engine=st.sampled_from(["auto", "ddp", "fsdp2"]),
)
def test_the_layout_that_a_refusal_offers_works(tensor, pipeline, size, processes, engine):
    def check(overrides):
        recipe = load_recipe("viking-7b", overrides)
        check_layout(recipe, own_limits(recipe), processes)
        return recipe.parallel

    asked = [
        f"parallel={{tensor: {tensor}, pipeline: {pipeline}, layers_per_virtual_stage: {size}}}",
        f"engine={engine}",
    ]
    try:
        parallel = check(asked)
    except InputError as error:
        parallel = check(asked + re.search(r"works on \d+ process(?:es)?: (.*)", str(error))[1].split())
    assert processes % (parallel.tensor * parallel.pipeline) == 32 % parallel.tensor == 0


def test_the_batch_that_a_refusal_offers_suits_every_stage():
    def check(rows):
        stages = [{"budget": {"steps": 1}, "batch": {"global": rows, "micro": micro}} for micro in (2, 3)]
        recipe = recipe_from(toy("run", "data.bin", budget={}, batch={}, stages=stages, parallel__pipeline=2))
        check_layout(recipe, own_limits(recipe), 8)

    with pytest.raises(InputError, match="a multiple of 48"):
        check(6)
    check(48)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parallel": {"pipeline": 2}, "engine": "zero2"}, "not with zero2. Set engine=fsdp2"),
        ({"parallel": {"pipeline": 4}}, "the 2 layers.*parallel.pipeline=2"),
        ({"parallel": {"context": 4, "tensor": 2}}, "does not divide the processes"),
        ({"parallel": {"context": 4}, "data__seq_len": 18}, "data.seq_len.*parallel.context=2"),
        ({"parallel": {"shard": 3}}, r"shard \(3\).*parallel.shard=4"),
        ({"parallel": {"shard": 2}, "engine": "ddp"}, "needs the engine fsdp2.*engine=fsdp2"),
        ({"parallel": {"expert": 2}}, "num_experts.*parallel.expert=1"),
        ({"parallel": {"expert": 4}, "model__num_experts": 6}, r"num_experts \(6\).*parallel.expert=2"),
        ({"parallel": {"tensor": 4}}, r"num_key_value_heads \(2\).*parallel.tensor=2"),
        ({"parallel": {"context": 4}, "model": TINY | HYBRID_STYLE | {"vocab_size": 64}}, "linear_num_heads"),
        ({"parallel": {"pipeline": 2}, "model__unet_shortcuts": True}, "unet_shortcuts"),
        ({"parallel": {"pipeline": 2}, "batch__micro": 4}, "1 micro-batches"),
        ({"parallel": {"pipeline": 2}, "freeze": ["embed_tokens", "layers.0"]}, "nothing to train.*layer 0"),
    ],
)
def test_plan_refuses_with_the_nearest_layout(shard, tmp_path, command, changes, words):
    status, _, error = command("plan", recipe_file(toy(tmp_path / "run", shard, **changes)), "--devices", 4)
    assert status == 2
    assert re.search(words, " ".join(error.split()))


def test_too_few_processes_are_refused_before_step_1(shard, tmp_path):
    with pytest.raises(InputError, match=r"works on 1 process: parallel\.pipeline=1"):
        run(toy(tmp_path / "run", shard, parallel={"pipeline": 2}))
    assert not (tmp_path / "run").exists()


def test_the_plan_for_viking(command):
    plan = json.loads(command("plan", "viking-7b", "--devices", 512, "--gpu", "MI250X", "--mfu", 0.4, "--json")[1])
    assert (plan["parameters"], plan["steps"], plan["parallel"]["data"]) == (7_550_013_440, 476_837, 128)
    even = PipelineLayout.even(ParallelConfig(1, 4, 2), [1] * 32 + [2.3])
    assert 3 / (4 * 8 + 3) < plan["pipeline_bubble"] < even.bubble(8) - 0.05
    assert plan["disk_bytes"] == pytest.approx((476 + 4 + 1 / 3) * 12 * 7_550_013_440, rel=1e-6)
    flops = 2e12 * (6 * (7_550_013_440 - 131_072 * 4096) + 12 * 32 * 4096 * 4096)
    assert plan["days"] == pytest.approx(flops / (512 * 191.5e12 * 0.4) / 86_400, rel=1e-3)


def test_a_long_step_goes_through_the_pipeline_in_rounds():
    layout = PipelineLayout.even(ParallelConfig(1, 4, 2), [1] * 33)
    assert layout.round_size(128, hidden_bytes=2 * 4096 * 4096) == 16, "which take 4 GiB"


@pytest.mark.parametrize(
    ("recipe", "devices", "overrides", "expected"),
    [
        ("viking-7b", 512, ["parallel=null", "engine=ddp"], "shard=|pipeline="),
        ("viking-7b", 64, ["parallel=null", "data.seq_len=131072", "batch.global=8"], "context="),
        ("moe-1b-7b", 8, ["engine=ddp"], "engine=fsdp2|expert="),
    ],
)
def test_the_proposed_layout_fits_and_cannot_be_bettered(command, recipe, devices, overrides, expected):
    def planned(*more):
        return command("plan", recipe, *overrides, *more, "--devices", devices, "--gpu", "H100", "--json")

    status, output, errors = planned()
    advice = errors.partition("by estimate:")[2].split() if status else json.loads(output)["proposal"]["overrides"]
    assert re.search(expected, " ".join(advice))
    plan = json.loads(planned(*advice)[1])
    assert plan["memory_bytes"] < 0.9 * 79 * 2**30
    assert plan["proposal"]["overrides"] == []


@pytest.mark.slow
def test_a_fake_rank_of_viking_has_the_planned_memory():
    command = [sys.executable, ROOT / "scripts/checks/fake_rank.py", "viking-7b", "--devices", "512", "--json"]
    found = json.loads(subprocess.check_output(command))
    assert found["layers"][:2] == [0, 1]
    assert found["engine"] == "fsdp2", "plain replicas would not fit an MI250X's die"
    for part, tolerance in (("parameters", 1e-4), ("tensor_bytes", 0.1)):
        assert found[part]["planned"] == pytest.approx(found[part]["built"], rel=tolerance), part
