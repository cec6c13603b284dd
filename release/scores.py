"""The files that `tokenmill eval` writes, and the copies that a run keeps of them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.data.files import read_versioned, write_json
from tokenmill.release.locate import checkpoint_name

VERSION = 1
EVALUATIONS = "evaluations"
INPUTS = {"perplexity": ("text", "tokens"), "longppl": ("text",), "generations": ("prompts",)}  # of the user's own

Scores = dict[str, Any]  # docs/evaluation.md describes the fields


def read_scores(path: Path) -> Scores:
    scores = read_versioned(path, VERSION)
    if not isinstance(scores.get("results"), dict):
        raise InputError(f"{path} holds no results. Give a file that `tokenmill eval` wrote.")
    return scores


def keep_in_run(scores: Scores, run: Path) -> Path:
    """The same tasks and settings at the same step replace their earlier file."""
    asked = hashlib.sha256(json.dumps(scores["settings"], sort_keys=True).encode()).hexdigest()[:8]
    path = run / EVALUATIONS / f"{checkpoint_name(scores['step'])}-{asked}.json"
    path.parent.mkdir(exist_ok=True)
    write_json(path, scores)
    return path


def kept_in_run(run: Path, step: int | None = None) -> list[Scores]:
    """By step, and within one with the fullest evaluation last."""
    found = [read_scores(path) for path in sorted((run / EVALUATIONS).glob("step-*.json"))]
    found.sort(key=lambda scores: (scores["step"], scores["settings"]["limit"] or float("inf"), scores["date"]))
    return [scores for scores in found if step in (None, scores["step"])]


def rows_of(
    files: Iterable[Scores], with_input: bool = True
) -> dict[tuple[str, str], tuple[float, float | None, int | None]]:
    """Value, standard error and the limit on examples, by task and metric. Of two files, the later counts."""
    rows = {}
    for scores in files:
        for task, metrics in (scores["results"] | scores.get("averages", {})).items():
            given = next(filter(None, map(scores["settings"].get, INPUTS.get(task, ()))), None)
            if given and with_input:
                task = f"{task} on {Path(given).name}"
            lengths = scores["settings"].get("lengths")
            if lengths and with_input and "cells" in scores.get("details", {}).get(task, {}):  # RULER's means
                task = f"{task} at {', '.join(map(str, lengths))}"
            for metric, value in metrics.items():
                name, comma, answer_filter = metric.partition(",")  # as in exact_match,strict-match
                if not name.endswith("_stderr") and isinstance(value, int | float):
                    stderr = metrics.get(f"{name}_stderr{comma}{answer_filter}")
                    rows[task, metric] = value, stderr, scores["settings"]["limit"]
    return rows


def as_text(value: float, stderr: float | None, limit: int | None = None) -> str:
    digits = 4 if abs(value) < 10 else 2
    return f"{value:,.{digits}f}" + (f" ± {stderr:,.{digits}f}" if stderr else "") + f" (first {limit})" * bool(limit)
