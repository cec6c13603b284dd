"""Where a run goes on from, and whether the recipe may do that."""

import logging
import math
import os
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.release.locate import checkpoints_of
from tokenmill.train.checkpoint import STATE, Checkpoint, newest_sound
from tokenmill.train.hardware import Device
from tokenmill.train.mirror import Mirror
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_files import changes
from tokenmill.train.recipe_rules import FOR_A_WHOLE_RUN
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.runtime import fastest_precision
from tokenmill.train.stage_data import StageData
from tokenmill.train.stages import borders, restarts_schedule, stage_at
from tokenmill.train.state import State
from tokenmill.train.world import World

log = logging.getLogger(__name__)

# What each key would spoil if it changed in the middle of a run.
FIXED = {
    "seed": "the data would be shuffled anew, so that some of it repeats",
    "data.shuffle": "the data would be shuffled anew, so that some of it repeats",
    "data.split": "validation data would be trained on",
}
FIXED_UNLESS_BRANCHING = {
    "data.seq_len": "steps and rows would change their meaning (a new stage or resume_from can change it)",
    "init_from": "the weights are already trained",
    "resume_from": "the weights are already trained",
    "model": "the weights belong to the model as it was",
}


def find_checkpoint(folder: RunFolder, mirror: Mirror | None, world: World) -> Checkpoint | None:
    """The run's newest sound checkpoint, from its own folder or its mirror."""
    below = math.inf
    while True:
        found = newest_sound(folder.path, world)
        state = found.state() if found else None
        after, run_id = (state.step, state.run_id) if state else (0, None)
        if found and found.has_original_elsewhere(folder.path):  # a copy that trains on is a run of its own
            run_id = "a copy"
        fetched = world.on_main(lambda: mirror and mirror.fetch_newer(after, below, run_id))  # noqa: B023
        if not fetched:
            return found
        below = fetched  # if that one proves damaged, the next turn takes the one before


def branch_point(resume_from: str) -> Checkpoint:
    path = Path(resume_from)
    path = path.parent if path.name == "final" else path
    path = next(reversed(checkpoints_of(path).values()), path)
    if not (path / STATE).is_dir():
        raise InputError(f"{resume_from} is no checkpoint or run. Name one, or use init_from for weights alone.")
    return Checkpoint(path)


def check_changes(before: Recipe, after: Recipe, order: Order, step: int, branching: bool) -> None:
    """`order` is that of `before`."""
    was, now = (stage_at(recipe, order, step).optimizer.name for recipe in (before, after))
    if was != now:
        raise InputError(
            f"optimizer.name was {was} and is now {now}, but the optimizer's state would not fit. Set it back to go "
            "on, change it in a further stage, or choose a new output."
        )
    for number, (done, asked) in enumerate(zip(before.all_stages, after.all_stages, strict=False)):
        if number < order.segment_of(min(step + 1, order.steps)).stage and done.freeze != asked.freeze:
            raise InputError(
                f"stages.{number}.freeze was {done.freeze} and is now {asked.freeze}, but that stage is over. "
                "Set it back to go on, or choose a new output."
            )
    was_frozen, is_frozen = (stage_at(recipe, order, step + 1).freeze for recipe in (before, after))
    if was_frozen != is_frozen and order.segment_of(step).stage == order.segment_of(min(step + 1, order.steps)).stage:
        log.warning(f"This stage began with freeze={was_frozen}, and goes on with freeze={is_frozen}.")
    fixed = FIXED if branching else FIXED | FIXED_UNLESS_BRANCHING
    changed = changes(before, after)
    if before.init_from and after.init_from and _place(before.init_from) == _place(after.init_from):
        changed.pop("init_from", None)  # a path is made absolute only while it exists
    # The model comes last, since its length follows from data.seq_len.
    for key, (old, new) in sorted(changed.items(), key=lambda change: change[0].startswith("model.")):
        harm = fixed.get(key) or fixed.get(key.partition(".")[0])
        if harm and not (key in ("init_from", "resume_from") and new is None):
            raise InputError(
                f"{key} was {old} and is now {new}, but {harm}. Set it back to go on, or choose a new output."
            )
    restart = after.schedule.restart_after_step
    if restart and restart < step and "schedule.restart_after_step" in changed:
        raise InputError(f"schedule.restart_after_step is {restart}, but the run is at step {step}. Use {step}.")
    for at, batches in after.data.skip_batches.items():
        if at <= step and before.data.skip_batches.get(at) != batches:
            raise InputError(f"data.skip_batches names step {at}, but the run is past it, at {step}. Use {step + 1}.")
    if changed:
        log.info("Changed in the recipe: " + "; ".join(f"{key}: {old} -> {new}" for key, (old, new) in changed.items()))
    for key in changed if after.stages else ():
        is_per_stage = key.startswith(("data.", "batch.")) and not key.startswith(FOR_A_WHOLE_RUN)
        if is_per_stage and not any(other.endswith(f".{key}") for other in changed):
            log.warning(f"{key} reaches no stage, since each has its own. Set stages.N.{key}.")


