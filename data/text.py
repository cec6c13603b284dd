"""Documents from text files, JSON Lines, parquet and `datasets`, streamed."""

import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from tokenmill import InputError
from tokenmill.data.files import HUB, download, files_under, matches, names_several_splits

log = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
FOLDER_SUFFIXES = (*JSON_SUFFIXES, ".parquet", ".txt", ".text", ".md", ".rst", ".py")
PIECE = 2**18  # characters: a longer document is tokenized in pieces, so that memory stays bounded
LARGEST_ARRAY = 2**28  # characters of a JSON array, which has to be parsed whole


@dataclass(frozen=True)
class TextOptions:
    column: str = "text"
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class TextInput:
    """One file, or one `datasets` dataset."""

    location: str
    options: TextOptions
    is_dataset: bool = False


class Record(NamedTuple):
    text: str
    ends_document: bool = True
    fault: str | None = None  # where the record is, and why it cannot be read


def find_inputs(argument: str, options: TextOptions) -> list[TextInput]:
    """What a file, folder, glob or Hub path holds. `?column=...&split=...` after it overrides the options."""
    if match := re.fullmatch(r"(.+)\?((?:column|subset|split|revision)=.*)", argument):
        argument, query = match[1], dict(parse_qsl(match[2]))
        if unknown := query.keys() - vars(options).keys():
            raise InputError(f"{argument} has the option {unknown.pop()}. Use {', '.join(vars(options))}.")
        options = replace(options, **query)
    if match := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?", argument):
        return [TextInput(match[1], replace(options, revision=match[2] or options.revision), is_dataset=True)]
    inputs = []
    for path in matches(download(argument) if argument.startswith(HUB) else argument):
        if not path.is_dir():
            inputs.append(TextInput(str(path.absolute()), options))
        elif _is_saved_dataset(path) or options.subset or options.split:
            inputs.append(TextInput(str(path.absolute()), options, is_dataset=True))
        else:
            inputs += [TextInput(str(file.absolute()), options) for file in _text_files(path)]
    return inputs


def read_records(source: TextInput) -> Iterator[Record]:
    path, column = Path(source.location), source.options.column
    if source.is_dataset:
        records = _from_dataset(source)
    elif _suffix(path) == ".parquet":
        records = _from_parquet(path, column)
    elif _suffix(path) in JSON_SUFFIXES:
        records = _from_json(path, column)
    else:
        records = _from_plain_text(path)
    try:
        for record in records:
            if len(record.text) <= PIECE or not record.ends_document:
                yield record
            else:
                yield from _in_pieces(record.text[at : at + PIECE] for at in range(0, len(record.text), PIECE))
    except InputError:
        raise
    except Exception as error:  # each decompressor, codec and client has errors of its own
        raise InputError(
            f"{source.location} cannot be read: {error}\nCheck the name; copy it again if cut short."
        ) from None


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _text_files(folder: Path) -> list[Path]:
    everything = files_under(folder)
    files = [file for file in everything if _suffix(file) in FOLDER_SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no {', '.join(FOLDER_SUFFIXES)} files. Name other files with a glob.")
    if others := sorted({_suffix(file) or file.name for file in everything} - set(FOLDER_SUFFIXES)):
        count = len(everything) - len(files)
        log.warning(f"{count:,} files in {folder} are left out ({', '.join(others[:5])}). A glob would take them.")
    tables = [file.relative_to(folder) for file in files if _suffix(file) in (*JSON_SUFFIXES, ".parquet", ".txt")]
    if names_several_splits(tables):
        log.warning(f"{folder} holds both training and held-out files, and all are read. A glob would pick among them.")
    return files


def _open_bytes(path: Path) -> io.RawIOBase:
    if (compression := COMPRESSIONS.get(path.suffix.lower())) is None:
        return io.FileIO(path)
    import pyarrow  # unlike the zstandard package, it notices a stream that is cut short

    return pyarrow.input_stream(path, compression)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    with io.BufferedReader(_open_bytes(path), 2**20) as file:
        # Bad bytes become surrogates, so that the record that has them can be named.
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def _in_pieces(parts: Iterable[str]) -> Iterator[Record]:
    """One document, cut only between a word and the space after it, where tokenizers cut anyway."""
    text = ""
    for part in parts:
        if len(text) >= PIECE:
            border = re.match(r"(?s).*\w(?=[ \n])", text)
            cut = border.end() if border else len(text)
            yield Record(text[:cut], ends_document=False)
            text = text[cut:]
        text += part
    yield Record(text)


def _from_plain_text(path: Path) -> Iterator[Record]:
    if _suffix(path) in (".csv", ".tsv", ".arrow"):
        raise InputError(f"{path} is a table that is not read. Save it as JSON Lines or parquet.")
    with open_text(path) as file:
        line = 1
        for piece in _in_pieces(iter(lambda: file.read(PIECE), "")):
            if bad := re.search("[\0\ud800-\udfff]", piece.text):
                where = line + piece.text.count("\n", 0, bad.start())
                yield Record("", piece.ends_document, f"{path}, line {where}: not UTF-8 or UTF-16 text")
            else:
                yield piece
            line += piece.text.count("\n")


def _from_json(path: Path, column: str) -> Iterator[Record]:
    with open_text(path) as file:
        started = False
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_ARRAY), ""), 1):
            if not (line := line.strip().removeprefix("\ufeff")):  # files joined by `cat` keep their BOMs
                continue
            if not started and (line[0] == "[" or line == "{"):
                yield from _from_json_whole(path, line + "\n" + file.read(LARGEST_ARRAY), number, column)
                return
            started = True
            try:
                yield _from_row(json.loads(line), column, f"{path}, line {number}")
            except json.JSONDecodeError as error:
                yield Record("", fault=f"{path}, line {number}: not JSON ({error.msg}, column {error.colno})")


