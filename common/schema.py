"""Plain YAML values to typed dataclasses and back, with errors that name the key and the fix."""

import dataclasses
import difflib
import functools
import math
import re
import types
import typing
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar

from tokenmill import InputError
from tokenmill.common.policies import LOWER_CASE, Limit, NameFrom, Spelling

Policy = TypeVar("Policy")

UNIONS = (typing.Union, types.UnionType)
SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INFINITIES = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf}
LARGEST_INTEGER = 2**64 - 1
LEAST_SIMILARITY = 0.75  # by difflib's ratio, which one wrong letter in four still reaches
PEFT_KEY = re.compile(r"(use_)?(q?lora|dora|peft|adapters?)(_|$)", re.IGNORECASE)
NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}


class _Mismatch(Exception):
    """A value is not of this type, though it may be of another in the same union."""


class _TooLarge(Exception):
    pass


def parse_number(text: str) -> int | float | None:
    """Reads 3e-4, 2_000, 2,000,000 and 2B. Gives None for anything else."""
    # With a single comma, it might be a decimal one.
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}", text):
        text = text.replace(",", "")
    match = re.fullmatch(
        r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e-\d{1,3}|e\+?\d{1,2})?) ?([kmbt]?)",
        text.strip().lower(),
    )
    if match is None:
        return None
    number = Decimal(match[1].replace("_", "")) * SUFFIXES[match[2]]
    return int(number) if number == int(number) else float(number)


@functools.cache
def fields_of(cls: Any) -> dict[str, Any]:
    """Each key's type.

    A field that is named after a Python keyword ends in an underscore; its key does not.
    """
    return {
        name.rstrip("_"): kind
        for name, kind in typing.get_type_hints(cls, include_extras=True).items()
    }


def nearest(name: Any, known: Iterable[str]) -> str | None:
    """The known name that this one misspells or abbreviates, if there is one."""
    name = str(name).lower()
    known = list(known)
    misspelt = difflib.get_close_matches(name, known, cutoff=LEAST_SIMILARITY)
    if misspelt:
        return misspelt[0]
    longer = [each for each in known if each.startswith(f"{name}_")]
    return longer[0] if len(longer) == 1 else None


def unknown_key(key: Any, where: str, known: Iterable[str]) -> InputError:
    known = list(known)
    meant = nearest(key, known)
    prefix = f"{where}." if where else ""
    if meant:
        fix = f"Did you mean {prefix}{meant}?"
    elif PEFT_KEY.match(str(key)):
        fix = (
            "tokenmill trains whole weights, and has no LoRA or other adapters. For those, write "
            "the model with `tokenmill export`, and fine-tune that folder with PEFT."
        )
    else:
        fix = f"The keys there are {', '.join(known)}."
    return InputError(f"The recipe has an unknown key, {prefix}{key}. {fix}")


