"""The documents of one file or data set, streamed.

A document that cannot be read is a record with a fault.
"""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tokenmill import InputError

PIECE = 2**18  # characters: a longer document is tokenized in pieces, so that memory stays bounded
LARGEST_ARRAY = 2**28  # characters of a JSON array, which has to be parsed whole
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
WRONG_ENCODING = "not UTF-8 or UTF-16 text (--encoding names another, such as cp1252)"
DELIMITERS, ROWS_BEFORE_HEADER = ",;\t|", 20
WHOLE_FILE, BLANK_LINES, EACH_LINE = "none", "blank", "line"


class Record(NamedTuple):
    text: str
    ends_document: bool = True
    fault: str | None = None  # where the record is, and why it cannot be read


def in_pieces(parts: Iterable[str]) -> Iterator[Record]:
    """One document, cut only between a word and the space after it, where tokenizers cut anyway."""
    waiting, size = list[str](), 0
    for part in parts:
        if size >= PIECE:
            text = "".join(waiting)
            border = re.match(r"(?s).*\w(?=[ \n])", text)
            cut = border.end() if border else len(text)
            yield Record(text[:cut], ends_document=False)
            waiting, size = [text[cut:]], len(text) - cut
        waiting.append(part)
        size += len(part)
    yield Record("".join(waiting))


def from_plain_text(
    file: TextIO, path: Path, split_on: str | None, separators: Sequence[str]
) -> Iterator[Record]:
    """Without `split_on`, a line that holds only one of the `separators` ends a document."""
    parts = _numbered_parts(file, split_on, separators)
    is_empty = True
    for (_, line), document in groupby(parts, key=lambda part: part[0]):
        for piece in in_pieces(text for _, text in document):
            if bad := NOT_TEXT.search(piece.text):
                where = line + piece.text.count("\n", 0, bad.start())
                yield Record("", piece.ends_document, f"{path}, line {where}: {WRONG_ENCODING}")
            else:
                yield piece
            line += piece.text.count("\n")
            is_empty = False
    if is_empty:
        yield Record("")


def _numbered_parts(
    file: TextIO, split_on: str | None, separators: Sequence[str]
) -> Iterator[tuple[tuple[int, int], str]]:
    """The file's text in parts, each with its document's number and first line.

    No boundary is in any part.
    """
    if split_on == WHOLE_FILE:
        yield from (((0, 1), text) for text in iter(lambda: file.read(PIECE), ""))
        return
    number, line, first_line = 0, 1, None
    line_break = ""  # held back, since the one before a boundary belongs to that
    for text in _split_lines(file, split_on, separators):
        if text is None:
            number, first_line, line_break = number + 1, None, ""
        elif text in ("\n", "") and first_line is None and number:  # and so do those after one
            line += len(text)
        else:
            first_line = first_line or line
            yield (number, first_line), line_break + text.removesuffix("\n")
            line_break = "\n" if text.endswith("\n") else ""
            line += len(line_break)
    if first_line and not number:  # a file that is one document stays as it is
        yield (number, first_line), line_break


def _split_lines(
    file: TextIO, split_on: str | None, separators: Sequence[str]
) -> Iterator[str | None]:
    """Lines or parts of lines, with None where a document ends."""
    starts_line, unfinished = True, ""
    for line in iter(lambda: file.readline(PIECE), ""):
        ends_line = line.endswith("\n") or len(line) < PIECE
        is_whole, starts_line = starts_line and ends_line, ends_line
        if split_on == EACH_LINE:
            yield from (line, None) if ends_line else (line,)
        elif split_on in (None, BLANK_LINES):
            is_boundary = is_whole and line.strip() in ([""] if split_on else separators)
            yield from (None, "\n") if is_boundary else (line,)
        else:
            assert split_on is not None
            *ended, rest = (unfinished + line).split(split_on)
            for part in ended:
                yield from (part, None) if part else (None,)
            # A marker may straddle the cut.
            kept = len(rest) if ends_line else max(0, len(rest) - len(split_on))
            yield rest[:kept]
            unfinished = rest[kept:]
    if unfinished:
        yield unfinished


def from_json(file: TextIO, path: Path, column: str) -> Iterator[Record]:
    started = False
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ARRAY), ""), 1):
        # Files joined by `cat` keep their BOMs.
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        if not started and (line[0] == "[" or line == "{"):
            yield from _from_json_whole(
                path, line + "\n" + file.read(LARGEST_ARRAY), number, column
            )
            return
        started = True
        try:
            yield from_row(json.loads(line), column, f"{path}, line {number}")
        except json.JSONDecodeError as error:
            yield Record(
                "", fault=f"{path}, line {number}: not JSON ({error.msg}, column {error.colno})"
            )


