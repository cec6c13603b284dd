"""A sweep's result: its trials by their loss, what to make of the best, and that as a recipe."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

import yaml

from tokenmill.common.display import settings_in_words, without_secrets
from tokenmill.common.files import write_json, write_text
from tokenmill.common.run_layout import METRICS, SWEEP, SWEEP_VERSION, Status, read_metrics
from tokenmill.tools.sweep.grid import DIVERGED, Grid, Point, Trial
from tokenmill.train.config.changes import values_of

BEST = "best.yaml"
SEED = "seed"
# More of these is better anyway, so their best value lies at the edge by nature.
SIZES = ("budget.", "model.size", "model.hidden_size", "model.num_hidden_layers")

Row = dict[str, Any]


def valid_loss_of(trial: Trial) -> float | None:
    if trial.status != Status.FINISHED:
        return None
    return read_metrics(trial.point.folder.path / METRICS)[-1].get("valid_loss")


def write(grid: Grid, trials: list[Trial]) -> dict[str, Any]:
    """sweep.json, and once a trial has finished, the best recipe."""
    rows = sorted(map(_row_of, trials), key=lambda row: row["valid_loss"] or math.inf)
    groups = _by_settings(rows)
    result = {"version": SWEEP_VERSION, "trials": rows, "best": None, "notes": []}
    if groups:
        best = groups[0][0]
        winner = next(point for point in grid.points if point.recipe.output == best["output"])
        _write_recipe(winner, grid)
        notes = [*_edges(best, rows), *_noise(groups)]
        result |= {"best": _settings_of(best), "notes": notes}
    write_json(grid.folder / SWEEP, result)
    return result


def _row_of(trial: Trial) -> Row:
    progress = trial.point.folder.progress() or {}
    return {
        "overrides": without_secrets(trial.point.overrides),
        "output": trial.point.recipe.output,
        "status": trial.status,
        "parameters": trial.parameters,
        "tokens": trial.tokens or progress.get("tokens"),
        "flops": progress.get("flops"),
        "valid_loss": valid_loss_of(trial),
    }


def _settings_of(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row["overrides"].items() if key != SEED}


def _by_settings(rows: list[Row]) -> list[list[Row]]:
    """The finished trials that differ only in their seed, by their mean loss.

    Settings under which a seed has diverged come after the others.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[repr(_settings_of(row))].append(row)
    ranked = []
    for group in groups.values():
        finished = [row for row in group if row["valid_loss"] is not None]
        if finished:
            has_diverged = any(row["status"] == DIVERGED for row in group)
            ranked.append(((has_diverged, _mean(finished)), finished))
    return [group for _, group in sorted(ranked, key=lambda pair: pair[0])]


def _mean(group: list[Row]) -> float:
    return statistics.fmean(row["valid_loss"] for row in group)


def _edges(best: Row, rows: list[Row]) -> list[str]:
    notes = []
    for key, value in _settings_of(best).items():
        values = [row["overrides"][key] for row in rows]
        is_numeric = all(type(each) in (int, float) for each in values)
        if key.startswith(SIZES) or not is_numeric or len(set(values)) < 2 or value == 0:
            continue
        for edge, direction in ((min(values), "lower"), (max(values), "higher")):
            if value == edge:
                notes.append(
                    f"The best {key}, {value:g}, lies at the edge of the grid. "
                    f"Add {direction} ones."
                )
    return notes


def _noise(groups: list[list[Row]]) -> list[str]:
    if len(groups) < 2:
        return []
    first, second = groups[:2]
    gap = _mean(second) - _mean(first)
    runner_up = settings_in_words(_settings_of(second[0]))
    best_few = groups[:3]  # since runs near divergence scatter far more
    freedom = sum(len(group) - 1 for group in best_few)
    if not freedom:
        return [
            f"The best leads {runner_up} by {gap:.4f}. To tell that from noise, --vary seed=1,2,3."
        ]
    squares = sum((row["valid_loss"] - _mean(group)) ** 2 for group in best_few for row in group)
    spread = math.sqrt(squares / freedom)  # the pooled standard deviation
    is_noise = gap < 2 * spread * math.sqrt(1 / len(first) + 1 / len(second))
    return [
        f"Over the seeds, the best leads {runner_up} by {gap:.4f}. That is "
        f"{'within' if is_noise else 'beyond'} the seeds' noise, "
        f"a standard deviation of {spread:.4f}."
    ]


def _write_recipe(winner: Point, grid: Grid) -> None:
    """Without an output or a mirror. The model stays as written, so `model.size` can change."""
    recipe = winner.recipe
    recipe = replace(recipe, output=None, checkpoint=replace(recipe.checkpoint, mirror=None))
    values = without_secrets(values_of(recipe)) | {"model": winner.written_model or {}}
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    write_text(grid.folder / BEST, f"# The best trial of this sweep, which writes it anew.\n{text}")
