"""The part of the vocabulary that a sampled softmax scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.data.batches import IGNORE
from tokenmill.data.formats.shard import Integers

MULTIPLE = 128  # few distinct sizes, and ones that suit the matrix kernels


@dataclass(frozen=True)
class Candidates:
    ids: Integers
    offsets: np.ndarray[Any, np.dtype[np.float32]]  # to add to each id's logit
    targets: Integers  # as places in `ids`


def sample_candidates(
    targets: Integers, vocab_size: int, negatives: int, random: np.random.Generator
) -> Candidates:
    """Every id among `targets`, and at least `negatives` of the others, drawn evenly.

    Each drawn id is weighted by how many it stands for, so that the softmax's normaliser is right
    on average.
    """
    occurs = np.zeros(vocab_size, bool)
    occurs[targets[targets != IGNORE]] = True
    present, absent = np.flatnonzero(occurs), np.flatnonzero(~occurs)
    padding = -(len(present) + negatives) % MULTIPLE
    count = min(len(absent), negatives + padding)
    offsets = np.zeros(len(present) + count, np.float32)
    if count:
        offsets[len(present) :] = np.log(len(absent) / count)
    ids = np.concatenate([present, random.choice(absent, count, replace=False)])
    places = np.where(targets == IGNORE, IGNORE, np.searchsorted(present, targets))
    return Candidates(ids, offsets, places)
