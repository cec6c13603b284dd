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
    """For one cached `generate` of one row, without beams.

    Gives the list that each search's result is added to.
    """
    size, cache, pending, searches = (
        searcher.store.chunk_length,
        RetrievalCache(),
        list[int](),
        list[Found](),
    )

    def add_neighbors(
        _: Any, arguments: Any, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        (row,) = options["input_ids"]
        pending.extend(row.tolist())
        found = np.empty((0, neighbors, 2 * size), np.int64)
        if whole := len(pending) // size * size:
            searches.append(searcher.search(np.reshape(pending[:whole], (-1, size)), neighbors))
            found, pending[:] = searches[-1].tokens, pending[whole:]
        return arguments, options | {
            "neighbor_ids": torch.from_numpy(found).to(row.device)[None],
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
