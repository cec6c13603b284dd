"""Exports and quantized models, read back by Transformers' own classes, the Hub's client and llama.cpp."""

import base64
import gc
import json
import shutil
import threading
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support import GPT2_STYLE, SPEEDRUN_STYLE, TINY, build_model, contents, random_ids, recipe_file, tensors, toy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.modeling import stock
from tokenmill.release.card import Training, write_card
from tokenmill.release.logit_check import LogitCheck
from tokenmill.release.rounding import round_matrix

AWKWARD_TEXT = "In 2024,   12345.67 items\n\n\tcost   €5 🙂🙂 it's naïve  \n"
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}}
KINDS = {
    "llama": ROPE | {"num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-3},
    "qwen3": ROPE | {"num_key_value_heads": 2, "head_dim": 16, "qk_norm": True, "tie_word_embeddings": True},
    "gpt2": GPT2_STYLE | {"max_position_embeddings": 128},
    "qwen2": ROPE | {"num_key_value_heads": 2, "attention_bias": True, "attention_output_bias": False},
    "mistral": ROPE | {"sliding_window": 64},
}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
ROPES = {
    "linear": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
    "yarn": {"rope_type": "yarn"} | SCALED,
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED,
}


@pytest.fixture
def saved(tmp_path, tokenizer_folder):
    """Random weights, gains and biases, with a padded vocabulary."""

    def save(**fields):
        model = build_model(vocab_size=512, unpadded_vocab_size=500, bos_token_id=0, eos_token_id=0, **fields)
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
        model.save_pretrained(tmp_path / "source")
        load_tokenizer(tokenizer_folder).save(tmp_path / "source")
        return model

    return save


def exported(command, source, to, output, *options):
    status, _, errors = command("export", source, "--to", to, "--output", output, *options)
    assert status == 0, errors
    return output


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_export_is_the_same_function_without_padding_and_comes_back(kind, saved, command, tmp_path):
    model, ids = saved(**KINDS[kind]), random_ids(2, 128)
    folder = exported(command, tmp_path / "source", "stock", tmp_path / "stock")
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert theirs.config.model_type == kind
    assert not list(folder.glob("modeling*.py"))
    assert "auto_map" not in theirs.config
    torch.testing.assert_close(theirs(ids).logits, model(ids).logits[..., :500], atol=1e-4, rtol=1e-4)
    assert (
        AutoTokenizer.from_pretrained(folder)(AWKWARD_TEXT).input_ids
        == load_tokenizer(tmp_path / "source").backend.encode(AWKWARD_TEXT).ids
    )
    back = AutoModelForCausalLM.from_pretrained(exported(command, folder, "hub", tmp_path / "hub"))
    assert back.config.model_type == kind, "a stock model stays one"
    assert back(ids).logits.equal(theirs(ids).logits)


@pytest.mark.parametrize("to", ["stock", "gguf"])
def test_an_export_that_changes_the_function_fails_and_leaves_nothing(to, trained, command, tmp_path, monkeypatch):
    pytest.importorskip("gguf")
    if to == "stock":
        rope = {"rope_type": "default", "rope_theta": 10_000.0}
        save = transformers.LlamaConfig.save_pretrained
        monkeypatch.setattr(
            transformers.LlamaConfig, "save_pretrained", lambda c, f: setattr(c, "rope_parameters", rope) or save(c, f)
        )
    else:
        monkeypatch.setattr("tokenmill.release.gguf_file._with_neighbouring_pairs", lambda weight, _: weight)
    status, _, errors = command("export", trained, "--to", to, "--output", tmp_path / "out" / "model")
    assert status == 1
    assert "logits differ" in errors
    assert not list((tmp_path / "out").iterdir())


def test_the_check_lets_go_of_the_source_at_once():
    """Or an export would hold the model twice."""
    source = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=64))
    weights = [weakref.ref(parameter) for parameter in source.parameters()]
    gc.disable()
    try:
        LogitCheck(source, 64)
        assert [weight() for weight in weights] == [None] * len(weights)
    finally:
        gc.enable()


