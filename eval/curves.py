"""A run's metrics, read back and drawn."""

from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.common.ownership import free_name, is_replaceable

BLOCKS = " ▁▂▃▄▅▆▇█"


def series(records: list[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
    """Millions of tokens, and the values measured there."""
    measured = [record for record in records if record.get(key) is not None]
    return [record["tokens"] / 1e6 for record in measured], [record[key] for record in measured]


def save_loss_curve(records: list[dict[str, Any]], path: Path) -> Path:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens (millions)", ylabel="loss (nats per token)")
    axes.plot(*series(records, "loss"), label="training", linewidth=1.2)
    axes.plot(*series(records, "valid_loss"), "o-", label="validation")
    axes.grid(alpha=0.3)
    axes.legend()
    return save_png(figure, path, dpi=130)


def save_png(figure: Any, path: Path, dpi: int) -> Path:
    """Beside a picture of that name which is someone else's. Gives the path that it took."""

    def is_ours(file: Path) -> bool:
        with file.open("rb") as picture:
            return b"Software\0tokenmill" in picture.read(256)

    stem = free_name(path.stem, lambda stem: not is_replaceable(path.with_stem(stem), is_ours))
    figure.savefig(path.with_stem(stem), dpi=dpi, metadata={"Software": "tokenmill"})
    return path.with_stem(stem)


def loss_curve_as_text(records: list[dict[str, Any]], width: int = 60, height: int = 8) -> str:
    tokens, losses = series(records, "loss")
    columns = np.interp(np.linspace(tokens[0], tokens[-1], width), tokens, losses).tolist()
    low, high = min(columns), max(columns)
    eighths = [1 + round((loss - low) / (high - low or 1) * (8 * height - 1)) for loss in columns]
    labels = {height - 1: f"{high:5.2f}", 0: f"{low:5.2f}"}
    lines = []
    for row in reversed(range(height)):
        bars = "".join(BLOCKS[min(8, max(0, level - 8 * row))] for level in eighths)
        lines.append(f"{labels.get(row, ''):>5} │{bars}")
    lines.append(f"{'':5} └{'─' * width}")
    lines.append(f"{'':7}0{records[-1]['tokens']:>{width - 8},} tokens")
    return "\n".join(lines)
