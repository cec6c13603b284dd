"""Validation and evaluation within a run, cut to what a deadline leaves them."""

import logging

import torch

from tokenmill.release.locate import checkpoint_name
from tokenmill.train import evaluations
from tokenmill.train.deadline import Deadline
from tokenmill.train.engines import Engine
from tokenmill.train.feed import Feed
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job
from tokenmill.train.validation import validate

log = logging.getLogger(__name__)

EVALUATION_SHARE = 0.25  # of the time that a deadline leaves


class Scorer:
    def __init__(self, job: Job, engine: Engine, feed: Feed, deadline: Deadline) -> None:
        self.job, self.engine, self.feed, self.deadline = job, engine, feed, deadline
        self.byte_lengths = torch.from_numpy(job.tokenizer.byte_lengths()).to(feed.device) if job.tokenizer else None

    def check_data(self) -> None:
        """Raises SourceChanged before any rank has begun to validate, which would leave the others waiting."""
        for source in self.job.stages[self.job.order.segment_of(self.job.state.step).stage].valid:
            for shard in source.stream.shards:
                shard.tokens.require_unchanged()

    def validate(self, window: int | None) -> dict[str, float]:
        stage = self.job.order.segment_of(self.job.state.step).stage
        if not (data := self.job.stages[stage]).valid:
            return {}
        batch_tokens = data.stage.batch.global_ * data.rows.seq_len
        tokens = self.job.validation_tokens(stage)
        if self.deadline.validation_batches < self.deadline.asked_batches:
            log.warning("To leave the minutes to training, validation takes fewer tokens than the recipe asks for.")
            tokens = min(tokens, self.deadline.validation_batches * batch_tokens)
        return validate(self.engine, self.feed, stage, tokens, self.byte_lengths, window)

    def compile_early(self, window: int | None) -> None:
        """FlexAttention validates compiled, and a deadline has no time for that at its end."""
        stage = len(self.job.stages) - 1
        if self.deadline.seconds and self.feed.attention == "flex_attention" and self.job.stages[stage].valid:
            validate(self.engine, self.feed, stage, 1, None, window)

    def evaluate(self, interrupts: Interrupts) -> dict[str, float]:
        """The checkpoint of this step, on the main rank."""
        request, state, deadline = self.job.recipe.evaluation, self.job.state, self.deadline.seconds
        assert request is not None
        checkpoint = self.job.folder.checkpoints / checkpoint_name(state.step)
        seconds = deadline and (deadline - state.seconds) * EVALUATION_SHARE
        return evaluations.evaluate(request, checkpoint, interrupts, seconds)
