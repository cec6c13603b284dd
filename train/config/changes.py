"""A recipe as it is stored, and what differs between two."""

from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from tokenmill.common import schema
from tokenmill.common.display import without_secrets
from tokenmill.common.policies import Inherited, WholeRun
from tokenmill.common.yaml_files import flatten
from tokenmill.train.config.recipe import DataConfig, Recipe, ValidationConfig
from tokenmill.train.config.spellings import MODEL_TYPE, NATIVE, architecture_module, is_stock

Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by dotted key


def values_of(recipe: Recipe) -> dict[str, Any]:
    """What its YAML holds.

    A stage leaves out what it inherits, so that a later override of the recipe still reaches it.
    """
    values = schema.to_plain(recipe)
    for stage in values["stages"] or ():
        for key in schema.keys_with(DataConfig, WholeRun):
            del stage["data"][key]
        for section in schema.keys_with(Recipe, Inherited):
            own = stage.pop(section)
            if own != values[section]:
                stage[section] = _overrides(own, values[section])
    return values


def _overrides(own: Any, inherited: Any) -> Any:
    if not isinstance(own, dict):
        return own
    return {key: value for key, value in own.items() if value != inherited[key]}


def changes(before: Recipe, after: Recipe) -> Changes:
    """A model field or a remembered key that `after` leaves out is no change."""
    # A recipe that an earlier release stored lacks the newer model fields, which then had their
    # defaults.
    if not is_stock(before.model):
        defaults = vars(architecture_module()["Architecture"]())
        before = replace(before, model=defaults | {MODEL_TYPE: NATIVE} | before.model)
    old = flatten(without_secrets(values_of(before)))
    new = flatten(without_secrets(values_of(with_remembered(after, before))))
    keys = [key for key in old | new if key in new or not key.startswith("model.")]
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def with_remembered(recipe: Recipe, earlier: Recipe | None) -> Recipe:
    """The recipe with the keys that a run keeps from its `earlier` launches.

    It keeps `data.skip_batches` and `checkpoint.keep_at_steps`. Unless the recipe sets them, it
    also keeps `data.separator_first` and the size of the validation.
    """
    if earlier is None:
        return recipe
    skip_batches = earlier.data.skip_batches | recipe.data.skip_batches
    kept_steps = sorted({*earlier.checkpoint.keep_at_steps, *recipe.checkpoint.keep_at_steps})

    def remembering(data: DataConfig, before: DataConfig) -> DataConfig:
        if data.separator_first is None:
            data = replace(data, separator_first=before.separator_first)
        return replace(data, skip_batches=skip_batches)

    # A stage that is new takes after the recipe's own section.
    data_before = chain((stage.data for stage in earlier.all_stages), repeat(earlier.data))
    stages = [
        replace(stage, data=remembering(stage.data, next(data_before)))
        for stage in recipe.stages or ()
    ]
    return replace(
        recipe,
        data=remembering(recipe.data, earlier.data),
        stages=stages or None,
        checkpoint=replace(recipe.checkpoint, keep_at_steps=kept_steps),
        validation=_remembered_validation(recipe.validation, earlier.validation),
    )


def _remembered_validation(asked: ValidationConfig, earlier: ValidationConfig) -> ValidationConfig:
    asked = replace(asked, span=asked.span or earlier.span)
    if asked.batches is not None:
        return asked
    return replace(asked, batches=earlier.batches, tokens=asked.tokens or earlier.tokens)
