"""Finding Megatron's command line in a file: alone, continued over lines, or in a job log."""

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
FLAG_NAME = re.compile(r"--[A-Za-z][\w-]*")
MODEL_FLAG = re.compile(r"(?<!\S)--(num.layers|hidden.size|seq.length)[\s=]")
SCRIPT = re.compile(r"""\.py["']?\s|\s--\s""")  # the flags before it are a launcher's
COLOUR = re.compile(r"\x1b\[[\d;]*m")
LEADING_FLAG = re.compile(r"""(\w+\+?=)?[("'\s]*--[A-Za-z]""")
BLEND = re.compile(r"(\d[\d.]*\s+[\w/.]\S*\s*)+")
SHELL_OPERATOR = re.compile(r"\d?[<>]|[|&;]")


def read_command(path: Path) -> list[str]:
    """The words that follow the script's name."""
    lines = dict(_joined_lines(_read_text(path)))
    scripted, bare = _candidates(lines)
    if scripted:
        number = max(scripted)
        command = scripted[number]
    elif bare:
        # The line with the most flags, and the last one in a tie.
        number = max(reversed(bare), key=lambda at: len(FLAG.findall(bare[at])))
        command = bare[number]
    else:
        raise InputError(
            f"{path} has no line with Megatron's flags, such as --num-layers. Give the command "
            "line as UTF-8 text; the table of arguments that Megatron prints is not read."
        )
    words = _words(command, where=f"{path}, line {number}")

    later = {at: line for at, line in lines.items() if at > number}
    # Flags ahead of a script's command were either expanded into it or belong to another.
    others = later if scripted else {at: line for at, line in lines.items() if at != number}
    stray = _stray_line(others, words, following=min(later, default=0))
    if stray:
        raise InputError(
            f"{path}: line {stray} holds arguments, but is no part of the command on line "
            f"{number}. Join them into one command, with a backslash at the end of each line."
        )
    if any(line.split() != command.split() for line in scripted.values()):
        log.warning(
            f"{path} holds {len(scripted)} commands. The last one is read, on line {number}."
        )
    return words


def _read_text(path: Path) -> str:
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
    return text


def _candidates(lines: dict[int, str]) -> tuple[dict[int, str], dict[int, str]]:
    """Megatron's flags by line number: those after a script's name, and those without one."""
    scripted: dict[int, str] = {}
    bare: dict[int, str] = {}
    for number, line in lines.items():
        model_flag = MODEL_FLAG.search(line)
        if not model_flag:
            continue
        scripts = list(SCRIPT.finditer(line, 0, model_flag.start()))
        if scripts:
            scripted[number] = line[scripts[-1].end() :]
        else:
            first_flag = next(FLAG.finditer(line))
            bare[number] = line[first_flag.start() :]
    return scripted, bare


def _stray_line(lines: dict[int, str], words: list[str], following: int) -> int | None:
    """A line that would be silently lost: flags that the command lacks, or more of its blend."""
    flags = {word.partition("=")[0] for word in words}
    for number, line in lines.items():
        if LEADING_FLAG.match(line) and not flags.issuperset(FLAG_NAME.findall(line)):
            return number
        if number == following and BLEND.fullmatch(line):
            return number
    return None


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, joined after a backslash and where one line of flags follows another."""
    first = 1
    parts: list[str] = []
    is_open = False
    for number, line in enumerate(COLOUR.sub("", text).split("\n"), 1):
        line = re.sub(r"^\d+: ", "", line.strip())  # srun's rank label
        line = _without_comment(line).strip()
        if not line:
            continue
        continues_flags = FLAG.match(line) and parts and FLAG.search(parts[-1])
        if not (is_open or continues_flags):
            yield first, " ".join(parts)
            first = number
            parts = []
        is_open = line.endswith("\\")
        parts.append(line.removesuffix("\\"))
    yield first, " ".join(parts)


def _without_comment(line: str) -> str:
    """As in the shell, a comment begins with a # at the start of a word, outside quotes."""
    for token in re.finditer(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#""", line):
        if token[0] == "#":
            return line[: token.start()]
    return line


def _before_operator(words: list[str]) -> list[str]:
    return list(takewhile(lambda word: not SHELL_OPERATOR.match(word), words))


def _words(line: str, where: str) -> list[str]:
    # The second try drops the last quote, which may close a sh -c "..." that opened earlier.
    for text in (line, re.sub(r"""["'][^"']*$""", "", line)):
        with suppress(ValueError):
            quoted = shlex.split(text, posix=False)
            words = _before_operator(shlex.split(text))
            break
    else:
        raise InputError(f"{where}: a quote is not closed. Close it, or give the flags after --.")
    for word in _before_operator(quoted):
        if word.startswith(("\N{EN DASH}", "\N{EM DASH}")):
            raise InputError(f"{where}: {word} begins with a typographic dash. Type two hyphens.")
        variable = re.search(r"\$[{(]?\w+[)}]?", word.partition("'")[0])
        if variable:
            raise InputError(
                f"{where}: {variable[0]} has no value here, since no script is run. Give the line "
                "that the job printed, or call this command from the script, with the flags "
                "after --."
            )
    return words
