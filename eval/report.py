"""One HTML page about some runs, with no script and nothing to load."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path

import matplotlib

from tokenmill.common.display import for_sharing, inert, short_count, value_as_text
from tokenmill.common.files import write_text
from tokenmill.eval.curves import save_png
from tokenmill.eval.drawing import STYLE, colour_of
from tokenmill.eval.figures import figures
from tokenmill.eval.runs import Run, differing_keys, labels_of, ranked
from tokenmill.release.scores import as_text

SHOWN_SAMPLES = 10
NAMED_IN_TITLE = 3
SUMMARY_HEADS = (
    "Run",
    "Validation loss",
    "Loss",
    "Parameters",
    "Tokens",
    "FLOPs",
    "Minutes",
    "Status",
    "Step",
    "Restarts",
    "Skipped steps",
    "Engine",
)
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 14px/1.45 system-ui, sans-serif; color: #222; background: white; \
margin: 0 20px 40px }}
h1 {{ font-size: 22px; overflow-wrap: anywhere }}
h2 {{ font-size: 16px; margin: 24px 0 6px }}
.figures {{ display: grid; grid-template-columns: repeat(auto-fill, \
minmax(min(380px, 100%), 1fr)); gap: 12px }}
img {{ width: 100%; align-self: start }}
.table {{ overflow: auto; max-height: 60vh; margin-bottom: 20px }}
th {{ position: sticky; top: 0; background: white }}
tr[style] td:first-child {{ border-left: 6px solid var(--run); padding-left: 8px; min-width: 11em }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; vertical-align: top; white-space: pre-wrap }}
th, td {{ padding: 3px 22px 3px 0; border-bottom: 1px solid #e4e4e4 }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def is_report(path: Path) -> bool:
    """The reports of all releases begin alike, and have this rule in their style."""
    with path.open("rb") as file:
        start = file.read(2**16)
    return (
        start.startswith(PAGE[:100].encode())
        and b"\n.figures { display: grid; grid-template-columns: repeat(" in start
    )


def write_report(runs: Sequence[Run], output: Path, png_folder: Path | None = None) -> None:
    runs = ranked(runs)
    names = [run.name for run in runs]
    summary = _summary(runs)
    images = "".join(_images(runs, png_folder))
    events = [row for run in runs for row in _events(run)]
    parts = [
        summary,
        f'<div class="figures">{images}</div>',
        _table("Scores", ["Task", "Metric", *names], _scores(runs)),
        _differences(runs),
        _table("Restarts and skipped steps", ["Run", "Step", "What"], events),
    ]
    for run in runs:
        heads = ["Prompt", "Answer", "Reference"]
        parts.append(_table(f"Samples: {run.name}", heads, _samples(run)))
    body = "\n".join(part for part in parts if part)
    title = ", ".join(names)
    if len(runs) > NAMED_IN_TITLE:
        title = f"{Path(os.path.commonpath([run.folder for run in runs])).name}: {len(runs)} runs"
    write_text(output, PAGE.format(title=escape(inert(title)), body=body))


def _scores(runs: Sequence[Run]) -> list[list[str]]:
    """A row for each task and metric, with each run's last score."""
    labels = labels_of(runs)
    by_run = [labels.rows_of(run.evaluations) for run in runs]
    steps_by_run = [
        {key: scores["step"] for scores in run.evaluations for key in labels.rows_of([scores])}
        for run in runs
    ]
    rows = []
    for key in dict.fromkeys(key for scored in by_run for key in scored):
        cells = [
            f"{as_text(*scored[key])} at step {steps[key]:,}" if key in scored else ""
            for scored, steps in zip(by_run, steps_by_run, strict=True)
        ]
        rows.append([*key, *cells])
    return rows


def _differences(runs: Sequence[Run]) -> str:
    """Whichever are more, runs or keys, go down the page. A sweep's are in its runs' names."""
    if all(run.swept for run in runs):
        return ""
    keys = differing_keys(runs)
    by_run = []
    for run in runs:
        values = (value_as_text(run.recipe.get(key)) for key in keys)
        by_run.append([run.name, *map(for_sharing, values)])
    table: list[Sequence[str]] = [["Key" if len(keys) >= len(runs) else "Run", *keys], *by_run]
    if len(keys) >= len(runs):
        table = list(zip(*table, strict=True))
    return _table("Recipe keys that differ", table[0], table[1:]) if keys else ""


