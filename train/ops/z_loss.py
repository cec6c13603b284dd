"""The z-loss on the output, which keeps the logits' normaliser near 1."""

import torch
from torch import Tensor

from tokenmill.modeling.fused_loss import IGNORE, softmax_loss_fusable


class ZLoss:
    """Adds to the fused loss's gradient only, so the logged loss stays the cross-entropy."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.total = torch.zeros((), device="cpu")

    def prepare(self, device: torch.device) -> None:
        if self.total.device != device:
            self.total = torch.zeros((), device=device)

    def __call__(self, logits: Tensor, targets: Tensor, real: int) -> tuple[Tensor, Tensor]:
        """A `fused_loss.SoftmaxLoss`: the summed loss, and the gradient of the logits."""
        loss, gradient = softmax_loss_fusable(logits, targets, real)
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        factors = self.factors(logits[:, :real].logsumexp(-1, keepdim=True), targets)
        return loss, (gradient + is_target) * factors - is_target.float()

    def factors(self, log_normalizers: Tensor, targets: Tensor) -> Tensor:
        """What multiplies each token's probabilities in the gradient. Both are [tokens, 1]."""
        self.total += (log_normalizers[:, 0].square() * (targets != IGNORE)).sum()
        return 1 + 2 * self.weight * log_normalizers

    def take(self) -> Tensor:
        total = self.total.clone()
        self.total.zero_()
        return total
