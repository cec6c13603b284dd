"""Perplexity, bits per byte and loss by position, of text or of token files."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from tokenmill import InputError
from tokenmill.data.progress import progress_bar
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.text import TextOptions, find_inputs, read_records
from tokenmill.eval.subject import Subject
from tokenmill.release.load import tokenizer_of

POSITION_BINS = 32
Window = tuple[list[int], int]  # ids, of which the first is only context; and the bytes of text of the others


def documents(text: str) -> Iterator[str]:
    parts = []
    for source in find_inputs(text, TextOptions()):
        for record in read_records(source):
            if record.fault:
                raise InputError(f"{record.fault}. Mend it.")
            parts.append(record.text)
            if record.ends_document:
                if (document := "".join(parts)).strip():
                    yield document
                parts = []


def text_windows(subject: Subject, texts: Iterable[str]) -> Iterator[Window]:
    """Each document starts after the token that stood before documents in training. Every token is scored once."""
    for text in texts:
        encoded = subject.tokenizer.backend.encode(text, add_special_tokens=False)
        ids, offsets, done = [subject.first_id, *encoded.ids], encoded.offsets, 0
        for start in range(0, len(offsets), subject.context):
            end = start + subject.context
            upto = offsets[end - 1][1] if end < len(offsets) else len(text)
            yield ids[start : end + 1], len(text[done:upto].encode())
            done = upto


def token_windows(subject: Subject, path: str) -> Iterator[Window]:
    """Across documents, as in training. Of a packed folder with a held-out part, that part.

    Sources take turns, so that a limit leaves none out.
    """
    catalog, spec, tokenizer = Catalog(), SourceSpec(path), tokenizer_of(subject.folder)
    scan = catalog.scan(spec)
    if tokenizer and scan.manifest and scan.manifest.tokenizer_fingerprint != tokenizer.fingerprint:
        raise InputError(f"{path} was packed with another tokenizer than the model's. Score its text with --text.")
    lengths = np.zeros(subject.vocab_size, np.int64)
    if tokenizer:
        lengths[: tokenizer.size] = tokenizer.byte_lengths()
    streams = [source.stream for source in catalog.open([spec], held_out=True)]
    for start in range(0, max(map(len, streams), default=0) - 1, subject.context):
        for stream in streams:
            if start < len(stream) - 1:
                ids = stream.read(start, subject.context + 1, subject.vocab_size)
                yield ids.tolist(), int(lengths[ids[1:]].sum())


def perplexity(
    subject: Subject, windows: Iterable[Window], limit: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    by_position, counts = torch.zeros(subject.context, dtype=torch.float64), torch.zeros(subject.context)
    sums, text_bytes = [], 0
    with progress_bar("Perplexity") as update:
        for ids, size in islice(windows, limit):
            losses, _ = subject.score(ids)
            by_position[: len(losses)] += losses
            counts[: len(losses)] += 1
            sums.append((losses.sum().item(), len(losses)))
            text_bytes += size
            update(completed=len(sums), total=limit, note=f"{int(counts.sum()):,} tokens")
    if not sums:
        raise InputError("There is nothing to score: the input holds no text or tokens. Check the files.")
    nats, tokens = np.array(sums).T
    loss = float(nats.sum() / tokens.sum())
    factors = {"loss": 1.0, "perplexity": math.exp(min(loss, 700))}
    metrics = factors | {"loss": loss}
    if text_bytes:
        factors["bits_per_byte"] = float(tokens.sum()) / text_bytes / math.log(2)
        metrics["bits_per_byte"] = loss * factors["bits_per_byte"]
    if len(sums) > 1:  # of a ratio of sums, with the windows as the samples
        stderr = float((nats - loss * tokens).std(ddof=1) * math.sqrt(len(sums)) / tokens.sum())
        metrics |= {f"{name}_stderr": stderr * factor for name, factor in factors.items()}

    reached = int(tokens.max())
    width = math.ceil(reached / POSITION_BINS)
    bins = [slice(start, min(start + width, reached)) for start in range(0, reached, width)]
    curve = [
        {"from": at.start, "to": at.stop, "loss": (by_position[at].sum() / counts[at].sum()).item()} for at in bins
    ]
    return metrics, {"examples": len(sums), "tokens": int(tokens.sum()), "bytes": text_bytes, "loss_by_position": curve}
