"""`demo`: the whole path on Python's standard library, through the user's own commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tokenmill import api
from tokenmill.cli import text
from tokenmill.common.files import write_text
from tokenmill.common.ownership import require_vacant
from tokenmill.common.terminal import stdout
from tokenmill.common.yaml_files import setting
from tokenmill.data.stdlib_text import standard_library

VOCAB_SIZE = 2048
PROMPT = "def read(self, size):"


def demo(
    output: Annotated[
        Path,
        typer.Option(metavar="DIR", help="The folder for the tokenizer, the data and the run."),
    ] = Path("runs/demo"),
    minutes: Annotated[float, typer.Option(min=0.05, metavar="M", help="How long to train.")] = 3.0,
) -> None:
    """Tokenize, pack, train and sample, on text that needs no download."""
    # The text lies in a hidden folder of the run, so that the run's own files are where the docs
    # say.
    inputs = output / ".inputs"
    source = inputs / "stdlib.jsonl"
    tokenizer = inputs / "tokenizer"
    packed = inputs / "packed"
    if not inputs.is_dir():
        require_vacant(output)
        inputs.mkdir(parents=True)

    _heading("1/4 Training a tokenizer on Python's standard library")
    if not source.exists():
        lines = [json.dumps({"text": module}) + "\n" for module in standard_library()]
        write_text(source, "".join(lines))
    if not (tokenizer / "tokenizer_config.json").exists():
        text.tokenizer(tokenizer, [str(source)], VOCAB_SIZE)
    _heading("2/4 Packing it")
    text.pack([str(source)], str(tokenizer), packed, valid_fraction=0.03)

    _heading(f"3/4 Training for {minutes:g} minutes; Ctrl-C pauses, and the same command goes on")
    overrides = [
        setting("output", output),
        setting("data.train", [packed]),
        f"budget.minutes={minutes}",
    ]
    if api.train(api.load_recipe("demo", overrides)) == "paused":
        return

    _heading("4/4 The loss, and a sample")
    from tokenmill.eval import curves
    from tokenmill.eval.sample import continuation

    records = api.metrics(output)
    picture = curves.save_loss_curve(records, output / "loss.png")
    stdout.print(curves.loss_curve_as_text(records) + "\n")
    stdout.print(continuation(output / "final", PROMPT, tokens=100), style="cyan")
    stdout.print(f"\nThe curve: {picture}\nThe model: {output / 'final'}")


def _heading(title: str) -> None:
    stdout.print(f"\n{title}", style="bold")
