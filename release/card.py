"""The model card, and the record of a model's training that it is made from."""

import html
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import yaml

from tokenmill.common.display import for_sharing, inert
from tokenmill.common.files import read_versioned, write_json, write_text
from tokenmill.release.scores import Scores, as_text, rows_of

VERSION = 1
RECORD = "training.json"
CARD = "README.md"
TUNED_ON = "Tuned on"  # among the facts of a model that has learnt conversations
USE = """## Use

{needs}

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder"{trust})
print(generate({prompt}, max_new_tokens=40)[0]["generated_text"])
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
        if not _has_record(folder):  # a model from elsewhere
            return cls(name)
        content = read_versioned(folder / RECORD, VERSION)
        return cls(content["name"], content["step"], content["facts"], content["tokens_by_source"])


def _has_record(folder: Path) -> bool:
    """Another trainer may have left a file of the same name."""
    try:
        content = json.loads((folder / RECORD).read_bytes())
    except FileNotFoundError:
        return False
    except ValueError:  # damaged, which reading it reports
        return True
    return isinstance(content, dict) and content.keys() >= {each.name for each in fields(Training)}


def write_card(
    folder: Path,
    training: Training,
    scores: Sequence[Scores],
    license_id: str | None = None,
) -> None:
    rows = rows_of(scores)
    metadata: dict[str, object] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tokenmill"],
    }
    is_tuned = TUNED_ON in training.facts
    if is_tuned:
        metadata["tags"] = ["tokenmill", "conversational"]
    if license_id:
        metadata["license"] = license_id
    # A score on the first few examples is no benchmark result, so the Hub's index leaves it out.
    results = [
        _indexed(task, metric, score.value)
        for (task, metric), score in rows.items()
        if not score.limit
    ]
    if results:
        metadata["model-index"] = [{"name": inert(training.name), "results": results}]

    if is_tuned:
        origin = "trained with tokenmill to hold conversations. It has had no safety tuning there"
    elif training.step:
        origin = "pretrained with tokenmill. It has had no instruction or safety tuning there"
    else:
        origin = "converted with tokenmill"
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {_as_text(training.name)}",
        f"A causal language model, {origin}.",
    ]
    if training.facts:
        parts.append(_table(("", ""), training.facts.items()))
    total = sum(training.tokens_by_source.values())
    if total:
        mix = (
            (source, f"{tokens:,}", f"{tokens / total:.1%}")
            for source, tokens in training.tokens_by_source.items()
        )
        parts += ["## Training data", _table(("Source", "Tokens read", "Share"), mix)]
    if rows:
        cells = [(task, metric, as_text(*score)) for (task, metric), score in rows.items()]
        table = _table(("Task", "Metric", "Score"), cells)
        parts += [
            "## Scores",
            "From `tokenmill eval`, with standard errors; zero-shot unless marked.",
            table,
        ]
    if any(folder.glob("modeling_*.py")):
        needs = (
            "The folder holds its own model code, which needs only torch and transformers. "
            "Its tokenizer alone loads with `trust_remote_code=False`."
        )
        trust = ", trust_remote_code=True"
    else:
        needs = "The folder holds no code: Transformers must know its architecture."
        trust = ""
    prompt = '[{"role": "user", "content": "Hello!"}]' if is_tuned else '"Once upon a time"'
    parts.append(USE.format(needs=needs, trust=trust, prompt=prompt))
    write_text(folder / CARD, "\n\n".join(parts) + "\n")
    training.save(folder)


def _indexed(task: str, metric: str, value: float) -> dict[str, object]:
    dataset = {"name": task, "type": task}
    metrics = [{"type": metric, "value": value}]
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": metrics}


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_as_text, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def _as_text(text: str) -> str:
    """Names come from the user's paths, and must not turn into markup."""
    one_line = " ".join(text.split())
    escaped = html.escape(for_sharing(one_line), quote=False)
    return re.sub(r"([\\`*_\[\]|])", r"\\\1", escaped)
