"""Validation: summed loss over summed tokens, on windows that depend on neither the ranks nor the micro-batch."""

import math
from collections.abc import Iterator

import torch

from tokenmill.data.batches import IGNORE, in_threads
from tokenmill.data.blend import Blend
from tokenmill.data.sources import Source
from tokenmill.train.engines import Engine
from tokenmill.train.feed import STEPS_AHEAD, Feed, MicroBatch
from tokenmill.train.stage_data import StageData


def choose_windows(data: StageData, count: int, length: int | None = None) -> list[list[int]]:
    """Each source's windows: all if they fit in `count`, else its share, evenly spaced or, unshuffled, the first."""
    length = length or data.rows.seq_len
    available = [math.ceil((len(source.stream) - 1) / length) for source in data.valid]
    shares = available if sum(available) <= count else Blend([source.weight for source in data.valid]).counts(count)
    windows = []
    for share, total in zip(shares, available, strict=True):
        taken = min(max(share, 1), total)
        in_order = data.stage.data.shuffle == "none"
        windows.append([(i if in_order else i * total // taken) * length for i in range(taken)])
    return windows


def _sequences_for(data: StageData, tokens: int, block: int) -> tuple[list[list[int]], int]:
    """The starts of each source's sequences, and how many targets the very last one has too many.

    They are chosen in blocks of the run's longest length, so that every stage scores the same tokens.
    """
    seq_len, blocks = data.rows.seq_len, choose_windows(data, math.ceil(tokens / block), block)
    starts = [[start + at for start in own for at in range(0, block, seq_len)] for own in blocks]
    surplus, excess = divmod(max(0, sum(map(len, blocks)) * block - tokens) % block, seq_len)
    del starts[-1][len(starts[-1]) - surplus :]
    within = [[at for at in own if at < len(source.stream) - 1] for source, own in zip(data.valid, starts, strict=True)]
    return within, excess if within[-1] == starts[-1] else 0


def validate(
    engine: Engine, feed: Feed, stage: int, tokens: int, byte_lengths: torch.Tensor | None, window: int | None
) -> dict[str, float]:
    data = feed.stages[stage]
    totals = torch.zeros(len(data.valid), 3, dtype=torch.float64, device=feed.device)  # loss, targets, bytes
    windows, excess = _sequences_for(data, tokens, feed.order.block if feed.order.validation else data.rows.seq_len)
    engine.model.eval()
    # Compiling a second form of each block would cost more than it gains here, but FlexAttention is fused only then.
    with torch.no_grad(), torch.compiler.set_stance("default" if feed.attention == "flex_attention" else "force_eager"):
        for total, source, starts in zip(totals, data.valid, windows, strict=True):
            micro_batches = _micro_batches(feed, stage, source, starts, excess if starts is windows[-1] else 0)
            total[0] += engine.evaluate(
                _tally(micro, total, byte_lengths) | {"sliding_window": window} for micro in micro_batches
            )
    engine.model.train()
    by_source = engine.replicas.sum(totals).tolist()
    nats, targets, text_bytes = totals.sum(0).tolist()
    loss = nats / max(targets, 1)
    scores = {"valid_loss": loss, "valid_perplexity": math.exp(min(loss, 700)), "valid_tokens": int(targets)}
    if text_bytes:
        scores["valid_bits_per_byte"] = nats / math.log(2) / text_bytes
    return scores | {
        f"valid_loss/{s.name}": row[0] / row[1] for s, row in zip(data.valid, by_source, strict=True) if row[1]
    }


def _tally(micro: MicroBatch, total: torch.Tensor, byte_lengths: torch.Tensor | None) -> MicroBatch:
    counted = micro["shift_labels"] != IGNORE
    total[1] += counted.sum()
    if byte_lengths is not None:
        total[2] += (byte_lengths[micro["shift_labels"] * counted] * counted).sum()
    return micro


def _micro_batches(feed: Feed, stage: int, source: Source, starts: list[int], excess: int) -> Iterator[MicroBatch]:
    """The last window loses `excess` targets. Sharded engines need every rank in every pass, so some get empty rows."""
    own = [(source.stream, start) for start in starts[feed.rank :: feed.world_size]]
    padded = own + [None] * (math.ceil(len(starts) / feed.world_size) - len(own))
    rows = feed.micro_rows[stage]
    if feed.keeps_shape:
        padded += [None] * (-len(padded) % rows)
    groups = [padded[at : at + rows] for at in range(0, len(padded), rows)]
    for group, batch in zip(groups, in_threads(feed.stages[stage].rows.read, groups, STEPS_AHEAD), strict=True):
        for targets, window in zip(batch.targets, group, strict=True):
            if excess and window and window[1] == starts[-1]:
                targets[-excess:] = IGNORE
        yield feed.micro_batch(batch)
