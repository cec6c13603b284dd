"""One evaluation, from a request to its scores.

As a program: python -m tokenmill.eval.run MODEL JSON [PLUGIN]...
"""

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
from tokenmill.common import plugins
from tokenmill.common.display import without_secrets
from tokenmill.common.hub import HUB
from tokenmill.common.ownership import free_name
from tokenmill.common.paths import absolute, matches, shortest_endings
from tokenmill.common.run_layout import run_of
from tokenmill.eval.averages import averages
from tokenmill.eval.request import SUITES, Request
from tokenmill.eval.task_data import require_data
from tokenmill.release.card import Training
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
        raise InputError(
            "There is nothing to evaluate. Give --tasks, --suite, --text, --tokens or --prompts."
        )
    for key in ("data", "text", "prompts", "include_path"):  # token data may be named by a prefix
        for path in request.paths(key):
            if not path.startswith(HUB):
                matches(path if os.path.exists(path) else path.partition("?")[0])
    require_data(request)


def check_model(model: str, request: Request) -> None:
    """That it can be found, and can read the request's prompts and data."""
    from tokenmill.eval.perplexity import pieces, text_windows, token_windows
    from tokenmill.eval.subject import Subject

    subject = Subject.of(model, request.context, request.precision)
    if request.chat:
        _ = subject.chat_template  # which refuses a base model
    for path in request.paths("text"):
        next(text_windows(subject, pieces(subject, path)), None)
    for path in request.paths("tokens"):
        next(token_windows(subject, path), None)


def evaluate(model: str, request: Request) -> Scores:
    """Every task is prepared before the first is scored.

    A model within a run leaves a copy of its scores there.
    """
    check(request)
    from tokenmill.eval.subject import Subject
    from tokenmill.release.identity import weights_digest
    from tokenmill.release.load import tokenizer_of

    subject = Subject.of(model, request.context, request.precision)
    if request.chat:
        _ = subject.chat_template  # which refuses a base model
    with contextlib.redirect_stdout(sys.stderr):  # the libraries print their progress
        scorers = _prepare(request, subject)
    weights = weights_digest(subject.folder)
    tokenizer = tokenizer_of(subject.folder)

    devices = _devices()[: len(scorers)]
    if len(devices) == 1:
        outcomes = _score(scorers, subject)
    else:
        outcomes = _score_on_each(devices, list(scorers), request, subject)
    results = {task: _with_nulls(task, outcomes[task][0]) for task in scorers}
    details = {task: outcomes[task][1] for task in scorers}
    means = averages(request, results, details)
    scores = {
        "version": VERSION,
        "model": str(subject.folder.absolute()) if os.path.exists(model) else model,
        "weights": weights,
        "tokenizer": tokenizer.fingerprint if tokenizer else "",
        "step": Training.of(subject.folder, "").step,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "context_length": subject.context,
        "device": ", ".join(devices),
        "settings": without_secrets(asdict(request)) | {"num_fewshot": request.fewshot},
        "results": results,
        "averages": means,
        "averaged": {name: list(SUITES[name.split()[0]]) for name in means},
        "details": details,
    }
    run = run_of(subject.folder)
    if run and scores["step"]:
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

    outcomes = {}
    usual_precision = torch.get_float32_matmul_precision()
    try:
        # TF32, without which fp32 leaves the tensor cores idle.
        if subject.model.device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        with contextlib.redirect_stdout(sys.stderr):
            for task, scorer in scorers.items():
                log.info(f"Scoring {task}")
                outcomes[task] = scorer(subject)
    finally:
        torch.set_float32_matmul_precision(usual_precision)
    return outcomes


def _score_on_each(
    devices: list[str], tasks: list[str], request: Request, subject: "Subject"
) -> dict[str, Outcome]:
    """The tasks are dealt out to a process for each device."""
    log.info(f"Scoring {len(tasks)} tasks on {len(devices)} devices")
    with ProcessPoolExecutor(
        max_workers=len(devices),
        mp_context=multiprocessing.get_context("spawn"),
        initializer=plugins.load_plugins,
        initargs=(list(plugins.imported),),
        max_tasks_per_child=1,
    ) as pool:
        futures = []
        for number, device in enumerate(devices):
            share = tasks[number :: len(devices)]
            futures.append(pool.submit(_score_share, share, request, subject.folder, device))
        return {task: outcome for future in futures for task, outcome in future.result().items()}


def _score_share(
    tasks: list[str], request: Request, folder: Path, device: str
) -> dict[str, Outcome]:
    import torch

    from tokenmill.eval.subject import Subject

    if device != "cpu":
        torch.cuda.set_device(device)  # where a reference model goes too
    subject = replace(Subject.of(folder, request.context, request.precision), device=device)
    with contextlib.redirect_stdout(sys.stderr):
        scorers = _prepare(request, subject)
    return _score({task: scorers[task] for task in tasks}, subject)


def _with_nulls(task: str, metrics: dict[str, Any]) -> dict[str, Any]:
    broken = [name for name, value in metrics.items() if not math.isfinite(value)]
    if broken:
        log.warning(f"{task}: {', '.join(broken)} is not finite, and is recorded as null.")
    return metrics | dict.fromkeys(broken)


def _by_input(task: str, scorers: dict[str, Scorer]) -> dict[str, Scorer]:
    """From scorers by path to scorers by task.

    Several are named after as little of their paths as tells them apart.
    """
    endings = shortest_endings([without_secrets(path) for path in scorers])

    def with_input(subject: "Subject", path: str) -> Outcome:
        metrics, details = scorers[path](subject)
        return metrics, details | {"input": without_secrets(absolute(path))}

    by_task: dict[str, Scorer] = {}
    for path, ending in zip(scorers, endings, strict=True):
        name = f"{task} on {ending}" if len(scorers) > 1 else task
        by_task[free_name(name, by_task.__contains__)] = partial(with_input, path=path)
    return by_task


def _prepare(request: Request, subject: "Subject") -> dict[str, Scorer]:
    from tokenmill.eval import longppl, passkey, perplexity
    from tokenmill.eval.subject import Subject

    scorers: dict[str, Scorer] = {}
    tasks = request.all_tasks
    texts = request.paths("text")
    if "perplexity" in tasks:
        windows = {}
        for path in texts:
            windows[path] = perplexity.text_windows(subject, perplexity.pieces(subject, path))
        for path in request.paths("tokens"):
            windows[path] = perplexity.token_windows(subject, path)
        by_path: dict[str, Scorer] = {
            path: partial(perplexity.perplexity, windows=each, limit=request.limit)
            for path, each in windows.items()
        }
        scorers |= _by_input("perplexity", by_path)
    if request.reference:
        reference = Subject.of(request.reference, precision=request.precision)
        by_path = {
            path: partial(longppl.score, reference=reference, text=path, request=request)
            for path in texts
        }
        scorers |= _by_input("longppl", by_path)
    if "passkey" in tasks:
        scorers["passkey"] = partial(passkey.passkey, lengths=request.lengths, trials=request.limit)
    if "generations" in tasks:
        from tokenmill.eval import generations

        scorers["generations"] = generations.prepare(request)
    if request.harness_tasks:
        from tokenmill.eval import harness, task_loading

        for name, task in task_loading.load_tasks(request).items():
            scorers[name] = partial(harness.score_task, task=task, request=request)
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
        plugins.load_plugins(sys.argv[3:])
        print(json.dumps(evaluate(sys.argv[1], Request(**json.loads(sys.argv[2])))))
    except InputError as problem:
        sys.exit(" ".join(str(problem).split()))
