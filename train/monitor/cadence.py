"""What is due after a step: a validation, a record, a checkpoint or an evaluation.

Only values that all ranks share go into the answers, so all ranks act together.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.monitor.deadline import Deadline
from tokenmill.train.monitor.metrics import Metrics
from tokenmill.train.optim.guard import Guard


@dataclass
class StepResult:
    metrics: Metrics
    pause_reason: str | None
    is_last: bool


@dataclass(kw_only=True)
class Cadence:
    recipe: Recipe
    state: RunState
    guard: Guard
    deadline: Deadline
    engine_boundaries: Collection[int]  # the steps after which a stage needs a new engine
    saved_step: int
    saved_at: float  # in the run's seconds

    def note_save(self) -> None:
        self.saved_step = self.state.step
        self.saved_at = self.state.seconds

    @property
    def is_at_boundary(self) -> bool:
        return self.state.step in self.engine_boundaries

    def every(self, steps: int | None) -> bool:
        return steps is not None and self.state.step % steps == 0

    def validation_is_due(self, result: StepResult) -> bool:
        is_regular = self.is_at_boundary or self.every(self.recipe.validation.every_steps)
        return result.is_last or (is_regular and not self.deadline.is_near)

    def record_is_due(self, result: StepResult) -> bool:
        is_an_end = self.state.step == 1 or result.is_last or self.is_at_boundary
        is_notable = (
            "valid_loss" in result.metrics
            or "skipped" in result.metrics
            or self.evaluation_is_due(result)
        )
        return is_an_end or is_notable or self.every(self.recipe.log.every_steps)

    def checkpoint_is_due(self, result: StepResult) -> bool:
        step = self.state.step
        settings = self.recipe.checkpoint
        is_an_end = result.is_last or result.pause_reason or self.is_at_boundary
        if is_an_end or self.evaluation_is_due(result) or step in settings.keep_at_steps:
            return True
        # Counted from the last save, so that one which was postponed is made up for.
        intervals = filter(None, (settings.every_steps, settings.keep_every_steps))
        by_steps = any(step // steps > self.saved_step // steps for steps in intervals)
        by_time = self.state.seconds - self.saved_at >= 60 * (settings.every_minutes or math.inf)
        return (by_steps or by_time) and self._allows_optional_save

    def evaluation_is_due(self, result: StepResult) -> bool:
        """Never after the last step, since the trainer evaluates final/."""
        settings = self.recipe.evaluation
        if settings is None or result.is_last or result.pause_reason:
            return False
        return self.every(settings.every_steps) and self._allows_optional_save

    @property
    def _allows_optional_save(self) -> bool:
        """Not after a skipped step: diverged weights must not push good checkpoints out."""
        return not self.guard.has_skipped(self.state.step) and not self.deadline.is_near
