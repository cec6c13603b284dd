"""A folder of benchmark data for machines without a network: one <task>.jsonl[.gz] each, and
RULER's sources.
"""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.files import atomic_write
from tokenmill.data.text_files import open_text
from tokenmill.eval.request import SUITES, Request

ESSAYS, SENTENCES, SQUAD, HOTPOT = (
    "ruler/essays.json",
    "ruler/nltk/tokenizers/punkt_tab",
    "ruler/squad.json",
    "ruler/hotpotqa.json",
)
RULER_SOURCES = {
    **dict.fromkeys(("niah_single_2", "niah_single_3", "niah_multikey_1"), (ESSAYS, SENTENCES)),
    **dict.fromkeys(("niah_multivalue", "niah_multiquery"), (ESSAYS, SENTENCES)),
    "ruler_qa_squad": (SQUAD,),
    "ruler_qa_hotpot": (HOTPOT,),
}
KNOWN_TASKS = {task for tasks in SUITES.values() for task in tasks}


def file_of(folder: Path, task: str) -> Path | None:
    return next(
        (path for ending in ("", ".gz") if (path := folder / f"{task}.jsonl{ending}").is_file()),
        None,
    )


def ruler_sources(tasks: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(source for task in tasks for source in RULER_SOURCES.get(task, ())))


def require_data(request: Request, tasks: Iterable[str] | None = None) -> None:
    """Name all that is missing.

    Without `tasks` it looks only for what is known without importing lm-eval.
    """
    folder = Path(request.data or "DIR")
    tasks = (
        [task for task in request.harness_tasks if task in KNOWN_TASKS] if tasks is None else tasks
    )
    missing = [f"{task}.jsonl[.gz]" for task in tasks if request.data and not file_of(folder, task)]
    missing += [
        name
        for name in ruler_sources(request.ruler_tasks)
        if not (request.data and (folder / name).exists())
    ]
    if missing:
        named = [
            task for task in request.tasks if task in request.harness_tasks + request.ruler_tasks
        ]
        asked = f"--suite {request.suite} " * bool(
            request.suite
        ) + f"--tasks {','.join(named)} " * bool(named)
        raise InputError(
            f"{folder if request.data else 'Without --data, this'} lacks {', '.join(missing)}. "
            "Nothing was scored.\n"
            f"On a machine with a network, run: tokenmill data fetch {asked}--output {folder}"
        )


def read_rows(path: Path) -> list[dict[str, Any]]:
    rows, number = [], 0
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, 1):  # noqa: B007 - the error names it
                if line := line.strip().removeprefix("\ufeff"):
                    rows.append(json.loads(line.encode()))
                    if not isinstance(rows[-1], dict):
                        raise ValueError("not an object")
    except (OSError, ValueError) as error:
        where = f"{path}, line {number}" if number else path
        raise InputError(
            f"{where} cannot be read: {error}. Give JSON Lines in UTF-8, one object on each."
        ) from None
    if not rows:
        raise InputError(f"{path} is empty. Give JSON Lines, one object on each.")
    return rows


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as file, gzip.open(file, "wt", encoding="utf-8") as text:
        text.writelines(json.dumps(row) + "\n" for row in rows)
