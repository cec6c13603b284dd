"""The CSV file that `fit` reads: a row for each run, with its parameters, tokens and loss."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.schema import parse_number
from tokenmill.data import csv_rows
from tokenmill.data.records import find_columns
from tokenmill.data.text_files import format_by_name, open_text, read_errors

log = logging.getLogger(__name__)

COLUMNS = ("parameters", "tokens", "loss")
# What tables hold in place of the loss of a run that has diverged or not finished.
NO_LOSS = ("", "-", "nan", "inf", "n/a", "na", "#n/a", "none", "null")
# A smaller count is in millions or billions, which the table does not say.
SMALLEST_COUNT = 1000
# One comma or point alone may be a decimal one, as in 124.439 millions.
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(([ ']\d{3})+|(,\d{3}){2,}|(\.\d{3}){2,})")
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3} ?[kmbt]", re.IGNORECASE)  # as in 1,400B


def read_table(path: Path) -> Iterator[tuple[float, float, float]]:
    """The parameters, tokens and loss of each row that has a loss."""
    for row in _rows(path):
        where = f"{path}, line {row.line}"
        if row.fault:
            raise InputError(f"{where}: {row.fault}. Correct that row.")
        # Full-width digits and no-break spaces become plain ones.
        cells = [unicodedata.normalize("NFKC", cell).strip() for cell in row.cells.values()]
        parameters, tokens, loss = cells
        if loss.lower() in NO_LOSS:
            log.warning(f"{where} is left out: it has no loss.")
            continue
        yield (
            _count(parameters, f"{where}: parameters"),
            _count(tokens, f"{where}: tokens"),
            _loss(loss, f"{where}: loss"),
        )


def _rows(path: Path) -> list[csv_rows.CsvRow]:
    with read_errors(path), open_text(path) as file:
        try:
            rows = list(csv_rows.read_rows(file, _columns, is_tsv=format_by_name(path) == "tsv"))
        except csv_rows.NoHeader as error:
            raise InputError(
                f"{path} has no header with the columns {', '.join(COLUMNS)}; it begins "
                f"{str(error)!r}. Save it as CSV with those."
            ) from error
    if not rows:
        raise InputError(f"{path} has only its header. Add a row for each run.")
    return rows


def _columns(names: list[str]) -> list[str]:
    found = [name for column in COLUMNS for name in find_columns(names, column)]
    return found if len(found) == len(COLUMNS) else []


def _count(text: str, cell: str) -> float:
    if GROUPED_DIGITS.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    number = parse_number(text.replace(",", "."))
    if number is None or number < SMALLEST_COUNT or THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise InputError(
            f"{cell} is {text!r}. Write the whole count, as in 124000000, 1.24e8 or 124M."
        )
    return number


def _loss(text: str, cell: str) -> float:
    number = parse_number(text.replace(",", "."))
    if number is None or number <= 0:
        raise InputError(f"{cell} is {text!r}. Give a number above 0, or leave the row out.")
    return number
