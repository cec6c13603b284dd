"""The training loop. It knows no engine by name, and every rank takes the same decisions in it."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tokenmill import InputError
from tokenmill.train.deadline import Deadline
from tokenmill.train.engines import Engine
from tokenmill.train.engines.base import GRADIENT, WEIGHT, total_norm
from tokenmill.train.feed import MicroBatch
from tokenmill.train.guard import Guard
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job
from tokenmill.train.metrics import Recorder, progress_of
from tokenmill.train.profiling import profiled
from tokenmill.train.run_folder import PROFILE, STOP
from tokenmill.train.saver import Saver
from tokenmill.train.schedule import Schedule
from tokenmill.train.scorer import Scorer
from tokenmill.train.watch import Watch

log = logging.getLogger(__name__)

STOP_FILE, BAD_BATCH = 1000, 1001  # as reasons to pause, beside the numbers of the signals
REASONS = {STOP_FILE: f"a file named {STOP} appeared", BAD_BATCH: "the next batch cannot be read"}
SAVE_BYTES_PER_SECOND = 150e6  # per rank; what a deadline assumes of the last checkpoint and final/


@dataclass(frozen=True)
class Launch:
    """What lasts for a whole launch, while a stage may bring a new engine and a new loop."""

    recorder: Recorder
    interrupts: Interrupts
    watch: Watch
    clock: Callable[[], float]  # the seconds since it began
    earlier_seconds: float  # of the launches before


class Loop:
    def __init__(self, job: Job, engine: Engine, saver: Saver, launch: Launch) -> None:
        self.job, self.recipe, self.state = job, job.recipe, job.state
        self.engine, self.world, self.saver = engine, engine.world, saver
        self.launch, self.recorder, self.watch = launch, launch.recorder, launch.watch
        self.feed = job.feed(engine.replicas)
        self.schedule = Schedule(job.recipe, job.order, job.state)
        self.guard = Guard(job.recipe, job.runtime.precision, job.state)
        self.deadline = Deadline(
            job.recipe.budget.minutes,
            job.order.steps,
            job.recipe.validation.batches_of(job.stages[-1].stage) if job.stages[-1].valid else 0,
            job.runtime.checkpoint_bytes * (1 / self.world.size + 1 / 3) / SAVE_BYTES_PER_SECOND,
        )
        self.scorer = Scorer(job, engine, self.feed, self.deadline)
        self.upcoming: list[MicroBatch] = []
        self.data_error: str | None = None
        self.saved_step, self.saved_at = job.state.step, launch.earlier_seconds + self.world.max(launch.clock())[0]

    def run(self, show_progress: Callable[..., None]) -> str:
        """Train until the run is finished, paused, failed or at a border that needs a new engine, and say which."""
        state, deadline = self.state, self.deadline
        with closing(self.feed.steps(state.step + 1)) as batches:
            self.fetch(batches)
            self.world.together(self.raise_data_error)
            self.scorer.compile_early(self.schedule.window)
            while True:
                started = time.perf_counter()
                with self.profiler():
                    values, tokens = self.step(self.upcoming), state.tokens
                state.tokens = self.job.order.tokens_after(state.step)
                stepped = time.perf_counter()
                self.fetch(batches)
                waited = time.perf_counter() - stepped
                self.recorder.count(state.tokens - tokens, stepped + waited - started, waited)

                pause = self.agree_on_time_and_pause()
                self.watch.look_for_stragglers(state.seconds, waited)
                finished, at_border = self.fit_schedule(), state.step in self.job.borders

                if finished or ((at_border or self.every(self.recipe.validation.every_steps)) and not deadline.is_near):
                    values |= self.scorer.validate(None if finished else self.schedule.window)
                evaluates = not (finished or pause) and self.evaluation_is_due()
                if finished or at_border or evaluates or self.is_logged(values):
                    self.recorder.record(values, deadline.last_step)
                show_progress(completed=state.step, total=deadline.last_step, note=f"loss {values['loss']:.3f}")

                if self.guard.has_given_up or (finished and not math.isfinite(values.get("valid_loss", 0))):
                    return "failed"
                if finished or pause or at_border or evaluates or self.checkpoint_is_due():
                    self.saver.save(state, progress_of(self.job, "finished" if finished else "paused"))
                    self.saved_step, self.saved_at = state.step, state.seconds
                if evaluates and not self.saver.wait():
                    self.world.on_main(lambda: self.recorder.amend(self.scorer.evaluate(self.launch.interrupts)))
                if finished:
                    return "finished"
                if pause:
                    self.saver.wait()
                    self.world.together(self.raise_data_error)
                    log.info(f"Pausing at step {state.step}: {pause}.")
                    return "paused"
                if at_border:
                    return "border"

    def fetch(self, batches: Iterator[list[MicroBatch]]) -> None:
        """A batch that cannot be read is noted before its step begins, so that all ranks can still save."""
        try:
            self.upcoming = next(batches, [])
        except (InputError, OSError) as error:
            step = self.state.step + 1
            self.data_error = f"{error}\nStep {step} reads that; data.skip_batches.{step}=1 passes over its batch."

    def raise_data_error(self) -> None:
        if self.data_error:
            raise InputError(self.data_error)

    def step(self, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        engine, state, rate, scale = self.engine, self.state, self.schedule.rate, self.guard.loss_scale
        window = self.schedule.window
        self.recorder.count_sampled(micro_batches)
        self.watch.arrive()
        state.step += 1
        # Dropout is a function of seed, step and rank, so a checkpoint needs no generator state. Tensor-parallel
        # neighbours hold the same hidden states, and must drop the same.
        torch.manual_seed(hash((self.recipe.seed, state.step, self.world.rank // self.recipe.parallel.tensor)) % 2**63)

        loss = engine.forward_backward([micro | {"sliding_window": window} for micro in micro_batches], scale)
        norm = engine.grad_norm().to(loss.device) / scale
        requested = self.requested_statistics()
        is_sound = (norm < self.guard.norm_limit) & loss.isfinite()
        engine.step(rate, norm, scale, ~is_sound, self.schedule.momentum)

        # The step's one wait for the device, after all of it has been queued.
        loss_value, norm_value, applied = torch.stack((loss, norm, is_sound)).tolist()
        self.guard.record(norm_value, bool(applied))
        values = {"loss": loss_value, "lr": rate, "grad_norm": norm_value} | {k: v.item() for k, v in requested.items()}
        if window:
            values["window"] = window
        if self.guard.scales_loss:
            values |= {"loss_scale": scale, "overflows": state.overflows}
        return values | {"skipped_steps": state.skipped} | ({} if applied else {"skipped": True})

    def profiler(self) -> AbstractContextManager[None]:
        step = self.state.step + 1
        is_chosen = step in self.recipe.log.profile_steps
        return profiled(self.job.folder.path / PROFILE, step, self.world) if is_chosen else nullcontext()

    def requested_statistics(self) -> dict[str, torch.Tensor]:
        settings, read, names = self.recipe.log, self.engine.read, self.engine.shapes
        statistics = {}
        if settings.param_norm and self.every(settings.every_steps):
            statistics["param_norm"] = total_norm(total_norm([read(name, WEIGHT)]) for name in names)
        if settings.zero_grads and self.every(settings.every_steps):
            statistics["zero_grads"] = torch.stack(
                [(read(name, GRADIENT) == 0).sum() for name in self.engine.groups]
            ).sum()
        return statistics

    def agree_on_time_and_pause(self) -> str | None:
        """Ranks have their own clocks and get their own signals, so they take the largest of each."""
        has_stop_file = self.world.is_main and (self.job.folder.path / STOP).exists()
        own_request = BAD_BATCH if self.data_error else STOP_FILE if has_stop_file else self.launch.interrupts.received
        self.watch.arrive()
        request, seconds = self.world.max(own_request, self.launch.clock())
        self.state.seconds, settings = self.launch.earlier_seconds + seconds, self.recipe.checkpoint
        if request:
            return REASONS.get(int(request)) or f"got {signal.Signals(int(request)).name}"
        if self.state.step == self.job.last_chosen_step and self.recipe.only_stage is not None:
            return "only_stage"
        if self.state.step == settings.pause_at_step:
            return "checkpoint.pause_at_step"
        return "checkpoint.pause_after_minutes" if seconds >= 60 * (settings.pause_after_minutes or math.inf) else None

    def fit_schedule(self) -> bool:
        """Move the schedule on, towards the end that the budget or the deadline now sets. True at that end."""
        state, deadline, order = self.state, self.deadline, self.job.order
        deadline.observe(state.step, state.seconds)
        self.schedule.advance(deadline.last_step)
        if order.segment_of(deadline.last_step).stage < order.segments[-1].stage:
            log.warning("At this pace budget.minutes ends the run before its last stage. Raise it, or shorten a stage.")
        finished = state.step == deadline.last_step
        state.ended_at_minutes = self.recipe.budget.minutes if finished and state.step < order.steps else None
        return finished

    def evaluation_is_due(self) -> bool:
        settings = self.recipe.evaluation
        return bool(
            settings and self.every(settings.every_steps) and not (self.guard.just_skipped or self.deadline.is_near)
        )

    def every(self, steps: int | None) -> bool:
        return steps is not None and self.state.step % steps == 0

    def is_logged(self, values: dict[str, Any]) -> bool:
        notable = self.state.step == 1 or "valid_loss" in values or "skipped" in values
        return notable or self.every(self.recipe.log.every_steps)

    def checkpoint_is_due(self) -> bool:
        """After a skipped step it waits: the weights may have diverged, and must not push good checkpoints out."""
        settings, state = self.recipe.checkpoint, self.state
        intervals = filter(None, (settings.every_steps, settings.keep_every_steps))
        by_steps = any(state.step // steps > self.saved_step // steps for steps in intervals)
        by_time = state.seconds - self.saved_at >= 60 * (settings.every_minutes or math.inf)
        return (by_steps or by_time) and not self.guard.just_skipped and not self.deadline.is_near
