#!/usr/bin/env python3
"""The throughput of `tokenmill generate`, beside Transformers' on the model's stock export."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.eval.sample import Sampling, generate
from tokenmill.eval.subject import Subject
from tokenmill.release.export import export

PROMPT = "The history of the city begins"


def compare(model: str, tokens: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for form in ("hub", "stock"):
            export(model, form, Path(scratch, form))
        ours, stock = (Subject.of(Path(scratch, form)) for form in ("hub", "stock"))
        ids = torch.tensor([stock.tokenizer.backend.encode(PROMPT).ids], device=stock.model.device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        contenders = {
            "tokenmill generate": lambda: generate(
                ours, PROMPT, Sampling(tokens, 0, min_new_tokens=tokens)
            ),
            type(stock.model).__name__: lambda: stock.model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths
            ).tolist(),
        }
        seconds = {name: list[float]() for name in contenders}
        for _ in range(rounds + 1):  # the first loads and warms up
            for name, write in contenders.items():
                started = time.perf_counter()
                write()
                seconds[name].append(time.perf_counter() - started)
    own = seconds["tokenmill generate"][1:]
    for name, (_, *taken) in seconds.items():
        ratio = statistics.median(theirs / mine for theirs, mine in zip(taken, own, strict=True))
        print(f"{name:24}{tokens / statistics.median(taken):8.1f} tokens/s{ratio:8.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that has a stock form")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    compare(options.model, options.tokens, options.rounds)
