"""The training loop.

It knows no engine or model by name, and every rank takes the same decisions in it.
"""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from enum import Enum, auto

import torch

from tokenmill import InputError
from tokenmill.common.run_layout import PROFILE, Status
from tokenmill.data.storage import SourceChanged
from tokenmill.train.callbacks import Callback, Event, notify
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.saver import Saver
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.config.stages import last_chosen_step
from tokenmill.train.distributed.heartbeat import Heartbeat
from tokenmill.train.distributed.interrupts import Interrupts
from tokenmill.train.distributed.stragglers import Stragglers
from tokenmill.train.engines import Engine
from tokenmill.train.engines.balancing import COUNTS
from tokenmill.train.inputs.feed import Feed
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.monitor import evaluations, tensor_statistics
from tokenmill.train.monitor.cadence import Cadence, StepResult
from tokenmill.train.monitor.deadline import Deadline, save_seconds
from tokenmill.train.monitor.expert_load import ExpertLoad
from tokenmill.train.monitor.metrics import Metrics, Recorder, forgiving
from tokenmill.train.monitor.pausing import PauseRequest, outside_request, planned_pause
from tokenmill.train.monitor.profiling import profiled
from tokenmill.train.monitor.throughput import Throughput
from tokenmill.train.monitor.timed_validation import TimedValidator, last_validation_batches
from tokenmill.train.monitor.validation import Validator
from tokenmill.train.optim.guard import Guard
from tokenmill.train.optim.schedule import Schedule
from tokenmill.train.setup.job import Job

log = logging.getLogger(__name__)


