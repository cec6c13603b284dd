"""Text files as people save them, against the documents that were put in."""

import csv
import gzip
import io
import json
import lzma

import pyarrow.feather
import pyarrow.ipc
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import InputError
from tokenmill.data import records
from tokenmill.data.corpus import admit
from tokenmill.data.text import TextOptions, find_inputs, read_records

TEXTS = ['She said, "café; €5".', "Two\nlines,\twith a tab", '"Quoted" at first']
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def documents(path, **options):
    found = [""]
    for source in find_inputs(str(path), TextOptions(**options)):
        for record in read_records(source):
            admit(record, skip_broken=False)
            found[-1] += record.text
            found += [""] * record.ends_document
    return found[:-1]


def table(delimiter=",", before="", header=("id", "text"), between=(), end="\n", **dialect):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=end, **dialect)
    writer.writerow(header)
    for number, text in enumerate(TEXTS):
        writer.writerows([[text if "text" in name.lower() else number for name in header], *between])
    return before + file.getvalue()


def arrow(write):
    sink, content = io.BytesIO(), pyarrow.table({"text": TEXTS})
    with write(sink, content.schema) as writer:
        writer.write_table(content)
    return sink.getvalue()


def with_long_window(data):
    settings = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    return stream.compress(data) + stream.flush()


STORIES = "\n<|endoftext|>\n".join(TEXTS)
FILES = {
    "part-00000": LINES,
    "a.jsonlines": LINES,
    "a.jsonl.1": LINES,
    "shard.gz": gzip.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "long.jsonl.zst": with_long_window(LINES),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "a.csv": table().encode(),
    "alone.csv": table(header=["text"]).encode(),
    "excel.CSV": table(";", end="\r\n", header=("Text ", "id")).encode("utf-8-sig"),
    "titled.csv": table(";", before="Export of 3 rows, by text\n;\n", between=[[], ["", ""]]).encode(),
    "announced.csv": table("|", before="sep=|\n", quoting=csv.QUOTE_ALL).encode(),
    "joined.csv.gz": gzip.compress(table(between=[["id", "text"]]).encode()),
    "a.tsv": table("\t").encode(),
    "unicode.tsv": table("\t", end="\r\n").encode("utf-16"),
    "tabs.csv": table("\t").encode(),
    "stories.txt": STORIES.encode(),
    "windows.txt": f"<|endoftext|>\n{STORIES}\n<|endoftext|> \n\n".replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_its_folder_give_the_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert documents(tmp_path / name) == TEXTS
    assert documents(tmp_path) == TEXTS


def test_between_tabs_unpaired_quotes_are_text(tmp_path):
    texts = ['"Hello" she said', '"never closed', 'a 5" disk']
    (tmp_path / "a.tsv").write_text("text\tid\n" + "".join(f"{text}\t1\n" for text in texts))
    assert documents(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,one, two\n", "line 2: 3 fields"),
        ("a.csv", b'id,text\n1,ok\n2,"open\n3,more\n', "line 3: its quotes"),
        ("a.csv", b"id,body\n1,one\n", "--column"),
        ("a.txt", LINES, "--format"),
        ("part-0", b'{"body": "x"}\n', "--format"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2.*--encoding"),
        ("a.csv", table().encode("cp1252"), "line 2.*--encoding"),
        ("a.txt.xz", lzma.compress(LINES)[:-9], "cannot be read"),
    ],
)
def test_what_is_unclear_is_refused_with_the_way_out(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        documents(tmp_path / name)


def test_those_ways_out(tmp_path):
    (tmp_path / "a.csv").write_bytes(table().encode("cp1252"))
    (tmp_path / "a.txt").write_bytes(LINES)
    assert documents(tmp_path / "a.csv", encoding="windows-1252") == TEXTS
    assert documents(f"{tmp_path}/a.txt?format=jsonl") == TEXTS
    assert documents(tmp_path / "a.txt", format="text") == [LINES.decode()]
    with pytest.raises(InputError, match="no encoding"):
        TextOptions(encoding="base64")


LINE = st.text("ab <é", min_size=1, max_size=60).filter(str.strip)


@given(
    texts=st.lists(st.lists(LINE, min_size=1, max_size=3).map("\n".join), min_size=2, max_size=4),
    way=st.sampled_from(
        [(None, "\n<sep>\n"), ("blank", "\n\n \n"), ("line", "\n"), ("===", "\n===\n"), ("===", "===")]
    ),
    end=st.sampled_from(["", "\n"]),
)
def test_splitting_gives_back_what_was_joined_however_long_the_lines(texts, way, end):
    split_on, joint = way
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "PIECE", 16)
        pieces = list(records.from_plain_text(io.StringIO(joint.join(texts) + end), "a", split_on, ["<sep>"]))
    found = "".join(piece.text + "|" * piece.ends_document for piece in pieces).split("|")[:-1]
    assert found == ("\n".join(texts).split("\n") if split_on == "line" else texts)


def test_the_commands_take_the_options(tmp_path, tokenizer_folder, command):
    (tmp_path / "a.txt").write_bytes("café one\n\ncafé two\n".encode("cp1252"))
    options = [tmp_path / "a.txt", "--encoding", "cp1252", "--split-on", "blank", "--format", "text"]
    assert "in 2 documents" in command("pack", *options, "--tokenizer", tokenizer_folder, "--output", tmp_path / "a")[1]
    assert command("tokenizer", *options, "--vocab-size", 260, "--output", tmp_path / "b")[0] == 0


def test_megatrons_numbers_and_the_shells_comments(tmp_path):
    from tokenmill.tools.megatron.command import read_command
    from tokenmill.tools.megatron.importer import import_flags

    flags = "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16"
    flags += " --micro-batch-size 2 --global-batch-size 4 --train-samples 8000 --lr 1e-3 --vocab-size 64"
    (tmp_path / "a.sh").write_text(
        f"pretrain_gpt.py {flags} --data-path 'a #1' --rampup-batch-size 2 2 6_000 #--fp16\n"
    )
    words = read_command(tmp_path / "a.sh")
    assert words[-6:] == ["--data-path", "a #1", "--rampup-batch-size", "2", "2", "6_000"]
    assert import_flags(words, ()).recipe.batch.ramp.tokens == 6000 * 16


@pytest.mark.parametrize(("given", "meant"), [("blank-line", "blank"), ("--- line ---", "--- line ---")])
def test_a_marker_that_holds_the_name_of_a_mode_stays_a_marker(given, meant):
    assert TextOptions(split_on=given).boundary == meant
