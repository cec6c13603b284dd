"""`import-megatron`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenmill import InputError
from tokenmill.cli.common import printable
from tokenmill.common.terminal import stdout

if TYPE_CHECKING:
    from tokenmill.tools.megatron.importer import Imported


def import_megatron(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE | -- FLAGS...",
            help="A script or job log with Megatron's command line, or its flags after --.",
        ),
    ],
    output: Annotated[Path, typer.Option(metavar="RECIPE", help="The YAML file to write.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a recipe key, overriding the flags."),
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Also train the recipe, under the current launcher.")
    ] = False,
) -> None:
    """Turn the arguments of Megatron or Megatron-DeepSpeed into a recipe."""
    from tokenmill.tools.megatron import importer
    from tokenmill.tools.megatron.command import read_command

    has_flags = any(word.startswith("--") for word in arguments)
    if not has_flags and len(arguments) > 1:
        raise InputError(
            f"{arguments[1]!r} is one word too many. Give one FILE, and --set before each "
            "KEY=VALUE."
        )
    flags = arguments if has_flags else read_command(Path(arguments[0]))
    imported = importer.import_flags(flags, overrides or ())
    if train:
        importer.check_trainable(imported.recipe)
    is_new = importer.write_once(imported, output)
    if importer.is_main_rank():
        _print_account(imported)
        stdout.print(f"Wrote {output}" if is_new else f"{output} already holds this recipe.")
    if train:
        importer.train_as_rank(imported.recipe)


def _print_account(imported: "Imported") -> None:
    width = max(len(flag) for flag, _ in imported.verdicts)
    for status in ("mapped", "not needed", "unsupported"):
        for flag, verdict in imported.verdicts:
            if verdict.status == status:
                stdout.print(printable(f"{status:<11}  {flag:<{width}}  {verdict.reason}"))
    if imported.defaults:
        defaults = ", ".join(f"--{name} {value}" for name, value in imported.defaults.items())
        stdout.print(f"Megatron's defaults: {defaults}")
    for note in imported.notes:
        stdout.print(printable(f"Note: {note}"), style="yellow")
