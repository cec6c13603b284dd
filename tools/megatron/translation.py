"""Megatron's flags on one side, the recipe that grows from them on the other, and an account of
each flag.
"""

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


class Translation:
    """Flags are named in lower case, with hyphens and without the leading two."""

    def __init__(self, words: list[str]) -> None:
        self.given: dict[str, list[str]] = {}
        self.spelling: dict[str, str] = {}
        self.values: dict[str, Any] = {}  # what the recipe's YAML will hold
        self.defaults: dict[str, Any] = {}  # Megatron's, for absent flags
        self.notes: list[str] = []
        self._verdicts: dict[str, Verdict] = {}
        self._asked: set[str] = set()
        # A shell array's "--flag value" may arrive as one word.
        words = [
            part
            for word in words
            for part in (word.split() if re.match(r"--[\w-]+\s", word) else [word])
        ]
        values: list[str] = []
        for word in words:
            if word.startswith("--"):
                flag, equals, value = word.partition("=")
                name = flag[2:].lower().replace("_", "-")
                name = ALIASES.get(name, name)
                self.spelling[name] = flag
                # As in Megatron, the last one wins.
                values = self.given[name] = [value] if equals else []
            elif self.given or not word.endswith(".py"):
                if not self.given:
                    raise InputError(
                        f"{word!r} is no flag. After --, give only what follows pretrain_gpt.py."
                    )
                values.append(word)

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
        if len(words := self.words(name)) > 1:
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
        if (number := parse_number(text)) is None or number < 0:
            raise InputError(f"{self.spelling[name]} is {text!r}. Give a number of 0 or more.")
        return number

    def count(self, name: str, default: int | None = None) -> Any:
        if (number := self.number(name, default)) is not None and (number < 1 or number % 1):
            raise InputError(f"{self.spelling[name]} is {number}. Give a whole number above 0.")
        return number

    def require(self, *names: str) -> None:
        if missing := [f"--{name}" for name in names if name not in self.given]:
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

    def skip(self, reason: str, *flags: str) -> None:
        """Those of `flags` that have set nothing are not needed."""
        self._judge(
            Verdict("not needed", reason),
            tuple(name for name in flags if name not in self._verdicts),
        )

    def refuse(self, reason: str, *flags: str, is_error: bool = True) -> None:
        self._judge(Verdict("unsupported", reason, is_error), flags)

    def _judge(self, verdict: Verdict, flags: tuple[str, ...]) -> None:
        self._verdicts |= {
            n: verdict for n in flags if not (n in self._verdicts and self._verdicts[n].is_error)
        }

    def verdicts(self) -> list[tuple[str, Verdict]]:
        """Each flag as it was typed, in the order given."""
        found = []
        for name, values in self.given.items():
            verdict = self._verdicts.get(name) or verdict_on(name, values)
            if verdict is UNKNOWN and (
                near := difflib.get_close_matches(name, self._asked, 1, 0.85)
            ):
                verdict = Verdict(
                    "unsupported", f"it is unknown; the nearest is --{near[0]}", is_error=True
                )
            shown = values if len(" ".join(values)) <= 24 else ["..."]
            found.append((" ".join([self.spelling[name], *shown]), verdict))
        return found
