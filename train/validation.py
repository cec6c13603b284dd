"""Validation: summed loss over summed tokens, on windows that depend on neither the ranks nor the micro-batch."""

import math
from collections.abc import Iterator

import torch

from tokenmill.data.batches import IGNORE, in_threads
from tokenmill.data.blend import Blend
from tokenmill.data.sources import Source
from tokenmill.train.engines import Engine
from tokenmill.train.feed import STEPS_AHEAD, Feed, StageData


def choose_windows(data: StageData, rows: int) -> list[list[int]]:
    """Each source's windows: all if they fit in `rows`, else its share, evenly spaced or, unshuffled, the first."""
    seq_len = data.rows.seq_len
    available = [math.ceil((len(source.stream) - 1) / seq_len) for source in data.valid]
    shares = available if sum(available) <= rows else Blend([source.weight for source in data.valid]).counts(rows)
    windows = []
    for share, total in zip(shares, available, strict=True):
        count = min(max(share, 1), total)
        in_order = data.stage.data.shuffle == "none"
        windows.append([(i if in_order else i * total // count) * seq_len for i in range(count)])
    return windows


def validate(
    engine: Engine, feed: Feed, stage: int, batches: int, byte_lengths: torch.Tensor | None
) -> dict[str, float]:
    data = feed.stages[stage]
    totals = torch.zeros(len(data.valid), 3, dtype=torch.float64, device=feed.device)  # loss, targets, bytes
    windows = choose_windows(data, batches * data.stage.batch.global_)
    engine.model.eval()
    # Eager, since compiling a second form of each block would cost more than it gains here.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for total, source, starts in zip(totals, data.valid, windows, strict=True):
            for micro in _micro_batches(feed, stage, source, starts):
                counted = micro["shift_labels"] != IGNORE
                total[0] += engine.summed_loss(micro)
                total[1] += counted.sum()
                if byte_lengths is not None:
                    total[2] += (byte_lengths[micro["shift_labels"] * counted] * counted).sum()
    engine.model.train()
    by_source = engine.world.sum(totals).tolist()
    nats, targets, text_bytes = totals.sum(0).tolist()
    loss = nats / max(targets, 1)
    scores = {"valid_loss": loss, "valid_perplexity": math.exp(min(loss, 700)), "valid_tokens": int(targets)}
    if text_bytes:
        scores["valid_bits_per_byte"] = nats / math.log(2) / text_bytes
    return scores | {
        f"valid_loss/{s.name}": row[0] / row[1] for s, row in zip(data.valid, by_source, strict=True) if row[1]
    }


def _micro_batches(feed: Feed, stage: int, source: Source, starts: list[int]) -> Iterator[dict[str, torch.Tensor]]:
    """Sharded engines need every rank in every pass, so ranks that run out of windows get empty rows."""
    own = [(source.stream, start) for start in starts[feed.rank :: feed.world_size]]
    padded = own + [None] * (math.ceil(len(starts) / feed.world_size) - len(own))
    rows = feed.micro_rows[stage]
    groups = (padded[at : at + rows] for at in range(0, len(padded), rows))
    for batch in in_threads(feed.stages[stage].rows.read, groups, STEPS_AHEAD):
        yield from feed.micro_batches(batch, rows)
