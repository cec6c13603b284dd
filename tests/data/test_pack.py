"""Tokenizers and packing, against the tokenizer used plainly."""

import gzip
import json
import shutil

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import zstandard
from support import TINY, contents, metrics, run, toy, write_jsonl

from tokenmill import InputError
from tokenmill.data import pack, records
from tokenmill.data.corpus import gather, sample_text
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.text import TextOptions
from tokenmill.data.tokenizer import load_tokenizer, train_tokenizer

TEXTS = ["def naïve(x):\n    return x", "Emoji 🙂, a line\u2028separator and <|endoftext|> inside", "42"]


def lines(texts=TEXTS, column="text", end="\n"):
    return "".join(json.dumps({"id": 1, column: text}, ensure_ascii=False) + end for text in texts)


def tokens_of(folder, held_out=False):
    sources = Catalog().open([SourceSpec(str(folder))], held_out)
    return np.concatenate([source.stream.read(0, len(source.stream)) for source in sources]).tolist()


@pytest.fixture
def encode(tokenizer_folder):
    """By the BPE alone, which knows no special tokens."""
    stored = json.loads((tokenizer_folder / "tokenizer.json").read_text()) | {"added_tokens": []}
    plain = tokenizers.Tokenizer.from_str(json.dumps(stored))
    return lambda texts: [id_ for text in texts for id_ in [*plain.encode(text).ids, 0]]


@pytest.fixture
def packing(command, tokenizer_folder, tmp_path):
    return lambda *arguments: command("pack", "--tokenizer", tokenizer_folder, "--output", tmp_path / "out", *arguments)


def manifest(tmp_path):
    return json.loads((tmp_path / "out" / "manifest.json").read_text())