class Outcome(Enum):
    """Why the loop has ended."""

    FINISHED = auto()
    PAUSED = auto()
    NEEDS_NEW_ENGINE = auto()  # for the next stage
    DIVERGED = auto()


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What lasts for a whole launch, while a stage may bring a new engine and a new loop."""

    folder: RunFolder
    recorder: Recorder
    interrupts: Interrupts
    heartbeat: Heartbeat
    stragglers: Stragglers
    callbacks: list[Callback]  # none on any rank but the main one
    clock: Callable[[], float]  # the seconds since it began
    earlier_seconds: float  # of the launches before


class Loop:
    def __init__(
        self, job: Job, state: RunState, engine: Engine, saver: Saver, launch: Launch
    ) -> None:
        self.job = job
        self.recipe = job.recipe
        self.state = state
        self.engine = engine
        self.world = engine.world
        self.saver = saver
        self.launch = launch

        self.feed = Feed(
            job.stages, job.order, job.runtime, engine.replicas, job.recipe.sampled_softmax
        )
        self.schedule = Schedule(job.recipe, job.order, state.schedule)
        self.guard = Guard(job.recipe.guard, job.runtime.precision, state.guard)
        self.deadline = Deadline(
            minutes=job.recipe.budget.minutes,
            planned_steps=job.order.steps,
            validation_batches=last_validation_batches(job.recipe, self.feed),
            save_seconds=save_seconds(job.footprint.checkpoint, self.world.size),
        )
        validator = Validator(engine, self.feed, job.assets.tokenizer, job.recipe.validation.span)
        self.validator = TimedValidator(job.recipe, validator, self.deadline)
        self.cadence = Cadence(
            recipe=job.recipe,
            state=state,
            guard=self.guard,
            deadline=self.deadline,
            engine_boundaries=job.engine_boundaries,
            saved_step=state.step,
            saved_at=launch.earlier_seconds + self.world.max(launch.clock())[0],
        )
        self.last_chosen_step = last_chosen_step(job.recipe, job.order)
        peak_tflops = job.recipe.log.peak_tflops or job.device.peak_tflops
        peak_flops = peak_tflops * 1e12 * job.runtime.devices if peak_tflops else None
        self.throughput = Throughput(peak_flops)
        self.expert_load = ExpertLoad(job.model.routers) if job.model.routers else None

        self.recent_losses: list[float] = []  # of the applied steps since the last record
        self.upcoming: list[MicroBatch] = []
        self.data_error: str | None = None

    def run(self, show_progress: Callable[..., None]) -> Outcome:
        if not self.job.steps_left(self.state):
            return self.validate_if_missed()
        cadence = self.cadence
        with closing(self.feed.steps(self.state.step + 1)) as batches:
            self.fetch(batches)
            self.world.together(self.raise_data_error)
            self.validator.compile_early(self.schedule.window(self.state.step + 1))
            if self.state.step == 0 and self.recipe.init_from:
                self.validate_start()
            while True:
                result = self.take_step(batches)
                if cadence.validation_is_due(result):
                    self.validate(result)
                # After a data error, the validation that it prevented needs a record to join.
                if cadence.record_is_due(result) or self.data_error:
                    self.record(result)
                note = f"loss {result.metrics['loss']:.3f}"
                show_progress(completed=self.state.step, total=self.deadline.last_step, note=note)

                if self.has_diverged(result):
                    return Outcome.DIVERGED
                if cadence.checkpoint_is_due(result):
                    self.save(Status.FINISHED if result.is_last else Status.PAUSED)
                if cadence.evaluation_is_due(result):
                    self.evaluate()

                if result.is_last:
                    return Outcome.FINISHED
                if result.pause_reason:
                    self.pause(result.pause_reason)
                    return Outcome.PAUSED
                if cadence.is_at_boundary:
                    return Outcome.NEEDS_NEW_ENGINE

    def step(self, micro_batches: list[MicroBatch]) -> Metrics:
        """Queue the passes and the update without waiting for the device.

        The loss and the other results stay tensors on the device.
        """
        self.launch.heartbeat.arrive()
        self.state.step += 1
        step = self.state.step
        lr = self.schedule.lr(step)
        window = self.schedule.window(step)
        loss_scale = self.guard.loss_scale
        self.seed_dropout()

        windowed = [micro._replace(window=window) for micro in micro_batches]
        loss = self.engine.forward_backward(windowed, loss_scale)
        grad_norm = self.engine.grad_norm().to(loss.device) / loss_scale
        metrics: Metrics = {"loss": loss, "lr": lr, "grad_norm": grad_norm}
        metrics |= self.engine.terms
        if self.cadence.every(self.recipe.log.every_steps):
            metrics |= tensor_statistics.requested(self.recipe.log, self.engine)

        is_valid = (grad_norm < self.guard.norm_limit) & loss.isfinite()
        momentum = self.schedule.momentum(step)
        self.engine.step(
            lr=lr, momentum=momentum, grad_norm=grad_norm, loss_scale=loss_scale, discard=~is_valid
        )

        if window:
            metrics["window"] = window
        if self.guard.scales_loss:
            metrics["loss_scale"] = loss_scale
        return metrics | {"applied": is_valid}

    def take_step(self, batches: Iterator[list[MicroBatch]]) -> StepResult:
        """Take one step, waiting for the device only once, at its end.

        A GPU works through the step while the host fetches the next batch and looks for a request
        to pause.
        """
        started = time.perf_counter()
        micro_batches = self.upcoming
        with self.profiler():
            queued = self.step(micro_batches)
            data_seconds = self.fetch(batches)
            metrics = tensor_statistics.to_host(queued | self.queue_agreement())
        request = PauseRequest(int(metrics.pop("request")))
        launch_seconds = metrics.pop("launch_seconds")

        self.state.seconds = self.launch.earlier_seconds + launch_seconds
        self.count_work(micro_batches, time.perf_counter() - started, data_seconds)
        self.launch.stragglers.look(self.state.seconds, data_seconds)
        metrics = self.with_verdict(metrics)
        metrics = self.with_callbacks("after_step", metrics)

        if request:
            pause_reason: str | None = request.reason
        else:
            pause_reason = planned_pause(
                self.recipe, self.state.step, self.last_chosen_step, launch_seconds
            )
        return StepResult(metrics, pause_reason, is_last=self.fit_schedule())

    # The parts of a step.

    def fetch(self, batches: Iterator[list[MicroBatch]]) -> float:
        """Fetch the next step's micro-batches, and return the seconds taken.

        A bad batch is noted before its step begins, so that all ranks can still save.
        """
        started = time.perf_counter()
        try:
            self.upcoming = next(batches, [])
        except SourceChanged as error:
            self.data_error = str(error)
        except (InputError, OSError) as error:
            step = self.state.step + 1
            self.data_error = (
                f"{error}\n"
                f"Step {step} reads that; data.skip_batches.{step}=1 passes over its batch."
            )
        return time.perf_counter() - started

    def raise_data_error(self) -> None:
        if self.data_error:
            raise InputError(self.data_error)

    def seed_dropout(self) -> None:
        """Seed from the step and the rank, so that a checkpoint needs no generator state."""
        rank = self.world.rank
        if not self.job.model.layout_limits.is_sequence_parallel:
            # Tensor-parallel neighbours then hold the same hidden states, and must drop the same.
            rank //= self.recipe.parallel.tensor
        seed = hash((self.recipe.seed, self.state.step, rank)) % 2**63
        # torch.manual_seed would also format a traceback for each unused kind of device.
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def profiler(self) -> AbstractContextManager[None]:
        step = self.state.step + 1
        if step not in self.recipe.log.profile_steps:
            return nullcontext()
        return profiled(self.launch.folder.path / PROFILE, step, self.world)

    def queue_agreement(self) -> Metrics:
        """Ranks have their own clocks and get their own signals, so they take the largest of each.

        A GPU is still working when the clocks are read, so they may be early by a part of a step.
        That holds for every step, and leaves the measured pace as it is.
        """
        own_request = self.own_request()
        self.launch.heartbeat.arrive()
        request, seconds = self.world.queue_max(own_request, self.launch.clock()).unbind()
        return {"request": request, "launch_seconds": seconds}

    def own_request(self) -> PauseRequest:
        if self.data_error:
            return PauseRequest.BAD_DATA
        return outside_request(self.launch.folder.path, self.launch.interrupts, self.world.is_main)

    def count_work(
        self, micro_batches: list[MicroBatch], seconds: float, data_seconds: float
    ) -> None:
        tokens = self.job.order.tokens_after(self.state.step) - self.state.tokens
        self.state.tokens += tokens
        # Assumes that the other ranks' micro-batches skip as many FLOPs as this rank's.
        spared = sum(map(self.job.model.flops_spared, micro_batches)) * self.job.runtime.devices
        flops = tokens * self.job.flops_per_token[self.stage] - spared
        self.throughput.count_step(
            tokens=tokens, flops=flops, seconds=seconds, data_seconds=data_seconds
        )

    def with_verdict(self, metrics: Metrics) -> Metrics:
        """Tell the guard whether the device has applied the step."""
        applied = bool(metrics.pop("applied"))
        self.guard.record(self.state.step, metrics["grad_norm"], applied)
        counts = metrics.pop(COUNTS, None)
        if applied:
            self.state.updates += 1
            self.recent_losses.append(metrics["loss"])
            if self.expert_load:
                self.state.expert_counts = counts
                self.expert_load.count(self.state.step, counts)
        else:
            metrics["skipped"] = True
        return metrics | self.guard.metrics()

    def with_callbacks(self, method: str, metrics: Metrics) -> Metrics:
        """Callbacks may add metrics but change none: the other ranks would not know of it."""
        event = Event(self.launch.folder.path, self.state.step, self.state.tokens, dict(metrics))
        added = notify(self.launch.callbacks, method, event)
        return metrics | {name: value for name, value in added.items() if name not in metrics}

    def fit_schedule(self) -> bool:
        """Move the schedule on, towards the end that the budget or the deadline now sets.

        Returns whether the run has reached that end.
        """
        state = self.state
        order = self.job.order
        self.deadline.observe(state.step, state.seconds)
        last_step = self.deadline.last_step
        self.schedule.advance(state.step, last_step)
        if order.segment_of(last_step).stage < order.segments[-1].stage:
            log.warning(
                "At this pace budget.minutes ends the run before its last stage. "
                "Raise it, or shorten a stage."
            )
        ends_at_deadline = state.step == last_step < order.steps
        state.ended_at_minutes = self.recipe.budget.minutes if ends_at_deadline else None
        return state.step == last_step

    @property
    def stage(self) -> int:
        return self.job.order.segment_of(self.state.step).stage

    def has_diverged(self, result: StepResult) -> bool:
        ends_in_nan = result.is_last and not math.isfinite(result.metrics.get("valid_loss", 0))
        return self.guard.has_given_up or ends_in_nan

    # Validating, recording, saving and evaluating.

    def validate_start(self) -> None:
        """Score the weights of `init_from`, to show what the run gains and what it forgets."""
        scores = self.validator.validate_before_training(self.schedule.window(1))
        if scores:
            record = {"step": 0, "tokens": 0, "seconds": self.launch.clock()}
            record |= self.with_callbacks("after_validation", scores)
            self.launch.recorder.record(record, self.deadline.last_step)

    def validate(self, result: StepResult) -> None:
        window = None if result.is_last else self.schedule.window(self.state.step + 1)
        try:
            scores = self.validator.validate(self.stage, window)
        except SourceChanged as error:
            self.data_error = str(error)
            result.pause_reason = PauseRequest.BAD_DATA.reason
            result.is_last = False
            return
        if scores:
            result.metrics = self.with_callbacks("after_validation", result.metrics | scores)

    def validate_if_missed(self) -> Outcome:
        """An earlier launch took the last step, but may have paused in place of validating it."""
        recorder = self.launch.recorder
        latest = self.world.on_main(lambda: recorder.latest)
        if "valid_loss" in latest and latest["step"] == self.state.step:
            return Outcome.FINISHED
        result = StepResult(metrics={}, pause_reason=None, is_last=True)
        self.validate(result)
        self.world.together(self.raise_data_error)
        if result.metrics and self.world.is_main:
            recorder.amend(self.state.step, result.metrics)
        return Outcome.DIVERGED if self.has_diverged(result) else Outcome.FINISHED

    def record(self, result: StepResult) -> None:
        state = self.state
        metrics = result.metrics
        if self.recent_losses:
            metrics = metrics | {"mean_loss": statistics.fmean(self.recent_losses)}
            self.recent_losses = []
        if self.expert_load:  # each expert's load is too long for every record
            metrics = metrics | self.expert_load.take(
                in_full=self.cadence.validation_is_due(result)
            )
        record = {"step": state.step, "tokens": state.tokens} | metrics | self.throughput.take()
        record |= {
            "batch_size": self.job.order.segment_of(state.step).batch_size,
            "seconds": state.seconds,
        }
        self.launch.recorder.record(record, self.deadline.last_step)
        if self.world.is_main:
            with forgiving("progress.json"):
                progress = self.job.description.progress(state, Status.RUNNING)
                self.launch.folder.write_progress(progress)

    def save(self, status: Status) -> None:
        self.saver.save(self.state, status)
        self.cadence.note_save()

    def evaluate(self) -> None:
        """Evaluate the checkpoint that was just saved."""
        save_failed = self.saver.wait()
        if save_failed:
            return
        torch.cuda.empty_cache()  # the evaluation uses every GPU of the main rank's node
        self.world.on_main(self._evaluate_on_main)

    def _evaluate_on_main(self) -> None:
        assert self.recipe.evaluation is not None
        checkpoint = self.launch.folder.checkpoint_at(self.state.step)
        seconds = self.deadline.seconds_for_evaluation(self.state.seconds)
        scores = evaluations.evaluate(
            self.recipe.evaluation, checkpoint, self.launch.interrupts, seconds
        )
        self.launch.recorder.amend(self.state.step, scores)

    def pause(self, reason: str) -> None:
        self.saver.wait()
        self.world.together(self.raise_data_error)
        log.info(f"Pausing at step {self.state.step}: {reason}.")
