"""The learning rate, momentum and attention window as functions of the tokens consumed.

The state holds how much of the warm-up and of the decay is done, and each step covers its share of
what is left. Under a fixed budget that is the usual closed form. When the end moves, by a deadline
or a larger budget, the learning rate decays from its current value over the remaining tokens, and
never jumps.

Steps count from 1.
"""

import logging
import math
from dataclasses import dataclass
from itertools import pairwise

from tokenmill.data.order import Order
from tokenmill.train.config.recipe import Recipe, ScheduleConfig
from tokenmill.train.config.stages import boundaries, restarts_schedule, stage_at

log = logging.getLogger(__name__)

# The default warm-up is the shorter of these two.
DEFAULT_WARMUP_SHARE = 0.05
DEFAULT_WARMUP_STEPS = 2000
CUT_WARMUP_SHARE = 0.2  # of a run that a deadline ends, or that would end within its warm-up
WINDOW_UNIT = 128  # the block of the GPU kernels


@dataclass
class ScheduleState:
    """The shares of the warm-up and of the decay that lie behind."""

    warmed: float = 0.0
    decayed: float = 0.0


@dataclass(frozen=True)
class Phases:
    """Where one schedule's warm-up and decay end, in tokens from its start."""

    origin: int  # the run's tokens before that start
    warmup: float
    horizon: float


class Schedule:
    """Ask for a step's values before it is taken, and call `advance` afterwards."""

    def __init__(self, recipe: Recipe, order: Order, state: ScheduleState) -> None:
        self.recipe = recipe
        self.order = order
        self.state = state
        self.last_step = order.steps
        # The steps after which a stage starts a schedule of its own.
        self.boundaries = boundaries(recipe, order, restarts_schedule)
        self.restarts = [0, recipe.schedule.restart_after_step or 0, *self.boundaries]

    def lr(self, step: int) -> float:
        """As in Megatron and Transformers, a warm-up's first step has 0."""
        stage = stage_at(self.recipe, self.order, step)
        behind = self._behind(step)
        floor = stage.schedule.min_lr_ratio
        height = _height(stage.schedule, behind.decayed)
        return stage.optimizer.lr * behind.warmed * (floor + (1 - floor) * height)

    def momentum(self, step: int) -> float:
        """Muon's momentum, which rises over its own warm-up."""
        stage = stage_at(self.recipe, self.order, step)
        begun = max((boundary for boundary in self.boundaries if boundary < step), default=0)
        risen = self._share_behind(step, stage.schedule.momentum_warmup_steps, begun)
        start = stage.schedule.momentum_start
        return start + (stage.optimizer.momentum - start) * risen

    def window(self, step: int) -> int | None:
        """The longest attention window, while that is less than the model's."""
        full = self.recipe.model.get("sliding_window")
        grown = self._share_behind(step, self.recipe.schedule.window_warmup_steps, begun=0)
        if full is None or grown == 1:
            return None
        unit = min(WINDOW_UNIT, math.ceil(full / 8))
        return min(full, unit * max(1, math.ceil(full * grown / unit)))

    def advance(self, step: int, last_step: int) -> None:
        """Move past `step`. `last_step` is where the run is now expected to end."""
        self.last_step = last_step
        settings = stage_at(self.recipe, self.order, step).schedule
        behind = self._behind(step)
        phases = self._phases(step, settings)
        before = self.order.tokens_after(step - 1) - phases.origin
        after = self.order.tokens_after(step) - phases.origin

        decay_start = 0.0 if behind.warmed == 1 else phases.warmup
        if settings.name == "wsd":
            decay_start = max(decay_start, phases.horizon * (1 - settings.cooldown))
        decayed = behind.decayed
        if settings.name != "constant":
            decayed = _covered(decayed, before, after, start=decay_start, end=phases.horizon)
        self.state.warmed = _covered(behind.warmed, before, after, start=0, end=phases.warmup)
        self.state.decayed = decayed

    def _phases(self, step: int, settings: ScheduleConfig) -> Phases:
        begun = max(restart for restart in self.restarts if restart < step)
        later = (boundary for boundary in self.boundaries if boundary >= step)
        end = min(later, default=self.order.steps)
        origin = self.order.tokens_after(begun)
        step_tokens = self._step_tokens(begun + 1)

        horizon: float = self.order.tokens_after(end) - origin
        if settings.decay_steps is not None:
            horizon = settings.decay_steps * step_tokens
        ends_at_deadline = self.last_step < end
        if ends_at_deadline:  # then the last step itself runs at the lowest learning rate
            horizon = min(horizon, self.order.tokens_after(self.last_step - 1) - origin)

        if settings.warmup_steps is None:
            warmup = min(DEFAULT_WARMUP_SHARE * horizon, DEFAULT_WARMUP_STEPS * step_tokens)
        else:
            warmup = settings.warmup_steps * step_tokens
        if ends_at_deadline or (warmup > horizon and _cuts_long_warmup(settings, self.order)):
            warmup = min(warmup, CUT_WARMUP_SHARE * horizon)
        return Phases(origin=origin, warmup=warmup, horizon=horizon)

    def _behind(self, step: int) -> ScheduleState:
        """The shares done before `step`.

        The state itself is reset only by the next step: at a boundary, its own stage may yet be
        extended.
        """
        if step - 1 not in self.restarts:
            return self.state
        has_warmup = stage_at(self.recipe, self.order, step).schedule.warmup_steps != 0
        return ScheduleState(warmed=0.0 if has_warmup else 1.0)

    def _share_behind(self, step: int, steps: float, begun: int) -> float:
        """The share done before `step` of a ramp of `steps`, which starts after step `begun`.

        A ramp that would outlast the run is shortened to end with it.
        """
        origin = self.order.tokens_after(begun)
        remaining = self.order.tokens_after(self.last_step) - origin
        span = min(steps * self._step_tokens(begun + 1), remaining)
        if not span:
            return 1.0
        return min(1.0, (self.order.tokens_after(step - 1) - origin) / span)

    def _step_tokens(self, step: int) -> int:
        """The tokens per step for keys that count steps: the full batch, even during a ramp."""
        segment = self.order.segment_of(min(step, self.order.steps))
        batch = self.recipe.all_stages[segment.stage].batch
        batch_size = batch.global_ if batch.ramp else segment.batch_size
        return batch_size * segment.seq_len


