"""A model as a folder for the Hub, as a stock architecture, or as GGUF.

Each is checked before it appears. Weights go through one at a time, so a model needs little more
memory than its own size.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tokenmill import InputError, RunFailed
from tokenmill.common.ownership import replacing, require_vacant
from tokenmill.common.terminal import progress_bar
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, stock
from tokenmill.release import compatibility, published
from tokenmill.release.assets import Assets, difference
from tokenmill.release.card import Training, write_card
from tokenmill.release.folder import write_description, write_weights
from tokenmill.release.identity import are_of, kept_for, weights_digest
from tokenmill.release.load import (
    config_as_ours,
    is_multimodal,
    read_model,
    read_whole,
    stored_config,
    tokenizer_of,
    weights_as_ours,
    whole_config,
)
from tokenmill.release.locate import model_folder
from tokenmill.release.logit_check import LogitCheck
from tokenmill.release.scores import Scores
from tokenmill.release.weights import Weights

log = logging.getLogger(__name__)


def export(
    model: str,
    to: str,
    output: Path,
    scores: Sequence[Scores] = (),
    license_id: str | None = None,
    gguf_type: str | None = None,
) -> float:
    """Returns how far the export's logits are from the source's.

    `scores` join those that the model's run has.
    """
    if to == "gguf":
        if output.exists():
            raise InputError(f"{output} exists. Name a new file, as in model.gguf.")
        from tokenmill.release import gguf_file  # needs an optional package
    else:
        require_vacant(output)

    folder = model_folder(model)
    training = Training.of(folder, Path(model).absolute().name)
    _require_own_scores(scores, folder, model)
    tokenizer = tokenizer_of(folder)
    _require_exact_form(model, to, stored_config(folder), tokenizer)
    if tokenizer is None:
        log.warning(f"{model} has no tokenizer, so the export has none.")

    if is_multimodal(whole_config(folder)):
        log.warning(f"{model} is multimodal. The export has only its language model.")
    log.info(f"Computing reference logits with {model}")
    source = read_whole(folder)
    dtype = source.dtype
    drops_padding = to == "gguf" or isinstance(source.config, TokenmillConfig)
    vocab_size = (
        config_as_ours(folder).real_vocab_size if drops_padding else source.config.vocab_size
    )
    check = LogitCheck(source, vocab_size)

    log.info(f"Writing and verifying {output}")
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    assets = Assets.of(folder, tokenizer)
    if to == "gguf":
        writer = gguf_file.GgufExport(config_as_ours(folder), dtype, gguf_type)
        with writer.written(weights_as_ours(folder), assets, training.name, output) as partial_file:
            return check.error_of(*writer.read_back(partial_file), is_rounded=writer.is_rounded)

    with replacing(output) as partial_folder:
        _write_model(folder, to, assets, dtype, partial_folder)
        all_scores = [*kept_for(folder, training.step), *scores]
        write_card(partial_folder, training, all_scores, license_id)
        lost = difference(folder, partial_folder, tokenizer)
        if lost:
            raise RunFailed(
                f"The export differs from the source in {lost}, so nothing was written."
            )
        written, _ = read_model(partial_folder, stored_config(partial_folder), "auto")
        return check.error_of(written)


def _require_own_scores(scores: Sequence[Scores], folder: Path, model: str) -> None:
    digest = weights_digest(folder) if scores else ""
    foreign = [each for each in scores if not are_of(each, folder, digest)]
    if foreign:
        raise InputError(
            f"--scores has those of {foreign[0]['model']}, whose weights are not {model}'s. Score "
            "it anew."
        )


def _require_exact_form(
    model: str, to: str, config: PreTrainedConfig, tokenizer: Tokenizer | None
) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{model} has a quantization_config. Give the model that it was made from."
        )
    in_the_way = compatibility.obstacles(config, tokenizer)[to]
    if not in_the_way:
        return
    problem = f"{model} has no exact {to} form here. In the way: {', '.join(in_the_way)}."
    if isinstance(config, TokenmillConfig):
        fix = "Use --to hub, which takes every model; `tokenmill plan` shows a recipe's exports."
    else:
        fix = (
            "It is a stock model, so give its folder to llama.cpp's own converter, "
            "convert_hf_to_gguf.py."
        )
    raise InputError(f"{problem} {fix}")


def _write_model(source: Path, to: str, assets: Assets, dtype: torch.dtype, folder: Path) -> None:
    """A stock model stays what it is."""
    config: Any = stored_config(source)
    if isinstance(config, TokenmillConfig):
        config = config_as_ours(source)
        weights = weights_as_ours(source)
        if to == "stock":
            weights = compatibility.with_shared_expert(weights, config)
            config = compatibility.nearest_stock(config).config
            convert = partial(stock.weights_for, config.model_type, vocab_size=config.vocab_size)
            weights = weights.converted(convert)
    else:
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(stored_config(source), trust_remote_code=False)
        whole = read_whole(source)
        weights = published.as_published(published.weights_in(whole, dtype), empty)
        whole.to("meta")  # so that its tensors go with `weights`, and wait for no collection

    write_description(folder, config, assets, dtype)
    try:
        with progress_bar("Writing") as update:
            write_weights(folder, _counting(weights, update), dtype)
    except ArithmeticError as error:
        raise InputError(f"In {source}, {error}. Export an earlier checkpoint.") from error


def _counting(weights: Weights, update: Any) -> Weights:
    numbers = {name: number for number, name in enumerate(weights.shapes, 1)}

    def read(name: str) -> Tensor:
        update(completed=numbers[name], total=len(numbers))
        return weights.read(name)

    return replace(weights, read=read)
