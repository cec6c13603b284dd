"""RULER, from lm-eval's generators: offline, with a task for each length, and scored in
two ways.
"""

import contextlib
import functools
import io
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from tokenmill import InputError, needs_extra
from tokenmill.common.patching import replaced
from tokenmill.eval import compat, harness, task_data
from tokenmill.eval.request import RULER_SCORES, Request
from tokenmill.eval.subject import Subject
from tokenmill.eval.task_loading import THEIR_TASKS, quiet
from tokenmill.release.load import length_limit

with needs_extra("eval", "RULER"):
    import nltk
    from lm_eval.api.task import ConfigurableTask

    # It downloads as it is imported.
    with replaced(nltk, download=lambda *_, **__: None), contextlib.redirect_stdout(io.StringIO()):
        from lm_eval.tasks.ruler import fwe_utils, niah_utils, prepare_niah, qa_utils, vt_utils

EXAMPLES = 100
SHORTEST = {"ruler_qa_squad": 2048, "ruler_qa_hotpot": 4096}  # their documents do not fit into less
GENERATORS: dict[str, Callable[..., Any]] = {
    "ruler_vt": vt_utils.get_vt_dataset,
    "ruler_fwe": fwe_utils.fwe_download,
    "ruler_qa_squad": qa_utils.get_squad,
    "ruler_qa_hotpot": qa_utils.get_hotpotqa,
}
FEWEST_TOKENS = 512  # below that, a generator may never end


def lengths_of(request: Request, task: str) -> list[int]:
    return [length for length in request.ruler_lengths if length >= SHORTEST.get(task, 0)]


def prepare(
    request: Request, subject: Subject, task: str
) -> Callable[[Subject], tuple[dict[str, float], dict[str, Any]]]:
    """Generates the rows, which depend on the tokenizer."""
    if not (lengths := lengths_of(request, task)):
        raise InputError(
            f"{task} starts at {SHORTEST[task]:,} tokens. Add that to --lengths, or name other "
            "tasks."
        )
    if lengths[0] < FEWEST_TOKENS:
        raise InputError(
            f"RULER's instructions leave no room in {lengths[0]} tokens. Use --lengths from "
            f"{FEWEST_TOKENS}."
        )
    subject.require_length(lengths[-1], "The longest of RULER's --lengths")
    rows = {length: generate_rows(request, subject, task, length) for length in lengths}
    filled = {length: round(statistics.mean(each["length"])) for length, each in rows.items()}

    def score(subject: Subject) -> tuple[dict[str, float], dict[str, Any]]:
        by_length = {}
        for length in lengths:
            # The generators do not count the answer's opening words.
            longer = subject.with_context(
                min(length + 128, length_limit(subject.config) or 2 * length)
            )
            by_length[length], _ = harness.score_task(
                longer, _as_task(task, length, rows[length]), None, request.batch_size
            )
        metrics = {}
        for name in RULER_SCORES:
            cells = [(each[name], each.get(f"{name}_stderr", 0.0)) for each in by_length.values()]
            metrics[name] = statistics.mean(value for value, _ in cells)
            metrics[f"{name}_stderr"] = math.hypot(*(stderr for _, stderr in cells)) / len(cells)
        for length, each in by_length.items():
            metrics |= {
                key.replace(name, f"{name}_{length}"): each[key]
                for name in RULER_SCORES
                for key in each
                if key.startswith(name)
            }
        return metrics, {
            "examples": sum(map(len, rows.values())),
            "cells": len(lengths),
            "mean_tokens": filled,
        }

    return score


def judge(is_question: bool, row: dict[str, Any], results: list[str]) -> dict[str, float]:
    """`fraction` is NVIDIA's score, ignoring case.

    `all` needs every answer, exactly. A question needs any, in both.
    """
    found = [answer.lower() in results[0].lower() for answer in row["outputs"]]
    if is_question:
        return dict.fromkeys(RULER_SCORES, float(any(found)))
    return {
        "fraction": sum(found) / len(found),
        "all": float(all(answer in results[0] for answer in row["outputs"])),
    }


def _as_task(task: str, length: int, rows: datasets.Dataset) -> Any:
    config = compat.task_config(THEIR_TASKS / "ruler" / f"{task.removeprefix('ruler_')}.yaml")
    config |= {
        "task": f"{task}_{length}",
        "custom_dataset": lambda **_: {"test": rows},
        "process_results": functools.partial(judge, task in SHORTEST),
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True}
            for name in RULER_SCORES
        ],
    }
    with quiet():
        return ConfigurableTask(config=config)


