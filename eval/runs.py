"""Runs' folders, read for a report. They may be in the middle of being written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokenmill import InputError
from tokenmill.common.display import inert
from tokenmill.common.files import digest_of
from tokenmill.common.run_layout import METRICS, RECIPE, progress_in, read_metrics, run_of
from tokenmill.common.yaml_files import flatten
from tokenmill.data.order import NAME as ORDER
from tokenmill.data.order import Order
from tokenmill.release.scores import Labels, Scores, kept_in_run


@dataclass(frozen=True)
class Run:
    name: str
    progress: dict[str, Any]
    recipe: dict[str, Any]  # by dotted key
    records: list[dict[str, Any]]
    evaluations: list[Scores]
    validation_set: str | None  # a digest of its sources and its size; unknown in format 1

    def latest(self, task: str, detail: str) -> Any:
        """That detail of the last evaluation with the task."""
        for scores in reversed(self.evaluations):
            if task in scores["details"]:
                return scores["details"][task][detail]
        return None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = list(dict.fromkeys(run_of(path) or path.resolve() for path in paths))
    for folder in folders:
        if not (progress_in(folder) and (folder / RECIPE).is_file()):
            raise InputError(
                f"{folder} is no run, or has not reached its first step. Give a recipe's `output`."
            )
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [
        Run(
            name=inert(str(folder.relative_to(shared))),
            progress=progress_in(folder) or {},
            recipe=flatten(yaml.safe_load((folder / RECIPE).read_bytes())),
            records=read_metrics(folder / METRICS),
            evaluations=kept_in_run(folder),
            validation_set=_validation_set(folder),
        )
        for folder in folders
    ]


def _validation_set(folder: Path) -> str | None:
    order = Order.load(folder) if (folder / ORDER).is_file() else None
    if order is None or order.validation is None:
        return None
    sources = sorted(key for key in order.seen if key.startswith("valid/"))
    if not sources:
        return None
    return digest_of(sources, order.validation.tokens, order.validation.weights, order.block)


def labels_of(runs: Sequence[Run]) -> Labels:
    return Labels(scores for run in runs for scores in run.evaluations)


def differing_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "output")
    return [
        key for key in keys if any(run.recipe.get(key) != runs[0].recipe.get(key) for run in runs)
    ]
