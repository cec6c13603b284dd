"""`init_from` on checkpoints that megatron-core writes, against its own logits."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import LOOPBACK, checkpoint_at, free_port, run, toy
from transformers import AutoModelForCausalLM

from tokenmill import InputError
from tokenmill.release.megatron.model import MegatronModel

pytestmark = pytest.mark.xdist_group("megatron")

LLAMA = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
LLAMA |= {"num_query_groups": 2, "group_query_attention": True, "normalization": "RMSNorm", "norm_epsilon": 1e-5}
LLAMA |= {"swiglu": True, "add_bias_linear": False, "qk_layernorm": True, "rotary_interleaved": False}
LLAMA |= {"tensor_model_parallel_size": 2, "padded_vocab_size": 64, "max_position_embeddings": 16}
LLAMA |= {"position_embedding_type": "rope", "rotary_base": 500, "rotary_percent": 0.5}
LLAMA |= {"untie_embeddings_and_output_weights": True}
GPT = LLAMA | {"num_query_groups": 4, "normalization": "LayerNorm", "swiglu": False, "add_bias_linear": True}
GPT |= {"qk_layernorm": False, "position_embedding_type": "learned_absolute"}
GPT |= {"untie_embeddings_and_output_weights": False}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By two tensor-parallel ranks."""
    pytest.importorskip("megatron")
    root = tmp_path_factory.mktemp("megatron")
    command = [sys.executable, Path(__file__).with_name("megatron_writer.py"), root]
    command.append(json.dumps({"llama": LLAMA, "gpt": GPT}))
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment = os.environ | LOOPBACK | group | {"TORCHDYNAMO_DISABLE": "1"}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root


def assert_has_logits_of(source, origin, tmp_path, shard, model=None):
    values = toy(tmp_path / "run", shard, model=model or {}, init_from=origin, budget__steps=1, optimizer__lr=0)
    expected = load_file(source / "logits.safetensors")
    ours = AutoModelForCausalLM.from_pretrained(checkpoint_at(run(values), 1))
    torch.testing.assert_close(ours(expected["ids"]).logits, expected["logits"], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("form", ["distributed", "legacy"])
@pytest.mark.parametrize("model", ["llama", "gpt"])
def test_the_logits_are_megatrons(written, tmp_path, shard, model, form):
    assert_has_logits_of(written / model, written / model / form, tmp_path, shard)


def test_without_its_arguments_the_recipe_describes_the_model(written, tmp_path, shard):
    bare = shutil.copytree(written / "llama/distributed/iter_0000007", tmp_path / "bare")
    torch.save({}, bare / "common.pt")
    fields = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    fields |= {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 500, "partial_rotary_factor": 0.5}
    with pytest.raises(InputError, match=r"also has decoder\.layers\.0\.self_attention\.k_layernorm"):
        run(toy(tmp_path / "wrong", shard, model=fields, init_from=bare))
    assert_has_logits_of(written / "llama", bare, tmp_path, shard, fields | {"qk_norm": True})


def test_a_pipeline_of_the_older_model(written, tmp_path, shard):
    """megatron-core no longer has that model, so its tensors are renamed and dealt out here."""
    from tokenmill.release.megatron.pickles import read_torch_file

    older = {"linear_qkv": "query_key_value", "linear_proj": "dense", "linear_fc1": "dense_h_to_4h"}
    older |= {
        "linear_fc2": "dense_4h_to_h",
        "input_layernorm": "input_norm",
        "pre_mlp_layernorm": "post_attention_norm",
    }
    older |= {"final_layernorm": "final_norm", "decoder": "encoder"}
    for rank in range(2):
        state = read_torch_file(written / f"gpt/legacy/iter_0000007/mp_rank_0{rank}/model_optim_rng.pt")
        renamed = {".".join(older.get(word, word) for word in name.split(".")): t for name, t in state["model"].items()}
        for stage, pattern in enumerate((r"embedding|layers\.0", r"layers\.1|final")):
            own = {name.replace("layers.1", "layers.0"): t for name, t in renamed.items() if re.search(pattern, name)}
            model = {"language_model": own}
            if stage:
                model["word_embeddings_for_head"] = {"weight": renamed["embedding.word_embeddings.weight"]}
            folder = tmp_path / "older" / f"mp_rank_0{rank}_00{stage}"
            folder.mkdir(parents=True)
            torch.save({"model": model, "args": GPT}, folder / "model_optim_rng.pt")
    assert_has_logits_of(written / "gpt", tmp_path / "older", tmp_path, shard)


def test_another_model_and_a_missing_rank_are_refused(written, tmp_path, shard):
    with pytest.raises(InputError, match=r"model\.hidden_size is 64, but the weights .* have 32"):
        run(toy(tmp_path / "run", shard, model={"hidden_size": 64}, init_from=written / "llama/legacy"))
    partial = shutil.copytree(written / "llama/legacy", tmp_path / "partial")
    shutil.rmtree(partial / "iter_0000007/mp_rank_01")
    with pytest.raises(InputError, match="of some rank"):
        run(toy(tmp_path / "run", shard, model={}, init_from=partial))


def test_no_code_of_a_checkpoint_runs(written, tmp_path, shard):
    class Planted:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "ran"))

    copy = shutil.copytree(written / "llama/distributed/iter_0000007", tmp_path / "copy")
    torch.save({"args": LLAMA, "planted": Planted()}, copy / "common.pt")
    metadata = pickle.loads((copy / ".metadata").read_bytes())
    metadata.planner_data = Planted()
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_has_logits_of(written / "llama", copy, tmp_path, shard)
    assert not (tmp_path / "ran").exists()


def one_rank(folder, arguments, tensors=None):
    (folder / "mp_rank_00").mkdir(parents=True)
    model = {"embedding.word_embeddings.weight": torch.ones(2, 2)} | (tensors or {})
    torch.save({"model": model, "args": arguments}, folder / "mp_rank_00" / "model_optim_rng.pt")
    return MegatronModel(folder)


@pytest.mark.parametrize("name", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_zero_centred_gains_get_their_one_back(tmp_path, name):
    model = one_rank(tmp_path, {name: True}, {"decoder.final_layernorm.weight": torch.zeros(2)})
    read = model.reader(None, ["model.embed_tokens.weight", "model.norm.weight"])
    assert read("model.norm.weight").tolist() == [1, 1]


@pytest.mark.parametrize("change", [{"softmax_type": "off-by-one"}, {"softmax_scale": 1.0}, {"hidden_size": None}])
def test_arguments_that_are_not_read_are_refused(tmp_path, change):
    with pytest.raises(InputError, match=next(iter(change))):
        one_rank(tmp_path, GPT | {"tensor_model_parallel_size": 1} | change).fields()


def test_a_pickle_of_something_else_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps([1]))
    with pytest.raises(InputError, match="not laid out"):
        MegatronModel(tmp_path)