def generate_rows(request: Request, subject: Subject, task: str, length: int) -> datasets.Dataset:
    """An essay grows by 500 words, and shrinks to a word or two where those do not fit.

    Then it is tried by 250.
    """
    random.seed(length)
    np.random.seed(length)
    generator = GENERATORS.get(task) or getattr(niah_utils, task)
    try:
        with _offline(
            Path(request.data or "."), subject.transformers_tokenizer, request.limit or EXAMPLES
        ):
            rows = generator(max_seq_lengths=[length])["test"]
            if statistics.mean(
                rows["length"]
            ) < length / 2 and task_data.ESSAYS in task_data.ruler_sources([task]):
                draw = prepare_niah.generate_input_output
                with replaced(
                    prepare_niah,
                    generate_input_output=lambda n, *a, **k: draw(math.ceil(n / 2), *a, **k),
                ):
                    rows = generator(max_seq_lengths=[length])["test"]
    except (ValueError, IndexError, LookupError, OSError) as error:
        raise InputError(
            f"{task} has no rows of {length:,} tokens: {error} Check --lengths and --data."
        ) from None
    if (mean := statistics.mean(rows["length"])) < length / 2:
        raise InputError(
            f"Under this tokenizer, {task} fills only {mean:.0f} of {length:,} tokens. Use longer "
            "--lengths."
        )
    return rows


@contextlib.contextmanager
def _offline(folder: Path, tokenizer: Any, examples: int) -> Iterator[None]:
    """The generators take no sources and no count of rows, so those are put in their way."""

    def read(name: str) -> Any:
        return _read_json(folder / name)

    def haystack(type_haystack: str) -> Any:
        is_essay = type_haystack == "essay"
        return (
            " ".join(read(task_data.ESSAYS)).split()
            if is_essay
            else prepare_niah.get_haystack(type_haystack)
        )

    def fewer(generate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **options: generate(
            *args, **options | {"num_samples": 1 if options.get("num_samples") == 1 else examples}
        )

    replacements = [
        (niah_utils, "generate_samples", fewer(niah_utils.generate_samples)),
        (qa_utils, "generate_samples", fewer(qa_utils.generate_samples)),
        (fwe_utils, "sys_kwext", fewer(fwe_utils.sys_kwext)),
        (
            vt_utils,
            "sys_vartrack_w_noise_random",
            fewer(_only_if_it_fits(vt_utils.sys_vartrack_w_noise_random)),
        ),
        (niah_utils, "get_haystack", haystack),
        (qa_utils, "read_squad", lambda: read(task_data.SQUAD)),
        (qa_utils, "read_hotpotqa", lambda: read(task_data.HOTPOT)),
        (nltk.data, "path", [str((folder / task_data.SENTENCES).absolute().parents[1])]),
        *(
            (module, "get_tokenizer", lambda _: tokenizer)
            for module in (niah_utils, qa_utils, fwe_utils, vt_utils)
        ),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(replaced(owner, **{name: replacement}))
        stack.enter_context(quiet())
        yield


@functools.lru_cache(3)
def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _only_if_it_fits(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Variable tracking retries for ever when its smallest row is too long, as it is under a small
    vocabulary.
    """

    def checked(
        tokenizer: Any, max_seq_length: int, icl_example: Any = None, **options: Any
    ) -> Any:
        noise = options.setdefault("incremental", 5 if max_seq_length < 2048 else 10)
        example = (
            f"{icl_example['input']} {' '.join(icl_example['outputs'])}\n\n" if icl_example else ""
        )
        drafts = (
            vt_utils.generate_input_output(noise, 1, 4, is_icl=not icl_example)[0] for _ in range(5)
        )
        needed = max(len(tokenizer(example + draft).input_ids) for draft in drafts) + 32
        if icl_example and needed > max_seq_length:
            raise ValueError(f"under this tokenizer the shortest has {needed}.")
        draw = vt_utils.generate_input_output  # with no noise at all, it would fail at every retry
        with replaced(
            vt_utils, generate_input_output=lambda n, *rest, **kw: draw(max(n, noise), *rest, **kw)
        ):
            length = max(needed, max_seq_length)
            return generate(
                tokenizer=tokenizer, max_seq_length=length, icl_example=icl_example, **options
            )

    return checked
