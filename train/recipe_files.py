"""Reading a recipe with what it extends and its overrides, and writing it back resolved."""

import copy
import functools
import os
import runpy
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import yaml

import tokenmill
from tokenmill import InputError
from tokenmill.data.display import without_secrets
from tokenmill.data.files import atomic_write, flatten
from tokenmill.eval.request import PATH_KEYS
from tokenmill.release.locate import PROGRESS, RECIPE, run_of
from tokenmill.train import schema
from tokenmill.train.recipe import Data, Recipe
from tokenmill.train.recipe_rules import FOR_A_WHOLE_RUN
from tokenmill.train.yaml_files import apply_override, merge, read_with_parents

PACKAGE = Path(tokenmill.__file__).parent
INHERITED = ("optimizer", "schedule", "freeze")  # a stored stage holds of these only what it overrides


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((PACKAGE / "recipes").glob("*.yaml"))}


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a YAML file or a shipped recipe. Each override is KEY=VALUE, with dots in the key."""
    values = read_with_parents(str(name), "recipe", shipped_recipes(), adjust=_where_it_lies)
    for override in overrides:
        apply_override(values, override)
    return recipe_from(values)


def stored_recipe(path: Path) -> Recipe:
    """A checkpoint's, with the paths that it had when it was saved."""
    return recipe_from(read_with_parents(str(path), "recipe", {}))


