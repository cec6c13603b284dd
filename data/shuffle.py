"""Seeded permutations with random access: no table, however many samples there are.

Stored runs depend on these exact values, so a change here needs a new version of the data order.
"""

import functools
import hashlib
import struct

from tokenmill.data.spec import Shuffle

RUN_LENGTH = 64  # windows that `shuffle: block` reads one after another
_MASK = 2**64 - 1


@functools.lru_cache(maxsize=1024)
def _round_keys(key: str) -> tuple[int, ...]:
    return struct.unpack("<6Q", hashlib.sha384(key.encode()).digest())


def permute(index: int, size: int, key: str) -> int:
    """A bijection on range(size).

    A Feistel network on the next power of four is applied until the value fits.
    """
    half = ((size - 1).bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_key in _round_keys(key):
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _MASK
            left, right = right, left ^ (mixed >> 32 & low)
        index = left << half | right
        if index < size:
            return index


def shuffled(index: int, size: int, shuffle: Shuffle, key: str) -> int:
    """The window that comes at place `index` of an epoch of `size` windows."""
    if shuffle == "full":
        return permute(index, size, key)
    run, within = divmod(index, RUN_LENGTH)
    if shuffle == "none" or run == size // RUN_LENGTH:  # a last, shorter run stays last
        return index
    return permute(run, size // RUN_LENGTH, key) * RUN_LENGTH + within
