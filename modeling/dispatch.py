"""Sorting tokens by expert, multiplying each group by its own matrix, and adding the results up.

A row is one token's visit to one expert. No token is ever dropped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # bytes, of a matrix's rows in a grouped matmul


class Assignment(NamedTuple):
    counts: Tensor  # [experts]: each one's rows, which follow each other
    rows: Tensor  # [tokens, chosen]: each token's rows
    tokens: Tensor  # [rows]: each row's token

    @classmethod
    def of(cls, chosen: Tensor, experts: int, multiple: int = 1) -> "Assignment":
        """With a `multiple`, spare rows pad each group to it, and the host waits for a GPU."""
        choices = chosen.flatten()
        counts = count_choices(choices, experts)
        sorted_choices, order = choices.sort(stable=True)
        total = len(choices)
        places = torch.arange(total, device=choices.device)
        if multiple > 1:
            spare = -counts % multiple
            places = places + (spare.cumsum(0) - spare)[sorted_choices]
            counts = counts + spare
            total = int(counts.sum())
        rows = torch.empty_like(choices).scatter_(0, order, places).view_as(chosen)
        tokens = choices.new_zeros(total).scatter_(0, places, order // chosen.shape[1])
        return cls(counts, rows, tokens)

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return _Spread.apply(x, self.rows, self.tokens)

    def collect(self, y: Tensor) -> Tensor:
        """[rows, width] -> [tokens, width], as the sum of each token's rows."""
        return _Collect.apply(y, self.rows, self.tokens)

    def by_row(self, weights: Tensor) -> Tensor:
        """[tokens, chosen] -> [rows, 1]. A spare row's is 0, so nothing is learned from it."""
        zeros = weights.new_zeros(len(self.tokens))
        return zeros.scatter(0, self.rows.flatten(), weights.flatten())[:, None]


def count_choices(choices: Tensor, experts: int, weights: Tensor | None = None) -> Tensor:
    """As `bincount`, which would make the host wait for a GPU."""
    weights = torch.ones_like(choices) if weights is None else weights
    return weights.new_zeros(experts).scatter_add_(0, choices, weights)


# Each of the two is the other's gradient. Autograd's own would scatter, which is slower, and on a
# GPU sums in an order that differs from run to run.


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _sum_rows(y, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


def _sum_rows(y: Tensor, rows: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # which fuses the two steps
        return y[rows].sum(1)
    return nn.functional.embedding_bag(rows, y.detach().contiguous(), mode="sum")


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """x is [rows, inputs], and `weights` [experts, outputs, inputs].

    An expert without rows gets a gradient of zeros, so that no engine waits for one.
    """
    weights = weights.to(x.dtype)
    if has_grouped_matmul(x.device, x.dtype, weights.shape[1:]):
        return nn.functional.grouped_mm(x, weights.mT, offs=counts.cumsum(0).int())
    groups = zip(x.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([rows @ weight.T for rows, weight in groups]).to(x.dtype)


def has_grouped_matmul(device: torch.device, dtype: torch.dtype, sizes: torch.Size) -> bool:
    is_aligned = all(size * dtype.itemsize % ALIGNMENT == 0 for size in sizes)
    if not is_aligned or not hasattr(nn.functional, "grouped_mm"):
        return False
    if device.type == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return False
    if torch.compiler.is_compiling():  # the compiler traces it only in bf16
        return dtype == torch.bfloat16
    return dtype.itemsize <= 4
