"""Writing a folder that Transformers loads, with or without tokenmill installed."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from tokenmill.data.files import sync_folder, write_text
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.release import weights


def write_description(folder: Path, config: TokenmillConfig, tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
    """All but the weights: configuration, model code and tokenizer."""
    config = copy.deepcopy(config)
    config.dtype, config.architectures = dtype, [TokenmillForCausalLM.__name__]
    config.save_pretrained(folder)
    custom_object_save(TokenmillForCausalLM, folder)
    padding = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
    GenerationConfig(**ids, pad_token_id=padding[0] if isinstance(padding, list) else padding).save_pretrained(folder)
    if tokenizer:
        tokenizer.save(folder)


def write_final(
    read: Callable[[str], torch.Tensor],
    output: Path,
    config: TokenmillConfig,
    tokenizer: Tokenizer | None,
    shapes: weights.Shapes,
    dtype: torch.dtype,
    card: str,
) -> None:
    """The weights in `dtype`, without training state. `output` is replaced only once all is written."""
    partial, replaced = (output.with_name(f".{output.name}.{ending}") for ending in ("partial", "replaced"))
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    files = weights.divide("model", shapes, dtype)
    for name, file_shapes in files.items():
        weights.write_file(partial / name, file_shapes, dtype, read)
    weights.write_index(partial, "model", files, dtype)
    write_description(partial, config, tokenizer, dtype)
    write_text(partial / "README.md", card)
    sync_folder(partial)
    if output.exists():
        output.rename(replaced)
    partial.rename(output)
    shutil.rmtree(replaced, ignore_errors=True)
