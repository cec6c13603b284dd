"""The model against Transformers' own, and as a citizen of Transformers."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GPT2_STYLE,
    HYBRID_STYLE,
    SPEEDRUN_STYLE,
    TINY,
    build_model,
    largest_tensor_during,
    random_ids,
    run,
    toy,
)
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tokenmill.modeling import TokenmillForCausalLM, TokenmillModel, fused_loss
from tokenmill.train.ops import banded_attention

STYLES = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": GPT2_STYLE,
    "bare": {"position_embedding_type": "none", "qk_norm": True, "head_dim": 6, "unpadded_vocab_size": 50},
    "speedrun": SPEEDRUN_STYLE,
    "hybrid": HYBRID_STYLE,
}


@pytest.fixture(params=STYLES)
def model(request):
    return build_model(**STYLES[request.param])


def test_logits_loss_and_gradients_equal_llamas():
    ours = build_model(num_key_value_heads=2)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=64, num_key_value_heads=2))
    llama.load_state_dict(ours.state_dict())
    x = random_ids(2, 20)
    labels = x.masked_fill(x % 3 == 0, -100)
    expected = llama(x, labels=labels)
    expected.loss.backward()
    torch.testing.assert_close(ours(x).logits, expected.logits, atol=1e-4, rtol=1e-4)
    for return_logits in (True, False):
        ours.zero_grad()
        loss = ours(x, labels=labels, return_logits=return_logits).loss
        loss.backward()
        torch.testing.assert_close(loss, expected.loss)
        for name, parameter in llama.named_parameters():
            torch.testing.assert_close(ours.get_parameter(name).grad, parameter.grad, atol=1e-5, rtol=1e-4)


@given(rows=st.integers(1, 700), real=st.integers(2, 40), spread=st.sampled_from([0.1, 30.0]), seed=st.integers(0, 99))
def test_the_fused_loss_is_cross_entropy(rows, real, spread, seed):
    torch.manual_seed(seed)
    hidden = (torch.randn(rows, 8) * spread).requires_grad_()
    weight = torch.randn(1024 if seed % 2 else 40, 8, requires_grad=True)  # 1,024 rows get spare columns
    targets = torch.randint(real, (rows,)).masked_fill(torch.rand(rows) < 0.3, -100)
    expected = torch.nn.functional.cross_entropy(hidden.double() @ weight.double()[:real].T, targets, reduction="sum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_loss, "chunk_tokens", lambda *_: 256)
        loss = fused_loss.fused_cross_entropy(hidden, weight, targets, real)
    torch.testing.assert_close(loss, expected.float(), rtol=1e-5, atol=1e-4)
    for ours, theirs in zip(*(torch.autograd.grad(3 * x, (hidden, weight)) for x in (loss, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * (1 + theirs.abs().max().item()))


def test_the_fused_loss_never_holds_all_logits():
    model, x = build_model(vocab_size=32768), random_ids(16, 128)
    largest = largest_tensor_during(lambda: model(x, labels=x, return_logits=False).loss.backward())
    assert largest in (256 * 32768, 256 * (32768 + 16)), "one chunk, on some CPUs with spare columns"


@given(length=st.integers(1, 200), groups=st.sampled_from([1, 2]))
def test_banded_attention_is_causal_attention(length, groups):
    torch.manual_seed(length)
    q, k, v = (torch.randn(2, length, n, 8).transpose(1, 2).requires_grad_() for n in (2 * groups, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    actual = banded_attention.attend(None, q, k, v, None, scaling=8**-0.5)[0].transpose(1, 2)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, k, v), direction) for out in (actual, expected)))


@pytest.mark.parametrize("how", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_cached_generation_equals_uncached(model, how):
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        outputs.append(model.generate(random_ids(2, 5), use_cache=use_cache, **options, **how))
    assert outputs[0].sequences.equal(outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=1e-4, rtol=1e-4)


def test_generation_feeds_one_token_at_a_time_and_a_cache_continues(model):
    lengths = []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    model.generate(random_ids(1, 5), max_new_tokens=3)
    assert lengths == [5, 1, 1]
    x, cache = random_ids(1, 20), transformers.DynamicCache(config=model.config)
    parts = [model(x[:, :7], cache=cache).logits, model(x[:, 7:], past_key_values=cache).logits]
    torch.testing.assert_close(torch.cat(parts, 1), model(x).logits, atol=1e-4, rtol=1e-4)


def test_padding_changes_nothing(model):
    x = random_ids(2, 12)
    mask = torch.ones_like(x)
    mask[0, :7] = 0
    batched = model.generate(x, attention_mask=mask, max_new_tokens=6, pad_token_id=0)
    assert batched[0, 7:].equal(model.generate(x[:1, 7:], max_new_tokens=6)[0])
    right_padded = model(x, attention_mask=mask.flip(1)).logits
    torch.testing.assert_close(right_padded[0, :5], model(x[:1, :5]).logits[0], atol=1e-4, rtol=1e-4)


def test_positions_that_restart_isolate_documents(model):
    x, positions = random_ids(1, 16), torch.tensor([[*range(9), *range(7)]])
    torch.testing.assert_close(
        model(x, position_ids=positions).logits[:, 9:], model(x[:, 9:]).logits, atol=1e-4, rtol=1e-4
    )


def test_a_padded_id_is_never_generated():
    model = build_model(unpadded_vocab_size=50)
    model.lm_head.weight.data[50:] *= 100
    assert model.generate(random_ids(16, 2), do_sample=True, temperature=50.0, top_k=0, max_new_tokens=30).max() == 49


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_gives_the_same_gradients(model):
    x, calls = random_ids(2, 9), []
    expected = torch.autograd.grad(model.train()(x, labels=x).loss, list(model.parameters()))
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(torch.autograd.grad(model(x, labels=x).loss, list(model.parameters())), expected)
    assert len(calls) == 2


def test_resized_embeddings_survive_a_reload(model, tmp_path):
    before = model(random_ids(1, 5)).logits[..., :50]
    if model.config.value_tables:
        with pytest.raises(ValueError, match="value embeddings"):
            model.resize_token_embeddings(70)
        return
    model.resize_token_embeddings(70, pad_to_multiple_of=16)
    model.save_pretrained(tmp_path)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(random_ids(1, 5)).logits
    torch.testing.assert_close(logits[..., :50], before)
    assert logits.shape[-1] == 80
    assert logits[..., :70].min() > -100 > logits[..., 70:].max()


def test_hidden_states_and_attentions_on_request():
    output = build_model(attn_implementation="eager")(
        random_ids(1, 5), output_hidden_states=True, output_attentions=True
    )
    assert (len(output.hidden_states), output.attentions[1].shape) == (3, (1, 4, 5, 5))
    torch.testing.assert_close(output.logits, build_model()(random_ids(1, 5), return_dict=False)[0])


def test_only_learned_positions_refuse_longer_input():
    assert build_model(max_position_embeddings=8)(random_ids(1, 9)).logits.isfinite().all()
    with pytest.raises(ValueError, match="learned positions for 8 tokens"):
        build_model(**GPT2_STYLE, max_position_embeddings=8)(random_ids(1, 9))


def test_both_ways_to_initialize_follow_the_description():
    model = build_model(
        hidden_size=128, intermediate_size=128, depth_scaled_init=True, **GPT2_STYLE, initializer_range=0.02
    )
    for name, parameter in model.named_parameters():
        for value in (parameter, model.initial_value(name, parameter.shape, seed=3)):
            if value.ndim == 1:
                assert (value == (0 if name.endswith("bias") else 1)).all(), name
            else:
                expected = 0.02 / math.sqrt(2 * 2) if "o_proj" in name or "down_proj" in name else 0.02
                assert value.std().item() == pytest.approx(expected, rel=0.05), name


def test_rotary_angles_stay_exact_in_half_precision():
    model, positions = build_model(head_dim=64).to(torch.bfloat16), torch.arange(8192)[None]
    exact = positions[0, :, None].double() / 10000 ** (torch.arange(0, 64, 2).double() / 64)
    with torch.autocast("cpu", torch.bfloat16):
        cos, sin = model.model.rotary(positions)
    assert max((cos[0, :, 0] - exact.cos()).abs().max(), (sin[0, :, 0] - exact.sin()).abs().max()) < 1e-2


def test_a_reload_keeps_weights_and_logits(model, tmp_path):
    model.save_pretrained(tmp_path / "random")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "random")(random_ids(1, 64)).logits.equal(
        model(random_ids(1, 64)).logits
    )
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    model.save_pretrained(tmp_path / "halves")
    for loader in (TokenmillForCausalLM, AutoModelForCausalLM, AutoModel, TokenmillModel):
        assert all((parameter == 0.5).all() for parameter in loader.from_pretrained(tmp_path / "halves").parameters())


@pytest.fixture(scope="module")
def final(tmp_path_factory, packed):
    rope = {"rope_theta": 500, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
    return run(toy(tmp_path_factory.mktemp("model") / "run", packed, model=TINY | rope)) / "final"


ALONE = """
import sys
for name in ("tokenmill", "accelerate", "datasets", "deepspeed"):
    sys.modules[name] = None