def _where_it_lies(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A run's own recipe means the folder that holds it, also after that was copied or moved."""
    folder = Path(os.path.abspath(path)).parent
    run = run_of(folder.parent) if folder.name == "state" else folder
    if (
        path.name != RECIPE
        or run is None
        or not (run / PROGRESS).is_file()
        or not isinstance(values.get("output"), str)
    ):
        return values
    was = values["output"]

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        if isinstance(value, str) and value.startswith(f"{was}/"):  # such as data that the run's folder holds
            here = f"{run}{value.removeprefix(was)}"
            return here if os.path.exists(here) else value
        return value

    return moved(values) | {"output": str(run)}


def recipe_from(values: dict[str, Any]) -> Recipe:
    """A checked recipe, with absolute paths, from what its YAML would hold."""
    values = copy.deepcopy(values)
    if isinstance(stages := values.get("stages"), list):
        shared = {key: values.get(key) or {} for key in ("data", "batch")}
        shared |= {key: values[key] for key in INHERITED if values.get(key)}
        values["stages"] = [merge(copy.deepcopy(shared), s) if isinstance(s, dict) else s for s in stages]
    for section in [values, *(values["stages"] if isinstance(stages, list) else [])]:
        if isinstance(section, dict) and isinstance(section.get("data"), dict):
            _expand_data(section["data"])
        if isinstance(section, dict) and isinstance(section.get("freeze"), str):
            section["freeze"] = section["freeze"].replace(",", " ").split()
    _expand_paths(values)
    values["model"] = _model_fields(values.get("model") or {})
    recipe = schema.convert(Recipe, values)
    own_architecture(recipe)
    return recipe


def own_architecture(recipe: Recipe) -> Any:
    """The model's completed fields, without torch. None where they come from other weights."""
    if recipe.init_from or recipe.resume_from:
        return None
    try:
        (fields := _architecture()(**recipe.model)).complete()
    except ValueError as error:
        raise InputError(f"In the recipe's model: {error}") from None
    return fields


def save_recipe(recipe: Recipe, path: Path, with_secrets: bool = False) -> None:
    """A file with a URL's password in it is its owner's alone."""
    public = without_secrets(values := values_of(recipe))
    with atomic_write(path) as file:
        if with_secrets and public != values:
            os.fchmod(file.fileno(), 0o600)
        yaml.safe_dump(values if with_secrets else public, file, encoding="utf-8", sort_keys=False, allow_unicode=True)


def values_of(recipe: Recipe) -> dict[str, Any]:
    """So `train RUN/recipe.yaml optimizer.lr=1e-4` reaches every stage that has no rate of its own."""
    values = schema.to_plain(recipe)
    for stage in values["stages"] or ():
        stage["data"] = {key: value for key, value in stage["data"].items() if f"data.{key}" not in FOR_A_WHOLE_RUN}
        for key in INHERITED:
            if (own := stage.pop(key)) != values[key]:
                stage[key] = {k: v for k, v in own.items() if v != values[key][k]} if isinstance(own, dict) else own
    return values


def changes(before: Recipe, after: Recipe) -> dict[str, tuple[Any, Any]]:
    """Old and new value by dotted key. A model field or a remembered key that `after` leaves out is no change."""
    # A recipe that an earlier release stored lacks the newer model fields, which then had their defaults.
    before = replace(before, model=vars(_architecture()()) | before.model)
    old, new = (flatten(without_secrets(values_of(each))) for each in (before, with_remembered(after, before)))
    keys = [key for key in old | new if key in new or not key.startswith("model.")]
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def with_remembered(recipe: Recipe, earlier: Recipe | None) -> Recipe:
    """A run keeps its skipped batches. It keeps its framing and its size of validation unless the recipe sets them."""
    if earlier is None:
        return recipe

    def remembering(data: Data, before: Data) -> Data:
        framing = before.separator_first if data.separator_first is None else data.separator_first
        return replace(data, separator_first=framing, skip_batches=earlier.data.skip_batches | recipe.data.skip_batches)

    data_before = chain((stage.data for stage in earlier.all_stages), repeat(earlier.data))
    stages = [replace(stage, data=remembering(stage.data, next(data_before))) for stage in recipe.stages or ()]
    validation = recipe.validation
    if validation.batches is None and validation.tokens is None:
        validation = replace(validation, batches=earlier.validation.batches, tokens=earlier.validation.tokens)
    elif validation.batches is None:
        validation = replace(validation, batches=earlier.validation.batches)
    return replace(recipe, data=remembering(recipe.data, earlier.data), stages=stages or None, validation=validation)


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    if isinstance(path, bool | float):
        path = str(path).lower()
    if type(path) not in (str, int) or path == "" or "://" in str(path):
        return path
    return os.path.abspath(os.path.expanduser(str(path)))


def _absolute_if_local(name: Any) -> Any:
    """Or else it is a Hub id."""
    is_local = isinstance(name, str | int | float) and os.path.exists(os.path.expanduser(str(name)))
    return _absolute(name) if is_local else name


def _expand_paths(values: dict[str, Any]) -> None:
    places = {"output": values, "resume_from": values, "mirror": values.get("checkpoint")}
    if isinstance(retrieval := values.get("retrieval"), dict):
        places["store"] = retrieval
        retrieval |= {"embedder": _absolute_if_local(retrieval["embedder"])} if "embedder" in retrieval else {}
    for key, section in places.items():
        if isinstance(section, dict) and key in section:
            section[key] = _absolute(section[key])
    if isinstance(evaluation := values.get("evaluation"), dict):
        evaluation |= {key: _absolute(evaluation[key]) for key in PATH_KEYS if key in evaluation}
        evaluation["reference"] = _absolute_if_local(evaluation.get("reference"))
        if isinstance(evaluation.get("metrics"), list):
            evaluation["metrics"] = [_absolute_if_local(metric) for metric in evaluation["metrics"]]
        if isinstance(evaluation.get("tasks"), str):
            evaluation["tasks"] = evaluation["tasks"].replace(",", " ").split()
    for key in ("tokenizer", "init_from"):
        if isinstance(value := values.get(key), dict):
            values[key] = {name: _absolute(path) for name, path in value.items()}
        elif value is not None:
            values[key] = _absolute_if_local(value)


def _expand_data(data: dict[str, Any]) -> None:
    for key in ("train", "valid"):
        if key in data:
            data[key] = _sources(data[key])
    if isinstance(data.get("split"), list):
        data["split"] = ",".join(map(str, data["split"]))


def _sources(given: Any) -> list[Any]:
    """One path, a list of paths or of mappings, or Megatron's "0.7 a 0.3 b", as a list of mappings."""
    items = [] if given is None else given if isinstance(given, list) else [given]
    if isinstance(given, str) and not os.path.exists(given) and len(words := given.split()) > 1:
        items = words if schema.parse_number(words[0]) is not None else items
    weights = [schema.parse_number(str(item)) for item in items[0::2]]
    all_are_paths = all(os.path.exists(str(item)) for item in items)  # as in [2023, 2024]
    if items and len(items) % 2 == 0 and None not in weights and not all_are_paths:
        items = [{"path": path, "weight": weight} for weight, path in zip(weights, items[1::2], strict=True)]
    items = [item if isinstance(item, dict) else {"path": item} for item in items]
    return [item | {"path": _absolute(item["path"])} if "path" in item else item for item in items]


@functools.cache
def _architecture() -> Any:
    """The model's fields. Importing them through `tokenmill.modeling` would load torch, which takes seconds."""
    return runpy.run_path(str(PACKAGE / "modeling" / "architecture.py"))["Architecture"]


def _model_fields(given: Any) -> dict[str, Any]:
    older_names = {"rope_theta": float, "partial_rotary_factor": float, "rope_scaling": dict[str, Any]}
    fields = schema.convert_fields(schema.fields_of(_architecture()) | older_names, given, "model")
    rope = (fields.pop("rope_parameters", None) or {}) | fields.pop("rope_scaling", {})
    rope |= {name: fields.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in fields}
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    return fields | ({"rope_parameters": rope} if rope else {})
