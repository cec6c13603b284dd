"""Each step's micro-batches, read ahead and put on the device."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tokenmill.data.batches import Batch, in_threads
from tokenmill.data.negatives import Candidates, sample_candidates
from tokenmill.data.order import Order
from tokenmill.modeling.masks import TILED
from tokenmill.train.stage_data import StageData

MicroBatch = dict[str, Any]  # the model's keyword arguments
STEPS_AHEAD = 4


@dataclass(frozen=True)
class Feed:
    stages: list[StageData]
    order: Order
    micro_rows: list[int]  # by stage
    rank: int
    world_size: int
    device: torch.device
    attention: str
    negatives: int | None = None  # of the sampled softmax
    is_pipelined: bool = False

    @property
    def keeps_shape(self) -> bool:
        """A smaller micro-batch would be compiled anew by FlexAttention, and not fit a pipeline's buffers."""
        return self.attention == "flex_attention" or self.is_pipelined

    def steps(self, first: int) -> Generator[list[MicroBatch], None, None]:
        """This rank's micro-batches for each step from `first` on, read ahead in threads."""
        for parts in in_threads(self._read, range(first, self.order.steps + 1), STEPS_AHEAD):
            yield [self.micro_batch(*part) for part in parts]

    def _read(self, step: int) -> list[tuple[Batch, Candidates | None]]:
        segment = self.order.segment_of(step)
        data, rows, micro = self.stages[segment.stage], segment.rows // self.world_size, self.micro_rows[segment.stage]
        streams = {source.key: source.stream for source in data.train}
        windows = self.order.windows(step, range(self.rank * rows, (self.rank + 1) * rows))
        parts = data.rows.read([(streams[key], start) for key, start in windows]).split(micro)
        if self.negatives is None:
            return [(part, None) for part in parts]
        random = np.random.default_rng([self.order.seed, step, self.rank])
        return [(part, sample_candidates(part.targets, data.rows.vocab_size, self.negatives, random)) for part in parts]

    def micro_batch(self, batch: Batch, candidates: Candidates | None = None) -> MicroBatch:
        if candidates is None:
            return self._inputs(batch) | {"shift_labels": self._to_device(batch.targets)}
        sampled = self._to_device(candidates.ids), self._to_device(candidates.offsets)
        return self._inputs(batch) | {
            "shift_labels": self._to_device(candidates.targets),
            "sampled_vocabulary": sampled,
        }

    def _inputs(self, batch: Batch) -> MicroBatch:
        micro = {"input_ids": self._to_device(batch.inputs)}
        if batch.neighbors is not None:
            micro["neighbor_ids"] = self._to_device(batch.neighbors)
        if batch.positions is None:
            return micro
        positions = micro["position_ids"] = self._to_device(batch.positions)
        if self.attention in ("flex_attention", TILED):
            return micro
        # Left to themselves these would find the documents from the positions, but would make the host wait.
        if self.attention.startswith("flash"):
            starts = np.flatnonzero(np.append(batch.positions, 0) == 0).astype(np.int32)
            borders, longest = self._to_device(starts), positions.shape[1]
            lengths = {
                "cu_seq_lens_q": borders,
                "cu_seq_lens_k": borders,
                "max_length_q": longest,
                "max_length_k": longest,
            }
            return micro | lengths
        columns = torch.arange(positions.shape[1], device=self.device)
        visible = (columns <= columns[:, None]) & (columns >= (columns - positions)[..., None])
        return micro | {"attention_mask": visible[:, None]}

    def _to_device(self, array: np.ndarray[Any, Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
