"""A recipe with everything looked up and checked, before the first tensor exists."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.data.sources import Catalog
from tokenmill.release.assets import Assets
from tokenmill.release.locate import model_folder
from tokenmill.train.checkpoint.description import RunDescription
from tokenmill.train.checkpoint.retention import kept_multiple
from tokenmill.train.checkpoint.search import branch_point
from tokenmill.train.checkpoint.state import RunState, new_run_id
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.config.changes import with_remembered
from tokenmill.train.config.recipe import AMOUNTS_OF_DATA, BudgetConfig, Recipe
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.config.spellings import MODEL_TYPE
from tokenmill.train.config.stages import boundaries, needs_new_engine, require_chosen_stage_reached
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.inputs import history, neighbors
from tokenmill.train.inputs.stage_data import StageData, demand_of, open_stages, resolve_order
from tokenmill.train.inputs.tokenizer_choice import base_model, resolve_tokenizer
from tokenmill.train.models import SavedModel, adapter_for, adapters_by_stage
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.optim.schedule import note_odd_schedules
from tokenmill.train.setup import budgets, resume
from tokenmill.train.setup.memory import Footprint
from tokenmill.train.setup.settle import settle_runtime

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """Nothing in it changes while the run trains. What does is in `RunState`."""

    recipe: Recipe  # with every model field filled in
    device: Device
    models: list[ModelAdapter]  # by stage. They differ only in RoPE, windows and length.
    assets: Assets
    stages: list[StageData]
    order: Order
    runtime: Runtime
    origin: Checkpoint | None  # where the tensors come from, unless the run starts afresh

    @property
    def model(self) -> ModelAdapter:
        """The first stage's, for whatever is the same in all stages."""
        return self.models[0]

    @cached_property
    def flops_per_token(self) -> list[int]:
        """By stage."""
        return flops_by_stage(self.recipe, self.models)

    @cached_property
    def engine_boundaries(self) -> list[int]:
        """The steps after which the optimizer is built anew."""
        return boundaries(self.recipe, self.order, needs_new_engine)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.recipe, self.runtime, self.model)

    @cached_property
    def description(self) -> RunDescription:
        return RunDescription(
            recipe=self.recipe,
            order=self.order,
            runtime=self.runtime,
            models=self.models,
            assets=self.assets,
            device_name=self.device.name,
            flops_per_token=self.flops_per_token,
        )

    def steps_left(self, state: RunState) -> int:
        minutes = self.recipe.budget.minutes
        if minutes and state.ended_at_minutes and minutes <= state.ended_at_minutes:
            return 0
        return self.order.steps - state.step


def flops_by_stage(recipe: Recipe, models: list[ModelAdapter]) -> list[int]:
    """Per token."""
    return [
        model.flops_per_token(stage.data.seq_len, model.trained_names(stage.freeze))
        for stage, model in zip(recipe.all_stages, models, strict=True)
    ]


