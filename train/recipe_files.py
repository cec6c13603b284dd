"""Reading a recipe with what it extends and its overrides, and writing it back resolved."""

import copy
import functools
import os
import runpy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

import tokenmill
from tokenmill import InputError
from tokenmill.data.files import flatten, write_text
from tokenmill.eval.request import PATH_KEYS
from tokenmill.train import schema
from tokenmill.train.recipe import Recipe
from tokenmill.train.recipe_rules import FOR_A_WHOLE_RUN
from tokenmill.train.yaml_files import apply_override, merge, read_with_parents

PACKAGE = Path(tokenmill.__file__).parent
INHERITED = ("optimizer", "schedule", "freeze")  # a stored stage holds of these only what it overrides


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((PACKAGE / "recipes").glob("*.yaml"))}


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a YAML file or a shipped recipe. Each override is KEY=VALUE, with dots in the key."""
    values = read_with_parents(str(name), "recipe", shipped_recipes())
    for override in overrides:
        apply_override(values, override)
    return recipe_from(values)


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


def save_recipe(recipe: Recipe, path: Path) -> None:
    write_text(path, yaml.safe_dump(values_of(recipe), sort_keys=False, allow_unicode=True))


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
    """Old and new value by dotted key. A model field that `after` leaves out is no change."""
    # A recipe that an earlier release stored lacks the newer model fields, which then had their defaults.
    before = replace(before, model=vars(_architecture()()) | before.model)
    old, new = flatten(values_of(before)), flatten(values_of(after))
    keys = [key for key in old | new if key in new or not key.startswith("model.")]
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def _absolute(path: Any) -> Any:
    if type(path) not in (str, int) or path == "" or "://" in str(path):
        return path
    return os.path.abspath(os.path.expanduser(str(path)))


def _absolute_if_local(name: Any) -> Any:
    """Or else it is a Hub id."""
    return _absolute(name) if isinstance(name, str) and os.path.exists(os.path.expanduser(name)) else name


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
    if items and len(items) % 2 == 0 and None not in weights:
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
