"""What earlier releases stored still opens, and goes on as it did for them."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, checkpoint_at, metrics, run
from transformers import AutoModelForCausalLM

from tokenmill.data.order import Order
from tokenmill.data.pack import PackOptions
from tokenmill.data.text import TextInput, TextOptions
from tokenmill.train import hardware


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(ROOT / "tests" / "stored" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())

    return unpack


@pytest.mark.parametrize("name", ["version-1-dense", "version-1-hybrid-retro"])
def test_a_stored_run_resumes_on_its_packed_data(unpacked, name, command, monkeypatch):
    device = replace(hardware.find_device(), has_bf16=True)  # where a new run would not take fp32
    monkeypatch.setattr(hardware, "find_device", lambda: device)
    expected, folder = unpacked(name), Path("run")
    assert json.loads(command("data", "inspect", "packed", "--json")[1])["tokens"] == 474
    request = Order.load(folder).request
    run(expected["recipe"])
    log = (folder / "train.log").read_text()
    assert log.count("Resuming at step 3") == 1 and "Note:" not in log and Order.load(folder).request == request
    for key, values in expected["metrics"].items():
        assert metrics(folder, key) == pytest.approx(values, rel=1e-4), key
    _, report = AutoModelForCausalLM.from_pretrained(checkpoint_at(folder, 3), output_loading_info=True)
    assert not any(report.values())


def test_a_stored_index_still_answers(unpacked):
    pytest.importorskip("faiss")
    from tokenmill.data.retrieval import Searcher, Store

    unpacked("version-1-hybrid-retro")
    chunks = (store := Store.open("store")).database.tokens(np.arange(2))
    assert np.array_equal(Searcher(store).search(chunks, 1).tokens[:, 0, :4], chunks)


def test_what_a_packed_folder_knows_its_request_by_is_spelt_as_it_was():
    assert repr((TextInput("a", TextOptions()), PackOptions())) == (
        "(TextInput(location='a', options=TextOptions(column='text', subset=None, split=None, revision=None), "
        "is_dataset=False), PackOptions(weights={}, eos=None, max_tokens=None, valid_fraction=0.0, "
        "shard_tokens=100000000))"
    )