def test_what_cannot_be_exact_is_refused_by_export_and_foreseen_by_plan(saved, command, tmp_path, packed):
    pytest.importorskip("gguf")
    saved(**SPEEDRUN_STYLE)
    for to in ("stock", "gguf"):
        status, _, errors = command("export", tmp_path / "source", "--to", to, "--output", tmp_path / "out")
        assert status == 2
        assert all(name in errors for name in ("key_shift=true", "unet_shortcuts", "partial_rotary_factor=0.5"))
    exported(command, tmp_path / "source", "hub", tmp_path / "out")
    before = contents(tmp_path / "out")
    assert command("export", tmp_path / "source", "--to", "hub", "--output", tmp_path / "out")[0] == 2
    assert contents(tmp_path / "out") == before

    recipe = recipe_file(toy(tmp_path / "run", packed, model={"hidden_size": 32, "hidden_act": "gelu"}))
    obstacles = json.loads(command("plan", recipe, "--json")[1])["export_obstacles"]
    assert obstacles == {"hub": [], "stock": [], "gguf": ["hidden_act=gelu"]}
    assert "no, for unet_shortcuts=true" in command("plan", recipe, "model.unet_shortcuts=true")[1]


def test_the_card_has_valid_metadata_the_mix_the_compute_and_the_scores(own_run, command, tmp_path):
    shutil.rmtree(own_run / "evaluations", ignore_errors=True)  # what other tests left in the run that it copies
    assert command("eval", own_run, "--tasks", "passkey", "--limit", 1)[0] == 0
    (tmp_path / "a.txt").write_text("import sys")
    assert command("eval", own_run, "--text", tmp_path / "a.txt", "--output", tmp_path / "s.json")[0] == 0
    card = ModelCard.load(exported(command, own_run, "hub", tmp_path / "hub", "--license", "mit") / "README.md")
    expected = json.loads((tmp_path / "s.json").read_text())["results"]["perplexity"]
    on_card = [(result.dataset_name, result.metric_type, result.metric_value) for result in card.data.eval_results]
    assert on_card == [("perplexity on a.txt", *metric) for metric in expected.items()]
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
    assert all(
        part in card.text for part in ("| code | 30,720 | 100.0% |", "FLOPs", "| passkey | acc | 0.0000 (first 1) |")
    )


def test_weights_that_are_not_finite_are_named(saved, command, tmp_path):
    model = saved()
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path / "source")
    status, _, errors = command("export", tmp_path / "source", "--to", "hub", "--output", tmp_path / "out")
    assert (status, "model.norm.weight is not finite" in errors) == (2, True), errors


def test_another_trainers_training_json_is_passed_over(tmp_path):
    (tmp_path / "training.json").write_text('{"version": 1, "epochs": 3}')
    assert Training.of(tmp_path, "theirs") == Training("theirs")


