"""What retrieval is worth: loss with true neighbours, random ones and none, and how much of the
gain is copying.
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
    if retrieves and not getattr(subject.config, "retrieval_layers", None):
        raise InputError(
            f"{subject.folder} has no retrieval layers. Give a model that was trained with "
            "`retrieval`."
        )
    if retrieves and (length := subject.config.retrieval_chunk_length) != store.chunk_length:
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
    """For each target: its `id`, its chunk's `overlap` (NaN outside a whole chunk), and each
    condition's loss.
    """
    random, size, columns = (
        np.random.default_rng(0),
        store.chunk_length,
        dict[str, list[NDArray[Any]]](),
    )
    with progress_bar("Scoring") as update:
        for done, (stream, seq_len, start) in enumerate(windows):
            ids = stream.read(start, seq_len + 1, subject.vocab_size)
            chunks = (len(ids) - 1) // size
            overlaps = np.full(len(ids), np.nan)
            overlaps[: chunks * size] = store.overlap(stream, seq_len, start)[:chunks].repeat(size)
            found = {
                "true": _losses(
                    subject, ids, store.neighbors(stream, seq_len, start, neighbors)[:chunks]
                ),
                "random": _losses(subject, ids, store.random_neighbors(chunks, neighbors, random)),
                "none": _losses(subject, ids, None),
            } | ({"baseline": _losses(baseline, ids, None)} if baseline else {})
            for name, values in (found | {"id": ids[1:], "overlap": overlaps[1:]}).items():
                columns.setdefault(name, []).append(values)
            update(completed=done + 1, total=len(windows))
    return {name: np.concatenate(parts) for name, parts in columns.items()}


def _losses(subject: Subject, ids: Integers, neighbors: Integers | None) -> NDArray[np.float64]:
    row = torch.from_numpy(ids).to(subject.model.device)
    retrieved = (
        {}
        if neighbors is None
        else {"neighbor_ids": torch.from_numpy(neighbors).to(row.device)[None]}
    )
    logits = subject.model(row[None, :-1], use_cache=False, **retrieved).logits[0]
    return (
        torch.nn.functional.cross_entropy(logits.float(), row[1:], reduction="none")
        .cpu()
        .double()
        .numpy()
    )


def summarize(tokens: dict[str, NDArray[Any]], byte_lengths: Integers) -> dict[str, Any]:
    """Each row of `by_overlap` covers the chunks that share at most that much with a neighbour of
    their own.
    """
    conditions, sizes = (
        [name for name in tokens if name not in ("id", "overlap")],
        byte_lengths[tokens["id"]],
    )
    by_overlap = []
    for most in MOST_OVERLAPS:
        if text_bytes := sizes[kept := tokens["overlap"] <= most].sum():
            bits = {
                name: float(tokens[name][kept].sum() / math.log(2) / text_bytes)
                for name in conditions
            }
            by_overlap.append(
                {"most_overlap": most, "tokens": int(kept.sum()), "bits_per_byte": bits}
            )
    losses = {name: float(tokens[name].mean()) for name in conditions}
    return {"version": 1, "tokens": len(sizes), "loss": losses, "by_overlap": by_overlap}
