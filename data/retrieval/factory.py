"""Faiss factory strings: choosing one for `auto`, and checking one before hours of embedding."""

import math
import re
from collections.abc import Iterator
from typing import Any

from tokenmill import InputError, needs_extra

with needs_extra("retro", "Retrieval"):
    import faiss

EXACT_UP_TO = 2**18  # chunks
VECTORS_PER_CENTROID = 40  # Faiss warns below 39


def approximate_factory(chunks: int) -> str:
    """Inverted lists of vectors at a byte per dimension."""
    lists = min(round(4 * math.sqrt(chunks)), chunks // VECTORS_PER_CENTROID)
    return f"IVF{max(1, lists)},SQ8"


def choose_factory(asked: str, chunks: int) -> str:
    if asked != "auto":
        return asked
    if chunks <= EXACT_UP_TO:
        return "Flat"
    return approximate_factory(chunks)


def cause_of(error: Exception) -> str:
    """Faiss's message, without its place in the C++ source."""
    return re.sub(r"(?s).*:\d+: (Error: '.*' failed: )?", "", str(error)).strip()


def new_index(factory: str, dimensions: int) -> Any:
    try:
        if re.search(r"HNSW0*[01](?!\d)", factory):  # Faiss would crash
            raise RuntimeError("a graph needs at least 2 links a vector")
        index = faiss.index_factory(dimensions, factory)
        for part in _parts(index):
            flaw = _flaw(part)
            if flaw:
                raise RuntimeError(flaw)
    except (RuntimeError, MemoryError) as error:
        raise InputError(
            f"retrieval.index {factory!r} is no index for vectors of {dimensions} dimensions: "
            f"{cause_of(error)}. Use auto, or a Faiss factory string such as Flat, HNSW32 or "
            "IVF4096,SQ8."
        ) from error
    return index


def vectors_needed(index: Any) -> int:
    """The most centroids or axes that any part of an index must learn from the vectors."""
    return max(map(_learned, _parts(index)))


def _parts(part: Any) -> Iterator[Any]:
    yield part
    if isinstance(part, faiss.IndexPreTransform):
        for i in range(part.chain.size()):
            yield faiss.downcast_VectorTransform(part.chain.at(i))
    for name in ("index", "base_index", "refine_index", "storage", "pq", "aq"):
        inner = getattr(part, name, None)
        if not inner:
            continue
        if isinstance(inner, faiss.Index):
            inner = faiss.downcast_index(inner)
        yield from _parts(inner)


def _learned(part: Any) -> int:
    if isinstance(part, faiss.OPQMatrix):
        return 256
    if isinstance(part, faiss.VectorTransform):
        return 1 if part.is_trained else part.d_out
    if isinstance(part, faiss.ProductQuantizer):
        return part.ksub
    if isinstance(part, faiss.AdditiveQuantizer):
        return 2 ** int(faiss.vector_to_array(part.nbits).max())
    return getattr(part, "nlist", 1)


def _flaw(part: Any) -> str | None:
    """What Faiss itself would notice only as it is filled."""
    if isinstance(part, faiss.IndexIDMap | faiss.IndexNSG | faiss.IndexNNDescent):
        return "this kind cannot be filled batch by batch with plain vectors"
    if isinstance(part, faiss.PCAMatrix) and part.d_out > part.d_in:
        return "PCA cannot add dimensions"
    if isinstance(part, faiss.OPQMatrix) and (not part.M or part.d_out % part.M):
        return f"OPQ cannot cut {part.d_out} dimensions into {part.M} equal parts"
    if isinstance(part, faiss.IndexIVF):
        quantizer = faiss.downcast_index(part.quantizer)
        if part.nlist < vectors_needed(quantizer):
            return "it has too few lists"
    return None
