"""The configuration of a stock or plug-in model: from a recipe, or on top of a saved one."""

import dataclasses
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from tokenmill import InputError
from tokenmill.common import schema
from tokenmill.common.logs import only_errors_from
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling.architecture import Architecture
from tokenmill.modeling.stock import TOKEN_IDS
from tokenmill.release.load import (
    causal_class,
    field_of,
    is_multimodal,
    length_limit,
    stored_config,
)
from tokenmill.train.config.recipe import Count, Recipe
from tokenmill.train.config.spellings import MODEL_TYPE, OLDER_ROPE_FIELDS, with_one_rope
from tokenmill.train.models.field_changes import Fields, changed_rope, is_adjustable, stated_length
from tokenmill.train.models.stock_building import refusing_failures
from tokenmill.train.models.vocabulary import require_known_size, require_room

# A published config.json has these, and so may a recipe that was pasted from one.
ABOUT_A_FILE = ("transformers_version", "torch_dtype")


def new_config(recipe: Recipe, tokenizer: Tokenizer | None) -> PreTrainedConfig:
    given = _without_null_size(recipe.model)
    kind = _config_class(given.pop(MODEL_TYPE))
    defaults = _build(kind, {})
    if is_multimodal(defaults):
        raise InputError(
            f"{kind.model_type} is multimodal. "
            f"Its language model is model.model_type={defaults.text_config.model_type}."
        )
    causal_class(defaults)
    given = _by_own_names(given, defaults)

    require_known_size(given, tokenizer)
    vocab_size: Any = given.get("vocab_size", tokenizer.size if tokenizer else None)
    require_room(vocab_size, tokenizer)
    fields = _resized(defaults.to_dict(), vocab_size)
    fields |= _token_ids(defaults, vocab_size, tokenizer, recipe.data.separator)
    if hasattr(defaults, "is_decoder"):  # such as BERT, which would otherwise look ahead
        fields["is_decoder"] = True
    return _checked(_build(kind, fields | given), recipe)


def config_on_top_of(
    base: str | Path, changes: Fields, recipe: Recipe, vocab_size: int | None
) -> PreTrainedConfig:
    """The configuration of `base` after `changes`, with a vocabulary of at least `vocab_size`."""
    original = stored_config(base)
    causal_class(original)
    changes = _without_null_size(changes)
    named = changes.pop(MODEL_TYPE, original.model_type)
    if named != original.model_type:
        raise InputError(
            f"model.model_type is {named}, but {base} is a {original.model_type}. Leave it out."
        )
    changes = _by_own_names(with_one_rope(changes), original)
    fields = original.to_dict()
    asked_size = changes.pop("vocab_size", original.vocab_size)
    _refuse_new_meanings(changes, original, base)

    fields |= _resized(fields, max(original.vocab_size, asked_size, vocab_size or 0))
    rope = fields.get("rope_parameters") or {}
    # Where nothing is scaled by it, the length only says what the model was trained on.
    if rope.get("rope_type") == "default" and fields.get("max_position_embeddings"):
        length = max(fields["max_position_embeddings"], recipe.longest_seq_len)
        changes.setdefault("max_position_embeddings", length)
    if "rope_parameters" in changes:
        changes["rope_parameters"] = _changed_ropes(original, changes["rope_parameters"], base)
    return _checked(_build(type(original), fields | changes), recipe)


def with_context(
    config: PreTrainedConfig, changes: Fields, trained: int, seq_len: int
) -> PreTrainedConfig:
    """As `ModelAdapter.with_context`."""
    fields = config.to_dict()
    changes = _by_own_names(changes, config)
    if "rope_parameters" in changes:
        before = _build(type(config), fields | {"max_position_embeddings": trained})
        rope = _changed_ropes(before, changes["rope_parameters"], f"A {config.model_type}")
        changes["rope_parameters"] = rope
    fields |= changes
    if fields.get("rope_parameters") and fields.get("max_position_embeddings"):
        fields["max_position_embeddings"] = stated_length(
            fields["rope_parameters"], fields["max_position_embeddings"], trained, seq_len
        )
    return _build(type(config), fields)


def with_vocab_size(config: PreTrainedConfig, vocab_size: int) -> PreTrainedConfig:
    fields = config.to_dict()
    return _build(type(config), fields | _resized(fields, vocab_size))


def _without_null_size(given: Fields) -> Fields:
    fields = dict(given)
    size = fields.pop("vocab_size", None)
    if size is not None:
        fields["vocab_size"] = schema.convert(Count, size, "model.vocab_size")
    return fields


def _config_class(model_type: str) -> Any:
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    nearest = schema.nearest(model_type, CONFIG_MAPPING.keys())
    hint = f"Did you mean {nearest}? " if nearest else ""
    raise InputError(
        f"Transformers has no model_type {model_type}. {hint}"
        "If a plug-in registers it, name that in `plugins`."
    )


