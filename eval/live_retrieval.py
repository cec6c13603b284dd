"""Retrieving while a model generates: each chunk is looked up as soon as it is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tokenmill.data.retrieval import Found, Searcher
from tokenmill.modeling import RetrievalCache


@contextmanager
def retrieving(model: Any, searcher: Searcher, neighbors: int) -> Iterator[list[Found]]:
    """For one cached `generate` of one sequence, without beams.

    Gives the list that each search's result is added to.
    """
    size = searcher.store.chunk_length
    cache = RetrievalCache()
    pending: list[int] = []  # the ids that do not fill a chunk yet
    searches: list[Found] = []

    def add_neighbors(
        _: Any, arguments: Any, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        (sequence,) = options["input_ids"]
        pending.extend(sequence.tolist())
        found = np.empty((0, neighbors, 2 * size), np.int64)  # [chunks, neighbors, tokens]
        whole = len(pending) // size * size
        if whole:
            chunks = np.reshape(pending[:whole], (-1, size))
            searches.append(searcher.search(chunks, neighbors))
            found = searches[-1].tokens
            del pending[:whole]
        return arguments, options | {
            "neighbor_ids": torch.from_numpy(found).to(sequence.device)[None],
            "retrieval_cache": cache,
        }

    with model.register_forward_pre_hook(add_neighbors, with_kwargs=True):
        yield searches


def passages(searcher: Searcher, searches: list[Found]) -> Iterator[tuple[int, int, str]]:
    """The number of the chunk that found each, its document, and its text."""
    chunks = (
        chunk for found in searches for chunk in zip(found.documents, found.tokens, strict=True)
    )
    for number, (documents, rows) in enumerate(chunks):
        for document, tokens in zip(documents.tolist(), rows, strict=True):
            if document >= 0:
                yield number, document, searcher.tokenizer.decode(tokens[tokens >= 0])
