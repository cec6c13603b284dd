"""Megatron's flags, the recipe that grows from them, and a verdict on each flag."""

import difflib
import re
from typing import Any

from tokenmill import InputError
from tokenmill.common.schema import parse_number
from tokenmill.tools.megatron.verdicts import UNKNOWN, Verdict, verdict_on

# Other versions' names.
ALIASES = {
    "layernorm-epsilon": "norm-epsilon",
    "rotary-position-embeddings-theta": "rotary-base",
    "persistent-save-interval": "save-interval",
    "encoder-num-layers": "num-layers",
    "encoder-seq-length": "seq-length",
    "cpu-optimizer": "optimizer-cpu-offload",
}


def _split_joined(words: list[str]) -> list[str]:
    """A shell array's "--flag value" may arrive as one word."""
    parts = []
    for word in words:
        if re.match(r"--[\w-]+\s", word):
            parts.extend(word.split())
        else:
            parts.append(word)
    return parts


class Translation:
    """Flags are named in lower case, with hyphens and without the leading two."""

    def __init__(self, words: list[str]) -> None:
        self.given: dict[str, list[str]] = {}
        self.spelling: dict[str, str] = {}
        self.values: dict[str, Any] = {}  # what the recipe's YAML will hold
        self.defaults: dict[str, Any] = {}  # Megatron's, for absent flags
        self.notes: list[str] = []
        self._verdicts: dict[str, Verdict] = {}
        self._asked: set[str] = set()  # flags read so far: the suggestions for a misspelt one
        values: list[str] = []
        for word in _split_joined(words):
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                name = flag[2:].lower().replace("_", "-")
                name = ALIASES.get(name, name)
                self.spelling[name] = flag
                # As in Megatron, the last one wins.
                values = [value] if equals else []
                self.given[name] = values
            elif self.given:
                values.append(word)
            elif not word.endswith(".py"):
                raise InputError(
                    f"{word!r} is no flag. After --, give only what follows pretrain_gpt.py."
                )

    def words(self, name: str) -> list[str]:
        self._asked.add(name)
        if self.given.get(name) in ([], [""]):
            raise InputError(f"{self.spelling[name]} has no value. Give it one, or remove it.")
        return self.given.get(name, [])

    def switch(self, name: str) -> bool:
        self._asked.add(name)
        if self.given.get(name):
            raise InputError(
                f"{self.spelling[name]} takes no value, but {self.given[name][0]!r} follows. "
                "Remove that."
            )
        return name in self.given

    def text(self, name: str, default: Any = None) -> Any:
        words = self.words(name)
        if len(words) > 1:
            raise InputError(
                f"{self.spelling[name]} takes one value, not {' '.join(words)!r}. Quote or remove "
                "some."
            )
        if not words and default is not None:
            self.defaults[name] = default
        return words[0] if words else default

    def number(self, name: str, default: float | None = None) -> Any:
        text = self.text(name, default)
        if name not in self.given:
            return default
        number = parse_number(text)
        if number is None or number < 0:
            raise InputError(f"{self.spelling[name]} is {text!r}. Give a number of 0 or more.")
        return number

    def count(self, name: str, default: int | None = None) -> Any:
        number = self.number(name, default)
        if number is not None and (number < 1 or number % 1):
            raise InputError(f"{self.spelling[name]} is {number}. Give a whole number above 0.")
        return number

    def require(self, *names: str) -> None:
        missing = [f"--{name}" for name in names if name not in self.given]
        if missing:
            raise InputError(
                f"Megatron has no default for {', '.join(missing)}. Add what is missing to the "
                "flags."
            )

    def get(self, key: str) -> Any:
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def put(self, key: str, value: Any, *flags: str) -> None:
        """Set a key, unless `value` is None, and record `flags` as its cause."""
        if value is None:
            return
        if isinstance(value, float):  # 3e-5 / 3e-4 is to read 0.1
            value = int(value) if value.is_integer() else float(f"{value:.15g}")
        *sections, last = key.split(".")
        holder = self.values
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[last] = value
        self._judge(Verdict("mapped", key), flags)

    def put_text(self, key: str, flag: str) -> None:
        self.put(key, self.text(flag), flag)

    def put_number(self, key: str, flag: str, default: float | None = None) -> None:
        self.put(key, self.number(flag, default), flag)

    def put_count(self, key: str, flag: str, default: int | None = None) -> None:
        self.put(key, self.count(flag, default), flag)

    def put_switch(self, key: str, flag: str) -> None:
        """Set a key to true if the flag is given, and leave it unset otherwise."""
        if self.switch(flag):
            self.put(key, True, flag)

    def skip(self, reason: str, *flags: str) -> None:
        """Those of `flags` that have set nothing are not needed."""
        unjudged = tuple(name for name in flags if name not in self._verdicts)
        self._judge(Verdict("not needed", reason), unjudged)

    def refuse(self, reason: str, *flags: str, is_error: bool = True) -> None:
        self._judge(Verdict("unsupported", reason, is_error), flags)

    def _judge(self, verdict: Verdict, flags: tuple[str, ...]) -> None:
        """A later verdict replaces an earlier one, unless that is an error."""
        for name in flags:
            earlier = self._verdicts.get(name)
            if earlier is None or not earlier.is_error:
                self._verdicts[name] = verdict

    def verdicts(self) -> list[tuple[str, Verdict]]:
        """Each flag as it was typed, in the order given."""
        found = []
        for name, values in self.given.items():
            verdict = self._verdicts.get(name) or verdict_on(name, values)
            if verdict is UNKNOWN:
                near = difflib.get_close_matches(name, self._asked, n=1, cutoff=0.85)
                if near:
                    reason = f"it is unknown; the nearest is --{near[0]}"
                    verdict = Verdict("unsupported", reason, is_error=True)
            shown = values if len(" ".join(values)) <= 24 else ["..."]
            found.append((" ".join([self.spelling[name], *shown]), verdict))
        return found
