"""Which steps are thrown away, the fp16 loss scale, and when a run must stop."""

import logging
import math
import statistics
from dataclasses import dataclass, field

from tokenmill.train.config.recipe import GuardConfig

log = logging.getLogger(__name__)

NORM_HISTORY = 100
NORMS_NEEDED = 10  # before a norm can be called an outlier
SKIP_WINDOW = 4  # times guard.max_skips, in steps
FIRST_SCALE = 2.0**16
SMALLEST_SCALE = 1.0
STEPS_TO_DOUBLE_SCALE = 1000


@dataclass
class GuardState:
    loss_scale: float = field(default_factory=lambda: FIRST_SCALE)  # used in fp16 only
    steps_at_scale: int = 0
    overflows: int = 0
    skipped: int = 0
    recent_skips: list[int] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)


class Guard:
    def __init__(self, settings: GuardConfig, precision: str, state: GuardState) -> None:
        self.settings = settings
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
        usual = statistics.median(norms)
        return self.settings.outlier_factor * usual if usual > 0 else math.inf

    @property
    def has_given_up(self) -> bool:
        return len(self.state.recent_skips) >= self.settings.max_skips

    def has_skipped(self, step: int) -> bool:
        return step in self.state.recent_skips

    def record(self, step: int, norm: float, applied: bool) -> None:
        """Take note of what the device has done with a step."""
        state = self.state
        forgotten_up_to = step - SKIP_WINDOW * self.settings.max_skips
        state.recent_skips = [skip for skip in state.recent_skips if skip > forgotten_up_to]
        if applied:
            self._record_update(norm)
        elif self.scales_loss and not math.isfinite(norm) and state.loss_scale > SMALLEST_SCALE:
            state.overflows += 1
            self._rescale(0.5)
            log.info(f"Step {step} overflowed in fp16; the loss scale is now {state.loss_scale:g}.")
        else:
            state.skipped += 1
            state.recent_skips.append(step)
            cause = f"above {self.norm_limit:.3g}" if math.isfinite(norm) else "not finite"
            log.warning(f"Step {step} is skipped: its gradient norm, {norm:.3g}, is {cause}.")

    def _record_update(self, norm: float) -> None:
        state = self.state
        state.recent_norms = [*state.recent_norms, norm][-NORM_HISTORY:]
        if self.scales_loss:
            state.steps_at_scale += 1
            if state.steps_at_scale == STEPS_TO_DOUBLE_SCALE:
                self._rescale(2)

    def _rescale(self, factor: float) -> None:
        self.state.loss_scale *= factor
        self.state.steps_at_scale = 0

    def metrics(self) -> dict[str, int]:
        counts = {"skipped_steps": self.state.skipped}
        if self.scales_loss:
            counts["overflows"] = self.state.overflows
        return counts
