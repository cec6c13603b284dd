"""The model card, and the record of a model's training that it is made from."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

from tokenmill.common.display import for_sharing, inert
from tokenmill.common.files import read_versioned, write_json, write_text
from tokenmill.release.scores import Scores, as_text, rows_of

VERSION = 1
RECORD, CARD = "training.json", "README.md"
USE = """## Use

{needs}

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder"{trust})
print(generate("Once upon a time", max_new_tokens=40)[0]["generated_text"])
```"""


@dataclass(frozen=True)
class Training:
    """Stored beside the weights, so that an export can describe them without their run."""

    name: str
    step: int | None = None  # None: the weights were trained elsewhere
    facts: dict[str, str] = field(default_factory=dict)
    tokens_by_source: dict[str, int] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_json(folder / RECORD, {"version": VERSION, **asdict(self)})

    @classmethod
    def of(cls, folder: Path, name: str) -> "Training":
        if not (folder / RECORD).exists():  # a model from elsewhere
            return cls(name)
        content = read_versioned(folder / RECORD, VERSION)
        return cls(content["name"], content["step"], content["facts"], content["tokens_by_source"])


def write_card(
    folder: Path,
    training: Training,
    scores: Sequence[Scores],
    own_code: bool = True,
    license_id: str | None = None,
) -> None:
    rows, total = rows_of(scores), sum(training.tokens_by_source.values())
    metadata: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
    }
    metadata |= {"tags": ["tokenmill"]} | ({"license": license_id} if license_id else {})
    # A score on the first few examples is no benchmark result, so the Hub's index gets only whole
    # ones.
    if results := [_indexed(*key, value) for key, (value, _, limit) in rows.items() if not limit]:
        metadata["model-index"] = [{"name": inert(training.name), "results": results}]
    origin = "pretrained with tokenmill. It has had no instruction or safety tuning there"
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_as_text(training.name)}",
        f"A causal language model, {origin if training.step else 'converted with tokenmill'}.",
    ]
    if training.facts:
        parts.append(_table(("", ""), training.facts.items()))
    if total:
        mix = (
            (source, f"{n:,}", f"{n / total:.1%}")
            for source, n in training.tokens_by_source.items()
        )
        parts += ["## Training data", _table(("Source", "Tokens read", "Share"), mix)]
    if rows:
        table = _table(
            ("Task", "Metric", "Score"), ((*key, as_text(*score)) for key, score in rows.items())
        )
        parts += ["## Scores", "Zero-shot, from `tokenmill eval`, with standard errors.", table]
    needs = "The folder holds its own model code, which needs only torch and transformers."
    needs = (
        needs
        if own_code
        else "The architecture is one of Transformers' own, and needs no further code."
    )
    parts.append(USE.format(needs=needs, trust=", trust_remote_code=True" * own_code))
    write_text(folder / CARD, "\n\n".join(parts) + "\n")
    training.save(folder)


def _indexed(task: str, metric: str, value: float) -> dict[str, object]:
    dataset, metrics = {"name": task, "type": task}, [{"type": metric, "value": value}]
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": metrics}


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_as_text, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _as_text(text: str) -> str:
    """Names come from the user's paths, and must not turn into markup."""
    return re.sub(
        r"([\\`*_\[\]|])", r"\\\1", html.escape(for_sharing(" ".join(text.split())), quote=False)
    )