def _from_json_whole(path: Path, text: str, first_line: int, column: str) -> Iterator[Record]:
    if len(text) >= LARGEST_ARRAY:
        raise InputError(
            f"{path} is a JSON array of over {LARGEST_ARRAY >> 20} MB. Make it JSON Lines: jq -c "
            "'.[]'"
        )
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line}: not JSON ({error.msg}). Mend it, or write a record per line."
        ) from None
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield from_row(row, column, f"{path}, record {number}")


def from_csv(file: TextIO, path: Path, column: str, is_tsv: bool) -> Iterator[Record]:
    """The header is the first row that names the column, and its delimiter is the file's."""
    csv.field_size_limit(LARGEST_ARRAY)
    first_lines = list(islice(file, ROWS_BEFORE_HEADER))
    start, delimiter, names = _find_header(first_lines, path, column, is_tsv)
    index = names.index(find_column(names, column) or column)
    for number, fields in _csv_rows(chain(first_lines[start:], file), start + 1, delimiter):
        where = f"{path}, line {number}"
        if isinstance(fields, csv.Error):
            yield Record("", fault=f"{where}: its quotes do not pair up ({fields})")
        # Files joined by `cat` repeat the header.
        elif fields == names or not any(field.strip() for field in fields):
            continue
        elif len(fields) <= index or any(field.strip() for field in fields[len(names) :]):
            yield Record(
                "", fault=f"{where}: {len(fields)} fields, where the header has {len(names)}"
            )
        else:
            yield from_row(fields[index], column, where)


def _find_header(
    lines: list[str], path: Path, column: str, is_tsv: bool
) -> tuple[int, str, list[str]]:
    """The number of its line, its delimiter and its names."""
    delimiters = "\t" + DELIMITERS if is_tsv else DELIMITERS
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if find_column(names, column):
                return number, delimiter, names
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise InputError(
        f"{path} has no header with a column {column!r}; it begins {first!r} (--column chooses "
        "one)."
    )


def _csv_rows(
    lines: Iterator[str], number: int, delimiter: str
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each with its first line's number.

    Between tabs, quotes that do not pair up are text, as many tools write it.
    """
    taken, again = list[str](), deque[str]()

    def take() -> str:
        taken.append(again.popleft() if again else next(lines))
        return taken[-1]

    while True:
        taken.clear()
        try:
            yield number, next(csv.reader(iter(take, None), delimiter=delimiter, strict=True))
        except StopIteration:
            return
        except csv.Error as error:
            yield number, taken[0].removesuffix("\n").split("\t") if delimiter == "\t" else error
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        number += len(taken)


def from_table(path: Path, column: str, is_parquet: bool) -> Iterator[Record]:
    import pyarrow.ipc
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as file:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            name = _require_column(table.schema_arrow.names, column, path)
            batches = table.iter_batches(256, columns=[name])
        elif file.read_at(6, 0) == b"ARROW1":
            table = pyarrow.ipc.open_file(file)
            name = _require_column(table.schema.names, column, path)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            file.seek(0)
            batches = pyarrow.ipc.open_stream(file)
            name = _require_column(batches.schema.names, column, path)
        for number, value in enumerate((value for batch in batches for value in batch[name]), 1):
            yield from_row({name: value.as_py()}, name, f"{path}, row {number}")


def _require_column(names: Sequence[str], column: str, path: Path) -> str:
    if (name := find_column(names, column)) is None:
        raise InputError(f"{path} has {_no_column(names, column)}.")
    return name


def from_row(row: Any, column: str, where: str) -> Record:
    if isinstance(row, dict):
        if (name := find_column(list(row), column)) is None:
            return Record("", fault=f"{where}: {_no_column(list(row), column)}")
        row = "" if row[name] is None else row[name]
    if not isinstance(row, str):
        return Record("", fault=f"{where}: a {type(row).__name__} where text should be")
    try:
        row.encode()
    except UnicodeEncodeError:
        return Record("", fault=f"{where}: {WRONG_ENCODING}")
    return Record(row)


def find_column(names: Sequence[str], column: str) -> str | None:
    if column in names:
        return column
    alike = [name for name in names if name.strip().lower() == column.lower()]
    return alike[0] if len(alike) == 1 else None


def _no_column(names: Sequence[str], column: str) -> str:
    return f"no column {column!r}, only {', '.join(names) or 'none'} (--column chooses one)"
