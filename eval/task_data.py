"""A folder of benchmark data for machines without a network.

It holds one <task>.jsonl[.gz] for each task, and RULER's sources.
"""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.files import atomic_write
from tokenmill.data.text_files import open_text, read_errors
from tokenmill.eval.request import SUITES, Request

ESSAYS = "ruler/essays.json"
SENTENCES = "ruler/nltk/tokenizers/punkt_tab"
SQUAD = "ruler/squad.json"
HOTPOT = "ruler/hotpotqa.json"
RULER_SOURCES = {
    **dict.fromkeys(("niah_single_2", "niah_single_3", "niah_multikey_1"), (ESSAYS, SENTENCES)),
    **dict.fromkeys(("niah_multivalue", "niah_multiquery"), (ESSAYS, SENTENCES)),
    "ruler_qa_squad": (SQUAD,),
    "ruler_qa_hotpot": (HOTPOT,),
}
KNOWN_TASKS = {task for tasks in SUITES.values() for task in tasks}


def file_of(folder: Path, task: str) -> Path | None:
    for path in (folder / f"{task}.jsonl", folder / f"{task}.jsonl.gz"):
        if path.is_file():
            return path
    return None


def ruler_sources(tasks: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(source for task in tasks for source in RULER_SOURCES.get(task, ())))


def require_data(request: Request, tasks: Iterable[str] | None = None) -> None:
    """Name all that is missing.

    Without `tasks` it looks only for what is known without importing lm-eval.
    """
    folder = Path(request.data or "DIR")
    if tasks is None:
        tasks = [task for task in request.harness_tasks if task in KNOWN_TASKS]
    sources = ruler_sources(request.ruler_tasks)
    if request.data:
        missing = [f"{task}.jsonl[.gz]" for task in tasks if not file_of(folder, task)]
        missing += [name for name in sources if not (folder / name).exists()]
    else:
        missing = sources  # the other tasks can come from the Hub
    if not missing:
        return

    command = "tokenmill data fetch"
    if request.suite:
        command += f" --suite {request.suite}"
    named = [task for task in request.tasks if task in request.harness_tasks + request.ruler_tasks]
    if named:
        command += f" --tasks {','.join(named)}"
    where = folder if request.data else "Without --data, this"
    raise InputError(
        f"{where} lacks {', '.join(missing)}. Nothing was scored.\n"
        f"On a machine with a network, run: {command} --output {folder}"
    )


def read_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    with read_errors(path), open_text(path) as file:
        for number, line in enumerate(file, 1):
            text = line.strip().removeprefix("\ufeff")
            if text:
                rows.append(_object_in(text, f"{path}, line {number}"))
    if not rows:
        raise InputError(f"{path} is empty. Give JSON Lines, one object on each.")
    return rows


def _object_in(line: str, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line.encode())  # which refuses the bytes that were no text
        if not isinstance(row, dict):
            raise ValueError("not an object")
    except ValueError as error:
        raise InputError(
            f"{where} cannot be read: {error}. Give JSON Lines in UTF-8, one object on each."
        ) from error
    return row


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as file, gzip.open(file, "wt", encoding="utf-8") as text:
        text.writelines(json.dumps(row) + "\n" for row in rows)
