"""The documents of one file or data set, streamed.

A document that cannot be read is a record with a fault.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tokenmill import InputError
from tokenmill.data import csv_rows
from tokenmill.data.chat.conversation import (
    LISTS,
    BrokenConversation,
    Conversation,
    columns_of_conversation,
    conversation_in,
)

PIECE = 2**18  # characters: a longer document is tokenized in pieces, so that memory stays bounded
LARGEST_ARRAY = 2**28  # characters of a JSON array, which has to be parsed whole
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
WRONG_ENCODING = "not UTF-8 or UTF-16 text (--encoding names another, such as cp1252)"
WHOLE_FILE, BLANK_LINES, EACH_LINE = "none", "blank", "line"
TEXT = "text"

Column = str | None  # None takes a conversation if there is one, and else TEXT


class Record(NamedTuple):
    text: str
    ends_document: bool = True
    fault: str | None = None  # where the record is, and why it cannot be read
    conversation: Conversation | None = None  # of which `text` is all that is said


def in_pieces(parts: Iterable[str]) -> Iterator[Record]:
    """One document, cut only between a word and the space after it, where tokenizers cut anyway."""
    waiting: list[str] = []
    size = 0
    for part in parts:
        if size >= PIECE:
            text = "".join(waiting)
            up_to_last_word = re.match(r"(?s).*\w(?=[ \n])", text)
            cut = up_to_last_word.end() if up_to_last_word else len(text)
            yield Record(text[:cut], ends_document=False)
            waiting = [text[cut:]]
            size = len(text) - cut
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
            bad = NOT_TEXT.search(piece.text)
            if bad:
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
        while text_part := file.read(PIECE):
            yield (0, 1), text_part
        return
    number = 0  # of the document
    line = 1
    first_line: int | None = None  # None until the document has text
    line_break = ""  # held back, since the one before a boundary belongs to the boundary
    for text in _split_lines(file, split_on, separators):
        if text is None:
            number += 1
            first_line = None
            line_break = ""
        elif text in ("\n", "") and first_line is None and number:
            # Line breaks right after a boundary belong to it too.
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
    starts_line = True
    unfinished = ""
    while line := file.readline(PIECE):
        ends_line = line.endswith("\n") or len(line) < PIECE
        is_whole_line = starts_line and ends_line
        starts_line = ends_line
        if split_on == EACH_LINE:
            yield line
            if ends_line:
                yield None
        elif split_on is None or split_on == BLANK_LINES:
            boundaries = separators if split_on is None else [""]
            if is_whole_line and line.strip() in boundaries:
                yield None
                yield "\n"  # so that the boundary's line is counted
            else:
                yield line
        else:
            *ended, rest = (unfinished + line).split(split_on)
            for part in ended:
                if part:
                    yield part
                yield None
            # A marker may straddle two parts of a long line, so the tail waits for the next.
            kept = len(rest) if ends_line else max(0, len(rest) - len(split_on))
            yield rest[:kept]
            unfinished = rest[kept:]
    if unfinished:
        yield unfinished


def from_json(file: TextIO, path: Path, column: Column) -> Iterator[Record]:
    started = False
    lines = iter(lambda: file.readline(LARGEST_ARRAY), "")
    for number, line in enumerate(lines, 1):
        # Files joined by `cat` keep their BOMs.
        line = line.strip().removeprefix("\ufeff")
        if not line:
            continue
        if not started and (line[0] == "[" or line == "{"):
            # An array or an indented object, not JSON Lines.
            text = line + "\n" + file.read(LARGEST_ARRAY)
            yield from _from_json_whole(path, text, number, column)
            return
        started = True
        try:
            yield from_row(json.loads(line), column, f"{path}, line {number}")
        except json.JSONDecodeError as error:
            fault = f"{path}, line {number}: not JSON ({error.msg}, column {error.colno})"
            yield Record("", fault=fault)


def _from_json_whole(path: Path, text: str, first_line: int, column: Column) -> Iterator[Record]:
    if len(text) >= LARGEST_ARRAY:
        raise InputError(
            f"{path} is a JSON array of over {LARGEST_ARRAY >> 20} MB. "
            "Make it JSON Lines: jq -c '.[]'"
        )
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line}: not JSON ({error.msg}). Fix it, or write a record per line."
        ) from error
    rows = content if isinstance(content, list) else [content]
    for number, row in enumerate(rows, 1):
        yield from_row(row, column, f"{path}, record {number}")


def from_csv(file: TextIO, path: Path, column: Column, is_tsv: bool) -> Iterator[Record]:
    try:
        for row in csv_rows.read_rows(file, partial(find_columns, column=column), is_tsv):
            where = f"{path}, line {row.line}"
            if row.fault:
                yield Record("", fault=f"{where}: {row.fault}")
            else:
                yield from_row(row.cells, column, where)
    except csv_rows.NoHeader as error:
        raise InputError(
            f"{path} has no header with a column {column or TEXT!r}; it begins {str(error)!r} "
            "(--column chooses one)."
        ) from error


def from_table(path: Path, column: Column, is_parquet: bool) -> Iterator[Record]:
    import pyarrow.ipc
    import pyarrow.parquet

    with pyarrow.OSFile(str(path)) as file:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            names = _require_columns(table.schema_arrow.names, column, path)
            batches = table.iter_batches(256, columns=names)
        elif file.read_at(6, 0) == b"ARROW1":
            table = pyarrow.ipc.open_file(file)
            names = _require_columns(table.schema.names, column, path)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            file.seek(0)
            batches = pyarrow.ipc.open_stream(file)
            names = _require_columns(batches.schema.names, column, path)
        rows = (row for batch in batches for row in batch.select(names).to_pylist())
        for number, row in enumerate(rows, 1):
            yield from_table_row(row, column, f"{path}, row {number}")


def _require_columns(names: Sequence[str], column: Column, path: Path) -> list[str]:
    found = find_columns(names, column)
    if not found:
        raise InputError(f"{path} has {_no_column(names, column)}.")
    return found


def from_table_row(row: dict[str, Any], column: Column, where: str) -> Record:
    return from_row({name: _without_nulls(value) for name, value in row.items()}, column, where)


def _without_nulls(value: Any) -> Any:
    """A table gives every message and every tool call each key that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def from_row(row: Any, column: Column, where: str) -> Record:
    conversation = None
    if isinstance(row, dict):
        names = find_columns(list(row), column)
        if not names:
            return Record("", fault=f"{where}: {_no_column(list(row), column)}")
        if columns_of_conversation(names) and (column is None or isinstance(row[names[0]], list)):
            try:
                conversation = conversation_in({name: row[name] for name in names}, where)
            except BrokenConversation as error:
                return Record("", fault=f"{where}: {error}")
        row = conversation.text if conversation else row[names[0]]
        row = "" if row is None else row
    if not isinstance(row, str):
        return Record("", fault=f"{where}: a {type(row).__name__} where text should be")
    try:
        row.encode()
    except UnicodeEncodeError:
        return Record("", fault=f"{where}: {WRONG_ENCODING}")
    return Record(row, conversation=conversation)


def find_columns(names: Sequence[str], column: Column) -> list[str]:
    """Those of a conversation, or the one of text.

    That has the exact name, or is the only one that differs just in case and surrounding spaces.
    """
    of_conversation = columns_of_conversation(names)
    if of_conversation and (column is None or (column in LISTS and column == of_conversation[0])):
        return of_conversation
    wanted = column or TEXT
    if wanted in names:
        return [wanted]
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    return alike if len(alike) == 1 else []


def _no_column(names: Sequence[str], column: Column) -> str:
    return f"no column {column or TEXT!r}, only {', '.join(names) or 'none'} (--column chooses one)"
