"""One HTML page about some runs, with no script and nothing to load."""

import base64
import io
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import matplotlib

from tokenmill.common.display import for_sharing, inert
from tokenmill.common.files import write_text
from tokenmill.eval.curves import save_png
from tokenmill.eval.figures import STYLE, figures
from tokenmill.eval.runs import Run, differing_keys, labels_of
from tokenmill.release.scores import as_text

SHOWN_SAMPLES = 10
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 14px/1.45 system-ui, sans-serif; color: #222; background: white; margin: 0 20px 40px }}
h1 {{ font-size: 22px; overflow-wrap: anywhere }}
h2 {{ font-size: 16px; margin: 24px 0 6px }}
.figures {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 12px }}
img {{ width: 100% }}
.table {{ overflow-x: auto; margin-bottom: 20px }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; vertical-align: top; white-space: pre-wrap }}
th, td {{ padding: 3px 22px 3px 0; border-bottom: 1px solid #e4e4e4 }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def is_report(path: Path) -> bool:
    """Every release's begins alike, and has this rule in its style."""
    with path.open("rb") as file:
        start = file.read(2**16)
    return (
        start.startswith(PAGE[:100].encode())
        and b"\n.figures { display: grid; grid-template-columns: repeat(" in start
    )


def write_report(runs: Sequence[Run], output: Path, png_folder: Path | None = None) -> None:
    names = [run.name for run in runs]
    parts = [_summary(runs), f'<div class="figures">{"".join(_images(runs, png_folder))}</div>']
    labels = labels_of(runs)
    by_run = [labels.rows_of(run.evaluations) for run in runs]
    steps = [
        {key: scores["step"] for scores in run.evaluations for key in labels.rows_of([scores])}
        for run in runs
    ]
    scores = [
        [
            *key,
            *(
                f"{as_text(*rows[key])} at step {at[key]:,}" if key in rows else ""
                for rows, at in zip(by_run, steps, strict=True)
            ),
        ]
        for key in dict.fromkeys(key for rows in by_run for key in rows)
    ]
    parts.append(_table("Scores", ["Task", "Metric", *names], scores))
    differences = [
        [key, *(for_sharing(_shown(run.recipe.get(key))) for run in runs)]
        for key in differing_keys(runs)
    ]
    parts.append(_table("Recipe keys that differ", ["Key", *names], differences))
    parts.append(
        _table(
            "Restarts and skipped steps",
            ["Run", "Step", "What"],
            [row for run in runs for row in _events(run)],
        )
    )
    for run in runs:
        samples = (run.latest("generations", "samples") or [])[:SHOWN_SAMPLES]
        rows = [
            [_shown(sample[name]) for name in ("prompt", "answer", "reference")]
            for sample in samples
        ]
        parts.append(_table(f"Samples: {run.name}", ["Prompt", "Answer", "Reference"], rows))
    write_text(
        output, PAGE.format(title=escape(", ".join(names)), body="\n".join(filter(None, parts)))
    )


def _images(runs: Sequence[Run], png_folder: Path | None) -> list[str]:
    images = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        for number, (title, figure) in enumerate(figures(runs), 1):
            figure.savefig(drawing := io.BytesIO(), format="svg", metadata={"Date": None})
            source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
            images.append(f'<img alt="{escape(title)}" src="{source}">')
            if png_folder:
                png_folder.mkdir(parents=True, exist_ok=True)
                words = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:60]
                save_png(figure, png_folder / f"{number:02}-{words}.png", dpi=160)
    return images


def _summary(runs: Sequence[Run]) -> str:
    rows, validation_sets = (
        [],
        list(dict.fromkeys(run.validation_set for run in runs if run.validation_set)),
    )
    for run in runs:
        progress = run.progress
        last = {
            key: value
            for record in run.records
            for key, value in record.items()
            if value is not None
        }
        losses = [f"{last[key]:.4f}" if key in last else "" for key in ("loss", "valid_loss")]
        # Whose losses do not compare.
        if losses[1] and run.validation_set and len(validation_sets) > 1:
            losses[1] += f" (set {validation_sets.index(run.validation_set) + 1})"
        counts = [
            f"{progress['step']:,}",
            f"{progress['tokens']:,}",
            f"{progress.get('seconds', 0) / 60:,.1f}",
        ]
        events = [
            str(sum("resumed_from" in record for record in run.records)),
            str(progress.get("skipped_steps", 0)),
        ]
        rows.append(
            [
                run.name,
                progress["status"],
                *counts,
                *losses,
                *events,
                f"{progress['engine']} x {progress['world_size']}",
            ]
        )
    heads = [
        "Run",
        "Status",
        "Step",
        "Tokens",
        "Minutes",
        "Loss",
        "Validation loss",
        "Restarts",
        "Skipped steps",
        "Engine",
    ]
    return _table("", heads, rows)


def _events(run: Run) -> Iterable[list[str]]:
    for record in run.records:
        if "resumed_from" in record:
            yield [run.name, f"{record['resumed_from']:,}", "restarted from its checkpoint"]
        if record.get("skipped"):
            yield [run.name, f"{record['step']:,}", "skipped"]
    if "error" in run.progress:
        yield [
            run.name,
            f"{run.progress['step']:,}",
            f"failed: {for_sharing(run.progress['error'])}",
        ]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """All text enters the page here, as text. Without rows there is no table."""
    lines = [
        "".join(f"<{tag}>{escape(inert(cell))}</{tag}>" for cell in row)
        for tag, row in [("th", heads), *(("td", row) for row in rows)]
    ]
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    return (
        f'{heading}<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
        if rows
        else ""
    )
