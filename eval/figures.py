"""The figures of a report. A run keeps its colour in all of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tokenmill.common.display import inert
from tokenmill.eval.runs import Run, labels_of

# Names are the user's text, so a $ is no formula. In a page the browser draws them, in whatever
# script they are.
STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
MOST_POINTS = 600
LINE_STYLES = ("-", "--", ":", "-.")
CURVES = {  # title: the key, and the key on the x axis
    "Loss by tokens": ("loss", "tokens"),
    "Loss by time": ("loss", "seconds"),
    "Validation loss by source": ("valid_loss/", "tokens"),
    "Learning rate": ("lr", "tokens"),
    "Gradient norm": ("grad_norm", "tokens"),
    "Tokens per second": ("tokens_per_second", "tokens"),
    "MFU": ("mfu", "tokens"),
}


def figures(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    """Each that has something to show, with its title. Call under STYLE."""
    for title, (key, across) in CURVES.items():
        figure, axes = _blank(title)
        for number, run in enumerate(runs):
            _draw_curves(axes, run, key, across, f"C{number}", len(runs) > 1)
        if axes.lines:
            _label_curves(axes, key, across)
            yield title, _with_legend(figure, axes)
    yield from _scores_by_step(runs)
    yield from _loss_by_position(runs)
    for run in runs:
        yield from _passkey_grid(run)


def _blank(title: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.3), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", fontweight="bold")
    axes.grid(alpha=0.25)
    return figure, axes


def _with_legend(figure: Figure, axes: Axes) -> Figure:
    named = {
        line.get_gid(): line for line in axes.lines if line.get_gid()
    }  # a label that starts with _ would be hidden
    named = dict(
        sorted(named.items(), key=lambda item: item[0] in ("validation", "restart", "skipped step"))
    )
    if named:
        axes.legend(
            named.values(),
            [f"\u200b{inert(str(name))}" for name in named],
            frameon=False,
            fontsize=8,
        )
    for line in axes.lines:
        line.set_gid("")
    return figure


def _points(run: Run, key: str, across: str) -> np.ndarray[Any, Any]:
    """x and y as two rows. A long series is averaged in bins, but a norm keeps its peaks."""
    points = np.array(
        [(r[across], r[key]) for r in run.records if r.get(key) is not None and across in r]
    ).reshape(-1, 2)
    if len(points) > MOST_POINTS:
        bins = np.array_split(points, MOST_POINTS)
        points = np.array(
            [
                (b[:, 0].mean(), b[:, 1].max() if key == "grad_norm" else b[:, 1].mean())
                for b in bins
            ]
        )
    return (points / (60 if across == "seconds" else 1, 1)).T


def _draw_curves(
    axes: Axes, run: Run, key: str, across: str, colour: str, is_one_of_many: bool
) -> None:
    if key.endswith("/"):
        sources = dict.fromkeys(
            name for record in run.records for name in record if name.startswith(key)
        )
        for source, style in zip(sources, cycle(LINE_STYLES)):
            name = f"{run.name}: " * is_one_of_many + source.removeprefix(key)
            axes.plot(
                *_points(run, source, across),
                style,
                marker="o",
                markersize=3,
                color=colour,
                gid=name,
            )
        return
    if not (points := _points(run, key, across)).size:
        return
    marker = "." if points.shape[1] == 1 else None
    axes.plot(
        *points,
        color=colour,
        linewidth=1.1,
        marker=marker,
        gid=run.name if is_one_of_many else None,
    )
    if key != "loss":
        return
    if (valid := _points(run, "valid_loss", across)).size:
        axes.plot(
            *valid, "o", markersize=4.5, color=colour, markeredgecolor="black", gid="validation"
        )
    for flag, label, shade, style in (
        ("resumed_from", "restart", colour, ":"),
        ("skipped", "skipped step", "red", "-"),
    ):
        for at in _points(run, flag, across)[0]:
            axes.axvline(at, color=shade, linestyle=style, linewidth=0.9, alpha=0.7, gid=label)


def _label_curves(axes: Axes, key: str, across: str) -> None:
    axes.set_xlabel("minutes" if across == "seconds" else across)
    if across == "tokens":
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if key in ("lr", "tokens_per_second", "mfu", "grad_norm"):
        axes.set_ylim(bottom=0)
    if key == "mfu":
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if "loss" in key:
        axes.set_ylabel("nats per token")


def _scores_by_step(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    """Those that a recipe's evaluation has measured more than once."""
    for key in dict.fromkeys(
        name
        for run in runs
        for record in run.records
        for name in record
        if name.startswith("eval/")
    ):
        curves = [_points(run, key, "tokens") for run in runs]
        if max(points.shape[1] for points in curves) > 1:
            figure, axes = _blank(title := key.removeprefix("eval/").replace("/", ": "))
            for number, (run, points) in enumerate(zip(runs, curves, strict=True)):
                axes.plot(
                    *points,
                    "o-",
                    color=f"C{number}",
                    gid=run.name if len(runs) > 1 and points.size else None,
                )
            _label_curves(axes, "", "tokens")
            yield title, _with_legend(figure, axes)


def _loss_by_position(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    """A figure for each text, with each run's last evaluation on it."""
    labels, curves = labels_of(runs), defaultdict[str, dict[int, Any]](dict)
    for number, run in enumerate(runs):
        for scores in run.evaluations:
            for task, details in scores["details"].items():
                if bins := details.get("loss_by_position"):
                    curves[labels.of(scores, task, "loss")][number] = bins
    for label, by_run in curves.items():
        title = "Loss by position" + (
            inert(label.removeprefix("perplexity")) if len(curves) > 1 else ""
        )
        figure, axes = _blank(title)
        for number, bins in by_run.items():
            middles, losses = (
                [(each["from"] + each["to"]) / 2 for each in bins],
                [each["loss"] for each in bins],
            )
            axes.plot(
                middles,
                losses,
                ".-",
                color=f"C{number}",
                gid=runs[number].name if len(runs) > 1 else None,
            )
        axes.set(xlabel="tokens of context", ylabel="nats per token")
        yield title, _with_legend(figure, axes)


def _passkey_grid(run: Run) -> Iterator[tuple[str, Figure]]:
    if not (cells := run.latest("passkey", "grid")):
        return
    lengths, depths = (sorted({cell[name] for cell in cells}) for name in ("length", "depth"))
    shares = np.array([cell["acc"] for cell in cells]).reshape(len(lengths), len(depths)).T
    figure, axes = _blank(title := f"Passkey retrieval: {run.name}")
    axes.grid(False)
    axes.pcolormesh(
        np.arange(len(lengths)),
        np.arange(len(depths)),
        shares,
        cmap="Blues",
        vmin=0,
        vmax=1,
        edgecolors="0.85",
    )
    for (row, column), share in np.ndenumerate(shares):
        axes.text(
            column,
            row,
            f"{share:.0%}",
            ha="center",
            va="center",
            color="white" if share > 0.6 else "black",
        )
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    axes.set(xlabel="tokens", ylabel="depth of the key")
    axes.invert_yaxis()
    yield title, figure