def convert_fields(kinds: dict[str, Any], values: Any, where: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise InputError(
            f"{where} must hold keys, such as {next(iter(kinds))}: ..., not {values!r}."
        )
    for key in values:
        if key not in kinds:
            raise unknown_key(key, where, kinds)
    return {
        key: convert(kinds[key], value, f"{where}.{key}".lstrip("."))
        for key, value in values.items()
    }


def convert(kind: Any, value: Any, where: str = "") -> Any:
    if where.endswith("minutes") and isinstance(value, str):
        # 30m is half an hour here, not 30 million.
        value = re.sub(r"(?i)(?<=\d) ?m$", "", value.strip())
    try:
        return _convert(kind, value, where)
    except _TooLarge:
        raise InputError(f"{where} is {value}, which is too large to count. Lower it.") from None
    except _Mismatch:
        raise InputError(
            f"{where} must be {_describe(kind)}, not {'null' if value is None else repr(value)}."
        ) from None


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if kind is Any:
        return _untyped(value)
    if dataclasses.is_dataclass(kind):
        return _build(typing.cast(type, kind), {} if value is None else value, where)
    if origin is None:
        return _scalar(kind, value)
    if origin is Annotated:
        return _annotated(arguments[0], arguments[1:], value, where)
    if origin in UNIONS:
        return _first_that_fits(arguments, value, where)
    if origin is Literal:
        return _one_of(arguments, value)
    return _container(origin, arguments, value, where)


def _untyped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if not isinstance(value, str):
        return value
    number = parse_number(value)
    if number is not None:
        return number
    return TRUTHS.get(value.lower(), value)


def _annotated(kind: Any, policies: tuple[Any, ...], value: Any, where: str) -> Any:
    for policy in policies:
        if isinstance(policy, Spelling):
            value = policy.normalize(value)
        if isinstance(policy, NameFrom):
            value = LOWER_CASE.normalize(value)
    converted = _convert(kind, value, where)
    if not all(policy.holds(converted) for policy in policies if isinstance(policy, Limit)):
        raise _Mismatch
    return converted


def _first_that_fits(options: tuple[Any, ...], value: Any, where: str) -> Any:
    # Null comes first, or a section or a list would take it for an empty one.
    for option in sorted(options, key=lambda option: option is not types.NoneType):
        try:
            return _convert(option, value, where)
        except _Mismatch:
            continue
    raise _Mismatch


def _one_of(choices: tuple[Any, ...], value: Any) -> Any:
    name = LOWER_CASE.normalize(value)
    if name not in choices:
        raise _Mismatch
    return name


def _container(origin: type, arguments: tuple[Any, ...], value: Any, where: str) -> Any:
    if origin is list and isinstance(value, list | None):
        return [
            convert(arguments[0], item, f"{where}.{index}")
            for index, item in enumerate(value or [])
        ]
    if origin is tuple and isinstance(value, list | tuple) and len(value) == len(arguments):
        return tuple(
            convert(arguments[index], item, f"{where}.{index}") for index, item in enumerate(value)
        )
    if origin is dict and isinstance(value, dict | None):
        key_kind, item_kind = arguments
        return {
            convert(key_kind, key, f"A key of {where}"): convert(item_kind, item, f"{where}.{key}")
            for key, item in (value or {}).items()
        }
    raise _Mismatch


def _scalar(kind: type, value: Any) -> Any:
    if kind in (int, float):
        return _number(kind, value)
    if kind is str and type(value) in (int, float):  # a folder named 2024
        return str(value)
    if kind is str and type(value) is bool:
        return str(value).lower()
    if kind is bool and str(value).lower() in TRUTHS:
        return TRUTHS[str(value).lower()]
    if type(value) is kind and value != "":
        return value
    raise _Mismatch


def _number(kind: type, value: Any) -> Any:
    if isinstance(value, str):
        value = INFINITIES.get(value.lower(), parse_number(value))
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise _Mismatch
    if kind is int and value % 1 != 0:
        raise _Mismatch
    if kind is int and abs(value) > LARGEST_INTEGER:
        raise _TooLarge
    return kind(value)


def _build(cls: type, values: Any, where: str) -> Any:
    converted = convert_fields(fields_of(cls), values, where)
    arguments = {}
    for field in dataclasses.fields(cls):
        key = field.name.rstrip("_")
        if key in converted:
            arguments[field.name] = converted[key]
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{where}.{key} is missing. Add it.")
    return cls(**arguments)


def _describe(kind: Any) -> str:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is Annotated:
        for policy in arguments[1:]:
            if isinstance(policy, Limit):
                return f"{_describe(arguments[0])} that is {policy.words}"
            if isinstance(policy, NameFrom):
                return " or ".join(policy.names())
        return _describe(arguments[0])
    if origin in UNIONS:
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is None:
        return NAMES.get(kind, "a mapping")
    return {list: "a list", tuple: f"a list of {len(arguments)}", dict: "a mapping"}[origin]


def to_plain(value: Any) -> Any:
    """What `convert` would turn into `value`."""
    if dataclasses.is_dataclass(value):
        return {
            field.name.rstrip("_"): to_plain(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def policy_of(kind: Any, key: str, wanted: type[Policy]) -> Policy | None:
    """That of a dotted key within `kind`, or else of the nearest section around it that has one."""
    found = (policy for policy in _policies(kind, key.split(".")) if isinstance(policy, wanted))
    return next(found, None)


def _policies(kind: Any, path: list[str]) -> Iterator[Any]:
    """The innermost first."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is Annotated:
        yield from _policies(arguments[0], path)
        yield from arguments[1:]
    elif origin in UNIONS:
        for option in arguments:
            yield from _policies(option, path)
    elif origin is list:
        yield from _policies(arguments[0], path[1:])
    elif path and dataclasses.is_dataclass(kind):
        yield from _policies(fields_of(typing.cast(type, kind)).get(path[0]), path[1:])


def keys_with(section: Any, wanted: type) -> list[str]:
    """The dotted keys that declare a policy, in a section and in those that it always has."""
    keys = []
    for key, kind in fields_of(section).items():
        inner, *policies = typing.get_args(kind) if typing.get_origin(kind) is Annotated else [kind]
        if any(isinstance(policy, wanted) for policy in policies):
            keys.append(key)
        elif dataclasses.is_dataclass(inner):
            keys += [f"{key}.{within}" for within in keys_with(inner, wanted)]
    return keys
