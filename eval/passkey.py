"""Passkey retrieval: five digits hidden at some depth of filler, and asked for at the end."""

import math
import random
import statistics
from itertools import product
from typing import Any

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar
from tokenmill.eval.subject import Subject

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
TRIALS = 5
FILLER = " The river is wide. The hills are far. The road goes on."
NEEDLE = " The pass key is {key}. Remember it."
QUESTION = " What is the pass key? The pass key is"


def trial(subject: Subject, length: int, depth: float, key: int) -> tuple[list[int], int]:
    """A prompt and its answer as exactly `length` ids, and how many of them are the answer."""

    def encode(text: str) -> list[int]:
        return subject.encode(text).ids

    needle = encode(NEEDLE.format(key=key))
    question = encode(f"{QUESTION} {key}")
    filler = encode(FILLER)
    room = length - 1 - len(needle) - len(question)
    if room < 0:
        raise InputError(
            f"A passkey does not fit into {length} tokens. Use --lengths of {length - room + 8} "
            "or more."
        )
    hay = (filler * (room // len(filler) + 1))[:room]
    at = int(depth * room) // len(filler) * len(filler)  # between two repeats of the filler
    ids = [subject.first_id, *hay[:at], *needle, *hay[at:], *question]
    answer_length = len(question) - len(encode(QUESTION))
    return ids, answer_length


def passkey(
    subject: Subject, lengths: list[int], trials: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """A trial is passed if greedy decoding would write the key."""
    lengths = sorted(set(lengths))
    if not lengths:
        shorter = [subject.context // share for share in (8, 4, 2)]
        lengths = [length for length in shorter if length >= 128] + [subject.context]
    subject.require_length(lengths[-1], "The longest of --lengths")
    trials = trials or TRIALS
    keys = random.Random(0)
    grid = []
    with progress_bar("Passkey") as update:
        for length, depth in product(lengths, DEPTHS):
            cases = [
                trial(subject, length, depth, keys.randrange(10**4, 10**5)) for _ in range(trials)
            ]
            passed = [subject.score(ids, last=answer)[1].all().item() for ids, answer in cases]
            grid.append({"length": length, "depth": depth, "acc": sum(passed) / trials})
            update(completed=len(grid), total=len(lengths) * len(DEPTHS))

    groups = {"acc": grid}
    for length in lengths:
        groups[f"acc_{length}"] = [cell for cell in grid if cell["length"] == length]
    metrics = {}
    for name, cells in groups.items():
        share = statistics.mean(cell["acc"] for cell in cells)
        metrics[name] = share
        metrics[f"{name}_stderr"] = math.sqrt(share * (1 - share) / (len(cells) * trials - 1))
    return metrics, {"examples": len(grid) * trials, "grid": grid}
