"""What a run says of a stage whose sequences are longer than any before."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise

from tokenmill.data.order import Order, Segment
from tokenmill.train.inputs.stage_data import StageData

log = logging.getLogger(__name__)

SAMPLED_SEQUENCES = 64
FEW = 0.05  # of the tokens


def describe_extensions(stages: list[StageData], order: Order, step: int) -> Iterator[str]:
    """A line for each growth of the sequence length whose stage is not over at `step`."""
    old = 0
    for before, segment in pairwise(order.segments):
        old = max(old, before.seq_len)
        if segment.seq_len <= old or segment.end <= step:
            continue
        line = (
            f"Context: from {old:,} to {segment.seq_len:,} tokens at step {segment.start + 1:,}. "
            f"{1 - old / segment.seq_len:.0%} of the tokens lie past the old length"
        )
        share = _share_deep_in_documents(stages[segment.stage], order, segment, old)
        if share is None:
            yield f"{line}."
        else:
            yield f"{line}, and in a sample {share:.0%} lie that far into their own document."
        if share is not None and share < FEW:
            log.warning(
                f"Few documents are longer than {old:,} tokens, so the longer context has little "
                "to learn from. Give that stage a source of long documents."
            )
        if order.block_of(segment) != order.block_of(before):
            _note_repeats(order, segment)


def _share_deep_in_documents(
    data: StageData, order: Order, segment: Segment, depth: int
) -> float | None:
    """None where the documents' boundaries are unknown."""
    streams = {source.key: source.stream for source in data.train}
    if data.sequences.separator is None and not all(each.indexed for each in streams.values()):
        return None
    windows = chain.from_iterable(map(order.windows, range(segment.start + 1, segment.end + 1)))
    sample = [(streams[key], start) for key, start in islice(windows, SAMPLED_SEQUENCES)]
    positions = replace(data.sequences, isolate_documents=True, store=None).read(sample).positions
    assert positions is not None
    return float((positions >= depth).mean())


def _note_repeats(order: Order, segment: Segment) -> None:
    """A shuffled source was read in short pieces, and a long sequence spans several."""
    if order.shuffle == "none":
        return
    for key in segment.weights:
        source = order.sources[key]
        share = segment.cursors[key] / source.tokens
        if 0.01 <= share < 1:
            log.warning(
                f"The run has read {share:.0%} of {source.name} in shorter pieces, so that share "
                "of the longer sequences repeats them. A stage that is in the recipe from the "
                "start, or a new source, repeats nothing."
            )
