"""The Faiss index: filling it, and searching it past the chunks that are ruled out."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenmill import InputError, needs_extra
from tokenmill.data.formats.shard import Integers
from tokenmill.data.retrieval import layout
from tokenmill.data.retrieval.factory import (
    VECTORS_PER_CENTROID,
    cause_of,
    new_index,
    vectors_needed,
)
from tokenmill.data.retrieval.layout import NONE, Vectors

with needs_extra("retro", "Retrieval"):
    import faiss


FEWEST_TO_FIT = 2**16
SPARE_CANDIDATES = 128  # asked for at first, beyond those that are wanted
CANDIDATES_IN_MEMORY = 2**21
TARGET_RECALL = 0.9
RECALL_MARGIN = 0.04  # covers the error of a sample


def use_threads(count: int) -> None:
    faiss.omp_set_num_threads(count)


class Index:
    def __init__(self, index: Any, search: str | None) -> None:
        self.index = index
        self.lists: Any = faiss.try_extract_index_ivf(index)  # None, unless it has inverted lists
        faiss.ParameterSpace().set_index_parameters(index, search or "")  # type: ignore[arg-type]
        if self.lists and not 0 < self.lists.nprobe < 2**31:
            raise RuntimeError("nprobe must be at least 1")

    @classmethod
    def empty(cls, factory: str, search: str | None, dimensions: int) -> "Index":
        index = new_index(factory, dimensions)
        try:
            return cls(index, search)
        except RuntimeError as error:
            raise InputError(
                f"retrieval.search {search!r} does not fit the index {factory}: {cause_of(error)}. "
                "Leave it out, or write it as nprobe=32 for an IVF index or efSearch=256 for HNSW."
            ) from error

    @classmethod
    def load(cls, path: Path, search: str | None) -> "Index":
        """Mapped, so that the processes of a machine share one copy."""
        try:
            return cls(faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC), search)
        except RuntimeError as error:
            raise layout.damaged(path, cause_of(error)) from error

    def write(self, file: BinaryIO) -> None:
        faiss.write_index(self.index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]

    def fit(self, batches: Iterable[Vectors], total: int) -> None:
        """Learn centroids and ranges, if it has any, from evenly spaced ones of `total` vectors."""
        if self.index.is_trained:
            return
        count = min(total, max(FEWEST_TO_FIT, VECTORS_PER_CENTROID * vectors_needed(self.index)))
        chosen = np.arange(count) * total // count
        sample = np.empty((count, self.index.d), np.float32)
        passed = 0
        for vectors in batches:
            here = slice(*np.searchsorted(chosen, [passed, passed + len(vectors)]))
            sample[here] = vectors[chosen[here] - passed]
            passed += len(vectors)
        self.index.train(sample)

    def add(self, vectors: Vectors) -> None:
        self.index.add(vectors)

    def widen_for(self, queries: Vectors, exact: Integers, excluded: Integers) -> float:
        """Search more of the index until the queries find enough of their `exact` neighbours.

        Returns that recall. The index's file keeps the setting.
        """
        graph = getattr(self.index, "hnsw", None)
        while (recall := self.recall(queries, exact, excluded)) < TARGET_RECALL + RECALL_MARGIN:
            if self.lists and self.lists.nprobe < self.lists.nlist:
                self.lists.nprobe = min(self.lists.nlist, math.ceil(1.5 * self.lists.nprobe))
            elif graph and graph.efSearch < self.index.ntotal:
                graph.efSearch *= 2
            else:
                break
        return recall

    def recall(self, queries: Vectors, exact: Integers, excluded: Integers) -> float:
        found, _ = self.nearest(queries, exact.shape[1], excluded)
        is_found = (exact[:, :, None] == found[:, None, :]).any(-1)
        return float(is_found[exact != NONE].mean())

    def nearest(
        self, queries: Vectors, count: int, excluded: Integers | None = None
    ) -> tuple[Integers, Vectors]:
        """The numbers and squared distances of each query's nearest chunks, as [queries, count].

        `excluded` is [queries, ranges, 2]: ranges of chunks that a query must not find.

        A query that comes short is asked again for more candidates, and from more of the index once
        those run out. Faiss's own filters would need a call for each sample, and not every index
        has them.
        """
        if excluded is None:
            excluded = np.zeros((len(queries), 0, 2), np.int64)
        chunks = np.full((len(queries), count), NONE)
        distances = np.full((len(queries), count), np.inf, np.float32)
        short = np.arange(len(queries))  # the queries that still lack neighbours
        candidates = count + SPARE_CANDIDATES
        with closing(self._ever_wider()) as widenings:
            for index in widenings:
                asking = short
                while len(asking):
                    candidates = min(candidates, index.ntotal)
                    step = max(1, CANDIDATES_IN_MEMORY // candidates)
                    has_more = []
                    for rows in np.split(asking, range(step, len(asking), step)):
                        far, found = index.search(queries[rows], candidates)
                        chunks[rows], distances[rows] = _first_allowed(
                            found, far, excluded[rows], count
                        )
                        has_more.append((found[:, -1] != NONE) & (candidates < index.ntotal))
                    asking = asking[np.concatenate(has_more) & (chunks[asking, -1] == NONE)]
                    if len(asking):
                        candidates *= 8
                short = short[chunks[short, -1] == NONE]
                if not len(short):
                    break
        return chunks, distances

    def _ever_wider(self) -> Generator[Any, None, None]:
        """The index as it is set, then with ever more of its lists, or a graph's plain vectors."""
        yield self.index
        if self.lists:
            usual = self.lists.nprobe
            try:
                while self.lists.nprobe < self.lists.nlist:
                    self.lists.nprobe = min(4 * self.lists.nprobe, self.lists.nlist)
                    yield self.index
            finally:
                self.lists.nprobe = usual
        elif isinstance(self.index, faiss.IndexHNSW):
            yield self.index.storage


def exact_nearest(
    queries: Vectors, batches: Iterable[Vectors], count: int, excluded: Integers
) -> Integers:
    """As `Index.nearest`, by comparing with every vector.

    At unit length, the largest dot product is nearest.
    """
    best = np.full((len(queries), count), -np.inf)
    chunks = np.full((len(queries), count), NONE)
    passed = 0
    for vectors in batches:
        numbers = np.arange(passed, passed + len(vectors))
        passed += len(vectors)
        is_excluded = ((numbers >= excluded[..., :1]) & (numbers < excluded[..., 1:])).any(1)
        scores = np.hstack((best, np.where(is_excluded, -np.inf, queries @ vectors.T)))
        candidates = np.hstack((chunks, np.where(is_excluded, NONE, numbers)))
        top = np.argpartition(-scores, count - 1, axis=1)[:, :count]
        best = np.take_along_axis(scores, top, 1)
        chunks = np.take_along_axis(candidates, top, 1)
    return chunks


def _first_allowed(
    found: Integers, far: Vectors, excluded: Integers, count: int
) -> tuple[Integers, Vectors]:
    """Of each query's `found` [queries, candidates], the first `count` that are not excluded."""
    allowed = found != NONE
    for low, high in excluded.transpose(1, 2, 0)[..., None]:
        allowed &= (found < low) | (found >= high)
    rank = allowed.cumsum(1) - 1
    row, column = np.nonzero(allowed & (rank < count))
    place = rank[row, column]
    chunks = np.full((len(found), count), NONE)
    distances = np.full((len(found), count), np.inf, np.float32)
    chunks[row, place] = found[row, column]
    distances[row, place] = far[row, column]
    return chunks, distances
