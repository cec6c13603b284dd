"""The Spaced Retrieval task: its sequences, a model's accuracy, and each layer's part in it.

A sequence is up to 20 spaces, a delimiter, a key of 5 digits, a gap of spaces, a delimiter and the
key again.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.modeling.fused_loss import IGNORE

SPACE, DELIMITER, ZERO, VOCABULARY = 0, 1, 2, 12
DIGITS, MOST_INDENT = 5, 20
HELD_OUT, TRAINING_KEYS = 2000, 50_000
TOKENS_PER_PASS = {"cpu": 2**13, "cuda": 2**17}


@dataclass(frozen=True)
class Keys:
    """Digits as token ids, [keys, 5]. Twin i differs from held-out key i in digit i mod 5."""

    training: Tensor
    held_out: Tensor
    twins: Tensor
    indents: Tensor  # of the held-out sequences

    @classmethod
    def draw(cls, random: np.random.Generator) -> "Keys":
        places = 10 ** np.arange(DIGITS)[::-1]
        held_out = random.choice(10**DIGITS, HELD_OUT, replace=False)[:, None] // places % 10
        twins, pairs = held_out.copy(), np.arange(HELD_OUT)
        twins[pairs, pairs % DIGITS] = (
            twins[pairs, pairs % DIGITS] + random.integers(1, 10, HELD_OUT)
        ) % 10
        unused = np.setdiff1d(np.arange(10**DIGITS), np.concatenate((held_out, twins)) @ places)
        training = random.choice(unused, TRAINING_KEYS, replace=False)[:, None] // places % 10
        tokens = (torch.from_numpy(digits + ZERO) for digits in (training, held_out, twins))
        return cls(*tokens, indents=torch.from_numpy(random.integers(0, MOST_INDENT + 1, HELD_OUT)))  # type: ignore[misc]


def answer_start(indents: Tensor, gap: int) -> Tensor:
    return indents + DIGITS + gap + 2


def rows_of(keys: Tensor, indents: Tensor, gap: int) -> tuple[Tensor, Tensor]:
    """Tokens, padded with spaces on the right, and labels for the second key alone."""
    tokens = torch.full((len(keys), gap + MOST_INDENT + 2 * DIGITS + 2), SPACE)
    marked = torch.nn.functional.pad(keys, (1, 0), value=DELIMITER)
    answer = answer_start(indents, gap)[:, None]
    for start in (indents[:, None], answer - 1):
        tokens.scatter_(1, start + torch.arange(DIGITS + 1), marked)
    return tokens, torch.full_like(tokens, IGNORE).scatter_(1, answer + torch.arange(DIGITS), keys)


def sequences_per_pass(model: TokenmillForCausalLM, gap: int) -> int:
    return max(1, TOKENS_PER_PASS[model.device.type] // (gap + 32))


def _alike(model: TokenmillForCausalLM, lengths: Tensor, gap: int) -> Iterator[tuple[int, Tensor]]:
    """The sequences of each length, in groups.

    They need no padding, so no mask: spaces are real input.
    """
    for length in lengths.unique().tolist():
        for group in (lengths == length).nonzero()[:, 0].split(sequences_per_pass(model, gap)):
            yield length, group


@torch.no_grad()
def accuracy(model: TokenmillForCausalLM, keys: Keys, gap: int, count: int) -> dict[str, float]:
    """Of greedy answers."""
    expected, indents = keys.held_out[:count], keys.indents[:count]
    tokens = rows_of(expected, indents, gap)[0].to(model.device)
    right = torch.zeros(expected.shape)
    for length, group in _alike(model, answer_start(indents, gap), gap):
        cache, step = DynamicCache(config=model.config), tokens[group, :length]
        for digit in range(DIGITS):
            step = model(step, cache=cache, logits_to_keep=1).logits.argmax(-1)
            right[group, digit] = (step[:, 0].cpu() == expected[group, digit]).float()
    return {
        "first_digit": right[:, 0].mean().item(),
        "digit": right.mean().item(),
        "key": right.amin(1).mean().item(),
    }


@torch.no_grad()
def layer_scores(model: TokenmillForCausalLM, keys: Keys, gap: int, count: int) -> list[float]:
    """By layer: the margin that the right digit loses if its mixer's last output is the twin's."""
    indents = keys.indents[:count]
    probed = torch.arange(count) % DIGITS
    sides = torch.stack((keys.held_out[:count], keys.twins[:count]))
    tokens = torch.stack([rows_of(side, indents, gap)[0] for side in sides]).to(model.device)
    digits = sides[:, torch.arange(count), probed].to(model.device)
    totals = torch.zeros(len(model.model.layers))
    for length, group in _alike(model, answer_start(indents, gap) + probed, 2 * gap):
        prefixes, cache = tokens[:, group, :length].flatten(0, 1), DynamicCache(config=model.config)
        model(prefixes[:, :-1], cache=cache, logits_to_keep=1)
        own = digits[:, group].flatten()[:, None]
        margins = []
        for block in (None, *model.model.layers):
            hook = block and block.mixer.register_forward_hook(_swap_twins)
            logits = model(prefixes[:, -1:], cache=copy.deepcopy(cache)).logits[:, 0].float()
            margins.append(
                (logits.gather(1, own) - logits.gather(1, own.roll(len(group), 0))).sum().item()
            )
            if hook:
                hook.remove()
        totals += margins[0] - torch.tensor(margins[1:])
    return (totals / (2 * count)).tolist()


def _swap_twins(
    mixer: torch.nn.Module, inputs: Any, outputs: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    return outputs[0].roll(len(outputs[0]) // 2, 0), outputs[1]