def _samples(run: Run) -> list[list[str]]:
    samples = run.latest("generations", "samples") or []
    return [
        [value_as_text(sample[name]) for name in ("prompt", "answer", "reference")]
        for sample in samples[:SHOWN_SAMPLES]
    ]


def _images(runs: Sequence[Run], png_folder: Path | None) -> list[str]:
    images = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        for number, (title, figure) in enumerate(figures(runs), 1):
            drawing = io.BytesIO()
            figure.savefig(drawing, format="svg", metadata={"Date": None})
            source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
            images.append(f'<img alt="{escape(title)}" src="{source}">')
            if png_folder:
                png_folder.mkdir(parents=True, exist_ok=True)
                words = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:60]
                save_png(figure, png_folder / f"{number:02}-{words}.png", dpi=160)
    return images


def _summary(runs: Sequence[Run]) -> str:
    validation_sets = list(dict.fromkeys(run.validation_set for run in runs if run.validation_set))
    rows = [_summary_row(run, validation_sets) for run in runs]
    colours = [colour_of(number) for number in range(len(runs))] if len(runs) > 1 else []
    return _table("", SUMMARY_HEADS, rows, colours)


def _summary_row(run: Run, validation_sets: list[str]) -> list[str]:
    losses = [record.get("mean_loss") or record.get("loss") for record in run.records]
    loss = next((f"{each:.4f}" for each in reversed(losses) if each is not None), "")
    valid_loss = "" if run.valid_loss is None else f"{run.valid_loss:.4f}"
    # Losses on different validation sets do not compare, so each says which it is on.
    if valid_loss and run.validation_set and len(validation_sets) > 1:
        valid_loss += f" (set {validation_sets.index(run.validation_set) + 1})"
    restarts = sum("resumed_from" in record for record in run.records)
    progress = run.progress
    seconds = progress.get("seconds", 0) + (run.inherited[-1]["seconds"] if run.inherited else 0)
    return [
        run.name,
        valid_loss,
        loss,
        short_count(progress["parameters"]) if "parameters" in progress else "",
        short_count(progress["tokens"]),
        f"{progress['flops']:.2e}" if "flops" in progress else "",
        f"{seconds / 60:,.1f}",
        "diverged" if progress.get("diverged") else progress["status"],
        f"{progress['step']:,}",
        str(restarts),
        str(progress.get("skipped_steps", 0)),
        f"{progress['engine']} x {progress['world_size']}",
    ]


def _events(run: Run) -> Iterable[list[str]]:
    for record in run.records:
        if "resumed_from" in record:
            yield [run.name, f"{record['resumed_from']:,}", "restarted from its checkpoint"]
        if "branched_at" in record and not run.swept:
            yield [run.name, f"{record['branched_at']:,}", "branched off another run"]
        if record.get("skipped"):
            yield [run.name, f"{record['step']:,}", "skipped"]
    if "error" in run.progress:
        error = for_sharing(run.progress["error"])
        yield [run.name, f"{run.progress['step']:,}", f"failed: {error}"]


def _table(
    title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], colours: Sequence[str] = ()
) -> str:
    """All text enters the page here, escaped. Without rows there is no table.

    `colours` mark the rows, as a legend of all the figures.
    """
    if not rows:
        return ""
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    lines = _table_row("th", heads)
    for row, colour in zip_longest(rows, colours):
        lines += _table_row("td", row, f' style="--run: {colour}"' if colour else "")
    return f'{heading}<div class="table"><table>{lines}</table></div>'


def _table_row(tag: str, cells: Sequence[str], attributes: str = "") -> str:
    content = "".join(f"<{tag}>{escape(inert(cell))}</{tag}>" for cell in cells)
    return f"<tr{attributes}>{content}</tr>"
