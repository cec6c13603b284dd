"""Finding Megatron's command line in a file: alone, continued over lines, or among the lines of a
job log.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from tokenmill import InputError

log = logging.getLogger(__name__)

LARGEST_FILE = 2**26
FLAG = re.compile(r"(?<!\S)--[A-Za-z]")
MODEL_FLAG = re.compile(r"(?<!\S)--(num.layers|hidden.size|seq.length)[\s=]")
SCRIPT = re.compile(r"""\.py["']?\s|\s--\s""")  # the flags before it are a launcher's
COLOUR = re.compile(r"\x1b\[[\d;]*m")
LEADING_FLAG = re.compile(r"""(\w+\+?=)?[("'\s]*--[A-Za-z]""")
BLEND = re.compile(r"(\d[\d.]*\s+[\w/.]\S*\s*)+")
SHELL_OPERATOR = re.compile(r"\d?[<>]|[|&;]")


def read_command(path: Path) -> list[str]:
    """The words that follow the script's name."""
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Name a file with Megatron's command line, or give the flags "
            "after --."
        )
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(LARGEST_FILE + 1)
    if len(text) > LARGEST_FILE:
        raise InputError(
            f"{path} is over {LARGEST_FILE >> 20} MB. Cut the command out: grep -e --num-layers "
            "FILE"
        )
    scripted, bare = dict[int, str](), dict[int, str]()
    lines = dict(_joined_lines(text))
    for number, line in lines.items():
        if known := MODEL_FLAG.search(line):
            if ends := [script.end() for script in SCRIPT.finditer(line, 0, known.start())]:
                scripted[number] = line[ends[-1] :]
            else:
                bare[number] = line[next(FLAG.finditer(line)).start() :]
    if not (scripted or bare):
        raise InputError(
            f"{path} has no line with Megatron's flags, such as --num-layers. Give the command "
            "line as UTF-8 text; the table of arguments that Megatron prints is not read."
        )
    number = (
        max(scripted) if scripted else max(reversed(bare), key=lambda n: len(FLAG.findall(bare[n])))
    )
    words = _words((scripted | bare)[number], f"{path}, line {number}")
    others = {n: line for n, line in lines.items() if n != number and (n > number or not scripted)}
    if stray := _stray_line(
        others, words, following=min((n for n in others if n > number), default=0)
    ):
        raise InputError(
            f"{path}: line {stray} holds arguments, but is no part of the command on line "
            f"{number}. Join them into one command, with a backslash at the end of each line."
        )
    if any(line.split() != scripted[number].split() for line in scripted.values()):
        log.warning(
            f"{path} holds {len(scripted)} commands. The last one is read, on line {number}."
        )
    return words


def _stray_line(lines: dict[int, str], words: list[str], following: int) -> int | None:
    """One that would be left out in silence: with flags that the command lacks, or with the rest of
    its blend.
    """
    flags = {word.partition("=")[0] for word in words}
    for number, line in lines.items():
        has_new_flags = LEADING_FLAG.match(line) and not flags.issuperset(
            re.findall(r"--[A-Za-z][\w-]*", line)
        )
        if has_new_flags or (number == following and BLEND.fullmatch(line)):
            return number
    return None


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """A line goes on after a backslash, and a line with flags where the next one starts with a
    flag.
    """
    first, parts, is_open = 1, list[str](), False
    for number, line in enumerate(COLOUR.sub("", text).split("\n"), 1):
        line = _without_comment(re.sub(r"^\d+: ", "", line.strip())).strip()  # after srun's label
        if not line:
            continue
        if not (is_open or (FLAG.match(line) and parts and FLAG.search(parts[-1]))):
            yield first, " ".join(parts)
            first, parts = number, []
        is_open = line.endswith("\\")
        parts.append(line.removesuffix("\\"))
    yield first, " ".join(parts)


def _without_comment(line: str) -> str:
    """As in the shell, a comment begins with a # at the start of a word, outside quotes."""
    for token in re.finditer(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#""", line):
        if token[0] == "#":
            return line[: token.start()]
    return line


def _words(line: str, where: str) -> list[str]:
    # The quote that closes sh -c "..." opened earlier.
    for text in (line, re.sub(r"""["'][^"']*$""", "", line)):
        with suppress(ValueError):
            quoted = shlex.split(text, posix=False)
            words = list(takewhile(lambda word: not SHELL_OPERATOR.match(word), shlex.split(text)))
            break
    else:
        raise InputError(f"{where}: a quote is not closed. Close it, or give the flags after --.")
    for word in takewhile(lambda word: not SHELL_OPERATOR.match(word), quoted):
        if word.startswith(("\N{EN DASH}", "\N{EM DASH}")):
            raise InputError(f"{where}: {word} begins with a typographic dash. Type two hyphens.")
        if variable := re.search(r"\$[{(]?\w+[)}]?", word.partition("'")[0]):
            raise InputError(
                f"{where}: {variable[0]} has no value here, since no script is run. Give the line "
                "that the job printed, or call this command from the script, with the flags "
                "after --."
            )
    return words
