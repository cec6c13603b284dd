"""Plain YAML values to typed dataclasses and back, with errors that name the key and the fix."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Annotated, Any, Literal

from tokenmill import InputError

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INFINITIES = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
LARGEST_INTEGER = 2**64 - 1
NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", types.NoneType: "null"}


@dataclasses.dataclass(frozen=True)
class Limit:
    """In `Annotated[int, Limit(...)]`: what a value must be, in words and as a test."""

    words: str
    holds: Callable[[Any], bool]


class _Mismatch(Exception):
    """A value is not of this type, though it may be of another in the same union."""


class _TooLarge(Exception):
    pass


def parse_number(text: str) -> int | float | None:
    """Reads 3e-4, 2_000, 2,000,000 and 2B. Gives None for anything else."""
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}", text):  # with a single comma, it might be a decimal one
        text = text.replace(",", "")
    match = re.fullmatch(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e-\d{1,3}|e\+?\d{1,2})?) ?([kmbt]?)", text.strip().lower())
    if match is None:
        return None
    number = Decimal(match[1].replace("_", "")) * SUFFIXES[match[2]]
    return int(number) if number == int(number) else float(number)


def fields_of(cls: type) -> dict[str, Any]:
    """Each key's type. A field that is named after a Python keyword ends in an underscore; its key does not."""
    return {name.rstrip("_"): kind for name, kind in typing.get_type_hints(cls, include_extras=True).items()}


def unknown_key(key: Any, where: str, known: Iterable[str]) -> InputError:
    nearest = difflib.get_close_matches(str(key).lower(), known := list(known), n=1, cutoff=0.5)
    prefix = f"{where}." if where else ""
    fix = f"Did you mean {prefix}{nearest[0]}?" if nearest else f"The keys there are {', '.join(known)}."
    return InputError(f"The recipe has an unknown key, {prefix}{key}. {fix}")


def convert_fields(kinds: dict[str, Any], values: Any, where: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise InputError(f"{where} must hold keys, such as {next(iter(kinds))}: ..., not {values!r}.")
    for key in values:
        if key not in kinds:
            raise unknown_key(key, where, kinds)
    return {key: convert(kinds[key], value, f"{where}.{key}".lstrip(".")) for key, value in values.items()}


def convert(kind: Any, value: Any, where: str = "") -> Any:
    if where.endswith("minutes") and isinstance(value, str):
        value = re.sub(r"(?i)(?<=\d) ?m$", "", value.strip())  # 30m is half an hour here, not 30 million
    try:
        return _convert(kind, value, where)
    except _TooLarge:
        raise InputError(f"{where} is {value}, which is too large to count. Lower it.") from None
    except _Mismatch:
        raise InputError(
            f"{where} must be {_describe(kind)}, not {'null' if value is None else repr(value)}."
        ) from None


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        if isinstance(value, str) and (number := parse_number(value)) is not None:
            return number
        if isinstance(value, str) and value.lower() in TRUTHS:
            return TRUTHS[value.lower()]
        return value
    if dataclasses.is_dataclass(kind):
        return _build(typing.cast(type, kind), {} if value is None else value, where)
    if origin is Annotated:
        if arguments[1].holds(converted := _convert(arguments[0], value, where)):
            return converted
    elif origin in (typing.Union, types.UnionType):
        for option in sorted(arguments, key=lambda option: option is not types.NoneType):
            try:
                return _convert(option, value, where)
            except _Mismatch:
                continue
    elif origin is Literal:
        spelled = "none" if value is None else value.strip().lower() if isinstance(value, str) else value
        if spelled in arguments:
            return spelled
    elif origin is list and isinstance(value, list | None):
        return [convert(arguments[0], item, f"{where}.{i}") for i, item in enumerate(value or [])]
    elif origin is tuple and isinstance(value, list | tuple) and len(value) == len(arguments):
        return tuple(convert(k, item, f"{where}.{i}") for i, (k, item) in enumerate(zip(arguments, value, strict=True)))
    elif origin is dict and isinstance(value, dict | None):
        keys, values = arguments
        return {
            convert(keys, k, f"A key of {where}"): convert(values, v, f"{where}.{k}") for k, v in (value or {}).items()
        }
    elif origin is None:
        return _scalar(kind, value)
    raise _Mismatch


def _scalar(kind: type, value: Any) -> Any:
    if kind in (int, float) and not isinstance(value, bool):
        number = INFINITIES.get(value.lower(), parse_number(value)) if isinstance(value, str) else value
        if isinstance(number, int | float) and not math.isnan(number) and (kind is float or number % 1 == 0):
            if kind is int and abs(number) > LARGEST_INTEGER:
                raise _TooLarge
            return kind(number)
    elif kind is str and type(value) in (int, float):  # a folder named 2024
        return str(value)
    elif kind is str and type(value) is bool:
        return str(value).lower()
    elif kind is bool and str(value).lower() in TRUTHS:
        return TRUTHS[str(value).lower()]
    elif type(value) is kind and value != "":
        return value
    raise _Mismatch


def _build(cls: type, values: Any, where: str) -> Any:
    converted = convert_fields(fields_of(cls), values, where)
    arguments = {}
    for field in dataclasses.fields(cls):
        if (key := field.name.rstrip("_")) in converted:
            arguments[field.name] = converted[key]
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{where}.{key} is missing. Add it.")
    return cls(**arguments)


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return f"{_describe(arguments[0])} that is {arguments[1].words}"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    containers = {list: "a list", tuple: f"a list of {len(arguments)}", dict: "a mapping"}
    return containers[origin] if origin else NAMES[kind]


def to_plain(value: Any) -> Any:
    """What `convert` would turn into `value`."""
    if dataclasses.is_dataclass(value):
        return {field.name.rstrip("_"): to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    return [to_plain(item) for item in value] if isinstance(value, list | tuple) else value
