"""Options and output that several commands share."""

import json
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tokenmill import InputError
from tokenmill.common.schema import parse_number
from tokenmill.common.terminal import stdout


def count(text: str | int) -> int:
    number = parse_number(str(text))
    if not isinstance(number, int) or number < 1:
        raise typer.BadParameter(
            f"{text} is no count. Write a whole number above 0, such as 8192, 2_000 or 2B."
        )
    return number


def precision_named(name: str) -> Any:
    if name not in ("fp32", "bf16", "fp16"):
        raise InputError(f"--precision is {name}. Use fp32, bf16 or fp16.")
    return name


def count_option(help_text: str) -> Any:
    return typer.Option(parser=count, metavar="N", help=help_text)


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model folder or a Hub id.")
]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**63, help="Makes sampling repeatable; by default it is random."),
]
Precision = Annotated[
    str, typer.Option(metavar="P", help="The precision to compute in: fp32, bf16 or fp16.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON.")]


class Command(TyperCommand):
    """Refuses an option that is given twice, whose first value would be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(
                    f"{option.opts[0]} is given {times} times, but takes one value. Give it once."
                )
        return super().parse_args(ctx, args)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def print_facts(facts: dict[str, Any]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        shown = f"{value:,}" if type(value) is int else value  # a bool is an int too
        stdout.print(f"{name:<{width}}  {shown}".replace("\n", "\n" + " " * (width + 2)))


def printable(text: str) -> str:
    """Text from data or a model, with nothing in it that a terminal would obey."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text
    )


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")
