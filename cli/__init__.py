"""The tokenmill command. It parses and prints; each command imports what it needs, so that --help comes at once."""

from collections.abc import Callable
from typing import Annotated

import typer

from tokenmill import __version__
from tokenmill.cli import data, demo, evaluation, megatron, release, retro, slurm, text, training
from tokenmill.cli.common import Command
from tokenmill.data.progress import stderr, stdout
from tokenmill.train.logs import exit_on_errors, messages_to

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "tokenizer": text.tokenizer,
    "pack": text.pack,
    "plan": training.plan,
    "train": training.train,
    "eval": evaluation.evaluate,
    "generate": evaluation.generate,
    "report": evaluation.report,
    "export": release.export,
    "quantize": release.quantize,
    "slurm": slurm.slurm,
    "import-megatron": megatron.import_megatron,
    "doctor": training.doctor,
}
for name, command in COMMANDS.items():
    app.command(name, cls=Command)(command)
data.app.command(cls=Command)(evaluation.fetch)
app.add_typer(data.app, name="data")
app.add_typer(retro.app, name="retro")


def _show_version(asked: bool) -> None:
    if asked:
        stdout.print(f"tokenmill {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """From raw text or token shards to a Hub-ready language model."""


def main() -> None:
    with exit_on_errors(), messages_to(stderr):
        app()
