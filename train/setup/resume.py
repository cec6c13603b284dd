"""Whether a recipe may go on from a checkpoint."""

import logging
import math
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.display import value_as_text
from tokenmill.common.paths import absolute
from tokenmill.common.policies import FixedOnResume, WholeRun
from tokenmill.common.schema import policy_of
from tokenmill.data.order import Order
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.config.changes import Changes, changes
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.stages import boundaries, restarts_schedule, stage_at
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.setup.settle import fastest_precision

log = logging.getLogger(__name__)

SET_IT_BACK = "Set it back to go on, or choose a new output."


def check_plugins(before: Recipe, after: Recipe) -> None:
    """A callback that a recipe has lost would be missed by nothing else."""
    if before.plugins and after.plugins is None:
        names = ", ".join(Path(plugin).name for plugin in before.plugins)
        raise InputError(
            f"The run was trained with the plug-ins {names}, and the recipe names none. "
            "Name them in `plugins` again, or set plugins=[] to go on without."
        )


def check_changes(before: Recipe, after: Recipe, order: Order, step: int, branching: bool) -> None:
    """`order` is that of `before`."""
    _check_optimizer(before, after, order, step)
    _check_freeze(before, after, order, step)
    _check_stage_models(before, after, order, step)
    changed = changes(before, after)
    # A model's path is made absolute only while it exists.
    if (
        before.init_from
        and after.init_from
        and absolute(before.init_from) == absolute(after.init_from)
    ):
        changed.pop("init_from", None)
    _check_fixed_keys(changed, branching)
    _check_steps_lie_ahead(before, after, changed, step)
    if branching and after.retrieval and not before.retrieval:
        raise InputError(
            f"{after.resume_from} has no retrieval layers, and resume_from keeps a model as it is. "
            "Retrofit it with init_from instead."
        )

    if changed:
        lines = [
            f"  {key}: {value_as_text(old)} -> {value_as_text(new)}"
            for key, (old, new) in changed.items()
        ]
        log.info("\n".join(["Changed in the recipe:", *lines]))
    if after.stages:
        _note_keys_that_reach_no_stage(changed)


def _check_optimizer(before: Recipe, after: Recipe, order: Order, step: int) -> None:
    was = stage_at(before, order, step).optimizer.name
    now = stage_at(after, order, step).optimizer.name
    if was != now:
        raise InputError(
            f"optimizer.name was {was} and is now {now}, but the optimizer's state would not fit. "
            "Set it back to go on, change it in a further stage, or choose a new output."
        )


def _check_freeze(before: Recipe, after: Recipe, order: Order, step: int) -> None:
    upcoming = order.segment_of(min(step + 1, order.steps)).stage
    past_stages = zip(before.all_stages[:upcoming], after.all_stages, strict=False)
    for number, (done, asked) in enumerate(past_stages):
        if done.freeze != asked.freeze:
            raise InputError(
                f"stages.{number}.freeze was {done.freeze} and is now {asked.freeze}, "
                f"but that stage is over. {SET_IT_BACK}"
            )
    was = stage_at(before, order, step + 1).freeze
    now = stage_at(after, order, step + 1).freeze
    if was != now and order.segment_of(step).stage == upcoming:
        log.warning(f"This stage began with freeze={was}, and goes on with freeze={now}.")


def _check_stage_models(before: Recipe, after: Recipe, order: Order, step: int) -> None:
    begun = before.all_stages[: order.segment_of(step).stage + 1]
    for number, (done, asked) in enumerate(zip(begun, after.all_stages, strict=False)):
        if done.model != asked.model:
            raise InputError(
                f"stages.{number}.model was {done.model} and is now {asked.model}, but the weights "
                "were trained under the first. Set it back, and change it in a further stage."
            )


def _check_fixed_keys(changed: Changes, branching: bool) -> None:
    # The model comes last, since its length follows from data.seq_len.
    for key in sorted(changed, key=lambda key: key.startswith("model.")):
        old, new = changed[key]
        policy = policy_of(Recipe, key, FixedOnResume)
        if policy is None or (branching and policy.unless_branching):
            continue
        # Stages may be added and changed; the order keeps the steps that were taken.
        if key.startswith("stages."):
            continue
        if key in ("init_from", "resume_from") and new is None:  # it has done its work
            continue
        raise InputError(f"{key} was {old} and is now {new}, but {policy.harm}. {SET_IT_BACK}")


def _check_steps_lie_ahead(before: Recipe, after: Recipe, changed: Changes, step: int) -> None:
    restart = after.schedule.restart_after_step
    if restart and restart < step and "schedule.restart_after_step" in changed:
        raise InputError(
            f"schedule.restart_after_step is {restart}, but the run is at step {step}. Use {step}."
        )
    for at, batches in after.data.skip_batches.items():
        if at <= step and before.data.skip_batches.get(at) != batches:
            raise InputError(
                f"data.skip_batches names step {at}, but the run is past it, at {step}. "
                f"Use {step + 1}."
            )


def _note_keys_that_reach_no_stage(changed: Changes) -> None:
    for key in changed:
        is_data_or_batch = key.startswith(("data.", "batch."))
        is_per_stage = is_data_or_batch and policy_of(Recipe, key, WholeRun) is None
        if is_per_stage and not any(other.endswith(f".{key}") for other in changed):
            log.warning(f"{key} reaches no stage, since each has its own. Set stages.N.{key}.")


def check_precision(trained_in: str, asked: str, device: Device) -> None:
    """Under `auto` a run keeps its precision, whatever the device would choose for a new one."""
    if asked != "auto":
        if asked != trained_in:
            log.warning(
                f"The run was trained in {trained_in}. "
                f"It goes on in {asked}, as asked, and will keep that."
            )
        return
    fastest = fastest_precision(device)
    if trained_in == fastest:
        return
    if trained_in == "bf16" and device.kind == "cuda":
        raise InputError(
            f"The run was trained in bf16, but {device.name} has no bf16 units. "
            f"Resume on a GPU that has them, or change the run with precision={fastest}."
        )
    keeps = f"The run goes on in {trained_in}, as it was trained"
    fix = f"precision={fastest} would change it"
    slow_formats = ["fp32"] if device.kind == "cuda" else ["bf16", "fp16"]
    if trained_in in slow_formats:
        log.warning(f"{keeps}, which is slow on {device.name}; {fix}.")
    else:
        log.info(f"{keeps}; {fix} to what a new run would take here.")


def check_learning_rate(recipe: Recipe, order: Order, state: RunState) -> None:
    """Past its decay, a run stays at the lowest learning rate unless its schedule restarts."""
    stage = stage_at(recipe, order, state.step + 1)
    schedule = stage.schedule
    restarts = [schedule.restart_after_step, *boundaries(recipe, order, restarts_schedule)]
    if state.schedule.decayed < 1 or schedule.name == "constant" or state.step in restarts:
        return
    fix = f"Add schedule.restart_after_step={state.step} to warm up and decay again"
    ended_on_purpose = (schedule.decay_steps or math.inf) <= state.step
    if schedule.min_lr_ratio == 0 and stage.optimizer.lr > 0 and not ended_on_purpose:
        raise InputError(
            f"The learning rate has decayed to 0, so further steps would learn nothing. {fix}."
        )
    log.warning(
        "The learning rate has decayed, "
        f"and stays at {stage.optimizer.lr * schedule.min_lr_ratio:.3g}. {fix}."
    )
