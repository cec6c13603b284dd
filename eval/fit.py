"""`fit`: the runs that a scaling law rests on, and what it says."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill import InputError
from tokenmill.common.run_layout import Status
from tokenmill.eval.fit_table import read_table
from tokenmill.eval.runs import Run, read_runs
from tokenmill.eval.scaling_law import Observations, ScalingLaw

log = logging.getLogger(__name__)

DECAYED = 0.5  # of the peak learning rate, at most, in a run's last step
FAR = 100  # times the compute of the largest run


class Measured(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    trunk: object  # the same for runs that branch off one run
    settings: object  # the same for runs that differ only in their seed


def fit(
    paths: Sequence[Path], predict: tuple[float, float] | None = None, flops: float | None = None
) -> dict[str, Any]:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name runs, a sweep's folder or a CSV file.")
    measured = []
    for path in filter(Path.is_file, paths):
        for number, row in enumerate(read_table(path)):
            # A table does not say which runs are related, so each stands alone.
            measured.append(Measured(*row, trunk=(path, number), settings=(path, number)))
    folders = [path for path in paths if path.is_dir()]
    if folders:
        runs = read_runs(folders)
        for run in filter(why_unfit, runs):
            log.warning(f"{run.name} is left out: {why_unfit(run)}.")
        measured += measured_in(runs)

    law = ScalingLaw(observations_of(measured))
    data = law.data
    result: dict[str, Any] = {"runs": len(data.losses), "sizes": len(np.unique(data.parameters))}
    result |= {"law": law.constants, "residual": law.residual, "held_out": None}
    if law.held_out_errors is not None:
        worst = max(law.held_out_errors.tolist(), key=abs)
        result["held_out"] = {"parameters": int(data.parameters.max()), "error": worst}
    if predict:
        result["prediction"] = _forecast(law, *predict)
    if flops:
        result["optimum"] = _forecast(law, *law.best_split(flops))
    return result


def _forecast(law: ScalingLaw, parameters: float, tokens: float) -> dict[str, Any]:
    loss, low, high = (float(each[0]) for each in law.predict(parameters, tokens))
    reach = float(parameters * tokens / (law.data.parameters * law.data.tokens).max())
    if reach > FAR:
        log.warning(
            f"That is {reach:,.0f} times the compute of the largest run, so take it as a guess."
        )
    sizes = {"parameters": round(parameters), "tokens": round(tokens)}
    return sizes | {"loss": loss, "low": low, "high": high, "times_the_largest_run": reach}


def why_unfit(run: Run) -> str | None:
    if run.progress["status"] != Status.FINISHED:
        return "it has not finished"
    if run.valid_loss is None:
        return "it has no validation loss"
    if "active_parameters" not in run.progress:
        return "it does not say its size, so give it in a CSV file"
    if run.recipe.get("init_from"):
        return "it did not start from scratch"
    rates = [record["lr"] for record in run.history if record.get("lr") is not None]
    if rates[-1] > DECAYED * max(rates):
        return "its learning rate has not decayed"
    return None


def measured_in(runs: Sequence[Run]) -> list[Measured]:
    usable = [run for run in runs if not why_unfit(run)]
    for run in usable:
        if run.validation_set != usable[0].validation_set:
            raise InputError(
                f"{usable[0].name} and {run.name} were scored on different tokens, so their losses "
                "do not compare. Train them in one sweep."
            )
    return [
        Measured(
            parameters=run.progress["active_parameters"],
            tokens=run.progress["tokens"],
            loss=run.valid_loss or 0.0,
            trunk=run.trunk,
            settings=run.settings_beside("seed"),
        )
        for run in usable
    ]


def observations_of(measured: Sequence[Measured]) -> Observations:
    """At each size and budget, the settings that did best count, by the mean over their seeds."""
    places: dict[tuple[float, float], dict[object, list[Measured]]] = defaultdict(dict)
    for each in measured:
        places[each.parameters, each.tokens].setdefault(each.settings, []).append(each)

    def mean(seeds: list[Measured]) -> float:
        return statistics.fmean(each.loss for each in seeds)

    best = [min(by_settings.values(), key=mean) for by_settings in places.values()]
    trunks = [seeds[0].trunk for seeds in best]
    return Observations(
        parameters=np.array([parameters for parameters, _ in places], float),
        tokens=np.array([tokens for _, tokens in places], float),
        losses=np.array(list(map(mean, best))),
        trunks=np.array([trunks.index(trunk) for trunk in trunks], np.intp),
    )