def _build(kind: Any, fields: Fields) -> PreTrainedConfig:
    try:
        with only_errors_from("transformers"):
            return kind.from_dict(fields)
    except Exception as error:  # each class checks its fields in its own way
        cause = " ".join(str(error).split())
        raise InputError(f"In the recipe's model, of type {kind.model_type}: {cause}") from error


def _by_own_names(given: Fields, config: PreTrainedConfig) -> Fields:
    """A configuration takes any key in silence, so a misspelt one is found here."""
    declared = {*config.to_dict(), *config.attribute_map, *TOKEN_IDS}
    declared |= {field.name for field in dataclasses.fields(config)}
    if "rope_parameters" in declared:
        declared |= OLDER_ROPE_FIELDS.keys()
    for name in given:
        if name not in declared and name not in ABOUT_A_FILE and not _is_read(name, config):
            raise schema.unknown_key(name, "model", sorted(declared))
    fields = {config.attribute_map.get(name, name): value for name, value in given.items()}
    # A recipe does not tell 1 from 1.0, and a configuration does.
    whole = [name for name, value in fields.items() if type(value) is int]
    floats = [name for name in whole if type(field_of(config, name)) is float]
    return fields | {name: float(fields[name]) for name in floats}


def _is_read(name: str, config: PreTrainedConfig) -> bool:
    """Some fields are declared nowhere, and just looked up by name, as `head_dim` often is."""
    classes = (type(config), MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    sources = (inspect.getsource(sys.modules[each.__module__]) for each in classes)
    lookup = (
        rf"""(config|self),\s*["']{re.escape(name)}["']|kwargs\.\w+\(["']{re.escape(name)}["']"""
    )
    return any(re.search(lookup, source) for source in sources)


def _resized(fields: Fields, vocab_size: int) -> Fields:
    """Some models have further tables of the vocabulary's size, each with a field of its own."""
    old = fields.get("vocab_size")
    alike = [name for name, value in fields.items() if "vocab_size" in name and value == old]
    if vocab_size != old and fields.get("unpadded_vocab_size"):
        alike.append("unpadded_vocab_size")
    return dict.fromkeys(["vocab_size", *alike], vocab_size)


def _token_ids(
    defaults: PreTrainedConfig, vocab_size: int, tokenizer: Tokenizer | None, separator: int | None
) -> Fields:
    """The special tokens' ids. The class's defaults fit only its publisher's tokenizer."""
    if tokenizer:
        ids = {name: tokenizer.id_of(name.removesuffix("_id")) for name in TOKEN_IDS}
    elif separator is not None:
        ids = {"bos_token_id": separator, "eos_token_id": separator, "pad_token_id": None}
    else:
        usual = {name: getattr(defaults, name, None) for name in TOKEN_IDS}
        return {name: None for name, id_ in usual.items() if type(id_) is int and id_ >= vocab_size}
    # The padding's embedding is never trained.
    if ids["pad_token_id"] in (ids["bos_token_id"], ids["eos_token_id"]):
        ids["pad_token_id"] = None
    return ids


def _refuse_new_meanings(changes: Fields, original: PreTrainedConfig, base: str | Path) -> None:
    """Refuse a change to a field that we know the weights depend on.

    Other fields are caught by `require_shapes_of`, if they change a shape.
    """
    for name in Architecture.__dataclass_fields__:
        own_name = original.attribute_map.get(name, name)
        if own_name not in changes or is_adjustable(name):
            continue
        was = field_of(original, own_name)
        if changes[own_name] != was:
            raise InputError(
                f"model.{own_name} is {changes[own_name]}, but the weights of {base} have {was}. "
                "Leave it out."
            )


def _changed_ropes(original: PreTrainedConfig, changes: Fields, base: str | Path) -> Fields:
    ropes = original.rope_parameters or {}

    def changed(rope: Fields, own_changes: Fields) -> Fields:
        length = original.max_position_embeddings
        before = {"rope_parameters": rope, "max_position_embeddings": length}
        return changed_rope(before, own_changes, base)

    if "rope_type" in ropes:
        return changed(ropes, changes)
    if not changes.keys() <= ropes.keys():
        raise InputError(
            f"{base} has RoPE settings for each type of layer. Give them as in "
            f"model.rope_parameters.{next(iter(ropes), 'TYPE')}.rope_theta=1e6."
        )
    return ropes | {kind: changed(ropes[kind], own) for kind, own in changes.items()}


def _checked(config: PreTrainedConfig, recipe: Recipe) -> PreTrainedConfig:
    if getattr(config, "quantization_config", None):
        raise InputError(
            "The model has a quantization_config, and rounded weights cannot be trained. "
            "Start from the model that it was made from."
        )
    with refusing_failures(config, "is no single language model"):
        limit = length_limit(config)
    if limit and recipe.longest_seq_len > limit:
        raise InputError(
            f"The model has positions for {limit:,} tokens, and data.seq_len is "
            f"{recipe.longest_seq_len:,}. Lower data.seq_len."
        )
    for name, value in config.to_dict().items():
        if name.endswith("layerdrop") and value:
            raise InputError(
                f"Under {name}={value}, ranks would run different layers. Set model.{name}=0."
            )
    return config
