"""Runs' folders, read for a report. They may be in the middle of being written."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokenmill import InputError
from tokenmill.common.display import for_sharing, inert, settings_in_words
from tokenmill.common.files import digest_of
from tokenmill.common.run_layout import (
    CHECKPOINTS,
    METRICS,
    RECIPE,
    progress_in,
    read_metrics,
    run_of,
    sweep_in,
)
from tokenmill.common.yaml_files import flatten
from tokenmill.data.order import NAME as ORDER
from tokenmill.data.order import Order
from tokenmill.release.scores import Labels, Scores, kept_in_run

JOINED = ("step", "tokens", "seconds", "loss", "mean_loss", "lr")  # where a branch's curves begin


@dataclass(frozen=True)
class Run:
    name: str
    progress: dict[str, Any]
    recipe: dict[str, Any]  # by dotted key
    records: list[dict[str, Any]]
    evaluations: list[Scores]
    validation_set: str | None  # a digest of its sources and its size; unknown in format 1

    folder: Path
    swept: dict[str, Any]  # its overrides, if it was named by way of its sweep
    # For a branch: the records of the runs before it, with their seconds added up.
    inherited: list[dict[str, Any]]
    trunk: Path  # the first of those runs, or else this one

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.inherited + self.records

    @property
    def curve(self) -> list[dict[str, Any]]:
        """Its own records, which for a branch go on from the last that it inherits."""
        if not self.inherited:
            return self.records
        *_, start = self.inherited
        return [{key: start[key] for key in JOINED if key in start}, *_later(self.records, start)]

    @property
    def valid_loss(self) -> float | None:
        """The latest. A run that has diverged has none."""
        losses = [record["valid_loss"] for record in self.records if "valid_loss" in record]
        return losses[-1] if losses and not self.progress.get("diverged") else None

    def settings_beside(self, *keys: str) -> str:
        """The same for runs that differ only in these, and in where they are kept."""
        left_out = (*keys, "output", "resume_from", "checkpoint.")
        return repr(
            {key: value for key, value in self.recipe.items() if not key.startswith(left_out)}
        )

    def latest(self, task: str, detail: str) -> Any:
        """That detail of the last evaluation with the task."""
        for scores in reversed(self.evaluations):
            if task in scores["details"]:
                return scores["details"][task][detail]
        return None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A sweep stands for those of its trials that have begun."""
    swept: dict[Path, dict[str, Any]] = {}
    for path in paths:
        sweep = sweep_in(path)
        if sweep is None:
            swept.setdefault(run_of(path) or path.resolve(), {})
            continue
        trials = {
            path.resolve() / Path(each["output"]).name: each["overrides"]
            for each in sweep["trials"]
        }
        begun = {folder: own for folder, own in trials.items() if progress_in(folder)}
        if not begun:
            raise InputError(f"No trial of {path} has reached its first step. Wait for one.")
        swept |= begun
    for folder in swept:
        if not (progress_in(folder) and (folder / RECIPE).is_file()):
            raise InputError(
                f"{folder} is no run, or has not reached its first step. Give a recipe's `output`."
            )

    shared = os.path.commonpath([folder.parent for folder in swept])
    runs = []
    for folder, overrides in swept.items():
        place = folder.relative_to(shared)
        name = str(place.parent / settings_in_words(overrides)) if overrides else str(place)
        recipe = _recipe_in(folder)
        inherited, trunk = _ancestry(folder)
        runs.append(
            Run(
                name=for_sharing(name) if overrides else inert(name),
                progress=progress_in(folder) or {},
                recipe=recipe,
                records=_own_records(folder),
                evaluations=kept_in_run(folder),
                validation_set=_validation_set(folder, recipe.get("validation.span")),
                folder=folder,
                swept=overrides,
                inherited=inherited,
                trunk=trunk,
            )
        )
    return runs


def ranked(runs: Sequence[Run]) -> list[Run]:
    """By their validation loss, if all that have one were scored on the same tokens."""
    scored = [run for run in runs if run.valid_loss is not None]
    if len({run.validation_set for run in scored}) > 1:
        return list(runs)
    return sorted(runs, key=lambda run: math.inf if run.valid_loss is None else run.valid_loss)


def _recipe_in(folder: Path) -> dict[str, Any]:
    return flatten(yaml.safe_load((folder / RECIPE).read_bytes()))


def _own_records(folder: Path) -> list[dict[str, Any]]:
    records = read_metrics(folder / METRICS)
    if records and _recipe_in(folder).get("resume_from") and "resumed_from" in records[0]:
        records[0]["branched_at"] = records[0].pop("resumed_from")  # which is no restart
    return records


def _ancestry(folder: Path) -> tuple[list[dict[str, Any]], Path]:
    records = _own_records(folder)
    if not records or "branched_at" not in records[0]:
        return [], folder
    parent = _parent_of(folder)
    if parent is None:
        return [], folder
    earlier, trunk = _ancestry(parent)
    own = [record for record in _own_records(parent) if record["step"] <= records[0]["branched_at"]]
    return earlier + (_later(own, earlier[-1]) if earlier else own), trunk


def _parent_of(branch: Path) -> Path | None:
    """The run that it branched off, if that can still be found."""
    named = Path(_recipe_in(branch)["resume_from"])
    if named.parent.name == CHECKPOINTS:
        named = named.parent.parent
    # A sweep may have been moved with all its trials. Elsewhere, a namesake may be another run.
    sibling = branch.with_name(named.name)
    candidates = (sibling, named) if sweep_in(branch.parent) else (named, sibling)
    parent = next((each for each in candidates if (each / RECIPE).is_file()), None)
    return None if parent == branch else parent


def _later(records: list[dict[str, Any]], start: dict[str, Any]) -> list[dict[str, Any]]:
    """A branch counts its seconds from 0."""
    return [record | {"seconds": record["seconds"] + start["seconds"]} for record in records]


def _validation_set(folder: Path, span: int | None) -> str | None:
    order = Order.load(folder) if (folder / ORDER).is_file() else None
    if order is None or order.validation is None:
        return None
    sources = sorted(key for key in order.seen if key.startswith("valid/"))
    if not sources:
        return None
    longest = span or max(order.block, order.segments[-1].seq_len)
    return digest_of(sources, order.validation.tokens, order.validation.weights, longest)


def labels_of(runs: Sequence[Run]) -> Labels:
    return Labels(scores for run in runs for scores in run.evaluations)


def differing_keys(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "output")
    return [
        key for key in keys if any(run.recipe.get(key) != runs[0].recipe.get(key) for run in runs)
    ]
