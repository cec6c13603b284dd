"""`demo`: the whole path on Python's standard library, through the commands that a user would run."""

import json
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

from tokenmill import InputError
from tokenmill.cli import text
from tokenmill.cli.common import printable
from tokenmill.data.files import files_under, require_vacant, write_text
from tokenmill.data.progress import stdout

VOCAB_SIZE = 2048
PROMPT = "def read(self, size):\n"
NOT_PROSE_OR_CODE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}


def demo(
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where everything goes.")] = Path("runs/demo"),
    minutes: Annotated[float, typer.Option(min=0.05, metavar="M", help="How long to train.")] = 3.0,
) -> None:
    """Tokenize, pack, train and sample, on text that needs no download."""
    from tokenmill.eval import curves
    from tokenmill.train.pretrain import train
    from tokenmill.train.recipe_files import load_recipe

    # The text lies in a hidden folder of the run, so that the run's own files are where the docs say.
    inputs = output / ".inputs"
    source, tokenizer, packed = inputs / "stdlib.jsonl", inputs / "tokenizer", inputs / "packed"
    if not inputs.is_dir():
        require_vacant(output)
        inputs.mkdir(parents=True)

    _heading("1/4 Training a tokenizer on Python's standard library")
    if not source.exists():
        write_text(source, "".join(json.dumps({"text": module}) + "\n" for module in _standard_library()))
    if not (tokenizer / "tokenizer_config.json").exists():
        text.tokenizer([str(source)], VOCAB_SIZE, tokenizer)
    _heading("2/4 Packing it")
    text.pack([str(source)], str(tokenizer), packed, valid_fraction=0.03)

    _heading(f"3/4 Training for {minutes:g} minutes; Ctrl-C pauses, and the same command goes on")
    recipe = load_recipe(
        "demo",
        [f"output={json.dumps(str(output))}", f"data.train={json.dumps([str(packed)])}", f"budget.minutes={minutes}"],
    )
    if train(recipe) == "paused":
        return

    _heading("4/4 The loss, and a sample")
    from transformers.utils import logging

    from tokenmill.eval.sample import continuation

    logging.disable_progress_bar()
    records = curves.read_metrics(output / "metrics.jsonl")
    curves.save_loss_curve(records, output / "loss.png")
    stdout.print(curves.loss_curve_as_text(records) + "\n")
    stdout.print(printable(continuation(output / "final", PROMPT, tokens=100)), style="cyan")
    stdout.print(f"\nThe curve: {output / 'loss.png'}\nThe model: {output / 'final'}")


def _heading(title: str) -> None:
    stdout.print(f"\n{title}", style="bold")


def _standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in sorted(root.iterdir()) if path.name not in NOT_PROSE_OR_CODE]
    files = [file for top in tops for file in (files_under(top) if top.is_dir() else [top]) if file.suffix == ".py"]
    modules = [
        file.read_text("utf-8", "replace")
        for file in files
        if not NOT_PROSE_OR_CODE & set(file.relative_to(root).parts)
    ]
    if not modules:
        raise InputError(f"This Python keeps no source files in {root}. Follow the README with text of your own.")
    return modules
