"""Filling a folder with benchmark data, on a machine that has a network."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from tokenmill import InputError
from tokenmill.common.files import write_text
from tokenmill.eval import task_data, task_loading
from tokenmill.eval.request import Request

log = logging.getLogger(__name__)


def fetch(request: Request, folder: Path) -> None:
    """What is there already stays, so that a second try fetches only what failed."""
    tasks = [task for task in request.harness_tasks if not task_data.file_of(folder, task)]
    sources = [
        name
        for name in task_data.ruler_sources(request.ruler_tasks)
        if not (folder / name).exists()
    ]
    failures = []
    for name in tasks + sources:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if name in tasks:
                _fetch_task(name, folder, request)
            else:
                _fetch_source(name, folder)
            log.info(f"Fetched {name}.")
        except Exception as error:  # of the Hub's client, an HTTP library or NLTK
            lines = str(error).splitlines() or [repr(error)]
            if len(lines) == 3 and isinstance(error, InputError):
                # From `load_tasks`: a heading, this task's line and a fix.
                failures.append(lines[1])
            else:
                failures.append(f"  {name}: {lines[0]}")
    if failures:
        lines = ["These were not fetched:", *failures, "Check the network, then run this again."]
        raise InputError("\n".join(lines))


def _fetch_task(name: str, folder: Path, request: Request) -> None:
    for member, task in task_loading.load_tasks(replace(request, tasks=[name], suite=None)).items():
        if not task_data.file_of(folder, member):
            task_data.write_rows(folder / f"{member}.jsonl.gz", task_loading.scored_rows(task))


def _fetch_source(name: str, folder: Path) -> None:
    import nltk
    from lm_eval.tasks.ruler import qa_utils

    (folder / "ruler").mkdir(exist_ok=True)
    if name == task_data.SENTENCES:
        root = str((folder / name).absolute().parents[1])
        nltk.data.path.append(root)  # NLTK writes only to its own folders
        nltk.download("punkt_tab", root, quiet=True, raise_on_error=True)
        return
    readers: dict[str, Callable[[], Any]] = {
        task_data.ESSAYS: _essays,
        task_data.SQUAD: qa_utils.read_squad,
        task_data.HOTPOT: qa_utils.read_hotpotqa,
    }
    write_text(folder / name, json.dumps(readers[name]()))


def _essays() -> list[str]:
    with task_loading.offline_unless_the_hub_answers():
        return list(datasets.load_dataset("baber/paul_graham_essays", split="train")["text"])
