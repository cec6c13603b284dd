"""An even sample of a source's documents that comes to a given count of tokens.

Each document has a seeded draw from 0 to 1. A pass over the source takes those within a range of
draws, and what it yields tells how wide the next range must be. Only the last, small pass is cut
off before the source's end.
"""

import hashlib
import random
from collections.abc import Sequence

from tokenmill.data.text import TextInput

FEWEST_FILES = 256
BYTES_READ_PER_TOKEN = 100
MOST_GROWTH = 4  # of the range, while the passes have found too little to go by


def draw(input_number: int, record_number: int) -> float:
    digest = hashlib.sha256(f"{input_number}/{record_number}".encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def files_to_sample(inputs: Sequence[TextInput], limit: float) -> Sequence[TextInput]:
    """A seeded choice of files with enough text, so that a pass does not read terabytes."""
    chosen: set[int] = set()
    size = 0
    for number in random.Random(0).sample(range(len(inputs)), len(inputs)):
        if len(chosen) >= FEWEST_FILES and size >= BYTES_READ_PER_TOKEN * limit:
            break
        chosen.add(number)
        size += inputs[number].size
    return [inputs[number] for number in sorted(chosen)]


def first_range(inputs: Sequence[TextInput], limit: float) -> list[float]:
    """Few files hold more than a token for each of their bytes, even compressed."""
    return [0.0, min(1.0, 0.8 * limit / max(1, sum(source.size for source in inputs)))]


def next_range(done: float, tokens: int, documents: int, limit: float) -> list[float]:
    """After passes up to the draw `done` have given `tokens`."""
    if not tokens:
        return [done, min(1.0, MOST_GROWTH * done)]
    needed = (limit - tokens) / tokens * done
    is_last = limit - tokens < max(0.03 * limit, 3 * tokens / documents)
    # Short of what is needed by more than the estimate is likely to err, so that this pass reaches
    # the source's end.
    share = 1.5 if is_last else max(0.5, 0.97 - 3 / documents**0.5)
    return [done, min(1.0, done + share * needed)]
