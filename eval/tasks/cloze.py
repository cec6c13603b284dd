"""Prompts and scores of the recall tasks.

lm-eval loads this file on its own, so it imports nothing of ours.
"""

import re
from typing import Any


def prompt(row: dict[str, Any]) -> str:
    """The passage, then the question as the start of a sentence.

    Some passages end with that already.
    """
    question = row["question"].strip()
    passage = re.sub(r"\[(PAR|DOC|TLE)\]", "", row["context"]).strip()  # TriviaQA's markers
    passage = re.sub(rf"({re.escape(question)})+\Z", "", passage, flags=re.IGNORECASE)
    return f"{passage.strip().strip('.')}. {question}"


def contains(row: dict[str, Any], results: list[str]) -> dict[str, float]:
    found = any(answer.lower() in results[0].lower() for answer in row["answers"] if answer)
    return {"contains": float(found)}
