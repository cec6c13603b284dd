"""One evaluation, from a request to its scores. As a program: python -m tokenmill.eval.run MODEL REQUEST_JSON"""

import contextlib
import datetime
import importlib.metadata
import json
import logging
import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill import InputError
from tokenmill.data.files import HUB, matches
from tokenmill.eval.averages import averages
from tokenmill.eval.request import PATH_KEYS, Request
from tokenmill.eval.task_data import require_data
from tokenmill.release.card import Training
from tokenmill.release.locate import run_of
from tokenmill.release.scores import VERSION, Scores, keep_in_run

if TYPE_CHECKING:
    from tokenmill.eval.subject import Subject

log = logging.getLogger(__name__)

PACKAGES = ("tokenmill", "torch", "transformers", "tokenizers", "lm_eval", "datasets", "evaluate")
Outcome = tuple[dict[str, float], dict[str, Any]]  # a task's metrics and its details
Scorer = Callable[["Subject"], Outcome]


def check(request: Request) -> None:
    """What can be known to be wrong at once, before torch is imported."""
    if not request.all_tasks:
        raise InputError("There is nothing to evaluate. Give --tasks, --suite, --text, --tokens or --prompts.")
    for key in PATH_KEYS:
        path = getattr(request, key)
        if path and key != "tokens" and not path.startswith(HUB):
            matches(path if os.path.exists(path) else path.partition("?")[0])
    require_data(request)


def evaluate(model: str, request: Request) -> Scores:
    """Every task is prepared before the first is scored. A model within a run leaves a copy of its scores there."""
    check(request)
    from tokenmill.eval.subject import Subject

    subject = Subject.of(model, request.context, request.precision)
    with contextlib.redirect_stdout(sys.stderr):  # the libraries print their progress
        scorers = _prepare(request, subject)
    devices = _devices()[: len(scorers)]
    if len(devices) == 1:
        outcomes = _score(scorers, subject)
    else:
        outcomes = _score_on_each(devices, list(scorers), request, subject)
    results = {task: _with_nulls(task, outcomes[task][0]) for task in scorers}
    details = {task: outcomes[task][1] for task in scorers}
    scores = {
        "version": VERSION,
        "model": str(subject.folder.absolute()) if os.path.exists(model) else model,
        "step": Training.of(subject.folder, "").step,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "context_length": subject.context,
        "device": ", ".join(devices),
        "settings": asdict(request) | {"num_fewshot": 0},
        "results": results,
        "averages": averages(request, results, details),
        "details": details,
    }
    if (run := run_of(subject.folder)) and scores["step"]:
        try:
            keep_in_run(scores, run)
        except OSError as error:
            log.warning(f"The run keeps no copy of the scores for its report: {error}.")
    return scores


def _devices() -> list[str]:
    import torch

    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


def _score(scorers: dict[str, Scorer], subject: "Subject") -> dict[str, Outcome]:
    import torch

    outcomes, usual = {}, torch.get_float32_matmul_precision()
    try:
        if subject.model.device.type == "cuda":  # TF32, without which fp32 leaves the tensor cores idle
            torch.set_float32_matmul_precision("high")
        with contextlib.redirect_stdout(sys.stderr):
            for task, scorer in scorers.items():
                log.info(f"Scoring {task}")
                outcomes[task] = scorer(subject)
    finally:
        torch.set_float32_matmul_precision(usual)
    return outcomes


def _score_on_each(devices: list[str], tasks: list[str], request: Request, subject: "Subject") -> dict[str, Outcome]:
    """The tasks are dealt out to a process for each device."""
    log.info(f"Scoring {len(tasks)} tasks on {len(devices)} devices")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(devices), spawn, max_tasks_per_child=1) as pool:
        shares = [
            pool.submit(_score_share, tasks[number :: len(devices)], request, subject.folder, device)
            for number, device in enumerate(devices)
        ]
        return {task: outcome for share in shares for task, outcome in share.result().items()}


def _score_share(tasks: list[str], request: Request, folder: Path, device: str) -> dict[str, Outcome]:
    import torch

    from tokenmill.eval.subject import Subject

    if device != "cpu":
        torch.cuda.set_device(device)  # where a reference model goes too
    subject = replace(Subject.of(folder, request.context, request.precision), device=device)
    with contextlib.redirect_stdout(sys.stderr):
        scorers = _prepare(request, subject)
    return _score({task: scorers[task] for task in tasks}, subject)


def _with_nulls(task: str, metrics: dict[str, Any]) -> dict[str, Any]:
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        log.warning(f"{task}: {', '.join(broken)} is not finite, and is recorded as null.")
    return metrics | dict.fromkeys(broken)


def _prepare(request: Request, subject: "Subject") -> dict[str, Scorer]:
    from tokenmill.eval import longppl, passkey, perplexity
    from tokenmill.eval.subject import Subject

    scorers: dict[str, Scorer] = {}
    tasks, text = request.all_tasks, request.text or ""
    if "perplexity" in tasks:
        windows = (
            perplexity.token_windows(subject, request.tokens)
            if request.tokens
            else perplexity.text_windows(subject, perplexity.documents(text))
        )
        scorers["perplexity"] = partial(perplexity.perplexity, windows=windows, limit=request.limit)
    if request.reference:
        reference = Subject.of(request.reference, precision=request.precision)
        scorers["longppl"] = partial(longppl.score, reference=reference, request=request)
    if "passkey" in tasks:
        scorers["passkey"] = partial(passkey.passkey, lengths=request.lengths, trials=request.limit)
    if "generations" in tasks:
        from tokenmill.eval import generations

        scorers["generations"] = generations.prepare(request)
    if request.harness_tasks:
        from tokenmill.eval import harness, task_loading

        for name, task in task_loading.load_tasks(request).items():
            scorers[name] = partial(harness.score_task, task=task, limit=request.limit, batch_size=request.batch_size)
    for name in request.ruler_tasks:
        from tokenmill.eval import ruler

        log.info(f"Generating the rows of {name}")
        scorers[name] = ruler.prepare(request, subject, name)
    return scorers


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


if __name__ == "__main__":
    try:
        print(json.dumps(evaluate(sys.argv[1], Request(**json.loads(sys.argv[2])))))
    except InputError as problem:
        sys.exit(" ".join(str(problem).split()))