def prepare_job(
    recipe: Recipe,
    catalog: Catalog,
    device: Device,
    devices: int,
    own: Checkpoint | None = None,
    opens_store: bool = True,
) -> tuple[Job, RunState]:
    """The job, and the state that it starts from.

    Raises InputError for all that can be known to be wrong.

    `own` is the run's own checkpoint, if it has one. Without `opens_store`, the retrieval store
    need not exist.
    """
    origin = own
    branching = False
    if own is None and recipe.resume_from:
        origin = branch_point(recipe.resume_from)
        branching = True
    if origin:
        resume.check_plugins(origin.recipe, recipe)
        recipe = with_remembered(recipe, origin.recipe)
    state = _starting_state(origin, branching, recipe.output)

    assets, model = _resolve_model(recipe, catalog, origin, branching)
    named_type = {name: value for name, value in recipe.model.items() if name == MODEL_TYPE}
    recipe = replace(recipe, model=named_type | model.recipe_fields())
    stages = open_stages(recipe, catalog, assets.tokenizer, model.real_vocab_size)
    models = adapters_by_stage(recipe, model)
    stages = [
        replace(data, stage=budgets.in_tokens(data.stage, own, data.train))
        for data, own in zip(stages, models, strict=True)
    ]
    if any(source.stream.holds_conversations for data in stages for source in data.train):
        assets = assets.stopping_after_turns()
    if origin:
        resume.check_changes(origin.recipe, recipe, origin.order, state.step, branching)
        history.check_sources(origin.order, state.step, stages, branching)

    order = origin.order if origin else history.first_order(recipe, stages)
    stages, order = history.with_one_validation(recipe, stages, order)
    order = history.with_contents(order, state.step, stages, branching)
    order = resolve_order(recipe, stages, order, state.step)
    require_chosen_stage_reached(recipe, order, state.step)

    trained_in = origin.precision if origin else None
    tokens = order.tokens_after(order.steps)
    runtime = settle_runtime(
        recipe,
        model,
        device,
        devices=devices,
        tokens=tokens,
        trained_in=trained_in,
        has_conversations=any(data.sequences.has_conversations for data in stages),
    )
    for later in dict.fromkeys(models).keys() - {model}:
        later.check(recipe, runtime)
    if opens_store:
        stages = neighbors.with_neighbors(recipe, stages, assets.tokenizer)
        state.store = neighbors.store_digest(stages, state.store)

    job = Job(
        recipe=recipe,
        device=device,
        models=models,
        assets=assets,
        stages=stages,
        order=order,
        runtime=runtime,
        origin=origin,
    )
    note_odd_schedules(recipe, order)
    _note_the_nearer_budget(recipe, stages)
    if origin:
        _check_continuation(job, origin, state, branching)
    else:
        history.note_repeats(recipe, order)
    return job, state


def _starting_state(origin: Checkpoint | None, branching: bool, output: str | None) -> RunState:
    if origin is None:
        return RunState()
    state = origin.state()
    if branching:
        state = replace(state, seconds=0.0, ended_at_minutes=None, kept_by_launch=[])
    else:
        state.kept_by_launch.append([state.step, kept_multiple(origin.recipe.checkpoint)])
    if branching or origin.has_original_elsewhere(Path(str(output))):  # then it is a run of its own
        state = replace(state, run_id=new_run_id(), tracker_runs={})
    return state


def _resolve_model(
    recipe: Recipe, catalog: Catalog, origin: Checkpoint | None, branching: bool
) -> tuple[Assets, ModelAdapter]:
    base = base_model(recipe, origin.path if origin else None)
    tokenizer = resolve_tokenizer(recipe, catalog, base)
    if base:
        assets = Assets.of(model_folder(base, weights=False), tokenizer)
    else:
        assets = Assets(tokenizer)
    saved = SavedModel(origin.path, origin.recipe, is_own=not branching) if origin else None
    return assets, adapter_for(recipe, tokenizer, saved)


def _check_continuation(job: Job, origin: Checkpoint, state: RunState, branching: bool) -> None:
    recipe = job.recipe
    if not job.steps_left(state):
        if branching:
            raise InputError(
                f"{recipe.resume_from} is at step {state.step:,} and {state.tokens:,} tokens, "
                "which leaves nothing of the budget or the data. "
                "A budget counts from the first run's start: raise it."
            )
        return
    if origin.precision:
        resume.check_precision(origin.precision, recipe.precision, job.device)
    is_extended = job.order.steps > origin.order.steps or origin.state().ended_at_minutes
    if is_extended:
        resume.check_learning_rate(recipe, job.order, state)


def _note_the_nearer_budget(recipe: Recipe, stages: list[StageData]) -> None:
    """Where a budget has both steps and tokens, say which of them ends the stage."""
    for number, stage in enumerate(data.stage for data in stages):
        if not (stage.budget.steps and stage.budget.tokens):
            continue
        with_tokens_only = replace(stage, budget=BudgetConfig(tokens=stage.budget.tokens))
        by_tokens = demand_of(with_tokens_only).steps_left([])
        given = recipe.all_stages[number].budget
        amount = next(key for key in AMOUNTS_OF_DATA if getattr(given, key))
        limits = [(stage.budget.steps, "steps"), (by_tokens, amount)]
        (sooner, ending), (later, other) = sorted(limits)
        key = f"stages.{number}.budget" if recipe.stages else "budget"
        if sooner != later:
            log.warning(
                f"{key}.{ending} ends it after {sooner:,} steps, before {key}.{other} would, "
                f"after {later:,}. To go by the {other}, set {key}.{ending}=null."
            )
