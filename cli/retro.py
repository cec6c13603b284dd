"""`retro build`, `retro inspect` and `retro eval`."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from tokenmill import InputError
from tokenmill.cli.common import AsJson, Command, count_option, one_line, print_facts, print_json
from tokenmill.cli.training import Overrides, RecipeName
from tokenmill.common.allocator import keep_freed_memory
from tokenmill.common.terminal import stdout

if TYPE_CHECKING:
    from tokenmill.train.config.recipe import Recipe, RetrievalConfig

log = logging.getLogger(__name__)

app = typer.Typer(
    no_args_is_help=True, help="Build a retrieval store, look into it, and score a model with it."
)


def _load(name: str, overrides: list[str] | None) -> tuple["Recipe", "RetrievalConfig"]:
    from tokenmill.train.recipe_files import load_recipe

    recipe = load_recipe(name, overrides or ())
    if recipe.retrieval is None:
        raise InputError(
            f"{name} has no `retrieval`. Name the store's folder, as in "
            "retrieval.store=stores/small."
        )
    return recipe, recipe.retrieval


@app.command(cls=Command)
def build(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Store the neighbours of every sample, on all visible GPUs, or resume a stopped build."""
    from tokenmill.train.distributed import launcher

    loaded, retrieval = _load(recipe, overrides)
    launcher.join(["retro", "build", recipe, *(overrides or ())])
    from tokenmill.tools import retro

    retro.build(loaded)
    launcher.leave()
    log.info(f"The store: {retrieval.store}")


@app.command(cls=Command)
def inspect(
    recipe: RecipeName,
    sample: Annotated[
        int, typer.Option(min=0, metavar="N", help="The sample's number, from 0, in stored order.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show a training sample beside its neighbours."""
    loaded, _ = _load(recipe, overrides)
    from tokenmill.tools import retro

    shown = retro.inspect(loaded, sample)
    if as_json:
        return print_json(shown)
    facts = {key: shown[key] for key in ("sample", "source", "start")}
    facts["documents"] = ", ".join(map(str, shown["documents"]))
    print_facts(facts)
    for number, chunk in enumerate(shown["chunks"]):
        stdout.print(f"\nChunk {number}, overlap {chunk['overlap']:.0%}", style="bold")
        stdout.print(f"  {one_line(chunk['text'])}")
        for neighbor in chunk["neighbors"]:
            stdout.print(f"  From document {neighbor['document']}", style="bold")
            stdout.print(f"    match  {one_line(neighbor['text'])}")
            continuation = one_line(neighbor["continuation"]) or "(the document ends)"
            stdout.print(f"    then   {continuation}")
        if not chunk["neighbors"]:
            stdout.print("  No neighbours.")


@app.command("eval", cls=Command)
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="The model to score; by default the recipe's run."
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Also score this model without retrieval, on the same tokens."
        ),
    ] = None,
    limit: Annotated[int | None, count_option("Score only this many validation samples.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score the validation data with true neighbours, random ones and none."""
    loaded, _ = _load(recipe, overrides)
    from tokenmill.tools import retro

    keep_freed_memory()
    _, scores = retro.score(loaded, model, baseline, limit)
    if as_json:
        return print_json(scores)
    conditions = [name.capitalize() for name in scores["loss"]]
    table = Table("", "Tokens", *conditions, box=None, pad_edge=False)
    losses = [f"{loss:.4f}" for loss in scores["loss"].values()]
    table.add_row("Loss", f"{scores['tokens']:,}", *losses, style="bold")
    for row in scores["by_overlap"]:
        title = f"Bits per byte, overlap up to {row['most_overlap']:.1%}"
        cells = [f"{bits:.4f}" for bits in row["bits_per_byte"].values()]
        table.add_row(title, f"{row['tokens']:,}", *cells)
    stdout.print(table)
    stdout.print(
        f"With {scores['neighbors']} neighbours. A gain that shows only at high overlap comes "
        "from copying."
    )
