"""Options and output that several commands share."""

import json
from typing import Annotated, Any

import typer

from tokenmill.data.progress import stdout
from tokenmill.train.schema import parse_number


def count(text: str | int) -> int:
    number = parse_number(str(text))
    if not isinstance(number, int) or number < 1:
        raise typer.BadParameter(f"{text} is no count. Write a whole number above 0, such as 8192, 2_000 or 2B.")
    return number


def count_option(help_text: str) -> Any:
    return typer.Option(parser=count, metavar="N", help=help_text)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_facts(facts: dict[str, Any]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        stdout.print(f"{name:<{width}}  {f'{value:,}' if type(value) is int else value}")


def printable(text: str) -> str:
    """Text from data or a model, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)
