"""Reading a recipe with what it extends and its overrides, and writing it back resolved."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tokenmill import InputError
from tokenmill.common import schema
from tokenmill.common.display import without_secrets
from tokenmill.common.files import atomic_write
from tokenmill.common.plugins import load_plugins
from tokenmill.common.policies import Inherited
from tokenmill.common.run_layout import PROGRESS, RECIPE, STATE, run_of
from tokenmill.common.yaml_files import apply_override, merge, read_with_parents
from tokenmill.train.config.changes import values_of
from tokenmill.train.config.recipe import Count, Recipe
from tokenmill.train.config.rules import check_names, check_rules
from tokenmill.train.config.sizing import sized
from tokenmill.train.config.spellings import PACKAGE, is_stock


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((PACKAGE / "recipes").glob("*.yaml"))}


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a YAML file or a shipped recipe.

    Each override is KEY=VALUE, with dots in the key.
    """
    return recipe_from(values_in(name, overrides))


def values_in(name: str | Path, overrides: Sequence[str]) -> dict[str, Any]:
    """A recipe's values with its parents and overrides merged, and not yet checked."""
    values = _read(name)
    for override in overrides:
        apply_override(values, override)
    return values


def recipe_from(values: dict[str, Any]) -> Recipe:
    """A checked recipe, with absolute paths, from what its YAML would hold.

    Its plug-ins are imported.
    """
    recipe = _typed(values)
    load_plugins(recipe.plugins or ())
    check_names(recipe)
    return recipe


def read_back(path: Path) -> Recipe:
    """A recipe that is only compared or looked at. The plug-ins that it names are not imported."""
    return _typed(_read(path))


def read_as_saved(path: Path) -> Recipe:
    """As `read_back`, but the paths stay as they were saved, even if the run has moved."""
    return _typed(read_with_parents(str(path), "recipe", {}))


def save_recipe(recipe: Recipe, path: Path) -> None:
    values = without_secrets(values_of(recipe))
    with atomic_write(path) as file:
        yaml.safe_dump(values, file, encoding="utf-8", sort_keys=False, allow_unicode=True)


def _typed(values: dict[str, Any]) -> Recipe:
    values = copy.deepcopy(values)
    if isinstance(values.get("stages"), list):
        values["stages"] = [_on_top_of(values, stage) for stage in values["stages"]]
    recipe = schema.convert(Recipe, values)
    recipe = _with_derived_shape(recipe)
    check_rules(recipe)
    return recipe


def _with_derived_shape(recipe: Recipe) -> Recipe:
    """`model.size` gives way to its fields, so a stored recipe does not depend on the rule."""
    fields = dict(recipe.model)
    size = fields.pop("size", None)
    if size is None:
        return replace(recipe, model=fields)
    if is_stock(fields) or recipe.init_from:
        raise InputError(
            "model.size shapes a new model of tokenmill's own. "
            "Leave it out with init_from or another model_type."
        )
    given = {name: value for name, value in fields.items() if value is not None}
    return replace(recipe, model=sized(schema.convert(Count, size, "model.size"), given))


def _on_top_of(values: dict[str, Any], stage: Any) -> Any:
    """A stage's overrides, over the recipe's own sections."""
    shared = {section: values.get(section) or {} for section in ("data", "batch")}
    shared |= {
        section: values[section]
        for section in schema.keys_with(Recipe, Inherited)
        if values.get(section)
    }
    merged = merge(shared, stage)
    # Weights go with their sources, and are given whole.
    own_data = stage.get("data") if isinstance(stage, dict) else None
    if isinstance(own_data, dict) and own_data.keys() & {"train", "weights"}:
        merged["data"] = merged["data"] | {"weights": own_data.get("weights")}
    return merged


def _read(name: str | Path) -> dict[str, Any]:
    return read_with_parents(str(name), "recipe", shipped_recipes(), adjust=_where_it_lies)


def _where_it_lies(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A run's own recipe means the folder that holds it, also after that was copied or moved."""
    folder = Path(os.path.abspath(path)).parent
    run = run_of(folder.parent) if folder.name == STATE else folder
    if path.name != RECIPE or run is None or not (run / PROGRESS).is_file():
        return values
    if not isinstance(values.get("output"), str):
        return values
    return _moved(values, values["output"], run) | {"output": str(run)}


def _moved(value: Any, old_run: str, run: Path) -> Any:
    """The value with its paths into the old run's folder pointing into the new one."""
    if isinstance(value, dict):
        return {key: _moved(item, old_run, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, old_run, run) for item in value]
    if isinstance(value, str) and value.startswith(f"{old_run}/"):
        here = f"{run}{value.removeprefix(old_run)}"
        if os.path.exists(here):
            return here
    return value
