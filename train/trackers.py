"""Accelerate's trackers, each started so that a run is one run in one project, however often it resumes."""

import os
from typing import Any

from accelerate import tracking

from tokenmill import InputError
from tokenmill.data.display import without_secrets
from tokenmill.data.files import flatten
from tokenmill.train.job import Job
from tokenmill.train.recipe_files import values_of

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
    for name in names:
        if name not in (available := [str(tracker) for tracker in tracking.get_available_trackers()]):
            raise InputError(f"log.trackers names {name}. Install it, or use what is here: {', '.join(available)}.")


def start_tracker(name: str, job: Job) -> Any:
    tracker = _build(name, job)
    tracker.start()
    if name in GIVEN_IDS:
        job.state.tracker_runs[name] = GIVEN_IDS[name](tracker.tracker)
    return tracker


def store_recipe(tracker: Any, job: Job) -> None:
    is_fixed = tracker.name == "mlflow" and job.origin  # it refuses to change a parameter
    if tracker.name != "tensorboard" and not is_fixed:  # TensorBoard lies beside recipe.yaml
        tracker.store_init_configuration(flatten(without_secrets(values_of(job.recipe))))


def _build(name: str, job: Job) -> Any:
    kind, folder, state = tracking.LOGGER_TYPE_TO_CLASS[name], job.folder.path, job.state
    project = os.environ.get(PROJECT_VARIABLES.get(name, "")) or PROJECT
    title, given_id = folder.name, state.tracker_runs.get(name)
    match name:
        case "tensorboard":
            return kind(name, folder, purge_step=state.step + 1)
        case "wandb":
            own_id, own_title = os.environ.get("WANDB_RUN_ID"), os.environ.get("WANDB_NAME")
            return kind(project, id=own_id or state.run_id, name=own_title or title, resume="allow")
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
            return kind(title, dir=str(folder / name), resume=bool(job.origin))
    return kind(title, folder) if kind.requires_logging_directory else kind(title)
