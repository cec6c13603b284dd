"""The averages of the suites whose tasks were all scored."""

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.eval.request import RULER_LENGTHS, RULER_SCORES, SUITES, Request

ByTask = Mapping[str, Mapping[str, Any]]


def averages(request: Request, results: ByTask, details: ByTask) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for suite, members in SUITES.items():
        is_whole = all(
            results.get(task, {}).get(metric) is not None for task, metric in members.items()
        )
        if suite == "ruler" and is_whole:
            found |= _of_ruler(request, results, details)
        elif len(members) > 1 and is_whole:
            parts = [(results[task], metric, 1) for task, metric in members.items()]
            found[suite] = _mean("average", parts)
    return found


def _of_ruler(request: Request, results: ByTask, details: ByTask) -> dict[str, dict[str, float]]:
    """Over the cells of task and length.

    With other lengths than its own, it does not go by the suite's name.
    """
    means: dict[str, float] = {}
    for score in RULER_SCORES:
        parts = [(results[task], score, details[task]["cells"]) for task in SUITES["ruler"]]
        means |= _mean(score, parts)
    if request.ruler_lengths == RULER_LENGTHS:
        return {"ruler": means}
    lengths = ", ".join(map(str, request.ruler_lengths))
    return {f"ruler at {lengths} only": means}


def _mean(name: str, parts: list[tuple[Mapping[str, Any], str, int]]) -> dict[str, float]:
    """Each part is a task's metrics, the one that counts, and its weight."""
    total = sum(weight for _, _, weight in parts)
    value = sum(weight * metrics[metric] for metrics, metric, weight in parts)
    stderr = math.hypot(
        *(weight * (metrics.get(f"{metric}_stderr") or 0) for metrics, metric, weight in parts)
    )
    return {name: value / total, f"{name}_stderr": stderr / total}
