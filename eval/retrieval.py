"""What retrieval is worth.

The loss with true neighbours, random ones and none, and how much of the gain is copying.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar
from tokenmill.data.formats.shard import Integers
from tokenmill.data.retrieval import Store
from tokenmill.data.stream import TokenStream
from tokenmill.eval.subject import Subject

Window = tuple[TokenStream, int, int]  # a source, its seq_len and a start
MOST_OVERLAPS = (0.125, 0.25, 0.5, 0.75, 1.0)  # the first counts as free of leaks


def require_fit(subject: Subject, store: Store, retrieves: bool = True) -> None:
    if subject.tokenizer.fingerprint != store.manifest.settings.tokenizer:
        raise InputError(
            f"{subject.folder} has another tokenizer than the store {store.folder}. Use one of "
            "its own."
        )
    if not retrieves:
        return
    if not getattr(subject.config, "retrieval_layers", None):
        raise InputError(
            f"{subject.folder} has no retrieval layers. Give a model that was trained with "
            "`retrieval`."
        )
    length = subject.config.retrieval_chunk_length
    if length != store.chunk_length:
        raise InputError(
            f"The model has chunks of {length}, the store of {store.chunk_length}. Build one that "
            "fits."
        )


@torch.no_grad()
def token_losses(
    subject: Subject,
    store: Store,
    windows: Sequence[Window],
    neighbors: int,
    baseline: Subject | None = None,
) -> dict[str, NDArray[Any]]:
    """For each target: its `id`, its chunk's `overlap`, and each condition's loss.

    The overlap is NaN outside a whole chunk.
    """
    random = np.random.default_rng(0)
    size = store.chunk_length
    columns: dict[str, list[NDArray[Any]]] = {}
    with progress_bar("Scoring") as update:
        for done, (stream, seq_len, start) in enumerate(windows):
            ids = stream.read(start, seq_len + 1, subject.vocab_size)
            chunks = (len(ids) - 1) // size
            overlaps = np.full(len(ids), np.nan)
            overlaps[: chunks * size] = store.overlap(stream, seq_len, start)[:chunks].repeat(size)
            true_neighbors = store.neighbors(stream, seq_len, start, neighbors)[:chunks]
            random_neighbors = store.random_neighbors(chunks, neighbors, random)
            found: dict[str, NDArray[Any]] = {
                "true": _losses(subject, ids, true_neighbors),
                "random": _losses(subject, ids, random_neighbors),
                "none": _losses(subject, ids, None),
            }
            if baseline:
                found["baseline"] = _losses(baseline, ids, None)
            found["id"] = ids[1:]
            found["overlap"] = overlaps[1:]
            for name, values in found.items():
                columns.setdefault(name, []).append(values)
            update(completed=done + 1, total=len(windows))
    return {name: np.concatenate(parts) for name, parts in columns.items()}


def _losses(subject: Subject, ids: Integers, neighbors: Integers | None) -> NDArray[np.float64]:
    sequence = torch.from_numpy(ids).to(subject.model.device)
    retrieved = {}
    if neighbors is not None:
        retrieved["neighbor_ids"] = torch.from_numpy(neighbors).to(sequence.device)[None]
    logits = subject.model(sequence[None, :-1], use_cache=False, **retrieved).logits[0]
    losses = torch.nn.functional.cross_entropy(logits.float(), sequence[1:], reduction="none")
    return losses.cpu().double().numpy()


def summarize(tokens: dict[str, NDArray[Any]], byte_lengths: Integers) -> dict[str, Any]:
    """Each row of `by_overlap` covers the chunks that share at most that much with a neighbour."""
    conditions = [name for name in tokens if name not in ("id", "overlap")]
    sizes = byte_lengths[tokens["id"]]
    by_overlap = []
    for most in MOST_OVERLAPS:
        kept = tokens["overlap"] <= most
        text_bytes = sizes[kept].sum()
        if text_bytes:
            bits = {
                name: float(tokens[name][kept].sum() / math.log(2) / text_bytes)
                for name in conditions
            }
            by_overlap.append(
                {"most_overlap": most, "tokens": int(kept.sum()), "bits_per_byte": bits}
            )
    losses = {name: float(tokens[name].mean()) for name in conditions}
    return {"version": 1, "tokens": len(sizes), "loss": losses, "by_overlap": by_overlap}
