"""A sweep's recipes, and the folder of each. It needs no torch."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.display import settings_in_words, without_secrets
from tokenmill.common.files import digest_of
from tokenmill.common.run_layout import RECIPE, Status, checkpoints_of
from tokenmill.common.schema import parse_number
from tokenmill.common.yaml_files import apply_override, flatten
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.config.changes import values_of
from tokenmill.train.config.combinations import check_combinations
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.recipe_files import read_back, recipe_from, values_in

MOST_TRIALS = 1000
DIVERGED, WAITING = "diverged", "waiting"  # beside a run's own statuses
# Unless they are varied, a trial stays the same one when these change.
BESIDE_THE_POINT = ("output", "checkpoint.", "log.", "guard.timeout_minutes", "requires.")


@dataclass(frozen=True)
class Point:
    """One combination of the varied values, and its recipe."""

    overrides: dict[str, Any]
    recipe: Recipe
    written_model: Any  # the recipe's `model`, in which `size` has not yet become fields

    @property
    def name(self) -> str:
        return settings_in_words(without_secrets(self.overrides))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.recipe.output)))


@dataclass(frozen=True)
class Grid:
    folder: Path
    points: list[Point]

    @classmethod
    def of(
        cls,
        recipe: str | Path,
        vary: Mapping[str, Sequence[str]],
        fixed: Sequence[str],
        folder: Path,
    ) -> "Grid":
        """`vary` has each key's values as they would follow the = of an override."""
        _check_keys(vary, fixed)
        points = []
        for values in product(*vary.values()):
            texts = dict(zip(vary, values, strict=True))
            overrides = {key: _value_of(text) for key, text in texts.items()}
            try:
                written = values_in(recipe, [*fixed, *map("=".join, texts.items())])
                typed = recipe_from(written)
                check_combinations(typed)
            except InputError as error:
                raise InputError(f"In the trial {settings_in_words(overrides)}: {error}") from error
            points.append(Point(overrides, typed, written.get("model")))
        folder = folder.absolute()
        placed = [_in_own_folder(point, folder) for point in _with_one_validation(points)]
        _refuse_twins(placed)
        return cls(folder, placed)


@dataclass(frozen=True)
class Trial:
    """A point that has been checked against its data."""

    point: Point
    parameters: int
    tokens: int | None  # None under a deadline
    # Under `wsd`, trials that differ only in budget are the same run until a cooldown begins.
    # Each keeps the checkpoint of its last such step, for the longer ones.
    shared_steps: int = 0
    shorter: tuple["Trial", ...] = ()

    @property
    def status(self) -> str:
        folder = self.point.folder
        progress = folder.progress() or {"status": WAITING}
        if progress.get("diverged"):
            return DIVERGED
        is_cut_off = progress["status"] == Status.FINISHED and not folder.is_finished
        return Status.PAUSED if is_cut_off else progress["status"]

    @property
    def is_done(self) -> bool:
        return self.status in (Status.FINISHED, DIVERGED)

    def recipe(self, counts_on_shorter: bool = False) -> Recipe:
        """It branches off the latest checkpoint that a shorter trial has, or will have."""
        recipe = self.point.recipe
        if self.shared_steps:
            kept = sorted({*recipe.checkpoint.keep_at_steps, self.shared_steps})
            recipe = replace(recipe, checkpoint=replace(recipe.checkpoint, keep_at_steps=kept))
        own = self.point.folder.path
        if checkpoints_of(own):
            return replace(recipe, resume_from=read_back(own / RECIPE).resume_from)
        for other in reversed(self.shorter):
            checkpoint = other.point.folder.checkpoint_at(other.shared_steps)
            if checkpoint.exists() or (counts_on_shorter and not other.is_done):
                return replace(recipe, resume_from=str(checkpoint))
        return recipe


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values = [""]
    depth = 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def digest_without(recipe: Recipe, left_out: Collection[str], but: Collection[str] = ()) -> str:
    """A digest of the keys that do not start with one of `left_out`, and of those in `but`.

    It names a trial's folder, so it is a stored format: a new recipe key must default to None or
    be left out here, or earlier sweeps would train all their trials again.
    """
    keys = flatten(without_secrets(values_of(recipe)))
    kept = {
        key: value
        for key, value in keys.items()
        if value is not None and (key in but or not key.startswith(tuple(left_out)))
    }
    return digest_of(kept)


def _check_keys(vary: Mapping[str, Sequence[str]], fixed: Sequence[str]) -> None:
    if not vary:
        raise InputError("There is nothing to sweep. Add, say, --vary optimizer.lr=1e-3,2e-3,4e-3.")
    fixed_keys = [override.partition("=")[0] for override in fixed]
    if "output" in (*vary, *fixed_keys):
        raise InputError("Each trial gets a folder within --output. Leave `output` out.")
    for key, values in vary.items():
        if key in fixed_keys:
            raise InputError(f"{key} is both varied and set. Leave one out.")
        if not (values and all(values)):
            raise InputError(f"--vary {key} has an empty value. Write it as {key}=A,B.")
    count = math.prod(map(len, vary.values()))
    if count > MOST_TRIALS:
        raise InputError(f"The grid has {count:,} trials. Sweep at most {MOST_TRIALS:,} at a time.")


def _value_of(text: str) -> Any:
    number = parse_number(text)
    if number is not None:
        return number
    holder: dict[str, Any] = {}
    apply_override(holder, f"value={text}")
    return holder["value"]


def _with_one_validation(points: list[Point]) -> list[Point]:
    """Which tokens are scored would otherwise follow from each trial's batch and length."""
    span = None
    if len({point.recipe.longest_seq_len for point in points}) > 1:
        span = math.lcm(*(point.recipe.longest_seq_len for point in points))
    first_stages = [point.recipe.all_stages[0] for point in points]
    step_tokens = max(stage.batch.global_ * stage.data.seq_len for stage in first_stages)

    def validating_alike(recipe: Recipe) -> Recipe:
        given = recipe.validation
        tokens = given.tokens or (given.batches and given.batches * step_tokens)
        alike = replace(given, tokens=tokens, batches=None, span=given.span or span)
        return replace(recipe, validation=alike)

    return [replace(point, recipe=validating_alike(point.recipe)) for point in points]


def _in_own_folder(point: Point, sweep: Path) -> Point:
    """It is found by its recipe, so a grid with more keys or other spellings finds it too."""
    digest = digest_without(point.recipe, BESIDE_THE_POINT, but=point.overrides)[:8]
    words = re.sub(r"[^\w=.+-]+", "_", point.name).lstrip(".")[:80]
    folder = next(sweep.glob(f"*-{digest}"), sweep / f"{words}-{digest}")
    checkpoint = point.recipe.checkpoint
    if checkpoint.mirror:
        base, mark, query = checkpoint.mirror.partition("?")
        checkpoint = replace(checkpoint, mirror=f"{base.rstrip('/')}/{folder.name}{mark}{query}")
    return replace(point, recipe=replace(point.recipe, output=str(folder), checkpoint=checkpoint))


def _refuse_twins(points: list[Point]) -> None:
    seen: dict[str, Point] = {}
    for point in points:
        twin = seen.setdefault(point.folder.path.name[-8:], point)
        if twin is not point:
            raise InputError(f"{twin.name} and {point.name} are the same recipe. Leave one out.")
