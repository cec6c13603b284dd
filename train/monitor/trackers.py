"""Accelerate's trackers, started so that a run stays one run there, however often it resumes."""

import os
from pathlib import Path
from typing import Any

from accelerate import tracking

from tokenmill import InputError
from tokenmill.common.display import without_secrets
from tokenmill.common.yaml_files import flatten
from tokenmill.train.checkpoint.state import RunState
from tokenmill.train.config.changes import values_of
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.monitor.metrics import forgiving

PROJECT = "tokenmill"
PROJECT_VARIABLES = {
    "wandb": "WANDB_PROJECT",
    "trackio": "TRACKIO_PROJECT",
    "swanlab": "SWANLAB_PROJECT",
    "comet_ml": "COMET_PROJECT_NAME",
    "clearml": "CLEARML_PROJECT",
    "mlflow": "MLFLOW_EXPERIMENT_NAME",
}
# The services that give a run its id themselves, and how to read it from their object for the run.
GIVEN_IDS: dict[str, Any] = {
    "mlflow": lambda run: run.info.run_id,
    "aim": lambda run: run.hash,
    "clearml": lambda task: task.id,
}


def check_trackers(names: list[str]) -> None:
    if not names:
        return
    available = [str(tracker) for tracker in tracking.get_available_trackers()]
    for name in names:
        if name not in available:
            raise InputError(
                f"log.trackers names {name}. "
                f"Install it, or use what is here: {', '.join(available)}."
            )


def start_tracker(name: str, recipe: Recipe, state: RunState) -> Any:
    """The id that its service gives the run goes into `state`."""
    tracker = _build(name, Path(str(recipe.output)), state)
    tracker.start()
    if name in GIVEN_IDS:
        state.tracker_runs[name] = GIVEN_IDS[name](tracker.tracker)
    # TensorBoard lies beside recipe.yaml, and MLflow refuses to change a parameter.
    has_recipe = name == "tensorboard" or (name == "mlflow" and state.step > 0)
    if not has_recipe:
        with forgiving(name):
            tracker.store_init_configuration(flatten(without_secrets(values_of(recipe))))
    return tracker


def _build(name: str, folder: Path, state: RunState) -> Any:
    kind = tracking.LOGGER_TYPE_TO_CLASS[name]
    project = os.environ.get(PROJECT_VARIABLES.get(name, "")) or PROJECT
    title = folder.name
    given_id = state.tracker_runs.get(name)
    match name:
        case "tensorboard":
            return kind(name, folder, purge_step=state.step + 1)
        case "wandb":
            run_id = os.environ.get("WANDB_RUN_ID") or state.run_id
            return kind(
                project, id=run_id, name=os.environ.get("WANDB_NAME") or title, resume="allow"
            )
        case "swanlab":
            return kind(project, id=state.run_id[:21], experiment_name=title, resume="allow")
        case "trackio":  # which knows a run by its name
            return kind(project, name=f"{title}-{state.run_id[:8]}", resume="allow")
        case "comet_ml":
            return kind(project, experiment_key=state.run_id)
        case "mlflow":
            return kind(project, run_id=given_id, run_name=title)
        case "aim":
            return kind(title, folder, experiment=project, run_hash=given_id)
        case "clearml":
            return kind(
                project,
                task_name=title,
                reuse_last_task_id=given_id or False,
                continue_last_task=0 if given_id else False,
            )
        case "dvclive":
            return kind(title, dir=str(folder / name), resume=state.step > 0)
    return kind(title, folder) if kind.requires_logging_directory else kind(title)
