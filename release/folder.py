"""Writing a folder that Transformers loads, with or without tokenmill installed."""

import copy
import json
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import custom_object_save

from tokenmill.common.files import write_json
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.release import weights
from tokenmill.release.assets import Assets
from tokenmill.release.mixer_code import write_mixers


def write_description(
    folder: Path, config: TokenmillConfig, assets: Assets, dtype: torch.dtype
) -> None:
    """All but the weights: configuration, model code, tokenizer and generation settings."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    config.architectures = [TokenmillForCausalLM.__name__]
    write_config(folder, config, assets)
    custom_object_save(TokenmillForCausalLM, folder)
    write_mixers(folder, config)


def write_config(folder: Path, config: PreTrainedConfig, assets: Assets) -> None:
    """Also copies the assets' stop tokens into `config`, since some readers look only there."""
    assets.save(folder, config)
    config.eos_token_id = assets.generation_for(config).get("eos_token_id")
    config.save_pretrained(folder)
    if not isinstance(config, TokenmillConfig):
        _add_older_spellings(folder / "config.json")


def _add_older_spellings(file: Path) -> None:
    """For Transformers 4 and its engines, which ignore `rope_parameters` and take base 10,000."""
    stored = json.loads(file.read_bytes())
    stored["torch_dtype"] = stored["dtype"]
    rope = stored.get("rope_parameters")
    if rope:
        scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
        stored["rope_theta"] = rope["rope_theta"]
        stored["rope_scaling"] = None if rope["rope_type"] == "default" else scaling
        if rope["rope_type"] == "longrope":  # they look for this key at the top level
            key = "original_max_position_embeddings"
            stored[key] = rope.get(key)
    write_json(file, stored)


def write_weights(
    folder: Path, shapes: weights.Shapes, dtype: torch.dtype, read: Callable[[str], torch.Tensor]
) -> dict[str, str]:
    """Gives each file's SHA-256."""
    files = weights.divide("model", shapes, dtype)
    digests = {
        name: weights.write_file(folder / name, own, dtype, read) for name, own in files.items()
    }
    weights.write_index(folder, "model", files, dtype)
    return digests
