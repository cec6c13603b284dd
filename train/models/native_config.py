"""The configuration that a recipe describes, by its own fields or on top of a model that exists."""

import logging
import math
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from tokenmill import InputError
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, stock
from tokenmill.modeling.architecture import EXPERT_FIELDS, Architecture
from tokenmill.release.compatibility import as_it_came
from tokenmill.release.load import stored_config
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.spellings import MODEL_TYPE, NATIVE, is_stock, native_fields
from tokenmill.train.models import upcycling
from tokenmill.train.models.field_changes import Fields, changed_rope, is_adjustable, stated_length
from tokenmill.train.models.vocabulary import Growth, require_known_size, require_room

log = logging.getLogger(__name__)

VOCAB_MULTIPLE = 64  # GPU matmuls are much slower on other sizes


def resolve(
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    base: str | Path | None,
    growth: Growth | None = None,
    earlier: Fields | None = None,
) -> tuple[TokenmillConfig, PreTrainedConfig | None]:
    """The configuration to train, and the stock one to save it as, if it came as one and still is.

    `base` is the model that supplies the fields which the recipe leaves out. If that is a
    checkpoint, `earlier` are the fields of its recipe that replace its own.
    """
    stays_ours = recipe.model.get(MODEL_TYPE) == NATIVE
    if is_stock(recipe.model):
        raise InputError(
            f"model.model_type is {recipe.model[MODEL_TYPE]}, but the run has trained through "
            "tokenmill's own model. Leave it out, or choose a new output."
        )
    given = native_fields(recipe.model)
    grown_size = tokenizer.size if tokenizer and growth else None
    if base:
        fields = _on_top_of(base, given, recipe.longest_seq_len, earlier or {}, grown_size)
    else:
        fields = {"max_position_embeddings": recipe.longest_seq_len} | given
    fields |= _retrieval_fields(recipe, fields)
    if grown_size:
        fields |= {"vocab_size": max(fields["vocab_size"], grown_size), "unpadded_vocab_size": None}

    source = stored_config(base) if base and not stays_ours else None
    if source and source.model_type != NATIVE:
        require_room(fields["vocab_size"], tokenizer, is_trained=True)
        config = _checked(fields, recipe.longest_seq_len)
        saved_as = stock_form(config, source)
        if saved_as:
            return config, saved_as
    fields |= _vocabulary_fields(recipe, fields, tokenizer)
    return _checked(fields, recipe.longest_seq_len), None


def stock_form(config: TokenmillConfig, source: PreTrainedConfig) -> PreTrainedConfig | None:
    """As the architecture of `source`, if that can express it."""
    match = as_it_came(config, source)
    if config.unpadded_vocab_size:
        match.in_the_way.append("unpadded_vocab_size")
    if not match.in_the_way:
        return match.config
    log.warning(
        f"A {source.model_type} cannot express {', '.join(match.in_the_way)}, so this run "
        "saves a tokenmill model, with its own code."
    )
    return None


def with_context(
    config: TokenmillConfig, changes: Fields, trained: int, seq_len: int
) -> TokenmillConfig:
    """As `ModelAdapter.with_context`."""
    fields = stock.fields_from(config)
    if "rope_parameters" in changes and config.position_embedding_type != "rope":
        raise InputError(
            "A stage changes RoPE, but model.position_embedding_type is "
            f"{config.position_embedding_type}. Leave that out."
        )
    before = fields | {"max_position_embeddings": trained}
    rope = changed_rope(before, changes.get("rope_parameters", {}), "the stage before")
    length = stated_length(rope, config.max_position_embeddings, trained, seq_len)
    fields |= changes | {"rope_parameters": rope, "max_position_embeddings": length}
    return _checked(fields, seq_len)


def _checked(fields: Fields, seq_len: int) -> TokenmillConfig:
    try:
        config = TokenmillConfig(**fields)
        config.validate_rope()
        empty_model(config)
    except (ValueError, KeyError) as error:
        cause = error.args[0]
        if cause == fields.get("hidden_act"):
            cause = f"hidden_act {error} is not one of Transformers' activations. Try silu or gelu."
        raise InputError(f"In the recipe's model: {cause}") from error
    has_learned_positions = config.position_embedding_type == "learned"
    if has_learned_positions and seq_len > config.max_position_embeddings:
        raise InputError(
            f"The model has learned positions for {config.max_position_embeddings} tokens, "
            f"and data.seq_len is {seq_len}. Lower data.seq_len."
        )
    return config


