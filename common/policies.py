"""What a field's annotation can say of its key beside the type, as in
`seed: Annotated[int, FixedOnResume(...)]`.

A policy on a section holds for all the keys in it.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill.common.paths import absolute


@dataclass(frozen=True)
class Limit:
    """What a value must be, in words and as a test."""

    words: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Spelling:
    """Turns the ways in which people write a value into the one that its type takes."""

    normalize: Callable[[Any], Any]


@dataclass(frozen=True)
class NameFrom:
    """A name from a registry.

    Plug-ins add to that, so a recipe that is only read back may hold any name.
    """

    names: Callable[[], list[str]]


@dataclass(frozen=True)
class FixedOnResume:
    """A change in the middle of a run is refused.

    A stage may still bring its own value, unless the key is also `WholeRun`.
    """

    harm: str  # what the change would do
    unless_branching: bool = False  # `resume_from` may change it


@dataclass(frozen=True)
class WholeRun:
    """No stage can override it."""


@dataclass(frozen=True)
class Inherited:
    """A stored stage holds only what it overrides of this, so that a later change of the recipe
    reaches the stage.
    """


@dataclass(frozen=True)
class Incidental:
    """It says where or how a run is carried out.

    A change of any other key makes it another experiment.
    """


def _absolute_paths(value: Any) -> Any:
    """What is no path at all stays, for its type to refuse."""
    if isinstance(value, list):
        return [_absolute_paths(item) for item in value]
    if isinstance(value, bool):
        return absolute(str(value).lower())
    if isinstance(value, str | int | float | os.PathLike) and value != "":
        return absolute(str(value))
    return value


def _absolute_if_local(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute_if_local(item) for item in value]
    if isinstance(value, dict):  # a tokenizer's files
        return {name: _absolute_paths(path) for name, path in value.items()}
    if isinstance(value, str | int | float | os.PathLike) and os.path.exists(
        os.path.expanduser(str(value))
    ):
        return _absolute_paths(value)
    return value


def _as_words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _in_lower_case(value: Any) -> Any:
    if value is None:
        return "none"
    return value.strip().lower() if isinstance(value, str) else value


LOWER_CASE = Spelling(_in_lower_case)  # for a name among choices
PATH = Spelling(_absolute_paths)
PATH_OR_HUB_ID = Spelling(_absolute_if_local)
WORDS = Spelling(_as_words)  # a list, or its items in one string
