"""Evaluating saved models in a subprocess, whose failure, hang or memory cannot cost the run."""

import importlib.util
import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from tokenmill import InputError
from tokenmill.common import plugins
from tokenmill.eval import run
from tokenmill.eval.request import Request
from tokenmill.eval.task_data import KNOWN_TASKS
from tokenmill.release.scores import as_text, own_rows
from tokenmill.train.config.recipe import EvaluationConfig
from tokenmill.train.distributed.interrupts import Interrupts

log = logging.getLogger(__name__)

# With these in its environment, the subprocess would take itself for a rank of the run.
LAUNCHER_VARIABLES = re.compile(
    "RANK|LOCAL_RANK|(LOCAL_)?WORLD_SIZE|MASTER_|ACCELERATE_|TORCHELASTIC_|PMI_|OMPI_"
)


def warn_if_it_will_fail(settings: EvaluationConfig) -> None:
    """Only a warning, since the data may be fetched while the run goes on."""
    problems = []
    needs_harness = settings.harness_tasks or settings.ruler_tasks
    if needs_harness and importlib.util.find_spec("lm_eval") is None:
        problems.append("It needs the eval extra: pip install 'tokenmill[eval]'")
    try:
        run.check(settings)
    except InputError as error:
        problems.append(str(error))
    for problem in problems:
        log.warning(
            f"As things stand, the evaluation will fail, though the run will not: {problem}"
        )
    unchecked = [task for task in settings.harness_tasks if task not in KNOWN_TASKS]
    if unchecked:
        log.warning(
            f"{', '.join(unchecked)} will be looked up only at the first evaluation; "
            "`tokenmill eval` tries it now."
        )


def evaluate(
    settings: EvaluationConfig, model: Path, interrupts: Interrupts, seconds_left: float = math.inf
) -> dict[str, float]:
    """The scores as eval/TASK/METRIC, or none after a failure."""
    log.info(f"Evaluating {model.name}: {', '.join(settings.all_tasks)}")
    seconds = min(settings.timeout_minutes * 60, seconds_left)
    try:
        output = _output_of(settings, model, interrupts, time.monotonic() + seconds)
        rows = own_rows(json.loads(output))
    except (OSError, ValueError, RuntimeError) as error:
        log.warning(f"The evaluation of {model.name} failed, and the run goes on: {error}")
        return {}
    log.info(
        "\n".join(f"  {task} {metric} {as_text(*score)}" for (task, metric), score in rows.items())
    )
    return {f"eval/{task}/{metric}": value for (task, metric), (value, _, _) in rows.items()}


def _output_of(settings: EvaluationConfig, model: Path, interrupts: Interrupts, end: float) -> str:
    request = json.dumps({field.name: getattr(settings, field.name) for field in fields(Request)})
    environment = {
        name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLES.match(name)
    }
    command = [sys.executable, "-P", "-m", run.__name__, str(model), request, *plugins.imported]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=environment, text=True, errors="replace", process_group=0, **pipes
    ) as process:  # type: ignore[call-overload]
        try:
            while time.monotonic() < end and not interrupts.received:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=0.5)
                    if process.returncode:
                        lines = errors.strip().splitlines() or [f"status {process.returncode}"]
                        raise RuntimeError(lines[-1])
                    return output
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers on the other GPUs
    if interrupts.received:
        raise RuntimeError("it was interrupted.")
    raise RuntimeError("it ran out of time; see evaluation.timeout_minutes.")
