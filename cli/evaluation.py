"""`eval`, `data fetch`, `generate` and `report`."""

import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from tokenmill import InputError, api
from tokenmill.cli.common import (
    ModelName,
    Precision,
    Seed,
    count,
    count_option,
    one_line,
    precision_named,
)
from tokenmill.common.allocator import keep_freed_memory
from tokenmill.common.files import write_json
from tokenmill.common.ownership import require_replaceable
from tokenmill.common.terminal import stdout
from tokenmill.eval.request import SUITES, Request

Tasks = Annotated[
    list[str] | None,
    typer.Option(metavar="A,B", help="Tasks to score: any of lm-eval's, or passkey."),
]
SuiteName = Annotated[
    str | None, typer.Option(metavar="S", help=f"A fixed set of tasks: {', '.join(SUITES)}.")
]
IncludePath = Annotated[
    str | None, typer.Option(metavar="DIR", help="A folder of your own lm-eval task files.")
]


def _words(given: list[str] | None) -> list[str]:
    return " ".join(given or ()).replace(",", " ").split()


def _one_or_all(paths: list[str] | None) -> str | list[str] | None:
    if not paths:
        return None
    return paths[0] if len(paths) == 1 else paths


def _request(tasks: list[str] | None, suite: str | None, **options: Any) -> Request:
    if suite not in (None, *SUITES):
        raise InputError(f"There is no suite {suite}. Use one of {', '.join(SUITES)}.")
    return Request(_words(tasks), suite, **options)  # type: ignore[arg-type]


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Runs, checkpoints, model folders or Hub ids."),
    ],
    tasks: Tasks = None,
    suite: SuiteName = None,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="Benchmark data, from `tokenmill data fetch`.")
    ] = None,
    limit: Annotated[
        int | None, count_option("Score only this many examples per task, or windows of text.")
    ] = None,
    fewshot: Annotated[
        int, typer.Option(min=0, max=1000, metavar="N", help="Solved examples before each prompt.")
    ] = 0,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put each prompt into the model's chat template.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the scores here, as JSON."),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Measure perplexity on this text.")
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Measure perplexity on this token data."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Measure LongPPL on the text. This model picks the key tokens."
        ),
    ] = None,
    short_context: Annotated[
        int, count_option("For LongPPL, the context that the full one is compared with.")
    ] = 4096,
    prompts: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Generate answers to these JSON Lines of `prompt` and `reference`."
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="An `evaluate` metric for the answers: a Hub name or a script."
        ),
    ] = None,
    max_new_tokens: Annotated[int, count_option("The most tokens in each answer.")] = 64,
    context: Annotated[
        int | None, count_option("The context length; by default the model's, up to 4,096.")
    ] = None,
    lengths: Annotated[
        list[str] | None,
        typer.Option(metavar="N,N", help="The context lengths that RULER and passkey try."),
    ] = None,
    batch_size: Annotated[int | None, count_option("The batch size of lm-eval's tasks.")] = None,
    precision: Precision = "fp32",
    include_path: IncludePath = None,
) -> None:
    """Score one or more models on benchmarks, on text, or on your own prompts."""
    from tokenmill.eval import run
    from tokenmill.release.scores import is_scores_file

    request = _request(
        tasks,
        suite,
        data=data,
        include_path=include_path,
        limit=limit,
        fewshot=fewshot,
        chat=chat,
        context=context,
        batch_size=batch_size,
        lengths=[count(length) for length in _words(lengths)],
        precision=precision_named(precision),
        text=_one_or_all(text),
        tokens=_one_or_all(tokens),
        reference=reference,
        short_context=short_context,
        prompts=prompts,
        metrics=metric or [],
        max_new_tokens=max_new_tokens,
    )
    run.check(request)
    if output:
        require_replaceable(output, is_scores_file, "file of scores")
    keep_freed_memory()
    for model in models[1:]:  # so that a misspelt name costs no evaluation
        run.check_model(model, request)
    files = [api.evaluate(model, **asdict(request)) for model in models]
    if len(models) > 1:
        for number, model in enumerate(models, 1):
            stdout.print(f"Model {number}: {model}")
    stdout.print(_table_of(files))
    shots = f"{fewshot}-shot" if fewshot else "Zero-shot"
    shots += ", in the chat template" if chat else ""
    contexts = dict.fromkeys(f"{scores['context_length']:,}" for scores in files)
    stdout.print(
        f"{shots}, in {precision}, with a context of {' and '.join(contexts)}; ± is one standard "
        "error."
    )
    if len({scores["tokenizer"] for scores in files}) > 1:
        stdout.print("The tokenizers differ, so losses per token are left out.")
        if limit and text:
            stdout.print("Their windows hold different text, so compare them without --limit.")
    if limit:
        stdout.print(f"With --limit {limit}, these do not compare with published scores.")
    if output:
        write_json(output, files if len(files) > 1 else files[0])
        stdout.print(f"The scores: {output}")


