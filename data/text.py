"""What a path of text holds: files or a `datasets` data set, and how each is to be read."""

import json
import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from tokenmill import InputError
from tokenmill.common.hub import HUB, download
from tokenmill.common.paths import each_once, files_under, matches
from tokenmill.data import records
from tokenmill.data.held_out import held_out_twin
from tokenmill.data.records import Record
from tokenmill.data.text_files import (
    FORMATS,
    check_encoding,
    format_by_name,
    open_text,
    read_errors,
    suffix_of,
)

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
SPLIT_NAMES = {
    **dict.fromkeys(
        ("blank", "blanks", "blankline", "blanklines", "paragraph", r"\n\n", "\n\n"),
        records.BLANK_LINES,
    ),
    **dict.fromkeys(("line", "lines", "eachline", "newline", r"\n", "\n"), records.EACH_LINE),
    "none": records.WHOLE_FILE,
}
OTHER_FORMAT_NAMES = {"txt": "text", "json": "jsonl"}
SOURCE_SUFFIXES = (".py", ".md", ".rst")  # a train.py beside a test.py is no pair of splits
LONGEST_PEEK = 2**24  # characters of a first line


@dataclass(frozen=True)
class TextOptions:
    column: records.Column = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    format: str | None = None  # by default from a file's name
    split_on: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            kind = OTHER_FORMAT_NAMES.get(self.format, self.format)
            if kind not in FORMATS:
                raise InputError(f"--format is {self.format}. Use one of {', '.join(FORMATS)}.")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.split_on is not None and self.boundary not in SPLIT_NAMES:
            marker = self.boundary
            if not marker or "\n" in marker:
                raise InputError(
                    f"--split-on is {self.split_on!r}. "
                    "Use blank, line, none, or a marker within one line."
                )

    @property
    def boundary(self) -> str | None:
        """`split_on`, with its names spelt one way."""
        if not self.split_on:
            return self.split_on
        # Only between words, as in blank-line: "--- line ---" is a marker.
        name = re.sub("(?<=[a-z])[-_ ](?=[a-z])", "", self.split_on)
        return SPLIT_NAMES.get(name, self.split_on.strip("\n"))


@dataclass(frozen=True)
class TextInput:
    """One file, or one `datasets` dataset."""

    location: str
    options: TextOptions
    is_dataset: bool = False

    @property
    def files(self) -> list[Path]:
        """Empty for a data set on the Hub.

        In a local one, `datasets` leaves cache files whenever it is mapped.
        """
        if not self.is_dataset:
            return [Path(self.location)]
        found = files_under(Path(self.location)) if os.path.isabs(self.location) else []
        return [file for file in found if not file.name.startswith("cache-")]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def find_inputs(argument: str, options: TextOptions) -> list[TextInput]:
    """What a file, folder, glob or Hub path holds.

    `?column=...&split=...` after it overrides the options.
    """
    names = [option.name for option in fields(options)]
    with_query = re.fullmatch(rf"(.+)\?((?:{'|'.join(names)})=.*)", argument)
    if with_query:
        argument = with_query[1]
        query = dict(parse_qsl(with_query[2]))
        unknown = query.keys() - names
        if unknown:
            raise InputError(f"{argument} has the option {unknown.pop()}. Use {', '.join(names)}.")
        options = replace(options, **query)

    hub_dataset = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?", argument)
    if hub_dataset:
        repository, revision = hub_dataset.groups()
        options = replace(options, revision=revision or options.revision)
        return [TextInput(repository, options, is_dataset=True)]

    local = download(argument) if argument.startswith(HUB) else argument
    paths = []
    for path in matches(local):
        is_dataset = _is_saved_dataset(path) or options.subset or options.split
        if path.is_dir() and not is_dataset:
            paths += _text_files(path, options)
        else:
            paths.append(path)
    paths = each_once(path.absolute() for path in paths)
    twin = held_out_twin(path for path in paths if suffix_of(path) not in SOURCE_SUFFIXES)
    if twin:
        raise InputError(
            f"{argument} holds both training and held-out text, such as {twin.name}, and would be "
            "read as one. Name those that you mean, as in '*train*'; to read both, give each as "
            "an argument of its own."
        )
    return [TextInput(str(path), options, is_dataset=path.is_dir()) for path in paths]


