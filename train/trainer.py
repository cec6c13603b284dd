"""The owner of a launch: it checks, builds an engine, runs the loop and writes final/.

A stage with another optimizer or other frozen tensors gets a new engine, filled from the checkpoint
at its boundary. So crossing a boundary and resuming at one are the same code.
"""

import gc
import logging
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from tokenmill import InputError, RunFailed, __version__
from tokenmill.common.allocator import keep_freed_memory
from tokenmill.common.display import duration
from tokenmill.common.logs import Messages
from tokenmill.common.run_layout import LOG, NCCL_DUMPS, RECIPE, STOP, Status
from tokenmill.common.terminal import progress_bar, stdout
from tokenmill.release.scores import set_aside_after
from tokenmill.release.weights import RegionReader, cutting
from tokenmill.train.callbacks import Event, callbacks_for, notify
from tokenmill.train.checkpoint import search
from tokenmill.train.checkpoint.final import FinalWriter
from tokenmill.train.checkpoint.mirror import Mirror, Uploader
from tokenmill.train.checkpoint.retention import Retention
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.saver import Saver
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.choices import MOMENTS
from tokenmill.train.config.changes import with_remembered
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.stages import boundaries, last_chosen_step, restarts_optimizer, stage_at
from tokenmill.train.distributed import hardware, launcher, network
from tokenmill.train.distributed.heartbeat import Heartbeat
from tokenmill.train.distributed.interrupts import Interrupts
from tokenmill.train.distributed.stragglers import Stragglers
from tokenmill.train.distributed.world import World
from tokenmill.train.engines import Engine, engine_for
from tokenmill.train.loop import Launch, Loop, Outcome
from tokenmill.train.monitor import evaluations
from tokenmill.train.monitor.failures import Diverged, FailureReporter, advice_after_divergence
from tokenmill.train.monitor.metrics import Recorder, forgiving
from tokenmill.train.monitor.trackers import check_trackers, start_tracker
from tokenmill.train.ops.selection import kernel_settings
from tokenmill.train.recipe_files import save_recipe
from tokenmill.train.setup import disk
from tokenmill.train.setup.job import Job, prepare_job
from tokenmill.train.setup.preamble import describe_job
from tokenmill.train.setup.shared_data import require_same_data, shared_catalog

log = logging.getLogger(__name__)


