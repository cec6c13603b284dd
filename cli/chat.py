"""`chat`."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from tokenmill import InputError
from tokenmill.cli.common import ModelName, Precision, Seed, count_option, precision_named
from tokenmill.common.terminal import stderr, stdout

NEW = "/new"


def chat(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this one message, and exit.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[int, count_option("The most tokens in each answer.")] = 512,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="The sampling temperature; by default the model's. 0 is greedy."),
    ] = None,
    seed: Seed = None,
    precision: Precision = "fp32",
) -> None:
    """Chat with a model. Each line that you type is a turn."""
    precision_named(precision)
    from tokenmill.eval.chat import Chat, own_sampling
    from tokenmill.eval.subject import Subject

    subject = Subject.of(model, precision=precision)
    sampling = replace(own_sampling(subject, max_new_tokens), seed=seed)
    if temperature is not None:
        sampling = replace(sampling, temperature=temperature)
    conversation = Chat(subject, sampling, system)

    def answer(question: str) -> None:
        text = os.fsencode(question).decode(errors="replace")
        conversation.answer(text, lambda piece: stdout.out(piece, end=""))
        stdout.out("")

    if prompt is not None:
        return answer(prompt)
    for line in _lines():
        if line == NEW:
            conversation.turns.clear()
            continue
        # Neither costs the conversation so far.
        try:
            answer(line)
        except KeyboardInterrupt:
            stdout.out("")
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            stderr.print(str(error), style="red")


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 - which gives `input` its editing keys

        stderr.print(f"{NEW} starts again, Ctrl-C cuts an answer short, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("\n> " if is_typed else "").strip()
            if line:
                yield line
