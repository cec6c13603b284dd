"""Which exports can be exact for a model, and which fields stand in the way of the others."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from tokenmill.common.display import value_as_text
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, stock, stock_experts
from tokenmill.modeling.architecture import Architecture
from tokenmill.release.gguf_tokenizer import name_in_llama_cpp
from tokenmill.release.weights import Weights

STOCK_TYPES = ("llama", "qwen3", "gpt2", "qwen2", "mistral")
ONLY_FOR_TRAINING = (
    "initializer_range",
    "embedding_initializer_range",
    "depth_scaled_init",
    "zero_init",
    "attention_dropout",
    "hidden_dropout",
    "embedding_dropout",
)
GGUF_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
YARN_IN_LLAMA_CPP = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


@dataclass(frozen=True)
class Match:
    """The nearest stock architecture. It computes the same function if nothing is in the way."""

    model_type: str
    config: PreTrainedConfig | None
    in_the_way: list[str]


def nearest_stock(config: TokenmillConfig) -> Match:
    kinds = stock_experts.FIELDS if config.num_experts else STOCK_TYPES
    matches = [_match(config, model_type) for model_type in kinds]
    return min(matches, key=lambda match: (match.config is None, len(match.in_the_way)))


def as_it_came(config: TokenmillConfig, source: PreTrainedConfig) -> Match:
    """The stock configuration that a model started from, with what has changed since."""
    before = _fields_of(TokenmillConfig(**stock.fields_from(source)))
    theirs = copy.deepcopy(source)
    names = stock.field_names(source) | {name: name for name in stock.TOKEN_IDS}
    for name, value in _fields_of(config).items():
        if name in names and value != before[name]:
            setattr(theirs, names[name], value)
    return Match(source.model_type, theirs, _lost_in(theirs, config))


def _match(config: TokenmillConfig, model_type: str) -> Match:
    ours = _fields_of(config)
    kind = CONFIG_MAPPING[model_type]
    names = dict(stock.field_names(kind()))
    if model_type in ("qwen2", "qwen3_moe", "glm4_moe"):
        # Its code reads this, though its configuration does not list it.
        names["head_dim"] = "head_dim"
    if (
        model_type != "qwen3"
        and not config.num_experts
        and config.hidden_size % ours["num_attention_heads"]
    ):
        return Match(model_type, None, ["num_attention_heads"])
    if ours["initializer_range"] > 1:  # which Llama's configuration refuses
        names.pop("initializer_range")
    theirs = kind(
        **{names[name]: ours[name] for name in names},
        **{name: ours[name] for name in stock.TOKEN_IDS},
        **stock_experts.their_fields(model_type, ours),
    )
    return Match(model_type, theirs, _lost_in(theirs, config))


def _fields_of(config: TokenmillConfig) -> dict[str, Any]:
    """Without the vocabulary's padding and a partial rotation, which no stock form has."""
    names = (*Architecture.__dataclass_fields__, *stock.TOKEN_IDS)
    fields = {name: getattr(config, name) for name in names}
    fields["rope_parameters"] = dict(fields["rope_parameters"])
    fields["rope_parameters"].pop("partial_rotary_factor", None)
    return fields | {"vocab_size": config.real_vocab_size, "unpadded_vocab_size": None}


def _lost_in(theirs: PreTrainedConfig, config: TokenmillConfig) -> list[str]:
    """Convert back: what has not survived is what that architecture cannot express."""
    back = _fields_of(TokenmillConfig(**stock.fields_from(theirs)))
    irrelevant = set(ONLY_FOR_TRAINING)
    if config.position_embedding_type != "rope" or theirs.model_type == "gpt2":
        irrelevant.add("rope_parameters")
    if config.num_experts and not config.first_k_dense_replace:
        irrelevant.add("intermediate_size")
    if theirs.model_type == "glm4_moe" and not config.shared_expert_intermediate_size:
        irrelevant.add("shared_expert_intermediate_size")  # see `with_shared_expert`
    lost = [
        f"{name}={value_as_text(value)}"
        for name, value in _fields_of(config).items()
        if name not in irrelevant and back[name] != value
    ]
    share = (config.rope_parameters or {}).get("partial_rotary_factor", 1.0)
    if share != 1.0:
        lost.append(f"partial_rotary_factor={share:g}")
    return lost


def with_shared_expert(weights: Weights, config: TokenmillConfig) -> Weights:
    """Under the stock form of a sigmoid router, a model that has none gets one of zeros."""
    if config.router != "sigmoid" or config.shared_expert_intermediate_size:
        return weights
    up = torch.Size((config.moe_intermediate_size or 0, config.hidden_size))
    matrices = {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]}
    added = {
        f"model.layers.{layer}.mlp.shared_experts.{name}.weight": shape
        for layer in config.sparse_layers
        for name, shape in matrices.items()
    }
    return replace(
        weights,
        shapes={**weights.shapes, **added},
        read=lambda name: torch.zeros(added[name]) if name in added else weights.read(name),
    )


def gguf_obstacles(config: TokenmillConfig) -> list[str]:
    match = nearest_stock(config)
    found = list(match.in_the_way)
    is_gpt2 = match.model_type == "gpt2"
    activations = ("gelu_new", "gelu_pytorch_tanh") if is_gpt2 else ("silu", "swish")
    if config.hidden_act not in activations:
        found.append(f"hidden_act={config.hidden_act}")
    if not is_gpt2:
        found += _rope_obstacles(config.rope_parameters or {})
        if config.attention_bias and match.model_type != "qwen2":
            found.append("attention_bias=true")
        if config.mlp_bias:
            found.append("mlp_bias=true")
    if match.model_type == "qwen3_moe":  # as llama.cpp runs it
        if not config.norm_topk_prob:
            found.append("norm_topk_prob=false")
        if config.first_k_dense_replace:
            found.append(f"first_k_dense_replace={config.first_k_dense_replace}")
    if match.model_type == "qwen2" and config.rotary_dim * (config.num_attention_heads or 0) != (
        config.hidden_size
    ):
        found.append(f"head_dim={config.head_dim}")
    return list(dict.fromkeys(found))  # each once


def _rope_obstacles(rope: dict[str, Any]) -> list[str]:
    kind = rope.get("rope_type", "default")
    if kind not in GGUF_ROPE_TYPES:
        return [f"rope_type={kind}"]
    fixed = YARN_IN_LLAMA_CPP if kind == "yarn" else {}
    return [
        f"{name}={value_as_text(rope[name])}"
        for name, value in fixed.items()
        if rope.get(name) not in (None, value)
    ]


def obstacles(
    config: PreTrainedConfig, tokenizer: Tokenizer | None, is_known: bool = True
) -> dict[str, list[str]]:
    """By export; an empty list means that it works.

    A tokenizer that is not known yet is no obstacle.
    """
    stock_obstacles = (
        nearest_stock(config).in_the_way if isinstance(config, TokenmillConfig) else []
    )
    try:
        gguf = gguf_obstacles(TokenmillConfig(**stock.fields_from(config)))
    except ValueError:
        gguf = [f"the architecture {config.model_type}"]
    if tokenizer is None and is_known:
        gguf.append("no tokenizer")
    if tokenizer and name_in_llama_cpp(tokenizer) is None:
        gguf.append("a tokenizer that splits text by none of the rules that the export knows")
    return {"hub": [], "stock": stock_obstacles, "gguf": gguf}
