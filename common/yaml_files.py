"""YAML as recipes and cluster files use it: `extends`, KEY=VALUE overrides, and no surprises from
YAML 1.1.
"""

import copy
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tokenmill import InputError

LARGEST_FILE = 2**22
LARGEST_TREE = 200_000  # values, after YAML's aliases are expanded


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets a second `batch:` silently replace the first."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _as_typed(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """YAML 1.1 reads 0.10 as 0.1, 010 as 8, `no` as false and 2024-06-01 as a date, though each may
    be a path.

    A value that would not be written back as it was typed stays text, and is then read by its key's
    type.
    """
    with suppress(ValueError):
        value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
        if isinstance(value, int | float) and str(value).lower() == node.value:
            return value
    return node.value


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def _parse(text: str | bytes, origin: object) -> Any:
    try:
        values = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise InputError(
            f"{where}: {problem}. Write YAML in UTF-8, indented with spaces; quote odd text."
        ) from error
    pending = [values]
    for value in pending:
        pending += (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        )
        if len(pending) > LARGEST_TREE:
            raise InputError(
                f"{origin} has over {LARGEST_TREE:,} values. Name many files with a glob."
            )
    return values


def read_with_parents(
    name: str,
    kind: str,
    shipped: Mapping[str, Path],
    children: tuple[Path, ...] = (),
    adjust: Callable[[Path, dict[str, Any]], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """`name` is a file, from the folder of the one that extends it, or else a `shipped` one of this
    `kind`.
    """
    path = (children[-1].parent if children else Path.cwd()) / os.path.expanduser(name)
    if not path.is_file():
        if name not in shipped:
            raise InputError(
                f"There is no {kind} {name}. Give a YAML file, or one of {', '.join(shipped)}."
            )
        path = shipped[name]
    if path.resolve() in map(Path.resolve, children):
        raise InputError(f"{path} extends itself. Remove one `extends` from the circle.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{path} is over {LARGEST_FILE >> 20} MB, too large for a {kind}. Give the YAML file."
        )
    values = _parse(path.read_bytes(), path) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} is no {kind}: it must hold keys and values, as in `key: value`.")
    if adjust:
        values = adjust(path, values)
    parent = values.pop("extends", None)
    if parent is None:
        return values
    return merge(read_with_parents(str(parent), kind, shipped, (*children, path), adjust), values)


def merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merge(base.get(key), value) for key, value in changes.items()}


def apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key):
        raise InputError(f"{override!r} is no override. Write KEY=VALUE, as in optimizer.lr=3e-4.")
    # A glob may start with *, and a path may hold " #" or ": ". Only brackets and quotes start
    # structure.
    is_plain_text = not text.startswith(("[", "{", '"', "'")) and re.search(
        r"^[*&!%@`|>#]| #|: |:$", text
    )
    value = text if is_plain_text else _parse(text, override)
    node: Any = values
    *parents, last = key.split(".")
    for part in [*parents, last]:
        holder, slot = node, int(part) if part.isdigit() else part
        if isinstance(holder, dict) and holder.get(slot) is None:
            holder[slot] = {}
        elif not (
            isinstance(holder, dict) or (isinstance(holder, list) and slot in range(len(holder)))
        ):
            raise InputError(
                f"{key} cannot be set, since there is no {part} within {holder!r}. Set the whole "
                "value."
            )
        node = holder[slot] = copy.copy(holder[slot])  # YAML aliases share their values
    holder[slot] = merge(node, value)


def setting(key: str, value: object) -> str:
    """An override whose value stays what it is, whatever characters it holds."""
    return f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """What a YAML or JSON file holds, by dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= flatten(item, f"{prefix}.{key}".lstrip("."))
    return flat
