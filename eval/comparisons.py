"""The figures that compare finished runs: loss against each swept key, and the scaling law."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenmill import InputError
from tokenmill.common.display import for_sharing, settings_in_words, short_count, value_as_text
from tokenmill.eval.drawing import blank, pen, with_legend
from tokenmill.eval.fit import measured_in, observations_of
from tokenmill.eval.runs import Run, differing_keys
from tokenmill.eval.scaling_law import ScalingLaw

SEED = "seed"
MOST_KEYS = 3  # in which runs that are no sweep may differ, and still be taken for a grid
NO_SETTINGS = ("resume_from", "checkpoint.")
BEYOND = 10  # times the largest run's compute, up to which the law is drawn


def comparisons(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    """`runs` are ranked."""
    scored = [
        run for run in runs if run.valid_loss is not None and run.progress["status"] == "finished"
    ]
    if len(scored) < 2 or len({run.validation_set for run in scored}) > 1:
        return
    grid = _settings_of(scored)
    for key in grid[0]:
        if key != SEED and len({repr(settings[key]) for settings in grid}) > 1:
            yield _loss_against(key, scored, grid)
    yield from _scaling_law(scored)


def _settings_of(runs: Sequence[Run]) -> list[dict[str, Any]]:
    if all(run.swept and run.swept.keys() == runs[0].swept.keys() for run in runs):
        return [run.swept for run in runs]
    keys = [key for key in differing_keys(runs) if not key.startswith(NO_SETTINGS)]
    keys = keys if len(keys) <= MOST_KEYS else []
    return [{key: run.recipe.get(key) for key in keys} for run in runs]


def _loss_against(key: str, runs: Sequence[Run], grid: list[dict[str, Any]]) -> tuple[str, Figure]:
    """A line for each choice of the other keys, through the mean over the seeds."""
    values = [settings[key] for settings in grid]
    is_numeric = all(type(value) in (int, float) for value in values)
    names = sorted({_shown(value) for value in values})
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run, settings in zip(runs, grid, strict=True):
        others = {name: value for name, value in settings.items() if name not in (key, SEED)}
        place = settings[key] if is_numeric else names.index(_shown(settings[key]))
        lines[for_sharing(settings_in_words(others))][place].append(run.valid_loss or 0.0)

    title = f"Validation loss by {key}"
    figure, axes = blank(title)
    for number, (name, losses) in enumerate(lines.items()):
        places = sorted(losses)
        style = pen(number, name or None)
        axes.plot(places, [np.mean(losses[place]) for place in places], "o-", markersize=4, **style)
        seeds = [
            (place, loss) for place in places for loss in losses[place] if len(losses[place]) > 1
        ]
        if seeds:
            axes.plot(*zip(*seeds, strict=True), ".", markersize=3, alpha=0.6, color=style["color"])
    if is_numeric:
        _label_values(axes, sorted(set(values)))
    else:
        axes.set_xticks(range(len(names)), [name[-20:] for name in names])
    axes.set(xlabel=key, ylabel="nats per token")
    return title, with_legend(figure, axes)


def _label_values(axes: Axes, values: list[float]) -> None:
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        axes.set_xscale("log")
    shown = values[:: 1 + len(values) // 9]
    axes.set_xticks(shown, [short_count(value) for value in shown])
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _shown(value: Any) -> str:
    return for_sharing(value_as_text(value))


def _scaling_law(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    try:
        law = ScalingLaw(observations_of(measured_in(runs)))
    except InputError:  # these runs are no ladder, and `fit` would say why
        return
    data = law.data
    title = "Scaling law"
    figure, axes = blank(title)
    flops = 6 * data.parameters * data.tokens
    sizes = np.unique(data.parameters)
    for size, colour in zip(
        sizes, colormaps["viridis"](np.linspace(0, 0.85, len(sizes))), strict=True
    ):
        own = data.parameters == size
        tokens = np.geomspace(data.tokens[own].min(), data.tokens[own].max(), 20)
        axes.plot(
            6 * size * tokens,
            law.predict(np.full(20, size), tokens)[0],
            linewidth=0.9,
            color=colour,
        )
        axes.plot(
            flops[own], data.losses[own], "o", markersize=4, color=colour, gid=short_count(size)
        )

    budgets = np.geomspace(flops.min(), BEYOND * flops.max(), 50)
    loss, low, high = law.predict(*law.best_split(budgets))
    axes.fill_between(budgets, low, high, color="black", alpha=0.12, linewidth=0)
    axes.plot(budgets, loss, "k--", linewidth=1.1, gid="the best size, 95%")
    axes.set(xscale="log", xlabel="FLOPs, as 6 x parameters x tokens", ylabel="nats per token")
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:.0e}"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    yield title, with_legend(figure, axes)
