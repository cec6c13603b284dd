"""Layouts that are refused, and the plan for Viking's against one of its 512 ranks."""

import json
import re
import subprocess
import sys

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
    layout = PipelineLayout(ParallelConfig(1, 4, 2), 16)
    held = [[n for part in layout.parts_of(stage).values() for n in part] for stage in (0, 3)]
    assert held == [[0, 1, 8, 9], [6, 7, 14, 15]]


@given(
    tensor=st.integers(1, 9),
    pipeline=st.integers(2, 9),
    size=st.sampled_from(["null", 1, 2, 3]),
    processes=st.sampled_from([1, 2, 8, 64, 512]),
    engine=st.sampled_from(["auto", "zero2", "fsdp2"]),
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
    assert processes % (parallel.tensor * parallel.pipeline) == 32 % parallel.tensor == 32 % parallel.pipeline == 0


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
        ({"parallel": {"pipeline": 2}, "engine": "zero2"}, "not with zero2.*pipeline=2.* engine=fsdp2"),
        ({"parallel": {"pipeline": 4}}, "the 2 layers.*parallel.pipeline=2"),
        ({"parallel": {"tensor": 4}}, r"num_key_value_heads \(2\).*parallel.tensor=2"),
        ({"parallel": {"tensor": 2}, "optimizer__name": "muon"}, "with Muon.*parallel.tensor=1"),
        ({"parallel": {"tensor": 2}, "model": TINY | HYBRID_STYLE | {"vocab_size": 64}}, "recurrent mixers"),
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
    with pytest.raises(InputError, match=r"works on 1 process: parallel\.tensor=1 parallel\.pipeline=1"):
        run(toy(tmp_path / "run", shard, parallel={"pipeline": 2}))
    assert not (tmp_path / "run").exists()


def test_the_plan_for_viking(command):
    plan = json.loads(command("plan", "viking-7b", "--devices", 512, "--gpu", "MI250X", "--mfu", 0.4, "--json")[1])
    assert (plan["parameters"], plan["steps"], plan["parallel"]["data"]) == (7_550_013_440, 476_837, 128)
    assert plan["pipeline_bubble"] == pytest.approx(3 / (4 * 8 + 3))  # 4 virtual stages, 8 micro-batches
    flops = 2e12 * (6 * (7_550_013_440 - 131_072 * 4096) + 12 * 32 * 4096 * 4096)
    assert plan["days"] == pytest.approx(flops / (512 * 191.5e12 * 0.4) / 86_400, rel=1e-3)


def test_a_long_step_goes_through_the_pipeline_in_rounds(command):
    plan = json.loads(command("plan", "viking-7b", "--devices", 32, "--gpu", "MI250X", "--json")[1])
    assert plan["pipeline_bubble"] == pytest.approx(3 / (4 * 16 + 3))  # 16 of its 128 micro-batches take 4 GiB


@pytest.mark.slow
def test_a_fake_rank_of_viking_has_the_planned_memory():
    command = [sys.executable, ROOT / "scripts/checks/fake_rank.py", "viking-7b", "--devices", "512", "--json"]
    found = json.loads(subprocess.check_output(command))
    assert found["layers"] == [0, 1, 8, 9, 16, 17, 24, 25]
    assert found["engine"] == "fsdp2", "plain replicas would not fit an MI250X's die"
    for part, tolerance in (("parameters", 1e-4), ("tensor_bytes", 0.1)):
        assert found[part]["planned"] == pytest.approx(found[part]["built"], rel=tolerance), part
