"""Cutting a source into training, validation and test ranges."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tokenmill.data.stream import TokenStream

log = logging.getLogger(__name__)

SEPARATOR_SEARCH = 2**22  # tokens


def split(
    stream: TokenStream, shares: Sequence[float], separator: int | None, name: str
) -> list[TokenStream]:
    """Contiguous ranges in file order.

    Cuts follow Megatron's rule where there is an index, and else fall at the next separator.
    """
    fractions = list(accumulate(share / sum(shares) for share in shares))[:-1]
    exact = [round(fraction * len(stream)) for fraction in fractions]
    if stream.indexed:
        cuts = [_after_sequences(stream, fraction) for fraction in fractions]
    else:
        cuts = [_after_separator(stream, position, separator) for position in exact]
    sizes = np.diff([0, *cuts, len(stream)])
    if any(share and not size for share, size in zip(shares[:2], sizes, strict=False)):
        if stream.indexed or separator is not None:
            cause = "too few documents"
        else:
            cause = "no index and no data.separator"
        log.warning(
            f"{name} has {cause} to be split between documents, so data.split cuts it within one."
        )
        cuts = exact
    boundaries = [0, *cuts, len(stream)]
    return [TokenStream(stream.shards, start, stop) for start, stop in pairwise(boundaries)]


def _after_sequences(stream: TokenStream, fraction: float) -> int:
    firsts = [0, *accumulate(shard.sequences or 0 for shard in stream.shards)]
    sequence = round(fraction * firsts[-1])
    if sequence >= firsts[-1]:
        return len(stream)
    index = bisect_right(firsts, sequence) - 1
    return stream.offsets[index] + stream.shards[index].sequence_start(sequence - firsts[index])


def _after_separator(stream: TokenStream, position: int, separator: int | None) -> int:
    if position == 0:
        return 0
    if separator is None:
        return len(stream)
    stream.prefetch(position - 1, SEPARATOR_SEARCH)
    found = np.flatnonzero(stream.read(position - 1, SEPARATOR_SEARCH) == separator)
    return position + int(found[0]) if len(found) else len(stream)
