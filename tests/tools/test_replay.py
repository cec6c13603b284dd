"""`data inspect RUN --step`, on runs that took their tokenizer from another model."""

import shutil

import numpy as np
import pytest
from support import TINY, checkpoint_at, run, toy

from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.tools.replay import replay
from tokenmill.train.inputs.tokenizer_choice import base_model
from tokenmill.train.recipe_files import recipe_from


@pytest.mark.parametrize("key", ["init_from", "resume_from"])
def test_a_step_is_shown_as_text_after_the_starting_model_is_deleted(tmp_path, shard, tokenizer_folder, key):
    base = run(toy(tmp_path / "base", shard, model=TINY, tokenizer=tokenizer_folder, budget__steps=1))
    folder = run(toy(tmp_path / "run", shard, model=TINY, budget__steps=2, **{key: checkpoint_at(base, 1)}))
    shutil.rmtree(base)
    sample = replay(folder, 2)["sources"]["train.bin"][0]
    assert sample["text"] == load_tokenizer(str(tokenizer_folder)).decode(np.array(sample["tokens"]))


def test_a_checkpoint_of_megatrons_is_not_asked_for_a_tokenizer(tmp_path, shard):
    (tmp_path / "megatron" / "mp_rank_00").mkdir(parents=True)
    (tmp_path / "megatron" / "mp_rank_00" / "model_optim_rng.pt").touch()
    recipe = recipe_from(toy(tmp_path / "run", shard, init_from=tmp_path / "megatron"))
    assert base_model(recipe, checkpoint=None) is None
