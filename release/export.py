"""A model as a folder with its own code, as a stock architecture, or as GGUF.

Each is checked before it appears.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill import InputError, RunFailed
from tokenmill.common.ownership import replacing, require_vacant
from tokenmill.modeling import TokenmillForCausalLM, stock
from tokenmill.release import compatibility
from tokenmill.release.assets import Assets, difference
from tokenmill.release.card import Training, write_card
from tokenmill.release.folder import write_config, write_description, write_weights
from tokenmill.release.identity import are_of, kept_for, weights_digest
from tokenmill.release.load import (
    config_as_ours,
    load_as_ours,
    load_model,
    tokenizer_of,
    trained_length,
)
from tokenmill.release.locate import model_folder
from tokenmill.release.scores import Scores

log = logging.getLogger(__name__)

TOLERANCE = 1e-4  # of the largest logit, in fp32
LONGEST_CHECK = 8192  # tokens
CHECKED_POSITIONS = 128
CPU = torch.device("cpu")


def export(
    model: str, to: str, output: Path, scores: Sequence[Scores] = (), license_id: str | None = None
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
    digest = weights_digest(folder) if scores else ""
    foreign = [each for each in scores if not are_of(each, folder, digest)]
    if foreign:
        raise InputError(
            f"--scores has those of {foreign[0]['model']}, whose weights are not {model}'s. Score "
            "it anew."
        )
    config = config_as_ours(folder)
    tokenizer = tokenizer_of(folder)
    in_the_way = compatibility.obstacles(config, tokenizer)[to]
    if in_the_way:
        raise InputError(
            f"{model} has no exact {to} form. In the way: {', '.join(in_the_way)}. "
            "Use --to hub, which takes every model; `tokenmill plan` shows the exports of a recipe."
        )
    if tokenizer is None:
        log.warning(f"{model} has no tokenizer, so the export has none.")

    # The export must reproduce the source's logits on random tokens.
    vocab_size = config.real_vocab_size
    length = min(trained_length(config), LONGEST_CHECK)
    ids = torch.randint(vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    expected = _logits(load_model(folder, device=CPU), ids)[:, :vocab_size]
    ours = load_as_ours(folder)

    def check(load: Callable[[], Any]) -> float:
        return _check(_logits(load(), ids), expected)

    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    assets = Assets.of(folder, tokenizer)
    if to == "gguf":
        with gguf_file.written(ours, assets, training.name, output) as partial:
            return check(lambda: gguf_file.load(partial, config))
    with replacing(output) as partial:
        if to == "hub":
            write_description(partial, ours.config, assets, ours.dtype)
            weights: dict[str, Tensor] = dict(ours.named_parameters())
        else:
            weights = _write_stock_config(ours, assets, partial)
        shapes = {name: weight.shape for name, weight in weights.items()}
        write_weights(partial, shapes, ours.dtype, read=lambda name: weights[name].data)
        all_scores = [*kept_for(folder, training.step), *scores]
        write_card(partial, training, all_scores, own_code=to == "hub", license_id=license_id)
        lost = difference(folder, partial, tokenizer)
        if lost:
            raise RunFailed(
                f"The export differs from the source in {lost}, so nothing was written."
            )
        return check(lambda: load_model(partial, device=CPU))


def _write_stock_config(
    model: TokenmillForCausalLM, assets: Assets, folder: Path
) -> dict[str, Tensor]:
    """Returns the weights that go with it."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    match = compatibility.nearest_stock(model.config)
    assert match.config is not None
    match.config.dtype = model.dtype
    match.config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[match.model_type]]
    write_config(folder, match.config, assets)
    return stock.weights_for(
        match.model_type, dict(model.named_parameters()), match.config.vocab_size
    )


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    """At positions spread over the whole context, where a wrong rotary base shows."""
    positions = torch.linspace(0, ids.shape[1] - 1, CHECKED_POSITIONS).long().unique()
    return model(ids, logits_to_keep=positions, use_cache=False).logits[0]


def _check(actual: Tensor, expected: Tensor) -> float:
    vocab_size = expected.shape[1]
    real = actual[:, :vocab_size]
    padding = actual[:, vocab_size:]
    error = ((real - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
    if not error <= TOLERANCE:  # also catches NaN
        raise RunFailed(
            f"The export's logits differ from the source's by {error:.1e}, so nothing was written."
        )
    if (padding > torch.finfo(padding.dtype).min).any():
        raise RunFailed("The export could generate a padded id, so nothing was written.")
    return error
