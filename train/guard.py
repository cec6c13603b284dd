"""Which steps are thrown away, the fp16 loss scale, and when a run must stop."""

import logging
import math
import statistics

from tokenmill import RunFailed as RunFailed  # programs catch it under this name too
from tokenmill.train.recipe import Recipe
from tokenmill.train.state import State

log = logging.getLogger(__name__)

NORM_HISTORY, NORMS_NEEDED = 100, 10
SKIP_WINDOW = 4  # times guard.max_skips, in steps
SMALLEST_SCALE, STEPS_TO_DOUBLE_SCALE = 1.0, 1000


class Guard:
    def __init__(self, recipe: Recipe, precision: str, state: State) -> None:
        self.settings = recipe.guard
        self.scales_loss = precision == "fp16"
        self.state = state

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale if self.scales_loss else 1.0

    @property
    def norm_limit(self) -> float:
        """A step is applied only if its gradient norm is below this, which NaN never is."""
        norms = self.state.recent_norms
        if self.settings.outlier_factor is None or len(norms) < NORMS_NEEDED:
            return math.inf
        return self.settings.outlier_factor * statistics.median(norms) or math.inf

    @property
    def just_skipped(self) -> bool:
        return self.state.step in self.state.recent_skips

    @property
    def has_given_up(self) -> bool:
        return len(self.state.recent_skips) >= self.settings.max_skips

    def record(self, norm: float, applied: bool) -> None:
        state = self.state
        window = SKIP_WINDOW * self.settings.max_skips
        state.recent_skips = [step for step in state.recent_skips if step > state.step - window]
        if applied:
            state.updates += 1
            state.recent_norms = [*state.recent_norms[1 - NORM_HISTORY :], norm]
            state.steps_at_scale += self.scales_loss
            if state.steps_at_scale == STEPS_TO_DOUBLE_SCALE:
                state.loss_scale, state.steps_at_scale = state.loss_scale * 2, 0
        elif self.scales_loss and not math.isfinite(norm) and state.loss_scale > SMALLEST_SCALE:
            state.overflows += 1
            state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
            log.info(f"Step {state.step} overflowed in fp16; the loss scale is now {state.loss_scale:g}.")
        else:
            state.skipped += 1
            state.recent_skips.append(state.step)
            cause = f"above {self.norm_limit:.3g}" if math.isfinite(norm) else "not finite"
            log.warning(f"Step {state.step} is skipped: its gradient norm, {norm:.3g}, is {cause}.")
