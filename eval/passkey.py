"""Passkey retrieval: five digits hidden at some depth of filler, and asked for at the end."""

import math
import random
import statistics
from itertools import product
from typing import Any

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar
from tokenmill.eval.subject import Subject

DEPTHS, TRIALS = (0.0, 0.25, 0.5, 0.75, 1.0), 5
FILLER = " The river is wide. The hills are far. The road goes on."
NEEDLE, QUESTION = " The pass key is {key}. Remember it.", " What is the pass key? The pass key is"


def trial(subject: Subject, length: int, depth: float, key: int) -> tuple[list[int], int]:
    """A prompt and its answer as exactly `length` ids, and how many of them are the answer."""

    def encode(text: str) -> list[int]:
        return subject.encode(text).ids

    needle, question, filler = (
        encode(NEEDLE.format(key=key)),
        encode(f"{QUESTION} {key}"),
        encode(FILLER),
    )
    if (room := length - 1 - len(needle) - len(question)) < 0:
        raise InputError(
            f"A passkey does not fit into {length} tokens. Use --lengths of {length - room + 8} "
            "or more."
        )
    hay, at = (
        (filler * (room // len(filler) + 1))[:room],
        int(depth * room) // len(filler) * len(filler),
    )
    return [subject.first_id, *hay[:at], *needle, *hay[at:], *question], len(question) - len(
        encode(QUESTION)
    )


def passkey(
    subject: Subject, lengths: list[int], trials: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """A trial is passed if greedy decoding would write the key."""
    lengths = sorted(set(lengths)) or [
        n for share in (8, 4, 2) if (n := subject.context // share) >= 128
    ] + [subject.context]
    subject.require_length(lengths[-1], "The longest of --lengths")
    trials, keys, grid = trials or TRIALS, random.Random(0), []
    with progress_bar("Passkey") as update:
        for length, depth in product(lengths, DEPTHS):
            cases = [
                trial(subject, length, depth, keys.randrange(10**4, 10**5)) for _ in range(trials)
            ]
            passed = [subject.score(ids, last=answer)[1].all().item() for ids, answer in cases]
            grid.append({"length": length, "depth": depth, "acc": sum(passed) / trials})
            update(completed=len(grid), total=len(lengths) * len(DEPTHS))
    metrics = {}
    for name, cells in [
        ("acc", grid),
        *((f"acc_{n}", [c for c in grid if c["length"] == n]) for n in lengths),
    ]:
        metrics[name] = share = statistics.mean(cell["acc"] for cell in cells)
        metrics[f"{name}_stderr"] = math.sqrt(share * (1 - share) / (len(cells) * trials - 1))
    return metrics, {"examples": len(grid) * trials, "grid": grid}