def _height(settings: ScheduleConfig, decayed: float) -> float:
    """From 1 at the peak to 0 at the floor."""
    shape = settings.cooldown_shape if settings.name == "wsd" else settings.name
    if shape == "cosine":
        return (1 + math.cos(math.pi * decayed)) / 2
    if shape == "linear":
        return 1 - decayed
    return 1.0


def _covered(done: float, before: float, after: float, start: float, end: float) -> float:
    """The share done of a phase from `start` to `end`, once tokens go from `before` to `after`."""
    start = max(before, start)
    if after >= max(start, end):
        return 1.0
    if after <= start:
        return done
    return done + (1 - done) * (after - start) / (end - start)


def _cuts_long_warmup(settings: ScheduleConfig, order: Order) -> bool:
    """A horizon of its own means that the run is only the beginning of a longer one."""
    return settings.decay_steps is None and order.begun_as > 1


def note_odd_schedules(recipe: Recipe, order: Order) -> None:
    """Warn of a warm-up or a decay that the run is too short for."""
    last = recipe.all_stages[-1].schedule
    if last.name != "constant" and (last.decay_steps or 0) >= order.steps + 1:
        log.warning(
            f"The run ends by step {order.steps:,}, before its learning rate has decayed: "
            f"schedule.decay_steps is {last.decay_steps:,.0f}. "
            "Set that to null to anneal within the budget."
        )

    restart = recipe.schedule.restart_after_step or 0
    stage_restarts = boundaries(recipe, order, restarts_schedule)
    starts = sorted({0, min(restart, order.steps), *stage_restarts, order.steps})
    for start, end in pairwise(starts):
        stage = stage_at(recipe, order, start + 1)
        tokens = order.tokens_after(end) - order.tokens_after(start)
        steps = tokens / (stage.batch.global_ * stage.data.seq_len)
        warmup = stage.schedule.warmup_steps or 0
        if warmup <= steps or end == restart:
            continue
        if _cuts_long_warmup(stage.schedule, order):
            outcome = f"it is cut to {CUT_WARMUP_SHARE * steps:g}"
        else:
            outcome = f"the learning rate reaches only {steps / warmup:.1%} of its peak"
        log.warning(
            f"schedule.warmup_steps is {warmup:g}, more than the {steps:g} steps that there are, "
            f"so {outcome}."
        )
