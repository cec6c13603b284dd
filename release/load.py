"""Loading any causal model that Transformers knows.

Code and pickles that a folder brings along are never run.
"""

from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tokenmill import InputError
from tokenmill.common.display import first_line
from tokenmill.common.terminal import without_library_bars
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, matmul, stock
from tokenmill.release.locate import model_folder
from tokenmill.release.weights import StoredTensors

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Older models store these, though they follow from the configuration.
DERIVED_TENSORS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def stored_config(where: str | Path) -> PreTrainedConfig:
    try:
        values, _ = PreTrainedConfig.get_config_dict(model_folder(where, weights=False))
        kind = values.get("model_type")
        if kind in CONFIG_MAPPING:
            return CONFIG_MAPPING[kind].from_dict(values)
    except (OSError, ValueError) as error:
        raise InputError(f"The config.json of {where} cannot be used: {error}") from error
    raise InputError(
        f"{where} has the model_type {kind}, which Transformers lacks. Choose another model."
    )


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(
    folder: Path, dtype: torch.dtype | str = torch.float32, device: torch.device | str | None = None
) -> Any:
    config = stored_config(folder)
    try:
        with without_library_bars():
            model, report = AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                use_safetensors=True,
                trust_remote_code=False,
            )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder} does not load as a causal language model: {first_line(error)}\n"
            "It needs whole weights in safetensors; pickled ones are never loaded."
        ) from error
    missing = sorted(report["missing_keys"])
    if missing:  # Transformers would fill them at random
        raise InputError(f"{folder} lacks the tensor {missing[0]}. Copy or download it again.")
    model = model.to(device or best_device()).eval()
    if getattr(config, "quantization_config", None):
        with torch.no_grad(), without_library_bars():  # the first pass unpacks the weights
            model(torch.zeros(1, 1, dtype=torch.long, device=model.device))
    elif model.device.type == "cpu":
        matmul.use_onednn(model, packed_bytes=psutil.virtual_memory().available // 4)
    return model


def config_as_ours(folder: Path) -> TokenmillConfig:
    try:
        config = TokenmillConfig(**stock.fields_from(stored_config(folder)))
    except ValueError as error:
        raise InputError(
            f"{folder} cannot be converted: {error}. Give the model that it was made from."
        ) from error
    tokenizer = tokenizer_of(folder)
    if tokenizer and tokenizer.size < config.real_vocab_size:
        config.unpadded_vocab_size = tokenizer.size  # another trainer's padding
    return config


def weights_of(folder: Path, model: TokenmillForCausalLM) -> StoredTensors:
    """The folder's tensors, each of which must have a place in `model`. That may be empty."""
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter, which would be left out. Merge it first: "
            "merge_and_unload()."
        )
    kind = stored_config(folder).model_type
    stored = StoredTensors(folder, "model")
    names = [name for name, _ in model.named_parameters()]
    if kind != "tokenmill":  # a retrofit adds layers that no stock architecture has a name for
        names = [name for name in names if ".retrieval." not in name]
    used = {name: stock.stored_name(kind, stored.files, name) for name in names}
    for name in sorted(stored.files.keys() - set(used.values())):
        if name == "lm_head.weight":
            if not stored.read(name).equal(stored.read(used["model.embed_tokens.weight"])):
                raise InputError(
                    f"{folder} has a head of its own, but its config.json ties that to the "
                    "embedding. Set tie_word_embeddings to false there."
                )
        elif not name.endswith(DERIVED_TENSORS):
            raise InputError(
                f"{folder} has the tensor {name}, for which its config.json has no place. Fix "
                "one of them."
            )
    return stored


def load_as_ours(folder: Path) -> TokenmillForCausalLM:
    """The same function as a `TokenmillForCausalLM`, on the CPU and in the stored precision."""
    with torch.device("meta"):
        model = TokenmillForCausalLM(config_as_ours(folder))
    kind = stored_config(folder).model_type
    stored = weights_of(folder, model)
    weights = {
        name: stock.weight_from(kind, stored.files, stored.read, name)
        for name, _ in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return model.eval()


def tokenizer_of(folder: Path) -> Tokenizer | None:
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        return load_tokenizer(folder)
    return None


def require_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = tokenizer_of(folder)
    if tokenizer is None:
        raise InputError(
            f"{folder} has no tokenizer. Copy in the tokenizer.json that its data was made with."
        )
    return tokenizer


def trained_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048


def real_vocab_size(config: PreTrainedConfig) -> int:
    """Only our configuration tells its padding apart."""
    if isinstance(config, TokenmillConfig):
        return config.real_vocab_size
    return config.get_text_config().vocab_size


def length_limit(config: PreTrainedConfig) -> int | None:
    """The longest input that the model takes at all. Only learned positions have one."""
    if isinstance(config, TokenmillConfig):
        is_learned = config.position_embedding_type == "learned"
        return config.max_position_embeddings if is_learned else None
    text_config = config.get_text_config()
    if getattr(text_config, "rope_parameters", None):
        return None
    return getattr(text_config, "max_position_embeddings", None)