FILES = {
    "clean.jsonl": lines().encode(),
    "bom.jsonl": lines().encode("utf-8-sig"),
    "windows.JSONL": lines(end="\r\n").encode("utf-16"),
    "big-endian.jsonl": ("\ufeff" + lines()).encode("utf-16-be"),
    "blank.jsonl": ("\n" + lines(end="\n \n")).encode(),
    "unended.jsonl": lines().rstrip().encode(),
    "cased.jsonl": lines(column="Text").encode(),
    "empty.jsonl": lines(["", TEXTS[0], None, " \n", *TEXTS[1:]]).encode(),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "packed.jsonl.gz": gzip.compress(lines().encode("utf-8-sig")),
    "frames.jsonl.zst": b"".join(zstandard.compress(lines([text]).encode()) for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_clean_tokens(tmp_path, packing, encode, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert packing(tmp_path / name)[0] == 0
    assert tokens_of(tmp_path / "out") == encode(TEXTS)
    assert encode(TEXTS).count(0) == 3, "a special token's spelling stays text"
    (source,) = manifest(tmp_path)["sources"].values()
    assert (source["documents"], source["empty_documents"]) == (3, 3 * (name == "empty.jsonl"))


def test_a_folder_of_text_in_natural_order(tmp_path, packing, encode):
    (tmp_path / "in" / "more").mkdir(parents=True)
    for name, content, encoding in zip(
        ("2.txt", "10.md", "more/1.txt"), TEXTS, ("utf-16", "utf-8-sig", "utf-8"), strict=True
    ):
        (tmp_path / "in" / name).write_text(content, encoding, newline="\r\n")
    (tmp_path / "in" / "photo.png").write_bytes(b"\x89PNG")
    assert ".png" in packing(tmp_path / "in")[2]
    assert tokens_of(tmp_path / "out") == encode(TEXTS)


@pytest.mark.parametrize("kind", ["parquet", "saved", "repository"])
def test_tables_and_datasets(tmp_path, packing, encode, kind, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    source, flags = tmp_path / "in", ["--split", "test"]
    if kind == "parquet":
        source, flags = tmp_path / "in.parquet", []
        pyarrow.parquet.write_table(pyarrow.table({"Content": TEXTS}), source)
    elif kind == "saved":
        splits = {"train": ["other"], "test": TEXTS}
        datasets.DatasetDict({k: datasets.Dataset.from_dict({"content": v}) for k, v in splits.items()}).save_to_disk(
            source
        )
    else:
        source.mkdir()
        configs = [{"config_name": name, "data_files": [{"split": "test", "path": f"{name}.jsonl"}]} for name in "ab"]
        (source / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
        (source / "a.jsonl").write_text(lines(["other"], "content"))
        (source / "b.jsonl").write_text(lines(column="content"))
        source = f"{source}?subset=b"
    status, _, error = packing(source, *flags)
    assert status == 2
    assert "--column" in error
    assert packing(source, *flags, "--column", "content")[0] == 0
    assert tokens_of(tmp_path / "out") == encode(TEXTS)


def test_a_long_document_is_read_in_pieces_with_the_same_tokens(tmp_path, packing, encode, documents, monkeypatch):
    monkeypatch.setattr(records, "PIECE", 500)
    whole = "\n\n".join(documents)
    (tmp_path / "a.txt").write_text(whole)
    (tmp_path / "b.jsonl").write_text(lines([whole]))
    packing(tmp_path / "a.txt", tmp_path / "b.jsonl")
    assert tokens_of(tmp_path / "out") == encode([whole, whole])
    assert manifest(tmp_path)["sources"]["text"]["documents"] == 2


@pytest.mark.parametrize("broken", [b'{"text": "cut', b'{"text": 5}', b'{"body": "x"}', b'{"text": "caf\xe9"}'])
def test_a_broken_record_is_named_and_skipped_only_on_request(tmp_path, packing, encode, broken):
    (tmp_path / "a.jsonl").write_bytes(lines(TEXTS[:2]).encode() + broken + b"\n" + lines(TEXTS[2:]).encode())
    status, _, error = packing(tmp_path / "a.jsonl")
    assert status == 2
    assert "a.jsonl, line 3" in error
    assert "--skip-broken" in error
    assert "1 broken skipped" in packing(tmp_path / "a.jsonl", "--skip-broken")[1]
    assert tokens_of(tmp_path / "out") == encode(TEXTS)


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, packing, text_file, suffix, compress):
    (tmp_path / f"a.txt.{suffix}").write_bytes(compress(text_file.read_bytes() * 3)[:-20])
    status, _, error = packing(tmp_path / f"a.txt.{suffix}")
    assert status == 2
    assert f"a.txt.{suffix}" in error


def test_max_tokens_are_shared_by_weight_and_the_folder_is_that_blend(tmp_path, packing, text_file, documents):
    (tmp_path / "b.jsonl").write_text(lines(documents[::-1]))
    packing(f"a={text_file}", f"b={tmp_path / 'b.jsonl'}", "--weight", "a=3", "--max-tokens", "4k")
    sources = manifest(tmp_path)["sources"]
    assert {name: (s["tokens"], s["weight"]) for name, s in sources.items()} == {"a": (3000, 0.75), "b": (1000, 0.25)}
    blend = Catalog().open([SourceSpec(str(tmp_path / "out"))])
    assert [(source.name, source.weight) for source in blend] == [("a", 0.75), ("b", 0.25)]


def test_held_out_documents_are_whole_and_validated_on(tmp_path, packed, documents, tokenizer_folder):
    decode = load_tokenizer(tokenizer_folder).decode
    train, valid = (decode(np.array(tokens_of(packed, side))).split("<|endoftext|>")[:-1] for side in (False, True))
    assert sorted(train + valid) == sorted(documents)
    assert not set(train) & set(valid)
    assert 0.02 < len(valid) / len(documents) < 0.1
    assert metrics(run(toy(tmp_path / "run", packed, model=TINY)), "valid_tokens") == [len(tokens_of(packed, True)) - 1]


def test_packing_goes_on_after_a_kill(tmp_path, packing, text_file, monkeypatch):
    arguments = (text_file, "--shard-tokens", 5000, "--valid-fraction", 0.1)
    monkeypatch.setattr(pack, "BATCH_CHARACTERS", 2000)
    packing(*arguments)
    unbroken = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")

    batches, encode = [], pack._SourcePacker._encode

    def encode_until_killed(packer, batch):
        batches.append(batch)
        if len(batches) == 60:
            raise KeyboardInterrupt
        return encode(packer, batch)

    monkeypatch.setattr(pack._SourcePacker, "_encode", encode_until_killed)
    assert packing(*arguments)[0] != 0
    with pytest.raises(InputError, match="did not finish"):
        tokens_of(tmp_path / "out")
    assert packing(text_file)[0] == 2, "other options are another job"
    already = len(batches)
    packing(*arguments)
    assert batches[already][0][0][1] > 100, "it did not start again from the first record"
    assert contents(tmp_path / "out") == unbroken


def test_changed_text_is_not_passed_off_as_packed(tmp_path, packing):
    (tmp_path / "a.jsonl").write_text(lines())
    assert [packing(tmp_path / "a.jsonl")[0] for _ in range(2)] == [0, 0]
    (tmp_path / "a.jsonl").write_text(lines() * 2)
    assert "changed since" in packing(tmp_path / "a.jsonl")[2]


def test_every_way_to_store_a_tokenizer_gives_the_same(tmp_path, tokenizer_folder):
    original = load_tokenizer(tokenizer_folder)
    vocab, merges = original.backend.model.save(str(tmp_path))
    alone = tmp_path / "alone" / "mine.json"
    alone.parent.mkdir()
    shutil.copy(tokenizer_folder / "tokenizer.json", alone)
    for where in (alone, tmp_path, vocab, {"vocab": vocab, "merges": merges}):
        loaded = load_tokenizer(where)
        assert (loaded.fingerprint, loaded.id_of("eos_token")) == (original.fingerprint, 0)
        assert loaded.backend.encode(TEXTS[1]).ids == original.backend.encode(TEXTS[1]).ids


def test_gpt2s_tokenizer_gives_megatrons_own_files(tmp_path, samples, command):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(file := try_to_load_from_cache("openai-community/gpt2", "tokenizer.json"), str):
        pytest.skip("tests download nothing; to run this one: hf download openai-community/gpt2 --include '*.json'")
    command("pack", samples / "text" / "wiki.jsonl", "--tokenizer", file, "--output", tmp_path / "out")
    for suffix in (".bin", ".idx"):
        theirs = samples / "megatron-uint16" / f"wiki_text_document{suffix}"
        assert (tmp_path / "out" / "wiki" / f"train-00000{suffix}").read_bytes() == theirs.read_bytes()


def test_the_separator_is_asked_for_when_there_are_several(tmp_path, tokenizer_folder, command, text_file):
    backend = load_tokenizer(tokenizer_folder).backend
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "two.json"))
    arguments = ("pack", text_file, "--tokenizer", tmp_path / "two.json", "--output", tmp_path / "out")
    assert "--eos" in command(*arguments)[2]
    command(*arguments, "--eos", "</s>")
    assert tokens_of(tmp_path / "out")[-1] == 500


def test_a_tokenizer_learns_from_a_bounded_sample_of_all_sources(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(lines([name * 100] * 1000))
    corpus = gather([f"{name}={tmp_path / name}.jsonl" for name in "ab"], TextOptions())
    assert sorted("".join(sample_text(corpus, 2000))) == ["a"] * 1000 + ["b"] * 1000


def test_training_with_another_tokenizer_is_refused(tmp_path, packed, documents):
    train_tokenizer(documents[:200], 500).save(tmp_path / "other")
    with pytest.raises(InputError, match="packed with another tokenizer"):
        run(toy(tmp_path / "run", packed, model=TINY, tokenizer=tmp_path / "other"))


def test_a_dataset_that_was_saved_anew_is_not_taken_for_packed(tmp_path, packing):
    datasets.Dataset.from_dict({"text": TEXTS * 50}).save_to_disk(saved := tmp_path / "saved")
    assert packing(saved)[0] == 0
    datasets.load_from_disk(saved).map(lambda row: row | {"length": len(row["text"])})  # leaves a cache file
    assert packing(saved)[0] == 0
    shutil.rmtree(saved)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(saved)
    status, _, error = packing(saved)
    assert status == 2
    assert "changed since" in error


def test_held_out_files_among_the_text_are_refused_and_an_idle_split_is_noted(tmp_path, packing):
    (folder := tmp_path / "wiki").mkdir()
    for name in ("train", "test"):
        (folder / f"{name}.jsonl").write_text(lines(), "utf-8")
    status, _, error = packing(folder)
    assert status == 2
    assert "both training and held-out" in error
    notes = packing(folder / "train.jsonl", "--split", "train")[2]
    assert "only within a dataset" in notes
    assert "held-out" not in notes


@pytest.mark.parametrize(("count", "is_said"), [(1, True), (200, False)])
def test_a_source_with_nothing_held_out_is_said(command, tmp_path, tokenizer_folder, count, is_said):
    write_jsonl(tmp_path / "few.jsonl", [{"text": f"Document {number}"} for number in range(count)])
    options = ["--tokenizer", tokenizer_folder, "--valid-fraction", 0.05, "--output", tmp_path / "packed"]
    status, *printed = command("pack", tmp_path / "few.jsonl", *options)
    assert status == 0
    assert ("was held out, because" in " ".join(" ".join(printed).split())) == is_said
