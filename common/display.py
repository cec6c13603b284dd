"""Text on its way to other eyes: a terminal, a log, a report, a card or a tracker."""

import json
import re
from typing import Any

# Control characters but for tabs and line breaks, the marks that reverse text, and bytes that are
# no text.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
HIDDEN = "***"
URL_LOGIN = re.compile(r"(?<=://)([^\s/:@]*:)[^\s]*@")
URL_QUERY = re.compile(
    r"(?i)([?&][\w.-]*(?:sig|token|key|secret|password|credential)[\w.-]*=)[^\s&'\"]+"
)
FOLDERS_OF_PATH = re.compile(r"""(?<![\w:/.*~-])/(?:[^/\n'",;:]+/)+(?=[^/\s]+/[^/\s])""")


def inert(text: str) -> str:
    """With nothing in it that a terminal would obey."""
    return CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def without_secrets(value: Any) -> Any:
    """Text, or what YAML holds, without the passwords and signatures of its URLs."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, str) and "://" in value:
        return URL_QUERY.sub(rf"\1{HIDDEN}", URL_LOGIN.sub(rf"\1{HIDDEN}@", value))
    return value


def for_sharing(text: str) -> str:
    """For what leaves the machine. Of an absolute path, only the last two parts stay."""
    return inert(FOLDERS_OF_PATH.sub(".../", without_secrets(text)))


def first_line(error: BaseException) -> str:
    """Of another library's message, which may be long or empty."""
    return (str(error).strip() or repr(error)).splitlines()[0]


def counted(number: float, noun: str) -> str:
    """As in "1 process" and "1,024 processes"."""
    if number == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,.10g} {noun}{ending}"


def duration(seconds: float) -> str:
    """In the unit that a person would choose."""
    for unit, length, up_to in (("seconds", 1, 100), ("minutes", 60, 100), ("hours", 3600, 72)):
        if seconds < length * up_to:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86_400:.1f} days"


def in_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.3g} {unit}"
    return f"{count / 1e3:.3g} kB"


def short_count(number: float) -> str:
    """As a recipe may write it, such as 124M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def settings_in_words(settings: dict[str, Any]) -> str:
    """Each key by its last part, where that tells it from the others."""
    endings = [key.rpartition(".")[2] for key in settings]
    words = []
    for ending, (key, value) in zip(endings, settings.items(), strict=True):
        if type(value) is int and value >= 10_000 and float(f"{value:.3g}") == value:
            value = short_count(value)
        name = ending if endings.count(ending) == 1 else key
        words.append(f"{name}={value_as_text(value)}")
    return " ".join(words)


def value_as_text(value: Any) -> str:
    """A setting as a recipe would write it: text bare, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
