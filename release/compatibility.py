"""Which exports can be exact for a model, and which fields stand in the way of the others."""

import json
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, stock
from tokenmill.modeling.architecture import Architecture

STOCK_TYPES = ("llama", "qwen3", "gpt2", "qwen2")
GGUF_TYPES = ("llama", "qwen3", "gpt2")
ONLY_FOR_TRAINING = (
    "initializer_range",
    "embedding_initializer_range",
    "depth_scaled_init",
    "zero_init",
    "attention_dropout",
    "hidden_dropout",
    "embedding_dropout",
)
GGUF_ACTIVATIONS = {
    "llama": ("silu", "swish"),
    "qwen3": ("silu", "swish"),
    "gpt2": ("gelu_new", "gelu_pytorch_tanh"),
}

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
LLAMA3_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA3_PATTERN += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has its rules for splitting text compiled in. They do not depend on the vocabulary, so
# ours can use them.
SPLITTING_RULES: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [BYTE_LEVEL],
    "smollm": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
    "llama-bpe": [
        {"type": "Split", "pattern": {"Regex": LLAMA3_PATTERN}},
        BYTE_LEVEL | {"use_regex": False},
    ],
}


@dataclass(frozen=True)
class Match:
    """The nearest stock architecture. It computes the same function if nothing is in the way."""

    model_type: str
    config: PreTrainedConfig | None
    in_the_way: list[str]


def nearest_stock(config: TokenmillConfig, model_types: tuple[str, ...] = STOCK_TYPES) -> Match:
    matches = [_match(config, model_type) for model_type in model_types]
    return min(matches, key=lambda match: (match.config is None, len(match.in_the_way)))


def _match(config: TokenmillConfig, model_type: str) -> Match:
    """Convert there and back: what does not survive is what that architecture cannot express."""
    ours = {
        name: getattr(config, name)
        for name in (*Architecture.__dataclass_fields__, *stock.TOKEN_IDS)
    }
    ours |= {"vocab_size": config.real_vocab_size, "unpadded_vocab_size": None}
    rope = dict(ours["rope_parameters"])
    is_partial = rope.pop("partial_rotary_factor", 1.0) != 1.0
    ours["rope_parameters"] = rope
    kind = CONFIG_MAPPING[model_type]
    if model_type == "gpt2":
        names = stock.GPT2_FIELDS
    else:
        defaults = kind()
        names = {name: name for name in stock.LLAMA_FIELDS if hasattr(defaults, name)}
    if model_type == "qwen2":
        # Its code reads this, though its configuration does not list it.
        names["head_dim"] = "head_dim"
    if model_type != "qwen3" and config.hidden_size % ours["num_attention_heads"]:
        return Match(model_type, None, ["num_attention_heads"])
    theirs = kind(
        **{names[name]: ours[name] for name in names},
        **{name: ours[name] for name in stock.TOKEN_IDS},
    )
    back = TokenmillConfig(**stock.fields_from(theirs))
    irrelevant = set(ONLY_FOR_TRAINING)
    if config.position_embedding_type != "rope" or model_type == "gpt2":
        irrelevant.add("rope_parameters")
    lost = [
        f"{name}={_shown(value)}"
        for name, value in ours.items()
        if name not in irrelevant and getattr(back, name) != value
    ]
    if is_partial:
        lost.append(f"partial_rotary_factor={config.rotary_dim / ours['head_dim']:g}")
    return Match(model_type, theirs, lost)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for how this byte-level BPE splits text. None for any other tokenizer."""
    stored = json.loads(tokenizer.backend.to_str())
    model = stored["model"]
    splitter = stored["pre_tokenizer"] or {}
    if model["type"] != "BPE" or stored["normalizer"] or model.get("continuing_subword_prefix"):
        return None
    steps = splitter.get("pretokenizers", [splitter])
    for name, rule in SPLITTING_RULES.items():
        if len(steps) != len(rule):
            continue
        same_steps = all(
            wanted.items() <= step.items() for wanted, step in zip(rule, steps, strict=True)
        )
        if same_steps and bool(model.get("ignore_merges")) == (name == "llama-bpe"):
            return name
    return None


def _gguf_obstacles(config: TokenmillConfig) -> list[str]:
    match = nearest_stock(config, GGUF_TYPES)
    found = list(match.in_the_way)
    if config.hidden_act not in GGUF_ACTIVATIONS[match.model_type]:
        found.append(f"hidden_act={config.hidden_act}")
    if match.model_type != "gpt2":
        rope_type = (config.rope_parameters or {}).get("rope_type", "default")
        if rope_type != "default":
            found.append(f"rope_type={rope_type}")
        if config.attention_bias:
            found.append("attention_bias=true")
        if config.mlp_bias:
            found.append("mlp_bias=true")
    return list(dict.fromkeys(found))  # each once


def obstacles(
    config: TokenmillConfig, tokenizer: Tokenizer | None, is_known: bool = True
) -> dict[str, list[str]]:
    """By export; an empty list means that it works.

    A tokenizer that is not known yet is no obstacle.
    """
    gguf = _gguf_obstacles(config)
    if tokenizer is None and is_known:
        gguf.append("no tokenizer")
    if tokenizer and splitting_rule(tokenizer) is None:
        gguf.append(
            "a tokenizer that is no byte-level BPE with GPT-2's, SmolLM's or Llama 3's splitting"
        )
    return {"hub": [], "stock": nearest_stock(config).in_the_way, "gguf": gguf}
