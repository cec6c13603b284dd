"""MDS folders. mosaicml-streaming 0.13.0 wrote those in mds.tar.xz, from the ids 1 to 59 in turn."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import metrics, run, toy, write_llmc

from tokenmill import InputError
from tokenmill.data import formats
from tokenmill.data.stream import TokenStream

SHORT = [5, 255, 256, 1, 300, 17, 40, 9, 12]
# Each folder's sample lengths. An array's header grows at 256 and at 65,536.
LENGTHS = {"documents": [5, 255, 256, 1, 300, 17, 65535, 65536, 40], "fixed": [32] * 40, "bytes": [32] * 10}
LENGTHS |= dict.fromkeys(("untyped", "other-columns", "zstd", "gz"), SHORT)


@pytest.fixture
def folders(tmp_path):
    with tarfile.open(Path(__file__).with_name("mds.tar.xz")) as archive:
        archive.extractall(tmp_path / "mds", filter="data")
    return tmp_path / "mds"


def ids(count):
    return np.arange(count) % 59 + 1


@pytest.mark.parametrize("name", LENGTHS)
def test_tokens_and_documents(folders, name):
    stream = TokenStream(formats.scan(str(folders / name), "int64" if name == "bytes" else None))
    lengths = LENGTHS[name]
    assert np.array_equal(stream.read(0, 10**6), ids(sum(lengths)))
    assert stream.indexed == (len(set(lengths)) > 1), "samples of one length are no documents"
    if stream.indexed:
        assert stream.document_starts(0, len(stream)) == [0, *np.cumsum(lengths)[:-1]]

    @given(st.integers(0, min(sum(lengths), 900) - 1), st.integers(1, 400))
    def any_range(start, count):
        assert np.array_equal(stream.read(start, count), ids(sum(lengths))[start : start + count])

    any_range()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pickled", "Pickles are never loaded"),
        ("text", "tokenmill pack"),
        ("labelled", "column labels"),
        ("bytes", "Give their type as `dtype`"),
        ("br", "compressed with br"),
    ],
)
def test_refusals(folders, name, words):
    with pytest.raises(InputError, match=words) as refusal:
        formats.scan(str(folders / name))
    assert "damaged" not in str(refusal.value)


def test_damage_is_refused(folders):
    shard = folders / "fixed" / "shard.00001.mds"
    shard.write_bytes(shard.read_bytes()[:-3])
    with pytest.raises(InputError, match="cut short"):
        formats.scan(str(folders / "fixed"))
    index = json.loads((folders / "untyped/index.json").read_text())
    index["shards"][0]["raw_data"]["basename"] = "../fixed/shard.00000.mds"
    (folders / "untyped/index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        formats.scan(str(folders / "untyped"))


def test_a_damaged_archive_or_index_and_a_folder_above_are_named(folders):
    archive = next((folders / "gz").glob("*.gz"))
    archive.write_bytes(archive.read_bytes()[:30] + b"\xff" * 100)
    with pytest.raises(InputError, match="does not decompress"):
        formats.scan(str(folders / "gz"))
    (folders / "fixed/index.json").write_text('{"shards": [')
    for folder in (folders / "fixed", folders):
        with pytest.raises(InputError, match="is an MDS shard"):
            formats.scan(str(folder))


def test_a_run_is_that_on_the_same_tokens_in_another_format(folders, tmp_path):
    plain = write_llmc(tmp_path / "plain.bin", ids(1280))
    losses = [
        metrics(run(toy(tmp_path / f"run-{data.name}", data, budget__steps=5)), "loss")
        for data in (plain, folders / "fixed")
    ]
    assert losses[0] == losses[1]
