"""The model that a recipe describes, by its own fields or on top of a model that exists."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill import InputError
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, stock
from tokenmill.modeling.architecture import Architecture
from tokenmill.release.load import stored_config, weights_of
from tokenmill.release.locate import model_folder
from tokenmill.train.freezing import trained_names, with_only
from tokenmill.train.recipe import Recipe

VOCAB_MULTIPLE = 64  # GPU kernels are much slower on sizes that are not
# What may differ from the model that a run starts from. The other fields decide what its weights mean.
ADJUSTABLE = (
    *("rope_parameters", "max_position_embeddings", "attention_dropout", "hidden_dropout", "embedding_dropout"),
    *("initializer_range", "depth_scaled_init", "unpadded_vocab_size", "embedding_initializer_range", "zero_init"),
    *("sliding_window", "window_pattern"),
)


def resolve_config(recipe: Recipe, tokenizer: Tokenizer | None, base: str | Path | None) -> TokenmillConfig:
    """`base` is the model that supplies the fields which the recipe leaves out."""
    fields = _on_top_of(base, recipe) if base else {"max_position_embeddings": recipe.longest_seq_len} | recipe.model
    fields |= _retrieval_fields(recipe, fields)
    if tokenizer:
        fields.setdefault("vocab_size", -(-tokenizer.size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE)
        if fields["vocab_size"] < tokenizer.size:
            raise InputError(
                f"model.vocab_size is {fields['vocab_size']:,}, but the tokenizer has {tokenizer.size:,} entries. "
                "Leave model.vocab_size out, or use the tokenizer that belongs to the model."
            )
        if fields["vocab_size"] > tokenizer.size and not fields.get("unpadded_vocab_size"):
            fields["unpadded_vocab_size"] = tokenizer.size
        fields |= {f"{role}_id": tokenizer.id_of(role) for role in ("bos_token", "eos_token", "pad_token")}
    elif "vocab_size" not in fields:
        raise InputError("The size of the vocabulary is unknown. Name the data's `tokenizer`, or set model.vocab_size.")
    elif recipe.data.separator is not None and fields.get("eos_token_id") is None:
        fields |= {"bos_token_id": recipe.data.separator, "eos_token_id": recipe.data.separator}
    try:
        config = TokenmillConfig(**fields)
        config.validate_rope()
        empty_model(config)
    except (ValueError, KeyError) as error:
        cause = f"hidden_act {error} is not one of Transformers' activations. Try silu or gelu."
        is_activation = error.args[0] == fields.get("hidden_act")
        raise InputError(f"In the recipe's model: {cause if is_activation else error.args[0]}") from None
    if config.position_embedding_type == "learned" and recipe.longest_seq_len > config.max_position_embeddings:
        raise InputError(
            f"The model has learned positions for {config.max_position_embeddings} tokens, and data.seq_len is "
            f"{recipe.longest_seq_len}. Lower data.seq_len."
        )
    return config


def _retrieval_fields(recipe: Recipe, fields: dict[str, Any]) -> dict[str, Any]:
    if (retrieval := recipe.retrieval) is None:
        if fields.get("retrieval_layers"):
            raise InputError("The model has retrieval layers, but the recipe has no `retrieval`. Set retrieval.store.")
        return {}
    count = fields.get("num_hidden_layers", Architecture.num_hidden_layers)
    usual = list(range(5 if count <= 15 else 8, count, 3) or range(count // 2, count))  # Megatron's, if there are any
    layers = sorted(set(retrieval.layers or fields.get("retrieval_layers") or usual))
    asked = {"layers": layers, "chunk_length": retrieval.chunk_length, "encoder_layers": retrieval.encoder_layers}
    for key, value in asked.items():
        if (own := fields.get(f"retrieval_{key}")) not in (None, value):
            raise InputError(f"retrieval.{key} is {value}, but the model has {own}. Set it to that.")
    return {f"retrieval_{key}": value for key, value in asked.items()}


def _on_top_of(base: str | Path, recipe: Recipe) -> dict[str, Any]:
    config = stored_config(base)
    try:
        fields = stock.fields_from(config)
        original = architecture_of(TokenmillConfig(**fields))
    except ValueError as error:
        raise InputError(f"A run cannot start from {base}: {error}. Choose another model.") from None
    learned_positions = original["position_embedding_type"] == "learned"
    for name, value in recipe.model.items():
        adjustable = name in ADJUSTABLE and not (learned_positions and name == "max_position_embeddings")
        adjustable |= name.startswith("retrieval_") and not original["retrieval_layers"]  # a retrofit
        if not adjustable and value not in (None, original[name]):
            raise InputError(f"model.{name} is {value}, but the weights of {base} have {original[name]}. Leave it out.")
    fields |= original | {name: value for name, value in recipe.model.items() if value is not None}
    if not learned_positions and "max_position_embeddings" not in recipe.model:
        fields["max_position_embeddings"] = max(original["max_position_embeddings"], recipe.longest_seq_len)

    rope, changes = dict(original["rope_parameters"]), recipe.model.get("rope_parameters", {})
    if changes.get(part := "partial_rotary_factor", share := rope.get(part, 1.0)) != share:
        raise InputError(f"The weights of {base} were trained with a {part} of {share}. Leave it out.")
    if changes.get("rope_type", rope["rope_type"]) != rope["rope_type"]:
        rope = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        if changes["rope_type"] in ("yarn", "llama3", "longrope"):  # these scale from the length that was trained
            rope["original_max_position_embeddings"] = original["max_position_embeddings"]
    return fields | {"rope_parameters": rope | changes}


def architecture_of(config: TokenmillConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in Architecture.__dataclass_fields__}


def empty_model(config: TokenmillConfig) -> TokenmillForCausalLM:
    """Shapes without storage."""
    with torch.device("meta"):
        return TokenmillForCausalLM(config)


def flops_by_stage(recipe: Recipe, config: TokenmillConfig) -> list[int]:
    """Per token."""
    model, neighbors = empty_model(config), recipe.retrieval.neighbors if recipe.retrieval else 0
    return [
        with_only(trained_names(model, stage.freeze), model).flops_per_token(stage.data.seq_len, neighbors)
        for stage in recipe.all_stages
    ]


def starting_weights(recipe: Recipe, model: TokenmillForCausalLM) -> Callable[[str], Tensor]:
    """Each parameter's first value by name: drawn from the seed, or read from `init_from`. `model` may be empty."""

    def draw(name: str) -> Tensor:
        return model.initial_value(name, model.get_parameter(name).shape, recipe.seed)

    if recipe.init_from is None:
        return draw
    folder = model_folder(recipe.init_from)
    config, stored = stored_config(folder), weights_of(folder, model)

    def read(name: str) -> Tensor:
        if ".retrieval." in name and not getattr(config, "retrieval_layers", None):
            return draw(name)
        tensor = stock.weight_from(config.model_type, stored.files, stored.read, name)
        if tensor.shape != model.get_parameter(name).shape:
            raise InputError(f"{name} in {recipe.init_from} has a shape that its config denies. Download it again.")
        return tensor

    return read
