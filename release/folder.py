"""Writing a folder that Transformers loads, with or without tokenmill installed."""

import copy
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import custom_object_save

from tokenmill.data.files import sync_folder
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.release import weights


def write_description(folder: Path, config: TokenmillConfig, tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
    """All but the weights: configuration, model code and tokenizer."""
    config = copy.deepcopy(config)
    config.dtype, config.architectures = dtype, [TokenmillForCausalLM.__name__]
    config.save_pretrained(folder)
    custom_object_save(TokenmillForCausalLM, folder)
    write_generation_config(folder, config)
    if tokenizer:
        tokenizer.save(folder)


def write_generation_config(folder: Path, config: PreTrainedConfig) -> None:
    padding = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    ids = {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
    GenerationConfig(**ids, pad_token_id=padding[0] if isinstance(padding, list) else padding).save_pretrained(folder)


def write_weights(
    folder: Path, shapes: weights.Shapes, dtype: torch.dtype, read: Callable[[str], torch.Tensor]
) -> None:
    files = weights.divide("model", shapes, dtype)
    for name, file_shapes in files.items():
        weights.write_file(folder / name, file_shapes, dtype, read)
    weights.write_index(folder, "model", files, dtype)


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Gives an empty folder that takes the place of `output` only when the block ends without an error."""
    output = output.resolve()
    partial, replaced = (output.with_name(f".{output.name}.{ending}") for ending in ("partial", "replaced"))
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        sync_folder(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if output.exists():
        output.rename(replaced)
    partial.rename(output)
    for hidden in replaced.glob(".*"):  # the user's, such as the .git of a cloned repository
        hidden.rename(output / hidden.name)
    shutil.rmtree(replaced, ignore_errors=True)
