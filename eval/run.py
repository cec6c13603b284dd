"""One evaluation, from a request to its scores. As a program: python -m tokenmill.eval.run MODEL REQUEST_JSON"""

import contextlib
import datetime
import importlib.metadata
import json
import logging
import math
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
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
Scorer = Callable[["Subject"], tuple[dict[str, float], dict[str, Any]]]  # gives a task's metrics and its details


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
    results, details = {}, {}
    with contextlib.redirect_stdout(sys.stderr):  # the libraries print their progress
        for task, scorer in _prepare(request, subject).items():
            log.info(f"Scoring {task}")
            results[task], details[task] = scorer(subject)
            if broken := [name for name, value in results[task].items() if not math.isfinite(value)]:
                log.warning(f"{task}: {', '.join(broken)} is not finite, and is recorded as null.")
                results[task] |= dict.fromkeys(broken)  # type: ignore[arg-type]
    scores = {
        "version": VERSION,
        "model": str(subject.folder.absolute()) if os.path.exists(model) else model,
        "step": Training.of(subject.folder, "").step,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
        "context_length": subject.context,
        "device": str(subject.model.device),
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
