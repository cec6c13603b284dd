"""What earlier releases stored still opens, and goes on as it did for them."""

import json
import math
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, checkpoint_at, contents, metrics, run, saved_steps
from transformers import AutoModelForCausalLM

from tokenmill import api
from tokenmill.data.order import Order
from tokenmill.data.pack_job import PackOptions, request_digest
from tokenmill.data.planner import Demand
from tokenmill.data.planner import request_digest as order_digest
from tokenmill.data.text import TextInput, TextOptions
from tokenmill.tools.megatron.importer import import_flags, write_once
from tokenmill.train.distributed import hardware


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(ROOT / "tests" / "stored" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())

    return unpack


@pytest.mark.parametrize(
    "name", ["version-1-dense", "version-1-hybrid-retro", "version-2", "version-3-chat", "version-3-experts"]
)
def test_a_stored_run_resumes_on_its_packed_data(unpacked, name, command, monkeypatch):
    device = replace(hardware.find_device(), has_bf16=True)  # where a new run would not take fp32
    monkeypatch.setattr(hardware, "find_device", lambda: device)
    expected, folder = unpacked(name), Path("run")
    assert json.loads(command("data", "inspect", "packed", "--json")[1])["tokens"] == expected.get("tokens", 474)
    request = Order.load(folder).request
    run(expected["recipe"])
    log = (folder / "train.log").read_text()
    assert log.count("Resuming at step 3") == 1
    assert re.findall("Note: (.{16})", log) == (["The run has read"] if "experts" in name else [])  # its longer stage
    assert Order.load(folder).request == request
    for key, values in expected["metrics"].items():
        assert metrics(folder, key) == pytest.approx(values, rel=1e-4), key
    _, report = AutoModelForCausalLM.from_pretrained(checkpoint_at(folder, 3), output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("name", ["version-1-hybrid-retro", "version-2"])
def test_a_stored_index_still_answers(unpacked, name):
    pytest.importorskip("faiss")
    from tokenmill.data.retrieval import Searcher, Store

    unpacked(name)
    chunks = (store := Store.open("store")).database.tokens(np.arange(2))
    assert np.array_equal(Searcher(store).search(chunks, 1).tokens[:, 0, :4], chunks)


def test_stored_scores_of_format_2_reach_a_report(unpacked, command):
    unpacked("version-2")
    (scores,) = Path("run/evaluations").glob("*.json")
    loss = json.loads(scores.read_text())["results"]["perplexity"]["loss"]
    assert command("report", "run", "--output", "report.html")[0] == 0
    assert f"{loss:.4f}" in Path("report.html").read_text()


# In version-1-sweep, the trial of 5 steps has finished, and that of 10 has branched off it and paused at step 6.
# Each has a mirror. The data is named by a relative URL, so the trials' digests hold in any folder.


def test_a_stored_sweep_finds_its_trials_and_finishes_them(unpacked, command):
    expected = unpacked("version-1-sweep")
    (finished,) = Path("sweep").glob("steps=5-*")
    before = contents(finished)
    assert command("report", "sweep", "--output", "report.html")[0] == 0
    assert f"{expected['valid_loss'][finished.name]:.4f}" in Path("report.html").read_text()
    assert api.load_recipe("sweep/best.yaml").budget.steps == 5
    _, report = AutoModelForCausalLM.from_pretrained(finished / "final", output_loading_info=True)
    assert not any(report.values())

    result = api.sweep("recipe.yaml", expected["vary"], "sweep")
    losses = {Path(trial["output"]).name: trial["valid_loss"] for trial in result["trials"]}
    assert losses.keys() == expected["valid_loss"].keys(), "the digests have changed; see grid.digest_without"
    assert losses == pytest.approx(expected["valid_loss"], rel=1e-4)
    assert contents(finished) == before
    (branch,) = Path("sweep").glob("steps=10-*")
    assert "Resuming at step 6" in (branch / "train.log").read_text()
    for key, values in expected["metrics"].items():
        assert metrics(branch, key) == pytest.approx(values, rel=1e-4), key


def test_a_run_resumes_from_a_stored_mirror(unpacked):
    expected = unpacked("version-1-sweep")
    (mirror,) = Path("mirror").glob("steps=10-*")
    overrides = ["output=run", f"checkpoint.mirror={mirror}", "checkpoint.pause_at_step=null"]
    recipe = api.load_recipe(checkpoint_at(mirror, 6) / "state" / "recipe.yaml", overrides)
    shutil.rmtree("sweep")
    api.train(recipe)
    assert "Resuming at step 6" in Path("run/train.log").read_text()
    for key, values in expected["metrics"].items():
        assert metrics("run", key) == pytest.approx(values, rel=1e-4), key
    assert (mirror / "final" / "model.safetensors").is_file()


def test_a_stored_import_of_megatrons_flags_is_known_to_be_unedited(unpacked):
    flags = unpacked("version-1-sweep")["megatron_flags"].split()
    assert write_once(import_flags([*flags, "--lr", "0.5"]), Path("imported.yaml"))
    assert api.load_recipe("imported.yaml").optimizer.lr == 0.5


def test_a_run_of_format_1_keeps_its_reading_framing_and_validation(unpacked, command):
    """It has a linked shard, padded rows, isolated documents, a BOS, a held-out set by stage and a long warm-up."""
    expected, folder = unpacked("version-1-conventions"), Path("run")
    for pause in (4, None):  # the second launch goes on from a checkpoint of today's format
        run(expected["recipe"] | {"checkpoint": {"every_steps": 1, "keep": 1, "pause_at_step": pause}})
    for key, values in expected["metrics"].items():
        assert metrics(folder, key) == pytest.approx(values, rel=1e-4), key
    assert saved_steps(folder) == [1, 2, 6]
    assert command("report", folder, "--output", "report.html")[0] == 0, "which replaces that release's report"
    assert f"{expected['score']:.4f}" in Path("report.html").read_text()
    assert command("export", checkpoint_at(folder, 2), "--to", "hub", "--output", "hub")[0] == 0
    assert f"{expected['score']:.4f}" in Path("hub/README.md").read_text()


def test_packing_that_format_1_began_ends_as_it_would_have(unpacked, command):
    expected = unpacked("version-1-conventions")
    manifest = json.loads((record := Path("unfinished/packing.json")).read_text())
    corpus = {"text": [TextInput(str(file.absolute()), TextOptions()) for file in sorted(Path("text").iterdir())]}
    options = PackOptions(max_tokens=300, shard_tokens=50)
    # The request holds the paths of the text, which has moved.
    manifest["request"] = request_digest(corpus, options, manifest["tokenizer_fingerprint"], manifest["separator"])
    record.write_text(json.dumps(manifest))
    arguments = [
        "text",
        "--tokenizer",
        "tokenizer",
        "--max-tokens",
        300,
        "--shard-tokens",
        50,
        "--output",
        "unfinished",
    ]
    for _ in range(2):
        status, _, error = command("pack", *arguments)
        assert status == 0, error
    shards = sorted(Path("unfinished/text").glob("*.bin"))
    assert np.concatenate([np.fromfile(shard, "<u2") for shard in shards]).tolist() == expected["packed"]


def test_requests_have_the_digests_that_format_1_gave_them():
    corpus = {"a": [TextInput("/x y", TextOptions("b", split="c")), TextInput("o/n", TextOptions(), True)], "b": []}
    assert request_digest(corpus, PackOptions({"a": 0.5}, "</s>", 7, 0.1), "f", 2) == "91d730ea4f367aa8"
    plain = Demand(8, 16, None, 900, {"k-0": 1.0}, {"k-0": math.inf})
    assert order_digest([plain, replace(plain, ramp=((2, 50.0),))], {3: 1}) == "94d05f7635feb8df"