import json, safetensors.torch, torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
first, second = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(first, trust_remote_code=True)
stored = safetensors.torch.load_file(first + "/model.safetensors")
assert all(model.get_parameter(name).equal(tensor) for name, tensor in stored.items())
model.save_pretrained(second)
model = AutoModelForCausalLM.from_pretrained(second, trust_remote_code=True)
assert type(AutoModel.from_pretrained(second, trust_remote_code=True)).__name__ == "TokenmillModel"
prompt = AutoTokenizer.from_pretrained(first, trust_remote_code=True)("def main(", return_tensors="pt")
print(json.dumps(model.generate(**prompt, max_new_tokens=8)[0].tolist()))
"""


def test_final_stands_alone(final, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    moved = shutil.copytree(final, tmp_path / "moved")
    output = subprocess.check_output([sys.executable, "-c", ALONE, moved, tmp_path / "again"], cwd=tmp_path)
    prompt = AutoTokenizer.from_pretrained(final)("def main(", return_tensors="pt")
    assert (
        json.loads(output)
        == AutoModelForCausalLM.from_pretrained(final).generate(**prompt, max_new_tokens=8)[0].tolist()
    )


def test_pipeline(final):
    text = transformers.pipeline("text-generation", str(final))("def main(", max_new_tokens=5, min_new_tokens=5)
    assert text[0]["generated_text"].startswith("def main(")
    assert len(text[0]["generated_text"]) > len("def main(")


@pytest.mark.filterwarnings("ignore")
def test_the_stock_trainer_fine_tunes_it_as_it_does_llama(tmp_path):
    ours = build_model().train()
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=64))
    llama.load_state_dict(ours.state_dict())
    rows = [{"input_ids": row, "labels": row.masked_fill(row % 3 == 0, -100)} for row in random_ids(16, 12)]
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
    }
    losses = []
    for model in (ours, llama):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0][1] < losses[0][0]


@pytest.mark.slow
def test_lm_eval_scores_final(final, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": "def main(self):", "target": " return None"}) + "\n")
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "target",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = ["--model", "hf", "--model_args", f"pretrained={final},trust_remote_code=True", "--device", "cpu"]
    arguments += ["--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "lm_eval", *arguments], check=True)
    score = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]["local"][
        "perplexity,none"
    ]

    tokenizer, model = AutoTokenizer.from_pretrained(final), AutoModelForCausalLM.from_pretrained(final)
    context, whole = (tokenizer(text).input_ids for text in ("def main(self):", "def main(self): return None"))
    log_p = model(torch.tensor([whole])).logits[0].log_softmax(-1)
    assert math.log(score) == pytest.approx(
        -sum(log_p[i - 1, whole[i]].item() for i in range(len(context), len(whole)))
    )
