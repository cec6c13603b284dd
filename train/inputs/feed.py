"""Each step's micro-batches, read ahead and put on the device."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.data.batches import IGNORE, Batch, in_threads
from tokenmill.data.negatives import Candidates, sample_candidates
from tokenmill.data.order import Order
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.world import World
from tokenmill.train.inputs.stage_data import StageData
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.ops.selection import FLEX, takes_document_offsets

STEPS_AHEAD = 4
SCORED_MULTIPLE = 64


@dataclass(frozen=True)
class Feed:
    stages: list[StageData]
    order: Order
    runtime: Runtime
    replicas: World  # each takes an equal share of a step's tokens
    negatives: int | None = None  # of the sampled softmax

    @property
    def keeps_shape(self) -> bool:
        """A smaller micro-batch would recompile FlexAttention, and not fit a pipeline's buffers."""
        return self.runtime.attention == FLEX or self.runtime.parallel.pipeline > 1

    @property
    def reader(self) -> int:
        """The number of this rank's replica, whose ranks all read the same sequences."""
        return self.replicas.rank // self.runtime.parallel.context

    def steps(self, first: int) -> Generator[list[MicroBatch], None, None]:
        """This rank's micro-batches for each step from `first` on, read ahead in threads."""
        for parts in in_threads(self._read, range(first, self.order.steps + 1), STEPS_AHEAD):
            yield [self.micro_batch(batch, candidates) for batch, candidates in parts]

    def _read(self, step: int) -> list[tuple[Batch, Candidates | None]]:
        segment = self.order.segment_of(step)
        data = self.stages[segment.stage]
        share = segment.batch_size // self.runtime.replicas
        own = range(self.reader * share, (self.reader + 1) * share)

        streams = {source.key: source.stream for source in data.train}
        windows = [(streams[key], start) for key, start in self.order.windows(step, own)]
        parts = data.sequences.read(windows).split(self.runtime.micro_batch_sizes[segment.stage])
        if self.negatives is None:
            return [(part, None) for part in parts]
        random = np.random.default_rng([self.order.seed, step, self.reader])
        vocab_size = data.sequences.vocab_size
        return [
            (part, sample_candidates(part.targets, vocab_size, self.negatives, random))
            for part in parts
        ]

    def micro_batch(self, batch: Batch, candidates: Candidates | None = None) -> MicroBatch:
        targets = self._own_stretch(batch.targets if candidates is None else candidates.targets)
        arrays = {
            "input_ids": self._own_stretch(batch.inputs),
            "targets": targets,
            "positions": batch.positions,
            "neighbor_ids": batch.neighbors,
        }
        if batch.is_real is not None:
            arrays["is_real"] = self._own_stretch(batch.is_real)
        arrays["scored_places"] = _scored_places(targets)
        if batch.positions is not None and takes_document_offsets(self.runtime.attention):
            starts_or_ends = np.append(batch.positions, 0) == 0
            arrays["document_offsets"] = np.flatnonzero(starts_or_ends).astype(np.int32)
        if candidates is not None:
            arrays |= {"sampled_ids": candidates.ids, "sampled_offsets": candidates.offsets}
        tensors = {
            name: self._to_device(array) for name, array in arrays.items() if array is not None
        }
        return MicroBatch(**tensors)  # type: ignore[arg-type]

    def _own_stretch(self, tokens: NDArray[np.integer]) -> NDArray[np.integer]:
        """This rank's positions under context parallelism. Targets are shifted before the cut."""
        ranks = self.runtime.parallel.context
        return np.ascontiguousarray(np.split(tokens, ranks, axis=1)[self.replicas.rank % ranks])

    def _to_device(self, array: NDArray[np.generic]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self.replicas.device.type != "cuda":
            return tensor
        # So that the host does not wait.
        return tensor.pin_memory().to(self.replicas.device, non_blocking=True)


def _scored_places(targets: NDArray[np.integer]) -> NDArray[np.intp] | None:
    """The flat indices of the targets, or None if every position is to be scored.

    Ignored positions pad them to a multiple, so that few shapes occur. They are found on the host,
    which would otherwise have to wait for a GPU to count them.
    """
    is_ignored = targets.ravel() == IGNORE
    count = max(1, len(is_ignored) - int(is_ignored.sum()))
    count += -count % SCORED_MULTIPLE
    if count >= len(is_ignored):
        return None
    return np.argsort(is_ignored, kind="stable")[:count]
