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
SUMMARY_HEADS = (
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
    """The reports of all releases begin alike, and have this rule in their style."""
    with path.open("rb") as file:
        start = file.read(2**16)
    return (
        start.startswith(PAGE[:100].encode())
        and b"\n.figures { display: grid; grid-template-columns: repeat(" in start
    )


def write_report(runs: Sequence[Run], output: Path, png_folder: Path | None = None) -> None:
    names = [run.name for run in runs]
    summary = _summary(runs)
    images = "".join(_images(runs, png_folder))
    events = [row for run in runs for row in _events(run)]
    parts = [
        summary,
        f'<div class="figures">{images}</div>',
        _table("Scores", ["Task", "Metric", *names], _scores(runs)),
        _table("Recipe keys that differ", ["Key", *names], _differences(runs)),
        _table("Restarts and skipped steps", ["Run", "Step", "What"], events),
    ]
    for run in runs:
        heads = ["Prompt", "Answer", "Reference"]
        parts.append(_table(f"Samples: {run.name}", heads, _samples(run)))
    body = "\n".join(part for part in parts if part)
    write_text(output, PAGE.format(title=escape(", ".join(names)), body=body))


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


def _differences(runs: Sequence[Run]) -> list[list[str]]:
    rows = []
    for key in differing_keys(runs):
        values = [for_sharing(_shown(run.recipe.get(key))) for run in runs]
        rows.append([key, *values])
    return rows


def _samples(run: Run) -> list[list[str]]:
    samples = run.latest("generations", "samples") or []
    return [
        [_shown(sample[name]) for name in ("prompt", "answer", "reference")]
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
    return _table("", SUMMARY_HEADS, rows)


def _summary_row(run: Run, validation_sets: list[str]) -> list[str]:
    last = {
        key: value for record in run.records for key, value in record.items() if value is not None
    }
    loss = f"{last['loss']:.4f}" if "loss" in last else ""
    valid_loss = f"{last['valid_loss']:.4f}" if "valid_loss" in last else ""
    # Losses on different validation sets do not compare, so each says which it is on.
    if valid_loss and run.validation_set and len(validation_sets) > 1:
        valid_loss += f" (set {validation_sets.index(run.validation_set) + 1})"
    restarts = sum("resumed_from" in record for record in run.records)
    progress = run.progress
    return [
        run.name,
        progress["status"],
        f"{progress['step']:,}",
        f"{progress['tokens']:,}",
        f"{progress.get('seconds', 0) / 60:,.1f}",
        loss,
        valid_loss,
        str(restarts),
        str(progress.get("skipped_steps", 0)),
        f"{progress['engine']} x {progress['world_size']}",
    ]


def _events(run: Run) -> Iterable[list[str]]:
    for record in run.records:
        if "resumed_from" in record:
            yield [run.name, f"{record['resumed_from']:,}", "restarted from its checkpoint"]
        if record.get("skipped"):
            yield [run.name, f"{record['step']:,}", "skipped"]
    if "error" in run.progress:
        error = for_sharing(run.progress["error"])
        yield [run.name, f"{run.progress['step']:,}", f"failed: {error}"]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """All text enters the page here, escaped. Without rows there is no table."""
    if not rows:
        return ""
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    lines = _table_row("th", heads) + "".join(_table_row("td", row) for row in rows)
    return f'{heading}<div class="table"><table>{lines}</table></div>'


def _table_row(tag: str, cells: Sequence[str]) -> str:
    content = "".join(f"<{tag}>{escape(inert(cell))}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"
