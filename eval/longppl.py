"""LongPPL (Fang et al., 2025).

Perplexity on the key tokens: those that a reference model can predict only from far back.
"""

import hashlib
import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar
from tokenmill.eval.perplexity import documents
from tokenmill.eval.request import Request
from tokenmill.eval.subject import Subject
from tokenmill.release.identity import weights_digest
from tokenmill.release.load import length_limit

LEAST_GAIN = 2.0  # in nats, of the long context over the short one
MOST_LOSS = 2.0  # in nats, with the long context
USUAL_CONTEXT = 32768
USUAL_DOCUMENTS = 50
CHARACTERS_PER_TOKEN = 16  # more than any text has on average


def key_characters(reference: Subject, text: str, short: int) -> np.ndarray[Any, Any]:
    """Which characters lie in a key token.

    A block of `short` / 4 tokens shares the start of its short context.
    """
    encoded = reference.encode(text)
    ids = encoded.ids[: reference.context]
    offsets = encoded.offsets
    marked = np.zeros(len(text), bool)
    block = max(1, short // 4)
    if len(ids) <= short:
        return marked
    long, _ = reference.score([reference.first_id, *ids], last=len(ids) - short)
    windows = (ids[start - short : start + block] for start in range(short, len(ids), block))
    near = torch.cat([reference.score(window, last=len(window) - short)[0] for window in windows])
    is_key = (near - long > LEAST_GAIN) & (long < MOST_LOSS)
    for index in is_key.nonzero().flatten().tolist():
        marked[slice(*offsets[short + index])] = True
    return marked


def longppl(
    subject: Subject, reference: Subject, texts: Iterable[str], short: int, limit: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """The tokenizers may differ: a token counts if all its characters lie in key tokens."""
    if short >= reference.context:
        raise InputError(
            f"--short-context ({short:,}) leaves nothing of the context, {reference.context:,}. "
            "Lower it."
        )
    losses = []
    count = 0
    data = hashlib.sha256(weights_digest(reference.folder).encode())
    with progress_bar("LongPPL") as update:
        for count, text in enumerate(islice(texts, limit or USUAL_DOCUMENTS), 1):
            data.update(text.encode())
            marked = key_characters(reference, text, short)
            encoded = subject.encode(text)
            spans = enumerate(encoded.offsets[: subject.context])
            keys = [
                index for index, (start, end) in spans if start < end and marked[start:end].all()
            ]
            if keys:
                ids = [subject.first_id, *encoded.ids[: keys[-1] + 1]]
                scored, _ = subject.score(ids, last=keys[-1] + 1 - keys[0])
                losses += [scored[index - keys[0]].item() for index in keys]
            update(completed=count, note=f"{len(losses):,} key tokens")
    if not losses:
        raise InputError(
            f"The reference model marks no token in these documents ({count}). Give some that are "
            f"well over {short:,} tokens, a stronger reference, or a lower --short-context."
        )
    value = math.exp(np.mean(losses))
    metrics = {"longppl": value}
    if len(losses) > 1:
        metrics["longppl_stderr"] = value * float(np.std(losses, ddof=1)) / math.sqrt(len(losses))
    details = {
        "examples": count,
        "key_tokens": len(losses),
        "context": subject.context,
        "data": data.hexdigest()[:16],
    }
    return metrics, details


def score(
    subject: Subject, reference: Subject, text: str, request: Request
) -> tuple[dict[str, float], dict[str, Any]]:
    """By default each model reads as far as it can, whatever length it was trained on."""

    def widened(model: Subject) -> Subject:
        longest = length_limit(model.config) or USUAL_CONTEXT
        return model.with_context(request.context or min(USUAL_CONTEXT, longest))

    subject = widened(subject)
    reference = widened(reference)
    longest = CHARACTERS_PER_TOKEN * max(subject.context, reference.context)
    texts = documents(subject, text, longest)
    return longppl(subject, reference, texts, request.short_context, request.limit)