def _from_json_whole(path: Path, text: str, first_line: int, column: str) -> Iterator[Record]:
    if len(text) >= LARGEST_ARRAY:
        raise InputError(f"{path} is a JSON array of over {LARGEST_ARRAY >> 20} MB. Make it JSON Lines: jq -c '.[]'")
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: not JSON ({error.msg}). Mend it, or write a record per line.") from None
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield _from_row(row, column, f"{path}, record {number}")


def _from_parquet(path: Path, column: str) -> Iterator[Record]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
        if (name := _find_column(table.schema_arrow.names, column)) is None:
            raise InputError(f"{path} has {_no_column(table.schema_arrow.names, column)}.")
        rows = (row for batch in table.iter_batches(256, columns=[name]) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _from_row(row, name, f"{path}, row {number}")


def _from_dataset(source: TextInput) -> Iterator[Record]:
    import datasets

    options, split = source.options, source.options.split or "train"
    if _is_saved_dataset(Path(source.location)):
        dataset = datasets.load_from_disk(source.location)
    else:
        dataset = datasets.load_dataset(source.location, options.subset, revision=options.revision, streaming=True)
    if isinstance(dataset, dict):
        if split not in dataset:
            raise InputError(f"{source.location} has no split {split}. Use --split with one of {', '.join(dataset)}.")
        dataset = dataset[split]
    for number, row in enumerate(dataset, 1):
        yield _from_row(row, options.column, f"{source.location}, row {number}")


def _from_row(row: Any, column: str, where: str) -> Record:
    if isinstance(row, dict):
        if (name := _find_column(list(row), column)) is None:
            return Record("", fault=f"{where}: {_no_column(list(row), column)}")
        row = "" if row[name] is None else row[name]
    if not isinstance(row, str):
        return Record("", fault=f"{where}: a {type(row).__name__} where text should be")
    try:
        row.encode()
    except UnicodeEncodeError:
        return Record("", fault=f"{where}: not UTF-8 or UTF-16 text")
    return Record(row)


def _find_column(names: Sequence[str], column: str) -> str | None:
    if column in names:
        return column
    alike = [name for name in names if name.strip().lower() == column.lower()]
    return alike[0] if len(alike) == 1 else None


def _no_column(names: Sequence[str], column: str) -> str:
    return f"no column {column!r}, only {', '.join(names) or 'none'} (--column chooses one)"
