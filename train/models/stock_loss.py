"""Taking a stock model's loss apart into cross-entropy and auxiliary terms."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from tokenmill.modeling.fused_loss import IGNORE


@dataclass(frozen=True)
class PlainHead:
    """A head that is one matmul, whose results z become scale x z and then cap x tanh(z / cap)."""

    scale: float
    cap: float | None


class Auxiliary(Enum):
    """How the terms that a model adds to its cross-entropy are told from that."""

    NONE = auto()
    # It takes its cross-entropy from `loss_function`. With that giving 0, its loss is those terms.
    ALONE = auto()
    # It computes its cross-entropy itself, so that is subtracted.
    BY_DIFFERENCE = auto()


def labels_for(targets: Tensor) -> Tensor:
    """A model shifts its labels itself."""
    return pad(targets[:, :-1], (1, 0), value=IGNORE)


def no_cross_entropy(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stands in for a model's `loss_function`."""
    return torch.zeros((), device=logits.device)


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def auxiliary_terms(kind: Auxiliary, output: Any, labels: Tensor) -> Tensor:
    """Per target, as the model weighs them."""
    if kind is Auxiliary.ALONE:
        return output.loss.float()
    count = (labels != IGNORE).sum()
    own = summed_cross_entropy(output.logits[:, :-1], labels[:, 1:]) / count.clamp(min=1)
    return torch.where(count > 0, output.loss - own, 0.0)  # the model's mean of nothing is NaN