def read_records(source: TextInput, separator: str = END_OF_TEXT) -> Generator[Record, None, None]:
    """A long document comes in pieces.

    In plain text, a line of only a separator ends a document.
    """
    with read_errors(source.location):
        found = _from_dataset(source) if source.is_dataset else _from_file(source, separator)
        for record in found:
            size = records.PIECE
            if len(record.text) <= size or not record.ends_document or record.conversation:
                yield record
            else:
                parts = (record.text[at : at + size] for at in range(0, len(record.text), size))
                yield from records.in_pieces(parts)


def _from_file(source: TextInput, separator: str) -> Iterator[Record]:
    path, options = Path(source.location), source.options
    kind = _format_of(path, options)
    if kind in ("parquet", "arrow"):
        yield from records.from_table(path, options.column, is_parquet=kind == "parquet")
        return
    with open_text(path, options.encoding) as file:
        if kind == "jsonl":
            yield from records.from_json(file, path, options.column)
        elif kind == "text":
            separators = [separator, END_OF_TEXT]
            yield from records.from_plain_text(file, path, options.boundary, separators)
        else:
            yield from records.from_csv(file, path, options.column, is_tsv=kind == "tsv")


def _format_of(path: Path, options: TextOptions) -> str:
    if options.format:
        return OTHER_FORMAT_NAMES.get(options.format, options.format)
    by_name = format_by_name(path)
    if by_name not in (None, "text"):
        return str(by_name)
    row = _first_json_row(path, options)
    has_column = row is not None and records.find_columns(list(row), options.column)
    if by_name is None and has_column:
        return "jsonl"
    if has_column or (row and by_name is None):
        raise InputError(
            f"{path} begins like JSON Lines. Say what it is with --format jsonl or --format text."
        )
    return "text"


def _first_json_row(path: Path, options: TextOptions) -> dict[str, Any] | None:
    with open_text(path, options.encoding) as file:
        start = file.read(64).lstrip()
        if not start.startswith(("{", "[")):
            return None
        start += file.read(LONGEST_PEEK)
    with suppress(ValueError, RecursionError):
        row, _ = json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())
        return row if isinstance(row, dict) else None
    return None


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _text_files(folder: Path, options: TextOptions) -> list[Path]:
    everything = each_once(files_under(folder))
    files = [file for file in everything if _holds_text(file, options)]
    if not files:
        raise InputError(
            f"{folder} holds no text files, and no table with a column "
            f"{options.column or records.TEXT!r}. "
            "Name other files with a glob, and say what they are with --format or --column."
        )
    others = set(everything) - set(files)
    if others:
        kinds = ", ".join(sorted({suffix_of(file) or file.name for file in others})[:5])
        log.warning(
            f"{len(others):,} files in {folder} are left out ({kinds}). A glob would take them."
        )
    return files


def _holds_text(file: Path, options: TextOptions) -> bool:
    """Among a folder's files, a table or a file without a suffix may be anything.

    Those count by their content.
    """
    kind = format_by_name(file)
    if kind in ("text", "jsonl", "parquet"):
        return True
    if kind is None and suffix_of(file):
        return False
    if options.format:
        return True
    with suppress(InputError, OSError, EOFError):
        if kind is None:
            row = _first_json_row(file, options) or {}
            return bool(records.find_columns(list(row), options.column))
        return next(read_records(TextInput(str(file), options)), None) is not None
    return False


def _from_dataset(source: TextInput) -> Iterator[Record]:
    import datasets

    options = source.options
    split = options.split or "train"
    if _is_saved_dataset(Path(source.location)):
        dataset = datasets.load_from_disk(source.location)
    else:
        dataset = datasets.load_dataset(
            source.location, options.subset, revision=options.revision, streaming=True
        )
    if isinstance(dataset, dict):
        if split not in dataset:
            raise InputError(
                f"{source.location} has no split {split}. Use --split with one of "
                f"{', '.join(dataset)}."
            )
        dataset = dataset[split]
    for number, row in enumerate(dataset, 1):
        yield records.from_table_row(row, options.column, f"{source.location}, row {number}")