def _place(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name))


def check_sources(order: Order, step: int, stages: list[StageData], branching: bool) -> None:
    """A source may move, come or go. One whose content changed would be read from its start again, so it is refused."""
    now = {source.key: source for stage in stages for source in stage.train}
    named = {spec.path for stage in stages for spec in stage.stage.data.train}
    read = {key for segment in order.up_to(step).segments for key in segment.weights}
    gone = [order.sources[key] for key in read if key not in now]
    active = [order.sources[key] for key in order.segment_of(step).weights if key not in now]
    for key, source in now.items():
        if key in order.sources:
            if order.sources[key].path != source.spec.path:
                log.info(f"{source.name} has moved from {order.sources[key].path} to {source.spec.path}.")
            continue
        replaced = [old for old in gone if old.path == source.spec.path]
        replaced += [order.sources[old] for old in read if order.sources[old].opening == source.stream.opening]
        if not branching:
            replaced += [old for old in active if old.path not in named]
        if replaced:
            old = replaced[0]
            raise InputError(
                f"{source.spec.path} ({len(source.stream):,} tokens) is not the data that the run has read from "
                f"{old.path} ({old.tokens:,} tokens), so tokens could come twice. Restore those files. To add data, "
                "list it as a further source; to drop a source, give it the weight 0."
            )
        log.info(f"{source.name} is a new source, and is read from its start.")


def check_precision(trained_in: str, asked: str, device: Device) -> None:
    """Under `auto` a run keeps its precision, whatever the device would choose for a new one."""
    if asked != "auto":
        if asked != trained_in:
            log.warning(f"The run was trained in {trained_in}. It goes on in {asked}, as asked, and will keep that.")
        return
    fastest = fastest_precision(device)
    if trained_in == fastest:
        return
    if trained_in == "bf16" and device.kind == "cuda":
        raise InputError(
            f"The run was trained in bf16, but {device.name} has no bf16 units. "
            f"Resume on a GPU that has them, or change the run with precision={fastest}."
        )
    keeps, fix = f"The run goes on in {trained_in}, as it was trained", f"precision={fastest} would change it"
    is_slow = trained_in == "fp32" if device.kind == "cuda" else trained_in != "fp32"
    if is_slow:
        log.warning(f"{keeps}, which is slow on {device.name}; {fix}.")
    else:
        log.info(f"{keeps}; {fix} to what a new run would take here.")


def likely_origin(recipe: Recipe) -> Checkpoint | None:
    """For commands that do not train: the checkpoint which a launch would go on from. Its tensors are not checked."""
    own = list(checkpoints_of(Path(recipe.output)).values()) if recipe.output else []
    if own:
        return Checkpoint(own[-1])
    if recipe.resume_from and Path(recipe.resume_from).exists():
        return branch_point(recipe.resume_from)
    return None


def began_in_format_1(origin: Checkpoint | None) -> bool:
    return origin is not None and origin.order.begun_as == 1


def check_rate(recipe: Recipe, order: Order, state: State) -> None:
    """A run that goes on after its decay stays at the lowest rate, unless a new schedule is asked for."""
    stage = stage_at(recipe, order, state.step + 1)
    schedule, restarts = stage.schedule, [stage.schedule.restart_after_step, *borders(recipe, order, restarts_schedule)]
    if state.decayed < 1 or schedule.name == "constant" or state.step in restarts:
        return
    fix = f"Add schedule.restart_after_step={state.step} to warm up and decay again"
    if schedule.min_lr_ratio == 0 and stage.optimizer.lr > 0 and (schedule.decay_steps or math.inf) > state.step:
        raise InputError(f"The learning rate has decayed to 0, so further steps would learn nothing. {fix}.")
    log.warning(f"The learning rate has decayed, and stays at {stage.optimizer.lr * schedule.min_lr_ratio:.3g}. {fix}.")
