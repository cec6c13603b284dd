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
from tokenmill.data.formats.shard import SourceChanged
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
        last = job.recipe.all_stages[-1]
        validation_batches = math.ceil(job.validation_tokens(-1) / (last.batch.global_ * last.data.seq_len))
        self.deadline = Deadline(
            job.recipe.budget.minutes,
            job.order.steps,
            validation_batches if job.stages[-1].valid else 0,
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
                values, pause = self.take_step(batches)
                finished, at_border = self.fit_schedule(), state.step in self.job.borders

                if finished or ((at_border or self.every(self.recipe.validation.every_steps)) and not deadline.is_near):
                    if self.validation_data_is_unchanged():
                        values |= self.scorer.validate(None if finished else self.schedule.window)
                    else:
                        finished, pause = False, REASONS[BAD_BATCH]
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
                    torch.cuda.empty_cache()  # the evaluation uses every GPU of the main rank's node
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

    def take_step(self, batches: Iterator[list[MicroBatch]]) -> tuple[dict[str, Any], str | None]:
        """Gives the step's metrics, and the reason to pause after it, if there is one.

        A GPU works through the step while the host fetches the next batch and looks for a request to pause. Only then
        does the host wait, once, for all that it needs to know.
        """
        state, started = self.state, time.perf_counter()
        with self.profiler():
            queued = self.step(self.upcoming)
            fetch_started = time.perf_counter()
            self.fetch(batches)
            data_seconds = time.perf_counter() - fetch_started
            values = to_host(queued | self.queue_agreement())

        request = int(values.pop("request"))
        launch_seconds = values.pop("launch_seconds")
        state.seconds = self.launch.earlier_seconds + launch_seconds
        tokens_before, state.tokens = state.tokens, self.job.order.tokens_after(state.step)
        self.recorder.count(state.tokens - tokens_before, time.perf_counter() - started, data_seconds)
        self.watch.look_for_stragglers(state.seconds, data_seconds)
        return self.with_verdict(values), self.reason_to_pause(request, launch_seconds)

    def fetch(self, batches: Iterator[list[MicroBatch]]) -> None:
        """A batch that cannot be read is noted before its step begins, so that all ranks can still save."""
        try:
            self.upcoming = next(batches, [])
        except SourceChanged as error:
            self.data_error = str(error)
        except (InputError, OSError) as error:
            step = self.state.step + 1
            self.data_error = f"{error}\nStep {step} reads that; data.skip_batches.{step}=1 passes over its batch."

    def validation_data_is_unchanged(self) -> bool:
        try:
            self.world.together(self.scorer.check_data)
        except SourceChanged as error:
            self.data_error = str(error)
            return False
        return True

    def raise_data_error(self) -> None:
        if self.data_error:
            raise InputError(self.data_error)

    def step(self, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        """Queue the passes and the update without waiting for the device. What it computes is still a tensor."""
        engine, rate, scale = self.engine, self.schedule.rate, self.guard.loss_scale
        window = self.schedule.window
        self.recorder.count_sampled(micro_batches)
        self.watch.arrive()
        self.state.step += 1
        self.seed_dropout()

        loss = engine.forward_backward([micro | {"sliding_window": window} for micro in micro_batches], scale)
        norm = engine.grad_norm().to(loss.device) / scale
        requested = self.requested_statistics()
        is_sound = (norm < self.guard.norm_limit) & loss.isfinite()
        engine.step(rate, norm, scale, ~is_sound, self.schedule.momentum)

        values = {"loss": loss, "lr": rate, "grad_norm": norm, "applied": is_sound, **requested}
        if window:
            values["window"] = window
        if self.guard.scales_loss:
            values["loss_scale"] = scale
        return values

    def seed_dropout(self) -> None:
        """Dropout is a function of seed, step and rank, so a checkpoint needs no generator state."""
        # Tensor-parallel neighbours hold the same hidden states, and must drop the same.
        seed = hash((self.recipe.seed, self.state.step, self.world.rank // self.recipe.parallel.tensor)) % 2**63
        # torch.manual_seed would also format a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def with_verdict(self, values: dict[str, Any]) -> dict[str, Any]:
        """Tell the guard whether the device applied the step, and add the guard's counts to the metrics."""
        applied = bool(values.pop("applied"))
        self.guard.record(values["grad_norm"], applied)
        if self.guard.scales_loss:
            values["overflows"] = self.state.overflows
        values["skipped_steps"] = self.state.skipped
        if not applied:
            values["skipped"] = True
        return values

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

    def queue_agreement(self) -> dict[str, torch.Tensor]:
        """Ranks have their own clocks and get their own signals, so they take the largest of each.

        The clocks are read while a GPU still works, so they may be early by a part of a step. The pace is the same.
        """
        own_request = self.own_request()
        self.watch.arrive()
        request, seconds = self.world.queue_max(own_request, self.launch.clock()).unbind()
        return {"request": request, "launch_seconds": seconds}

    def own_request(self) -> int:
        """Why this rank wants to pause, or 0."""
        if self.data_error:
            return BAD_BATCH
        if self.world.is_main and (self.job.folder.path / STOP).exists():
            return STOP_FILE
        return self.launch.interrupts.received

    def reason_to_pause(self, request: int, seconds: float) -> str | None:
        settings = self.recipe.checkpoint
        if request:
            return REASONS.get(request) or f"got {signal.Signals(request).name}"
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


def to_host(values: dict[str, Any]) -> dict[str, Any]:
    """Turn the tensors among `values` into numbers, with one wait for the device. Counts stay integers."""
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    numbers = torch.stack([tensor.double() for tensor in tensors.values()]).tolist()
    on_host = dict(values)
    for (key, tensor), number in zip(tensors.items(), numbers, strict=True):
        on_host[key] = number if tensor.is_floating_point() else int(number)
    return on_host
