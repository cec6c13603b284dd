"""A recipe with everything looked up and checked: all that is known before the first tensor exists."""

import logging
import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.data.sources import Catalog
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.release.assets import Assets
from tokenmill.release.locate import model_folder
from tokenmill.train import data_history, resume
from tokenmill.train.checkpoint import Checkpoint
from tokenmill.train.feed import Feed
from tokenmill.train.hardware import Device
from tokenmill.train.model_setup import architecture_of, flops_by_stage, resolve_config
from tokenmill.train.recipe import Budget, Recipe
from tokenmill.train.recipe_files import with_remembered
from tokenmill.train.retention import Retention, kept_multiple
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.runtime import Runtime, resolve_runtime
from tokenmill.train.schedule import note_long_warmups
from tokenmill.train.stage_data import StageData, demand_of, open_stages, resolve_order, resolve_tokenizer
from tokenmill.train.stages import borders, chosen_steps, needs_new_engine
from tokenmill.train.state import State
from tokenmill.train.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with every model field filled in
    device: Device
    assets: Assets
    stages: list[StageData]
    order: Order
    runtime: Runtime
    state: State
    origin: Checkpoint | None  # where the tensors come from, unless the run starts afresh

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.assets.tokenizer

    @property
    def folder(self) -> RunFolder:
        assert self.recipe.output is not None
        return RunFolder(Path(self.recipe.output))

    @cached_property
    def flops_per_token(self) -> list[int]:
        """By stage."""
        return flops_by_stage(self.recipe, self.runtime.config)

    @cached_property
    def borders(self) -> list[int]:
        """The steps after which the optimizer is built anew. Their checkpoints are kept."""
        return borders(self.recipe, self.order, needs_new_engine)

    @property
    def retention(self) -> Retention:
        return Retention(self.recipe.checkpoint, self.borders, self.state.kept_by_launch)

    def validation_tokens(self, stage: int) -> int:
        if self.order.validation:
            return self.order.validation.tokens
        # A run of format 1 counts in the batches of each stage.
        settings, own = self.recipe.validation, self.recipe.all_stages[stage]
        return settings.tokens or (settings.batches or 1) * own.batch.global_ * own.data.seq_len

    @property
    def last_chosen_step(self) -> int:
        return chosen_steps(self.recipe, self.order, self.state.step)

    def feed(self, replicas: World) -> Feed:
        runtime, is_pipelined = self.runtime, self.runtime.parallel.pipeline > 1
        where = replicas.rank, replicas.size, replicas.device
        return Feed(
            self.stages,
            self.order,
            runtime.micro_rows,
            *where,
            runtime.attention,
            self.recipe.sampled_softmax,
            is_pipelined,
        )

    @property
    def steps_left(self) -> int:
        ended_at = self.state.ended_at_minutes
        out_of_time = ended_at is not None and (self.recipe.budget.minutes or float("inf")) <= ended_at
        return 0 if out_of_time else self.order.steps - self.state.step

    def tokens_by_source(self, step: int) -> dict[str, int]:
        """By source key, up to a step."""
        segments = self.order.up_to(step).segments
        return segments[-1].cursors_after(segments[-1].steps) if segments else {}


def prepare_job(recipe: Recipe, catalog: Catalog, device: Device, devices: int, own: Checkpoint | None = None) -> Job:
    """`own` is the run's own checkpoint, if it has one. Raises InputError for all that can be known to be wrong."""
    branching = own is None and recipe.resume_from is not None
    origin = own or (resume.branch_point(recipe.resume_from) if recipe.resume_from else None)
    recipe = with_remembered(recipe, origin.recipe if origin else None)
    started_from_weights = recipe.init_from or recipe.resume_from or (origin and origin.recipe.init_from)
    base = origin.path if origin and started_from_weights else recipe.init_from

    tokenizer = resolve_tokenizer(recipe, catalog, origin.path if origin else base)
    surrounded = origin.path if origin else base
    assets = Assets.of(model_folder(surrounded, weights=False), tokenizer) if surrounded else Assets(tokenizer)
    config = resolve_config(recipe, tokenizer, base)
    recipe = replace(recipe, model=architecture_of(config))
    stages = open_stages(recipe, catalog, tokenizer, config.real_vocab_size)

    state = origin.state() if origin else State()
    if origin:
        resume.check_changes(origin.recipe, recipe, origin.order, state.step, branching)
        resume.check_sources(origin.order, state.step, stages, branching)
        if branching and recipe.retrieval and not origin.recipe.retrieval:
            raise InputError(
                f"{recipe.resume_from} has no retrieval layers, and resume_from keeps a model as it is. "
                "Retrofit it with init_from instead."
            )
    if branching:
        state = replace(state, seconds=0.0, ended_at_minutes=None, kept_by_launch=[])
    if branching or (own and own.has_original_elsewhere(Path(str(recipe.output)))):
        state = replace(state, run_id=uuid.uuid4().hex, tracker_runs={})
    if own:
        state.kept_by_launch.append([state.step, kept_multiple(own.recipe.checkpoint)])
    order = origin.order if origin else data_history.first_order(recipe, stages)
    stages, order = data_history.with_one_validation(recipe, stages, order)
    order = data_history.with_contents(order, state.step, stages, branching)
    order = resolve_order(recipe, stages, order, state.step)
    if origin is None:
        data_history.note_repeats(recipe, order)
    trained_in = origin.precision if origin else None
    runtime = resolve_runtime(recipe, config, order.tokens_after(order.steps), device, devices, trained_in)
    job = Job(recipe, device, assets, stages, order, runtime, state, origin)
    _note_an_unfinished_decay(recipe, order)
    _note_the_nearer_budget(recipe)
    note_long_warmups(recipe, order)
    chosen_steps(recipe, order, state.step)  # raises if the run has not reached `only_stage`
    if branching and not job.steps_left:
        raise InputError(
            f"{recipe.resume_from} is at step {state.step:,} and {state.tokens:,} tokens, which leaves nothing of the "
            "budget or the data. A budget counts from the first run's start: raise it."
        )
    if trained_in and job.steps_left:
        resume.check_precision(trained_in, recipe.precision, device)
    if origin and job.steps_left and (order.steps > origin.order.steps or origin.state().ended_at_minutes):
        resume.check_rate(recipe, order, state)
    return job


def _note_an_unfinished_decay(recipe: Recipe, order: Order) -> None:
    schedule = recipe.all_stages[-1].schedule
    if schedule.name != "constant" and (horizon := schedule.decay_steps or 0) >= order.steps + 1:
        log.warning(
            f"The run ends by step {order.steps:,}, before its rate has decayed: schedule.decay_steps is "
            f"{horizon:,.0f}. Set that to null to anneal within the budget."
        )


def _note_the_nearer_budget(recipe: Recipe) -> None:
    for number, stage in enumerate(recipe.all_stages):
        steps, tokens = stage.budget.steps, stage.budget.tokens
        if steps and tokens:
            by_tokens = demand_of(replace(stage, budget=Budget(tokens=tokens)), {}, {}).steps_left([])
            key = f"stages.{number}.budget" if recipe.stages else "budget"
            ending, other = ("steps", "tokens") if steps < by_tokens else ("tokens", "steps")
            if steps != by_tokens:
                log.warning(
                    f"{key}.{ending} ends it after {min(steps, by_tokens):,} steps, before {key}.{other} would, after "
                    f"{max(steps, by_tokens):,}. To go by the {other}, set {key}.{ending}=null."
                )
