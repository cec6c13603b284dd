#!/usr/bin/env python3
"""Run a time-boxed H100 profile: preflight, train with a log, record the model's path, quantize.

Run it as `python -m tokenmill.scripts.nayara`. docs/guides/nayara.md lists the NAYARA_* variables.
Any further KEY=VALUE overrides the recipe.
"""

import argparse
import importlib.util
import logging
import os
from pathlib import Path

from tokenmill import InputError, api
from tokenmill.common.exits import exit_on_errors
from tokenmill.common.run_layout import RECIPE
from tokenmill.common.yaml_files import setting
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed import launcher
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import load_recipe

PROFILES = ("preview", "today", "overnight", "sprint")
DEFAULT_WORK_ROOT = "/teamspace/studios/this_studio/nayara-work"
# Of two variables for one key, the later wins.
SPRINT_VARIABLES = [("SPRINT_TOKENS", "budget.tokens"), ("SPRINT_MINUTES", "budget.minutes")]
VARIABLES = [
    ("MAX_TOKENS", "budget.tokens"),
    ("MAX_MINUTES", "budget.minutes"),
    ("MICRO_BATCH", "batch.micro"),
    ("MICRO_BATCH", "batch.global"),
    ("PEAK_LR", "optimizer.lr"),
]


def variable(name: str) -> str | None:
    return os.environ.get(f"NAYARA_{name}") or None


def overrides_from(variables: list[tuple[str, str]]) -> list[str]:
    """An override for each of these variables that is set."""
    return [setting(key, variable(name)) for name, key in variables if variable(name)]


def profile_overrides(profile: str, root: Path) -> list[str]:
    if profile == "sprint" and not (variable("PACKED_DATA") and variable("TOKENIZER")):
        raise InputError(
            "The sprint profile needs NAYARA_PACKED_DATA and NAYARA_TOKENIZER. Set them to your "
            "own."
        )
    tokenizer: str | Path | None = variable("TOKENIZER")
    usual_tokenizer = root / f"tokenizer-{profile}.json"
    if tokenizer is None and usual_tokenizer.exists():
        tokenizer = usual_tokenizer
    data = variable("PACKED_DATA") or root / f"packed-{profile}"
    overrides = [
        setting("output", root / f"checkpoints-{profile}"),
        setting("data.train", [data]),
        setting("tokenizer", tokenizer),
    ]
    if profile == "sprint":
        overrides += overrides_from(SPRINT_VARIABLES)
    return overrides + overrides_from(VARIABLES)


def without_code(stored: Recipe | None) -> list[str]:
    """NAYARA_RESUME may name a stranger's run, so only the command line may name code to run."""
    overrides = ["plugins=null"]
    evaluation = stored.evaluation if stored else None
    if evaluation and (evaluation.metrics or evaluation.include_path):
        print("The run's `evaluation` names code, so it counts only if it is given here again.")
        overrides.append("evaluation=null")
    return overrides


def recipe_for(profile: str, root: Path, extra: list[str]) -> Recipe:
    overrides = profile_overrides(profile, root) + extra
    recipe = load_recipe(f"nayara-{profile}", overrides)
    resume = variable("RESUME")
    if resume is None:
        return recipe

    from tokenmill.train.checkpoint.search import branch_point

    origin = branch_point(os.path.abspath(resume))
    run = RunFolder(origin.path.parents[1])
    state = origin.state()
    progress = run.progress()
    # An unfinished run continues in its own folder, within its own budget.
    if progress and progress["status"] != "finished":
        changed = overrides_from([(name, key) for name, key in VARIABLES if "budget" not in key])
        in_place = [setting("output", run.path), *without_code(run.recipe()), *changed, *extra]
        return load_recipe(run.path / RECIPE, in_place)

    # The same command must find the same continuation again, if it is interrupted.
    output = RunFolder(root / f"checkpoints-{profile}")
    occupant = output.recipe()
    if occupant and occupant.resume_from != str(origin.path):
        overrides.append(setting("output", f"{output.path}-after-step-{state.step}"))
    overrides.append(setting("resume_from", origin.path))
    progress = progress or RunFolder(origin.path).progress() or {}
    if progress.get("status") == "finished":
        # A token budget counts from the start of the first run.
        total_tokens = recipe.budget.tokens
        if total_tokens:
            total_tokens += state.tokens
        overrides.append(setting("schedule.restart_after_step", state.step))
        overrides.append(setting("budget.tokens", total_tokens))
    return load_recipe(f"nayara-{profile}", overrides)


def main(profile: str, extra: list[str]) -> None:
    root = Path(variable("WORK_ROOT") or DEFAULT_WORK_ROOT).absolute()
    recipe = recipe_for(profile, root, extra)
    if importlib.util.find_spec("compressed_tensors") is None:
        print(
            "The last step, quantizing, will fail without the quantize extra: pip install "
            "'tokenmill[quantize]'"
        )
    root.mkdir(parents=True, exist_ok=True)
    log_file = logging.FileHandler(root / f"train-{profile}.log", encoding="utf-8")
    for package in ("tokenmill.train", "tokenmill.data"):
        logging.getLogger(package).addHandler(log_file)
    if train(recipe, launcher.seconds_since_launch()) == "finished":
        final = Path(str(recipe.output), "final")
        (root / f"final-{profile}.txt").write_text(f"{final}\n", "utf-8")
        print(f"Ready: {final}")
        quantize_once(final)


def quantize_once(final: Path) -> None:
    """The name holds the step, so a run that was extended gets a new one."""
    from tokenmill.release.card import Training

    output = final.with_name(f"int8-step-{Training.of(final, '').step}")
    if output.exists():
        return
    cost = api.quantize(final, 8, output)
    print(f"In 8 bits, {cost['bytes'] / 1e6:,.1f} MB: {output}")
    if cost["perplexity_before"]:
        print(
            f"Perplexity on {cost['measured_on']}: {cost['perplexity_before']:,.3f} -> "
            f"{cost['perplexity_after']:,.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tokenmill.scripts.nayara",
        description=__doc__,
        usage=f"%(prog)s [{'|'.join(PROFILES)}] [KEY=VALUE]...",
    )
    parser.add_argument("words", nargs="*", help="the profile (today by default), then overrides")
    words = parser.parse_args().words
    chosen = "today"
    if words and "=" not in words[0]:
        chosen = words.pop(0)
    if chosen not in PROFILES:
        parser.error(f"there is no profile {chosen}")
    with exit_on_errors():
        main(chosen, words)