def architecture_of(config: TokenmillConfig) -> Fields:
    return {name: getattr(config, name) for name in Architecture.__dataclass_fields__}


def empty_model(config: TokenmillConfig) -> TokenmillForCausalLM:
    """Shapes without storage."""
    with torch.device("meta"):
        return TokenmillForCausalLM(config)


def _vocabulary_fields(recipe: Recipe, fields: Fields, tokenizer: Tokenizer | None) -> Fields:
    require_known_size(fields, tokenizer)
    if tokenizer is None:
        if recipe.data.separator is None or fields.get("eos_token_id") is not None:
            return {}
        return {"bos_token_id": recipe.data.separator, "eos_token_id": recipe.data.separator}

    size = fields.get("vocab_size", math.ceil(tokenizer.size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE)
    require_room(size, tokenizer)
    roles = ("bos_token", "eos_token", "pad_token")
    found = {f"{role}_id": tokenizer.id_of(role) for role in roles}
    if size > tokenizer.size and not fields.get("unpadded_vocab_size"):
        found["unpadded_vocab_size"] = tokenizer.size
    return found | {"vocab_size": size}


def _retrieval_fields(recipe: Recipe, fields: Fields) -> Fields:
    retrieval = recipe.retrieval
    if retrieval is None:
        if fields.get("retrieval_layers"):
            raise InputError(
                "The model has retrieval layers, but the recipe has no `retrieval`. "
                "Set retrieval.store."
            )
        return {}
    count = fields.get("num_hidden_layers", Architecture.num_hidden_layers)
    layers = retrieval.layers or fields.get("retrieval_layers") or _usual_retrieval_layers(count)
    asked = {
        "layers": sorted(set(layers)),
        "chunk_length": retrieval.chunk_length,
        "encoder_layers": retrieval.encoder_layers,
    }
    for key, value in asked.items():
        own = fields.get(f"retrieval_{key}")
        if own not in (None, value):
            raise InputError(
                f"retrieval.{key} is {value}, but the model has {own}. Set it to that."
            )
    return {f"retrieval_{key}": value for key, value in asked.items()}


def _usual_retrieval_layers(count: int) -> range:
    """Megatron's, or in a model too shallow for any of those, the upper half."""
    first = 5 if count <= 15 else 8
    return range(first, count, 3) or range(count // 2, count)


def _on_top_of(
    base: str | Path, given: Fields, seq_len: int, earlier: Fields, grown_size: int | None
) -> Fields:
    config = stored_config(base)
    try:
        fields = stock.fields_from(config)
        original = architecture_of(TokenmillConfig(**fields))
    except ValueError as error:
        raise InputError(
            f"tokenmill's own model cannot start from {base}: {error}. Leave model.model_type out."
        ) from error

    original |= earlier
    given = {name: value for name, value in given.items() if value is not None}
    if grown_size and given.get("vocab_size", 0) >= max(grown_size, original["vocab_size"]):
        original["vocab_size"] = given["vocab_size"]
    return fields | _adjusted(original, given, seq_len, base)


def with_stored(recipe: Recipe, stored: Fields) -> Fields:
    """The recipe's fields, on top of those stored in a Megatron checkpoint."""
    given = {name: value for name, value in recipe.model.items() if value is not None}
    if "position_embedding_type" not in stored:
        return stored | given
    return _adjusted(stored, given, recipe.longest_seq_len, str(recipe.init_from))


def _adjusted(original: Fields, given: Fields, seq_len: int, base: str | Path) -> Fields:
    if given.get("num_experts") and not original.get("num_experts"):
        given = upcycling.expert_fields(original, given) | given
        original = {name: value for name, value in original.items() if name not in EXPERT_FIELDS}
    for name, value in given.items():
        if value != original.get(name, value) and not _is_adjustable(name, original):
            raise InputError(
                f"model.{name} is {value}, but the weights of {base} have {original[name]}. "
                "Leave it out."
            )
    fields = dict(original)
    if _is_adjustable("max_position_embeddings", original):
        fields["max_position_embeddings"] = max(original["max_position_embeddings"], seq_len)
    if "rope_parameters" not in original:
        return fields | given
    rope = changed_rope(original, given.get("rope_parameters", {}), base)
    return fields | given | {"rope_parameters": rope}


def _is_adjustable(name: str, original: Fields) -> bool:
    if name == "max_position_embeddings" and original["position_embedding_type"] == "learned":
        return False
    if name.startswith("retrieval_"):  # a retrofit
        return not original["retrieval_layers"]
    return is_adjustable(name)
