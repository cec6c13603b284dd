"""Validating on the tokens that the recipe asks for, or on as many as a deadline allows."""

import logging
import math
import time

from tokenmill.train.config.recipe import Recipe
from tokenmill.train.inputs.feed import Feed
from tokenmill.train.inputs.history import validation_tokens
from tokenmill.train.monitor.deadline import Deadline
from tokenmill.train.monitor.validation import Validator

log = logging.getLogger(__name__)


def last_validation_batches(recipe: Recipe, feed: Feed) -> int:
    """The size of the validation at the run's end, in global batches."""
    if not feed.stages[-1].valid:
        return 0
    return math.ceil(validation_tokens(recipe, feed.order)[-1] / _batch_tokens(recipe, -1))


class TimedValidator:
    """A `window` is the attention window to validate with, while the schedule still grows it."""

    def __init__(self, recipe: Recipe, validator: Validator, deadline: Deadline) -> None:
        self.recipe = recipe
        self.validator = validator
        self.deadline = deadline
        self.asked_tokens = validation_tokens(recipe, validator.feed.order)  # by stage

    def compile_early(self, window: int | None) -> None:
        """Under a deadline, the last validation would have no time to compile."""
        if self.recipe.budget.minutes and self.validator.is_compiled:
            last_stage = len(self.recipe.all_stages) - 1
            self.validator.validate(last_stage, tokens=1, window=window)

    def validate_before_training(self, window: int | None) -> dict[str, float]:
        validator = self.validator
        tokens = self.asked_tokens[0]
        if self.recipe.budget.minutes and validator.feed.stages[0].valid:
            # The pace is not known yet, so one batch is timed.
            batch_tokens = _batch_tokens(self.recipe, 0)
            started = time.perf_counter()
            validator.validate(0, batch_tokens, window)
            (seconds,) = validator.engine.world.max(time.perf_counter() - started)
            tokens = min(tokens, self.deadline.batches_to_validate(seconds) * batch_tokens)
        return validator.validate(0, tokens, window)

    def validate(self, stage: int, window: int | None) -> dict[str, float]:
        tokens = self.asked_tokens[stage]
        affordable_batches = self.deadline.validation_batches
        if affordable_batches < self.deadline.asked_batches:
            log.warning(
                "To leave the minutes to training, validation takes fewer tokens than the recipe "
                "asks for."
            )
            tokens = min(tokens, affordable_batches * _batch_tokens(self.recipe, stage))
        return self.validator.validate(stage, tokens, window)


def _batch_tokens(recipe: Recipe, stage: int) -> int:
    settings = recipe.all_stages[stage]
    return settings.batch.global_ * settings.data.seq_len