class Trainer:
    """Every rank has one, and all go through `run` together."""

    # Set in this order, as `run` gets to them.
    job: Job
    state: RunState
    engine: Engine
    launch: Launch

    def __init__(
        self, recipe: Recipe, messages: Messages, interrupts: Interrupts, began: float
    ) -> None:
        """`began` is the launch's start on the monotonic clock."""
        self.recipe = recipe
        self.messages = messages
        self.interrupts = interrupts
        self.began = began
        self.folder = RunFolder.of(recipe)

        device = hardware.find_device()
        log.info(
            f"tokenmill {__version__}, torch {torch.__version__}, "
            f"transformers {transformers.__version__}, on {device}"
        )
        hardware.check_requirements(recipe.requires, device)
        check_trackers(recipe.log.trackers)
        if device.kind == "cpu":
            keep_freed_memory()
        if device.kind == "cuda" and launcher.is_launched():
            network.prepare_nccl(dumps=self.folder.path / NCCL_DUMPS)
        self.world = World(device, recipe.guard.timeout_minutes)
        # All ranks must choose the same precision, even if their devices differ.
        self.device = replace(device, has_bf16=all(self.world.gather(device.has_bf16)))

        self.mirror = Mirror(recipe, self.folder.path) if recipe.checkpoint.mirror else None
        self.uploader: Uploader | None = None
        self.failures = FailureReporter(self.folder, self.world.rank)

    def run(self) -> Status:
        heartbeat = Heartbeat(self.world, self.failures.give_up)
        # The heartbeat ends first: the main rank may wait for its mirror after the others left.
        with ExitStack() as stack, closing(heartbeat):
            try:
                self.world.on_main(lambda: stack.enter_context(self.folder.locked()))
                self.prepare()
                status = self.status_if_idle()
                if status:
                    return status
                for line in describe_job(self.job, self.state):
                    log.info(line)
                if self.device.kind == "cuda" and self.world.size > 1:
                    self.world.max(0)  # NCCL chooses its network at its first use
                    network.report_transport(hosts=len(set(heartbeat.hosts)))

                stack.enter_context(kernel_settings(self.job.runtime))
                self.engine = self.build_engine(self.job.origin)
                self.start_recording(heartbeat, stack)
                status = self.train()
            except BaseException as error:
                self.failures.report(error, heartbeat)
                raise
        self.say_how_it_ended(status)
        return status

    # Before the first step. Nothing is written until `start_recording`.

    def prepare(self) -> None:
        world = self.world
        disk.require_shared_folder(self.folder.path, world)
        own = search.find_own(self.folder.path, self.mirror, world)
        if own is None and self.recipe.resume_from:
            search.require_intact_branch_point(self.recipe.resume_from, world)

        recipe = with_remembered(self.recipe, world.on_main(self.folder.recipe))
        as_in_format_1 = search.began_in_format_1(own or search.likely_origin(recipe))
        catalog = shared_catalog(recipe, world, as_in_format_1)
        self.job, self.state = world.together(
            lambda: prepare_job(recipe, catalog, self.device, world.size, own)
        )
        self.recipe = self.job.recipe
        if own is None and self.folder.final.exists():
            raise InputError(
                f"{self.folder.path} has a final model but no checkpoint. "
                "Choose a new output, with init_from."
            )
        require_same_data(self.job.order, world)

        progress = world.on_main(self.folder.progress) or {}
        # Minutes lost to a kill count too.
        self.state.seconds = max(self.state.seconds, progress.get("seconds", 0.0))

    def status_if_idle(self) -> Status | None:
        """None if there is work to do."""
        if not self.job.steps_left(self.state):
            if not self.world.on_main(lambda: self.folder.is_finished):
                return None  # the last launch ended between its last checkpoint and final/
            log.info(
                "This run is finished, and the recipe leaves nothing more to train: "
                f"{self.folder.final}"
            )
            return Status.FINISHED
        if self.state.step >= last_chosen_step(self.recipe, self.job.order):
            log.info(
                f"Stage {self.recipe.only_stage} is done. "
                "Choose the next with only_stage, or all with only_stage=null."
            )
            return Status.PAUSED
        return None

    def build_engine(self, origin: Checkpoint | None) -> Engine:
        job = self.job
        stage = stage_at(job.recipe, job.order, self.state.step + 1)
        moments = {}
        if origin is None:
            weights = self.world.together(
                lambda: cutting(job.model.initial_weights(job.recipe)), may_take_long=True
            )
        else:
            weights = self.weights_in(origin)
            if self.state.step not in boundaries(job.recipe, job.order, restarts_optimizer):
                moments = {kind: origin.tensors(kind) for kind in MOMENTS}

        with_moments = {name for stored in moments.values() for name in stored.files}
        updates = self.state.begin_training(job.model.trained_names(stage.freeze), with_moments)
        model = job.description.model_at(self.state.step + 1)
        engine = engine_for(job.runtime)(model, job.runtime, stage.optimizer, self.world, updates)
        engine.load(weights, moments)
        if engine.balancer:
            engine.balancer.restore(self.state.expert_counts)
        return engine

    def weights_in(self, checkpoint: Checkpoint) -> RegionReader:
        """The checkpoint must be that of the current step."""
        return self.job.description.model_at(self.state.step).weights_in(checkpoint.path)

    def start_recording(self, heartbeat: Heartbeat, stack: ExitStack) -> None:
        is_main = self.world.is_main
        self.world.on_main(self.open_folder)
        self.failures.progress = lambda: self.job.description.progress(self.state, Status.FAILED)
        self.messages.file = self.folder.path / LOG
        self.messages.share(self.world.gather)

        tracker_names = self.recipe.log.trackers if is_main else []
        trackers = [start_tracker(name, self.recipe, self.state) for name in tracker_names]
        recorder = Recorder(self.folder.path, self.state.step, is_main, trackers)
        stack.enter_context(closing(recorder))
        if self.mirror and is_main:
            self.uploader = Uploader(self.mirror, self.state.run_id, self.retention)
            stack.callback(self.uploader.close, self.is_out_of_time)
        self.launch = Launch(
            folder=self.folder,
            recorder=recorder,
            interrupts=self.interrupts,
            heartbeat=heartbeat,
            stragglers=Stragglers(self.world, heartbeat.hosts),
            callbacks=callbacks_for(self.recipe.plugins or ()) if is_main else [],
            clock=lambda: time.monotonic() - self.began,
            earlier_seconds=self.state.seconds,
        )

    def open_folder(self) -> None:
        job = self.job
        folder = self.folder
        reached = (folder.progress() or {}).get("step")
        if reached and job.origin is None:
            log.warning(
                f"The last launch reached step {reached} but left no valid checkpoint; "
                "starting afresh."
            )
        folder.clear_leftovers()  # first, since on a full disk that may make room
        folder.write_progress(job.description.progress(self.state, Status.RUNNING))
        save_recipe(job.recipe, folder.path / RECIPE)
        job.order.save(folder.path)

        resumes_itself = job.origin and job.origin.path.is_relative_to(folder.path)
        set_aside_after(folder.path, self.state.step if resumes_itself else 0)
        disk.warn_if_disk_is_short(
            folder.path, job.recipe.checkpoint, job.steps_left(self.state), job.footprint.checkpoint
        )
        if job.recipe.evaluation:
            evaluations.warn_if_it_will_fail(job.recipe.evaluation)

    @property
    def retention(self) -> Retention:
        return Retention(
            self.recipe.checkpoint, self.job.engine_boundaries, self.state.kept_by_launch
        )

    @property
    def last_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder.checkpoint_at(self.state.step))

    # Training.

    def train(self) -> Status:
        outcome = self.run_loop()
        while outcome is Outcome.NEEDS_NEW_ENGINE:
            self.begin_next_stage()
            outcome = self.run_loop()
        status = Status.PAUSED
        if outcome is Outcome.FINISHED:
            status = self.world.on_main(self.release)

        self.state.seconds = self.launch.earlier_seconds + self.launch.clock()
        if self.world.is_main:
            (self.folder.path / STOP).unlink(missing_ok=True)
            with forgiving("progress.json"):
                self.folder.write_progress(self.job.description.progress(self.state, status))
        self.messages.share(self.world.gather)
        return status

    def run_loop(self) -> Outcome:
        saver = Saver(
            self.engine,
            self.folder,
            self.job.description,
            self.retention,
            self.uploader,
            self.after_save,
        )
        loop = Loop(self.job, self.state, self.engine, saver, self.launch)
        # Later collections skip the libraries' million objects, a pause that all ranks would share.
        gc.freeze()
        try:
            with progress_bar("Training", stdout, show=self.world.is_main) as update:
                outcome = loop.run(update)
        finally:
            gc.unfreeze()

        save_problem = saver.wait()
        if outcome is Outcome.DIVERGED:
            raise Diverged(
                advice_after_divergence(self.folder.path, self.recipe, self.state, self.job.origin)
            )
        if save_problem:
            advice = "Fix that, then run the same command."
            if outcome is Outcome.FINISHED and self.final_writer().rescue(self.engine):
                advice = f"The model is whole in {self.folder.final}."
            raise RunFailed(f"The last checkpoint was not saved: {save_problem}. {advice}")
        return outcome

    def after_save(self, state: RunState, checkpoint: Path) -> None:
        event = Event(self.folder.path, state.step, state.tokens, checkpoint=checkpoint)
        notify(self.launch.callbacks, "after_save", event)

    def begin_next_stage(self) -> None:
        self.engine.close()
        del self.engine  # two would not fit
        gc.collect()
        stage = self.job.order.segment_of(self.state.step + 1).stage
        log.info(f"Stage {self.recipe.stage_names[stage]} begins.")
        self.engine = self.build_engine(self.last_checkpoint)

    # The end.

    def is_out_of_time(self) -> bool:
        """Whether a Slurm job must end now, to be requeued before its limit."""
        limit = self.recipe.checkpoint.pause_after_minutes
        is_late = limit is not None and time.monotonic() - self.began >= 60 * limit
        is_warned = self.interrupts.received == signal.SIGUSR1
        return self.interrupts.is_in_slurm_job and (is_warned or is_late)

    def release(self) -> Status:
        """Write final/ and evaluate it. Runs on the main rank only."""
        final = self.final_writer()
        final.write(self.weights_in(self.last_checkpoint))
        if self.recipe.evaluation:  # after final/ is whole, so that it only adds to the card
            scores = evaluations.evaluate(self.recipe.evaluation, final.path, self.interrupts)
            if scores:
                self.launch.recorder.amend(self.state.step, scores)
                final.add_scores_to_card()
        # A run that says "finished" is left alone, so nothing would complete the copy later.
        if self.uploader and not self.uploader.close(self.is_out_of_time):
            return Status.PAUSED
        return Status.FINISHED

    def final_writer(self) -> FinalWriter:
        description = self.job.description
        training = description.training(self.state, self.launch.recorder.latest.get("valid_loss"))
        return FinalWriter(self.folder.final, description, training, self.uploader)

    def say_how_it_ended(self, status: Status) -> None:
        step = self.state.step
        if status is Status.FINISHED:
            log.info(
                f"Finished {step:,} steps in {duration(self.state.seconds)}. "
                f"The model: {self.folder.final}"
            )
        elif step == last_chosen_step(self.recipe, self.job.order):
            log.info(
                f"Stage {self.recipe.only_stage} ended at step {step}. "
                f"The later ones will write {self.folder.final}"
            )
        else:
            log.info(
                f"Paused at step {step}. "
                f"The same command resumes it, and will write {self.folder.final}"
            )
