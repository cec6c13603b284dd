"""The model card."""

import html
import re
from collections.abc import Mapping

TEMPLATE = """---
library_name: transformers
pipeline_tag: text-generation
tags:
- tokenmill
---

# {name}

A causal language model, pretrained with tokenmill. It has had no instruction or safety tuning there.

| | |
|---|---|
{facts}

## Training data

| Source | Tokens read |
|---|---|
{sources}

## Use

The folder holds its own model code, which needs only torch and transformers.

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder", trust_remote_code=True)
print(generate("Once upon a time", max_new_tokens=40)[0]["generated_text"])
```
"""


def model_card(name: str, facts: Mapping[str, str], tokens_by_source: Mapping[str, int]) -> str:
    return TEMPLATE.format(
        name=_as_text(name),
        facts="\n".join(f"| {key} | {_as_text(value)} |" for key, value in facts.items()),
        sources="\n".join(f"| {_as_text(source)} | {tokens:,} |" for source, tokens in tokens_by_source.items()),
    )


def _as_text(text: str) -> str:
    """Names come from the user's paths, and must not turn into markup."""
    return re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
