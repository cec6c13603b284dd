"""`sweep` and `fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from tokenmill import InputError, RunFailed, api
from tokenmill.cli.common import AsJson, count_option, print_facts, print_json, printable
from tokenmill.cli.training import Overrides, RecipeName
from tokenmill.common.display import counted, settings_in_words, short_count
from tokenmill.common.schema import parse_number
from tokenmill.common.terminal import stdout


def sweep(
    recipe: RecipeName,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder, or that of the sweep to resume.")
    ],
    overrides: Overrides = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B...", help="A key and its values. Several make a grid."),
    ] = None,
    jobs: Annotated[
        int | None, count_option("Trials at a time; by default one for each GPU, or one.")
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Submit the trials as a Slurm array, with this cluster file."
        ),
    ] = None,
) -> None:
    """Train a grid of settings, or resume it, and rank the trials."""
    from tokenmill.common.run_layout import Status
    from tokenmill.tools.sweep.grid import DIVERGED, split_values
    from tokenmill.tools.sweep.ranking import BEST

    values: dict[str, list[str]] = {}
    for each in vary or ():
        key, _, text = each.partition("=")
        if key in values:
            raise InputError(f"--vary names {key} twice. Give all its values at once.")
        values[key] = split_values(text)
    result = api.sweep(recipe, values, output, overrides or (), jobs, cluster)

    trials = result["trials"]
    if result["best"] is not None:
        stdout.print(_table_of(trials))
        stdout.print("\n".join(["", *result["notes"]]))
        stdout.print(
            f"The best, {settings_in_words(result['best']) or 'of the seeds'}: {output / BEST}"
        )
    failed = sum(trial["status"] == Status.FAILED for trial in trials)
    if not cluster and (failed or all(trial["status"] == DIVERGED for trial in trials)):
        raise RunFailed(
            f"{counted(failed or len(trials), 'trial')} {'failed' if failed else 'diverged'}. Each "
            "one's train.log says why, and the same command tries those that failed again."
        )


def _table_of(trials: list[dict[str, Any]]) -> Table:
    table = Table("", "Trial", "Validation loss", "Parameters", "Tokens", box=None, pad_edge=False)
    for place, trial in enumerate(trials, 1):
        loss = trial["valid_loss"]
        table.add_row(
            "" if loss is None else str(place),
            printable(settings_in_words(trial["overrides"])),
            trial["status"] if loss is None else f"{loss:.4f}",
            short_count(trial["parameters"]),
            short_count(trial["tokens"] or 0),
        )
    return table


def fit(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN_OR_SWEEP_OR_CSV...",
            help="Runs, sweeps, or CSV files with the columns parameters, tokens and loss.",
        ),
    ],
    predict: Annotated[
        str | None, typer.Option(metavar="PARAMETERS,TOKENS", help="Forecast a run, as in 7B,140B.")
    ] = None,
    flops: Annotated[
        str | None,
        typer.Option(metavar="C", help="Find the best size and tokens for this compute."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scaling law to finished runs, and forecast a larger one."""
    target = None
    if predict is not None:
        parameters, _, tokens = predict.partition(",")
        target = (
            _amount(parameters, "--predict", "7B,140B"),
            _amount(tokens, "--predict", "7B,140B"),
        )
    result = api.fit(runs, target, None if flops is None else _amount(flops, "--flops", "1e21"))
    if as_json:
        return print_json(result)

    law = result["law"]
    facts = {
        "fitted to": (
            f"{result['runs']} runs of {result['sizes']} sizes, within {result['residual']:.2%}"
        ),
        "loss": (
            f"{law['E']:.3f} + {law['A']:.4g} / parameters^{law['alpha']:.3f} + "
            f"{law['B']:.4g} / tokens^{law['beta']:.3f}"
        ),
        "held out": "too few runs to tell how well it forecasts",
    }
    held_out = result["held_out"]
    if held_out:
        facts["held out"] = (
            f"predicts the {short_count(held_out['parameters'])} model from the smaller ones with "
            f"a worst error of {held_out['error']:+.2%}"
        )
    for title, key in (("forecast", "prediction"), ("best use", "optimum")):
        if key in result:
            facts[title] = _forecast_words(result[key])
    print_facts(facts)


def _amount(text: str, option: str, example: str) -> float:
    number = parse_number(text)
    if number is None or number < 1:
        raise InputError(f"{option} cannot take {text!r}. Write it as {option} {example}.")
    return float(number)


def _forecast_words(forecast: dict[str, Any]) -> str:
    return (
        f"{short_count(forecast['parameters'])} parameters on {short_count(forecast['tokens'])} "
        f"tokens: loss {forecast['loss']:.3f} "
        f"(95%: {forecast['low']:.3f} to {forecast['high']:.3f})"
    )
