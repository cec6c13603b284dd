"""The rows of a CSV file as people and spreadsheets write it.

Any common delimiter will do, and a title may stand above the header.
"""

import csv
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TextIO

DELIMITERS = ",;\t|"
ROWS_BEFORE_HEADER = 20
LONGEST_FIELD = 2**28  # characters

# From a row's fields to the columns to read. Empty if that row is not the header.
ChooseColumns = Callable[[list[str]], list[str]]


class NoHeader(ValueError):
    """Its message is the start of the file's first line."""


class CsvRow(NamedTuple):
    line: int
    cells: dict[str, str]  # of the chosen columns, in their order
    fault: str | None = None


def read_rows(file: TextIO, choose: ChooseColumns, is_tsv: bool) -> Iterator[CsvRow]:
    """The header is the first row that has the columns, and its delimiter is the file's."""
    csv.field_size_limit(LONGEST_FIELD)
    first_lines = list(islice(file, ROWS_BEFORE_HEADER))
    start, delimiter, names = _find_header(first_lines, choose, is_tsv)
    wanted = {name: names.index(name) for name in choose(names)}
    is_spaced = f"{delimiter} " in first_lines[start - 1]  # then so are the rows
    for line, fields in _parse(chain(first_lines[start:], file), start + 1, delimiter, is_spaced):
        if isinstance(fields, csv.Error):
            yield CsvRow(line, {}, f"its quotes do not pair up ({fields})")
        elif fields == names or _are_blank(fields):
            continue  # the header comes again in files joined by `cat`
        elif len(fields) <= max(wanted.values()) or not _are_blank(fields[len(names) :]):
            yield CsvRow(line, {}, f"{len(fields)} fields, where the header has {len(names)}")
        else:
            yield CsvRow(line, {name: fields[index] for name, index in wanted.items()})


def _are_blank(fields: list[str]) -> bool:
    return not any(field.strip() for field in fields)


def _find_header(
    lines: list[str], choose: ChooseColumns, is_tsv: bool
) -> tuple[int, str, list[str]]:
    """The number of its line, its delimiter and its names."""
    delimiters = "\t" + DELIMITERS if is_tsv else DELIMITERS
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if choose(names):
                return number, delimiter, names
    raise NoHeader(next((line.strip()[:200] for line in lines if line.strip()), ""))


def _parse(
    lines: Iterator[str], number: int, delimiter: str, is_spaced: bool
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row's fields, or its parsing error, with the number of its first line.

    Between tabs, quotes that do not pair up are text, as many tools write it.
    """
    taken: list[str] = []  # the lines of the current row; a quoted field may span several
    again: deque[str] = deque()  # lines that a broken row swallowed, to be parsed anew

    def take() -> str:
        line = again.popleft() if again else next(lines)
        taken.append(line)
        return line

    while True:
        taken.clear()
        try:
            reader = csv.reader(
                iter(take, None), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
            )
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter == "\t":
                yield number, taken[0].removesuffix("\n").split("\t")
            else:
                yield number, error
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        number += len(taken)
