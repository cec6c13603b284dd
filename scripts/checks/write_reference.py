#!/usr/bin/env python3
"""Write docs/commands.md and the tables of docs/recipes.md and docs/model.md from the code.

In a page, `<!-- keys: data batch -->` and `<!-- end -->` hold the table of those sections; `*` is
all the others.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import typer

from tokenmill.cli import app
from tokenmill.common.policies import Limit, NameFrom
from tokenmill.common.schema import fields_of
from tokenmill.eval.request import Request
from tokenmill.train.config.recipe import Recipe, Stage

DOCS = Path(__file__).parents[2] / "docs"
TABLE = re.compile(r"(<!-- keys: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
COMMANDS_INTRO = (
    "<!-- scripts/checks/write_reference.py writes this page from the commands in cli/. -->\n"
    "# Commands\n\n"
    "`tokenmill COMMAND --help` prints the same. "
    "[Recipes](recipes.md) lists the keys that `KEY=VALUE` can set.\n"
)

Row = tuple[str, ...]


def meanings(cls: type) -> dict[str, str]:
    """By field, the `#:` comment beside it, or those in the lines above."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines = source.splitlines()
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign):
            first = node.lineno - 1
            while lines[first - 1].lstrip().startswith("#:"):
                first -= 1
            declaration = "\n".join(lines[first : node.end_lineno])
            found[ast.unparse(node.target)] = " ".join(re.findall("#: (.+)", declaration))
    return found


def request_meanings() -> dict[str, str]:
    """The help of `tokenmill eval`'s options, which are the keys of a recipe's `evaluation`.

    The key of an option that repeats may be a plural.
    """
    options = dict(commands())["tokenmill eval"].params
    helps = {option.opts[0][2:].replace("-", "_"): option.help for option in options}
    return {
        name: helps.get(name) or helps.get(name.removesuffix("s"), "")
        for name in fields_of(Request)
    }


def default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def key_rows(cls: Any, prefix: str = "") -> Iterator[Row]:
    explained = meanings(cls)
    if issubclass(cls, Request):
        explained = request_meanings() | explained
    for field in dataclasses.fields(cls):
        key = field.name.rstrip("_")
        annotated = fields_of(cls)[key]
        kind = without_policies(annotated)
        meaning = explained.get(field.name)
        if meaning:
            default = default_of(field)
            if dataclasses.is_dataclass(kind):  # a section's keys have their own defaults
                default = None
            yield f"`{prefix}{key}`", type_words(annotated), shown(default), meaning
        elif not dataclasses.is_dataclass(kind):
            raise SystemExit(
                f"{prefix}{key} has no meaning. Write a `#:` comment beside "
                f"{cls.__name__}.{field.name}, then run `python "
                "scripts/checks/write_reference.py`."
            )
        options = get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
        for option in options:
            if option == list[Stage]:
                yield from key_rows(Stage, f"{key}.N.")
            # A stage's sections are the recipe's.
            elif dataclasses.is_dataclass(option) and cls is not Stage:
                yield from key_rows(option, f"{prefix}{key}.")


def type_words(kind: Any) -> str:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is Annotated:
        return _annotated_words(arguments[0], arguments[1:])
    if origin in (Union, types.UnionType):
        return ", ".join(map(type_words, arguments))
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (list, tuple):
        return f"[{', '.join(map(type_words, arguments))}]"
    if origin is dict and get_origin(arguments[0]) is Literal:
        return f"{{{type_words(arguments[0])}}}"
    if origin is dict or dataclasses.is_dataclass(kind):
        return "mapping"
    return {str: "text", types.NoneType: "null"}.get(kind, kind.__name__)


def _annotated_words(kind: Any, policies: tuple[Any, ...]) -> str:
    for policy in policies:
        if isinstance(policy, Limit):
            limit = policy.words.replace("at least", "≥")
            limit = limit.replace("above", ">").replace("below", "<")
            return f"{type_words(kind)} {limit}"
        if isinstance(policy, NameFrom):
            return ", ".join(f"`{name}`" for name in policy.names())
    return type_words(kind)


def without_policies(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def shown(value: Any) -> str:
    """As a recipe would spell it. A default that says nothing is left blank."""
    if value is dataclasses.MISSING:
        return "required"
    if value in (None, "", [], {}) or dataclasses.is_dataclass(value):
        return ""
    return f"`{_spelled(value)}`"


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, float):
        if 0 < value < 0.01:
            return re.sub(r"\.?0*e-0?", "e-", f"{value:e}")  # 3.000000e-04 becomes 3e-4
        return f"{value:g}"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def table(head: Row, rows: Iterable[Row]) -> str:
    lines = []
    for row in (head, *rows):
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:], ""])


def with_tables(page: str, title: str, rows: Sequence[Row]) -> str:
    placed = {section for match in TABLE.finditer(page) for section in match[2].split()}
    if "*" not in placed:
        raise SystemExit(
            "A page lacks `<!-- keys: * -->`, so a new key would have no table. Put it back."
        )

    def section_of(row: Row) -> str:
        section = row[0].strip("`").partition(".")[0]
        return section if section in placed else "*"

    def filled(match: re.Match[str]) -> str:
        chosen = [row for row in rows if section_of(row) in match[2].split()]
        return f"{match[1]}{table((title, 'Type', 'Default', 'Meaning'), chosen)}\n{match[3]}"

    return TABLE.sub(filled, page)


def commands(command: Any = None, name: str = "tokenmill") -> Iterator[tuple[str, Any]]:
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def parameter_row(command: Any, parameter: Any) -> Row:
    # Choices and ranges come from the annotation, since Typer's own objects differ by version.
    hints = get_type_hints(command.callback, include_extras=True)
    kind, declared = get_args(hints[parameter.name])
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    value = parameter.metavar or "|".join(map(str, choices)) or parameter.name.upper()
    if parameter.param_type_name == "option":
        flags = ", ".join(parameter.opts + parameter.secondary_opts)
        value = flags if parameter.is_flag else f"{flags} {value}"
    bounds = {"at least": declared.min, "at most": declared.max}
    limits = [f"{words} {_spelled(bound)}" for words, bound in bounds.items() if bound is not None]
    notes = [parameter.help]
    if limits:
        notes.append(f"{', '.join(limits).capitalize()}.")
    if parameter.multiple:
        notes.append("May be repeated.")
    default = parameter.default
    if parameter.required:
        default = dataclasses.MISSING
    elif default is False:
        default = None  # a flag that is off shows no default
    return f"`{value}`", shown(default), " ".join(filter(None, notes))


def commands_page() -> str:
    parts = [COMMANDS_INTRO]
    for name, command in commands():
        rows = [parameter_row(command, parameter) for parameter in command.params]
        if rows:
            parts += [
                f"## {name}\n",
                f"{command.help}\n",
                table(("Argument", "Default", "Meaning"), rows),
            ]
    return "\n".join(parts)


def pages() -> dict[Path, str]:
    """What each page should hold."""
    # Brings torch, which --help should not wait for.
    from tokenmill.modeling.architecture import Architecture

    recipes = DOCS / "recipes.md"
    model = DOCS / "model.md"
    return {
        recipes: with_tables(recipes.read_text("utf-8"), "Key", list(key_rows(Recipe))),
        model: with_tables(model.read_text("utf-8"), "Field", list(key_rows(Architecture))),
        DOCS / "commands.md": commands_page(),
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, text in pages().items():
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
            print(f"Wrote docs/{path.name}")
