"""Running micro-batches through a model's parts, on torch.distributed.pipelining's schedules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from tokenmill.modeling.fused_loss import IGNORE
from tokenmill.train import compat
from tokenmill.train.config.pipeline import PipelineLayout
from tokenmill.train.distributed.world import World
from tokenmill.train.models.adapter import ModelPart
from tokenmill.train.models.micro_batch import MicroBatch

VALIDATION_MICRO_BATCHES = 4  # at a time, for each stage


@dataclass(frozen=True)
class RoundShape:
    """What a schedule is built for."""

    micro_batches: int
    input_shape: torch.Size  # [batch, time]
    trains: bool


class Pipeline:
    """Runs this rank's parts on a pipeline schedule.

    A schedule wants one batch of tensors to split, and ours are split already. So it is given
    their indices, by which each part looks its micro-batch up.
    """

    def __init__(
        self,
        parts: Mapping[int, ModelPart],
        layout: PipelineLayout,
        stages: World,
        width: int,
        dtype: torch.dtype,
    ) -> None:
        """`parts` are this rank's, by their number in the whole.

        `width` and `dtype` are the hidden states'.
        """
        self.parts = parts
        self.layout = layout
        self.stages = stages
        self.width = width
        self.dtype = dtype

        # Only one schedule is kept, since each holds a buffer for every micro-batch.
        self.shape: RoundShape | None = None
        self.schedule: Any = None
        # The state of the round that is running.
        self.micro_batches: list[MicroBatch] = []
        self.scale: Tensor | float = 1.0
        self.loss = torch.zeros((), device=stages.device)

        for part in parts.values():
            # Ahead of FSDP's hook, which would move the number to the GPU.
            part.register_forward_pre_hook(
                self._look_up_micro_batch, prepend=True, with_kwargs=True
            )
            if part.is_last:  # a stage's output needs a dimension
                part.register_forward_hook(lambda _part, _inputs, loss: loss[None])
        # NCCL sets a group up at its first use, which all ranks must reach together.
        # In 1F1B they would not.
        stages.sum(torch.zeros(1, device=stages.device))

    def train(self, micro_batches: list[MicroBatch], scale: Tensor) -> Tensor:
        """The gradients of `scale` times the summed loss. Returns that loss, on every stage."""
        hidden_shape = self._hidden_shape(micro_batches[0].input_ids.shape)
        hidden_bytes = hidden_shape.numel() * self.dtype.itemsize
        size = self.layout.round_size(len(micro_batches), hidden_bytes)
        self.scale = scale
        total = torch.zeros((), device=self.stages.device)
        for start in range(0, len(micro_batches), size):
            total += self._run_round(micro_batches[start : start + size], trains=True)
        return self.stages.sum(total)

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self.stages.device)
        waiting = iter(micro_batches)
        while group := list(islice(waiting, VALIDATION_MICRO_BATCHES * self.stages.size)):
            # A schedule takes a multiple of its stages, so the last round is filled up.
            without_targets = group[0]._replace(targets=torch.full_like(group[0].targets, IGNORE))
            group += [without_targets] * (-len(group) % self.stages.size)
            total += self._run_round(group, trains=False)
        return self.stages.sum(total)

    def _run_round(self, micro_batches: list[MicroBatch], trains: bool) -> Tensor:
        """The summed loss on the last stage, and 0 on the others."""
        shape = RoundShape(len(micro_batches), micro_batches[0].input_ids.shape, trains)
        if shape != self.shape:
            self.shape = shape
            self.schedule = self.schedule_for(shape)
        self.micro_batches = micro_batches
        self.loss = torch.zeros((), device=self.stages.device)

        numbers = torch.arange(len(micro_batches))
        inputs = [numbers] if 0 in self.parts else []
        run = self.schedule.step if trains else self.schedule.eval
        run(*inputs, target=numbers, return_outputs=False, number=numbers)
        return self.loss

    def _hidden_shape(self, input_shape: torch.Size) -> torch.Size:
        sequences, tokens = input_shape
        part = next(iter(self.parts.values()))
        return torch.Size((sequences, part.hidden_length(tokens), self.width))

    def schedule_for(self, shape: RoundShape) -> Any:
        hidden = torch.empty(
            self._hidden_shape(shape.input_shape),
            dtype=self.dtype,
            device="meta",
            requires_grad=shape.trains,
        )
        number = torch.empty(1, dtype=torch.int64, device="meta")
        loss = torch.empty(1, device="meta", requires_grad=shape.trains)
        stages = [
            PipelineStage(
                part,
                stage_index=index,
                num_stages=len(self.parts) * self.stages.size,
                device=self.stages.device,
                input_args=number if part.is_first else hidden,
                output_args=loss if part.is_last else hidden,
                group=self.stages.group,
            )
            for index, part in self.parts.items()
        ]
        # The scale has the step's count of targets in it already.
        if len(stages) == 1:
            return Schedule1F1B(
                stages[0], shape.micro_batches, self._scaled_loss, scale_grads=False
            )
        schedule = ScheduleInterleaved1F1B(
            list(stages), shape.micro_batches, self._scaled_loss, scale_grads=False
        )
        compat.keep_weights_gathered(schedule)
        return schedule

    def _look_up_micro_batch(
        self, part: ModelPart, args: tuple[Tensor], kwargs: dict[str, Any]
    ) -> Any:
        micro = self.micro_batches[int(kwargs["number"])]
        hidden = None if part.is_first else args[0]
        return (micro, hidden), {}

    def _scaled_loss(self, loss: Tensor, _target: Tensor) -> Tensor:
        self.loss += loss.detach().sum()
        return loss.sum() * self.scale