class Hub(BaseHTTPRequestHandler):
    """As much of the Hub's protocol as an upload of small files takes."""

    def do_GET(self):
        if "/tree/" in self.path:
            names = ("model.safetensors", "model.safetensors.index.json", "training.json", "notes.md")
            return self.answer([{"type": "file", "path": name, "size": 1, "oid": "a"} for name in names])
        self.answer({"id": "someone/tiny", "name": "someone", "auth": {"accessToken": {"role": "write"}}})

    def do_POST(self):
        body, base = self.rfile.read(int(self.headers["Content-Length"])), f"http://127.0.0.1:{self.server.server_port}"
        if self.path == "/api/repos/create":
            self.server.created = json.loads(body)
            self.answer({"url": f"{base}/someone/tiny"})
        elif "/preupload/" in self.path:
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            self.answer({"files": files})
        elif "/commit/" in self.path:
            lines = [json.loads(line) for line in body.splitlines()]
            files = [line["value"] for line in lines if line["key"] == "file"]
            self.server.deleted = [line["value"]["path"] for line in lines if line["key"] == "deletedFile"]
            self.server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"{base}/someone/tiny/commit/abc", "commitOid": "abc"})
        else:
            self.answer({"errors": [], "warnings": []})

    def answer(self, content):
        self.send_response(200 if "validate" in self.path or self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def test_push_uploads_the_export_and_a_bad_login_costs_nothing(trained, command, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "wrong")
        status, _, errors = command(
            "export", trained, "--to", "hub", "--output", tmp_path / "hub", "--push", "someone/tiny"
        )
        assert status == 2
        assert "hf auth login" in errors
        assert not (tmp_path / "hub").exists()
        monkeypatch.setenv("HF_TOKEN", "right")
        folder = exported(command, trained, "hub", tmp_path / "hub", "--push", "someone/tiny")
        hub.shutdown()
    assert hub.files == {path.name: content for path, content in contents(folder).items()}
    assert {
        "model.safetensors",
        "modeling_tokenmill.py",
        "generation_config.json",
        "tokenizer.json",
    } <= hub.files.keys()
    assert hub.deleted == ["model.safetensors.index.json"]
    assert hub.created.get("private") or hub.created.get("visibility") == "private"


def test_gptq_stays_on_its_grid_and_beats_rounding():
    torch.manual_seed(0)
    weight, x = torch.randn(24, 160), torch.randn(500, 20) @ torch.randn(20, 160) + 0.3 * torch.randn(500, 160)
    errors = []
    for covariance in (None, x.T @ x):
        rounded, grid = round_matrix(weight, covariance, 4, 32, False, torch.bfloat16)
        integers = rounded.view(24, 5, 32) / grid.scale + grid.zero
        assert (integers - integers.round()).abs().max() < 1e-4
        assert -8.1 < integers.min() < integers.max() < 7.1
        errors.append((x @ (rounded - weight).T).norm())
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(
    ("bits", "form", "size", "cost"), [(8, "hub", 0.36, 0.005), (4, "hub", 0.29, 0.05), (4, "stock", 0.29, 0.05)]
)
def test_a_quantized_model_is_small_loads_and_costs_what_is_reported(
    trained, text_file, command, tmp_path, bits, form, size, cost
):
    pytest.importorskip("compressed_tensors")
    source, folder = exported(command, trained, form, tmp_path / "source"), tmp_path / "small"
    (tmp_path / "a.txt").write_text(text := "def main(self, name):\n    return self._format(name, None)\n")
    options = ["--text", tmp_path / "a.txt", "--calibration-tokens", 1024 * (bits == 4), "--json"]
    status, printed, errors = command("quantize", source, "--bits", bits, "--output", folder, *options)
    assert status == 0, errors
    report, ids = json.loads(printed), torch.tensor([[0, *load_tokenizer(source).backend.encode(text).ids]])
    assert sum(tensor.nbytes for tensor in tensors(folder).values()) < size * report["fp32_bytes"]
    before, after = (
        AutoModelForCausalLM.from_pretrained(f)(ids, labels=ids).loss.exp().item() for f in (source, folder)
    )
    assert (report["perplexity_before"], report["perplexity_after"]) == pytest.approx((before, after), rel=1e-4)
    assert 0 < abs(after / before - 1) < cost
    assert command("generate", folder, "--prompt", "def", "--max-new-tokens", 3)[0] == 0
    assert "quantized already" in command("quantize", folder, "--bits", 4, "--output", tmp_path / "again", *options)[2]
    assert "quantization_config" in command("export", folder, "--to", "stock", "--output", tmp_path / "again")[2]


def test_stock_weights_invert_each_other():
    ours = dict(build_model(**GPT2_STYLE | {"tie_word_embeddings": False}).named_parameters())
    theirs = stock.weights_for("gpt2", ours, 64)
    assert all(stock.weight_from("gpt2", theirs, theirs.get, name).equal(tensor) for name, tensor in ours.items())


def test_names_in_the_model_card_stay_text(tmp_path):
    write_card(tmp_path, Training("<script>*", 1, {}, {"a|b\n[c](d)": 1}), [])
    card = (tmp_path / "README.md").read_text()
    assert "# &lt;script&gt;\\*" in card
    assert "| a\\|b \\[c\\](d) | 1 |" in card