def _table_of(files: list[dict[str, Any]]) -> Table:
    from tokenmill.release.scores import as_text, side_by_side

    titles = [f"Model {number}" for number, _ in enumerate(files, 1)]
    if len(files) == 1:
        titles = ["Score"]
    table = Table("Task", "Metric", *titles, "Examples", box=None, pad_edge=False)
    first = files[0]
    examples = {task: f"{details['examples']:,}" for task, details in first["details"].items()}
    for (task, name), scores in side_by_side(files).items():
        cells = [as_text(score.value, score.stderr) if score else "" for score in scores]
        style = "bold" if task in first["averages"] else None
        shown_count = examples.pop(task, "")  # only in a task's first row
        table.add_row(task, name, *cells, shown_count, style=style)
    return table


def fetch(
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder to write, for `tokenmill eval --data`.")
    ],
    tasks: Tasks = None,
    suite: SuiteName = None,
    include_path: IncludePath = None,
) -> None:
    """Download benchmark data for a machine without a network."""
    request = _request(tasks, suite, include_path=include_path)
    if not request.harness_tasks + request.ruler_tasks:
        raise InputError("There is nothing to fetch. Give --suite, or --tasks of lm-eval.")
    from tokenmill.eval import fetch as fetching

    fetching.fetch(request, output)
    stdout.print(f"The data, for `tokenmill eval --data`: {output}")


def generate(
    model: ModelName,
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="The text to continue; by default a new document.")
    ] = "",
    max_new_tokens: Annotated[int, count_option("The most tokens to generate.")] = 200,
    temperature: Annotated[
        float, typer.Option(min=0, help="The sampling temperature. 0 is greedy.")
    ] = 0.8,
    top_k: Annotated[
        int, typer.Option(min=0, help="Sample from this many likeliest tokens. 0 is no limit.")
    ] = 40,
    top_p: Annotated[
        float, typer.Option(min=1e-6, max=1, help="The probability mass for nucleus sampling.")
    ] = 1.0,
    repetition_penalty: Annotated[
        float, typer.Option(min=0.01, help="Above 1, repeated tokens become less likely.")
    ] = 1.0,
    seed: Seed = None,
    precision: Precision = "fp32",
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The retrieval store; by default the run's.")
    ] = None,
    neighbors: Annotated[
        int | None,
        typer.Option(
            min=0, max=1000, help="Neighbours to retrieve per chunk. 0 turns retrieval off."
        ),
    ] = None,
    show_passages: Annotated[
        bool, typer.Option("--show-passages", help="List what was retrieved.")
    ] = False,
) -> None:
    """Stream a continuation of a prompt.

    A model with retrieval layers looks up each chunk as it is completed.
    """
    precision_named(precision)
    from tokenmill.eval import sample
    from tokenmill.eval.live_retrieval import passages, retrieving
    from tokenmill.eval.subject import Subject

    prompt = os.fsencode(prompt).decode(errors="replace")
    unshown = [prompt]  # it waits for the first piece, so that an error stands alone

    def show(piece: str) -> None:
        stdout.out("".join(unshown) + piece, end="")
        unshown.clear()

    sampling = sample.Sampling(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    subject = Subject.of(model, precision=precision)
    searcher = None
    may_retrieve = (
        store or neighbors or show_passages or getattr(subject.config, "retrieval_layers", None)
    )
    if may_retrieve and neighbors != 0:
        from tokenmill.tools.retro import searcher_for

        is_wanted = bool(neighbors or show_passages)
        searcher, usual_neighbors = searcher_for(subject, store, is_wanted=is_wanted)
    with ExitStack() as stack:
        searches = []
        if searcher:
            retrieval = retrieving(subject.model, searcher, neighbors or usual_neighbors)
            searches = stack.enter_context(retrieval)
        sample.generate(subject, prompt, sampling, show)
    show("\n")
    if searcher and show_passages:
        chunk_length = searcher.store.chunk_length
        for chunk, document, text in passages(searcher, searches):
            position = (chunk + 1) * chunk_length
            stdout.print(f"\nAfter token {position}, from document {document}:", style="bold")
            stdout.print(f"  {one_line(text)}")
        if not searches:
            stdout.print(
                f"Nothing was retrieved: the text is shorter than a chunk of {chunk_length} tokens."
            )


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs or sweeps, finished or not.")
    ],
    output: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path(
        "report.html"
    ),
    png: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each figure there.")
    ] = None,
) -> None:
    """Plot a run, or several together, on one self-contained page."""
    stdout.print(f"The report: {api.report(runs, output, png)}")
