"""The learning rate, momentum and attention window as functions of the tokens consumed.

The state holds how much of the warm-up and of the decay is done, and each step covers its share of what is left.
Under a fixed budget that is the usual closed form. When the end moves, by a deadline or a larger budget, the rate
bends towards the new end and never jumps.
"""

import logging
import math
from itertools import pairwise

from tokenmill.data.order import Order
from tokenmill.train.recipe import Recipe, Stage
from tokenmill.train.stages import borders, restarts_schedule, stage_at
from tokenmill.train.state import State

log = logging.getLogger(__name__)

DEFAULT_WARMUP_SHARE, DEFAULT_WARMUP_STEPS = 0.05, 2000  # whichever is shorter
CUT_WARMUP_SHARE = 0.2  # of a run that a deadline ends, or that would end within its warm-up
WINDOW_UNIT = 128  # the block of the GPU kernels


class Schedule:
    def __init__(self, recipe: Recipe, order: Order, state: State) -> None:
        self.recipe = recipe
        self.order = order
        self.state = state
        self.last_step = order.steps
        self.borders = borders(recipe, order, restarts_schedule)  # between them lies one schedule

    @property
    def upcoming(self) -> Stage:
        return stage_at(self.recipe, self.order, self.state.step + 1)

    @property
    def rate(self) -> float:
        """For the next step. As in Megatron and Transformers, a warm-up's first step has the rate 0."""
        settings, (warmed, decayed) = self.upcoming.schedule, self._shares_after(self.state.step)
        shape, floor = settings.cooldown_shape if settings.name == "wsd" else settings.name, settings.min_lr_ratio
        height = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * decayed)) / 2, "linear": 1 - decayed}[shape]
        return self.upcoming.optimizer.lr * warmed * (floor + (1 - floor) * height)

    @property
    def momentum(self) -> float:
        """Muon's, for the next step."""
        settings, begun = self.upcoming.schedule, max((b for b in self.borders if b <= self.state.step), default=0)
        start, end = settings.momentum_start, self.upcoming.optimizer.momentum
        return start + (end - start) * self._share_of(settings.momentum_warmup_steps, begun)

    @property
    def window(self) -> int | None:
        """The longest attention window of the next step, while that is less than the model's."""
        full, grown = self.recipe.model.get("sliding_window"), self._share_of(self.recipe.schedule.window_warmup_steps)
        if full is None or grown == 1:
            return None
        unit = min(WINDOW_UNIT, math.ceil(full / 8))
        return min(full, unit * max(1, math.ceil(full * grown / unit)))

    def _share_of(self, steps: float, begun: int = 0) -> float:
        """How much of the `steps` after step `begun` lies behind, or of the rest of the run if that is shorter."""
        origin = self.order.tokens_after(begun)
        span = min(steps * self._step_tokens(begun + 1), self.order.tokens_after(self.last_step) - origin)
        return min(1.0, (self.state.tokens - origin) / span) if span else 1.0

    def _step_tokens(self, step: int) -> int:
        """What a key that counts steps means by one. A ramp's small batches do not shorten it."""
        segment = self.order.segment_of(step)
        batch = self.recipe.all_stages[segment.stage].batch
        return (batch.global_ if batch.ramp else segment.rows) * segment.seq_len

    def advance(self, last_step: int) -> None:
        """Move past the step just taken. `last_step` is where the run is now expected to end."""
        state, self.last_step = self.state, last_step
        state.warmed, state.decayed = self._shares_after(state.step - 1)
        settings = stage_at(self.recipe, self.order, state.step).schedule
        first_step = 1 + max(step for step in self._starts() if step < state.step)
        end = min((step for step in self.borders if step >= state.step), default=self.order.steps)
        origin, step_tokens = self.order.tokens_after(first_step - 1), self._step_tokens(first_step)

        span: float = self.order.tokens_after(end) - origin
        if settings.decay_steps is not None:
            span = settings.decay_steps * step_tokens
        if deadline_binds := last_step < end:  # then the last step itself runs at the lowest rate
            span = min(span, self.order.tokens_after(last_step - 1) - origin)
        if settings.warmup_steps is None:
            warmup = min(DEFAULT_WARMUP_SHARE * span, DEFAULT_WARMUP_STEPS * step_tokens)
        else:
            warmup = settings.warmup_steps * step_tokens
        if deadline_binds or (warmup > span and settings.decay_steps is None and self.order.begun_as > 1):
            warmup = min(warmup, CUT_WARMUP_SHARE * span)

        before, after = self.order.tokens_after(state.step - 1) - origin, state.tokens - origin
        decay_start = 0.0 if state.warmed == 1 else warmup
        if settings.name == "wsd":
            decay_start = max(decay_start, span * (1 - settings.cooldown))
        state.warmed = _covered(state.warmed, before, after, 0, warmup)
        if settings.name != "constant":
            state.decayed = _covered(state.decayed, before, after, decay_start, span)

    def _starts(self) -> list[int]:
        return [0, self.recipe.schedule.restart_after_step or 0, *self.borders]

    def _shares_after(self, step: int) -> tuple[float, float]:
        """Of the warm-up and the decay. A border's checkpoint keeps its own stage's, which may yet be extended."""
        if step in self._starts():
            return float(stage_at(self.recipe, self.order, step + 1).schedule.warmup_steps == 0), 0.0
        return self.state.warmed, self.state.decayed


def note_long_warmups(recipe: Recipe, order: Order) -> None:
    restart = recipe.schedule.restart_after_step or 0
    starts = sorted({0, min(restart, order.steps), *borders(recipe, order, restarts_schedule), order.steps})
    for start, end in pairwise(starts):
        stage = stage_at(recipe, order, start + 1)
        steps = (order.tokens_after(end) - order.tokens_after(start)) / (stage.batch.global_ * stage.data.seq_len)
        if (warmup := stage.schedule.warmup_steps or 0) > steps and end != restart:
            if stage.schedule.decay_steps is None and order.begun_as > 1:
                outcome = f"it is cut to {CUT_WARMUP_SHARE * steps:g}"
            else:
                outcome = f"the learning rate reaches only {steps / warmup:.1%} of its peak"
            log.warning(
                f"schedule.warmup_steps is {warmup:g}, more than the {steps:g} steps that there are, so {outcome}."
            )


def _covered(done: float, before: float, after: float, start: float, end: float) -> float:
    """The share of a phase from `start` to `end` that is done, once the tokens have gone from `before` to `after`."""
    start = max(before, start)
    if after >= max(start, end):
        return 1.0
    return done if after <= start else done + (1 - done) * (after - start) / (end - start)
