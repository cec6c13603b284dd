"""Choosing the integers that stand for a matrix: plain rounding, and GPTQ (Frantar et
al., 2022).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
# Of the mean squared input; a few thousand tokens estimate the covariance only roughly.
DAMPING = 0.05
BLOCK = 128


@dataclass(frozen=True)
class Grid:
    """The values (q - zero) * scale for signed integers q of `bits` bits."""

    scale: Tensor
    zero: Tensor
    bits: int

    def nearest(self, values: Tensor) -> Tensor:
        top = 2 ** (self.bits - 1)
        return (
            ((values / self.scale).round() + self.zero).clamp(-top, top - 1) - self.zero
        ) * self.scale


def fit_grid(
    groups: Tensor, importance: Tensor, bits: int, symmetric: bool, dtype: torch.dtype
) -> Grid:
    """For each of [rows, groups, size], the range of the least weighted squared error.

    Scales are exact in `dtype`.
    """
    low, high = (
        groups.amin(-1, keepdim=True).clamp(max=0),
        groups.amax(-1, keepdim=True).clamp(min=0),
    )
    if symmetric:
        high = high.maximum(-low)
        low = -high
    scales, zeros, errors, top = [], [], [], 2 ** (bits - 1)
    for clip in CLIPS:
        scale = (clip * (high - low) / (2 * top - 1)).to(dtype).float().clamp(min=2**-24)
        zero = (
            torch.zeros_like(scale)
            if symmetric
            else (-top - clip * low / scale).round().clamp(-top, top - 1)
        )
        errors.append(
            ((Grid(scale, zero, bits).nearest(groups) - groups).square() * importance).sum(
                -1, keepdim=True
            )
        )
        scales.append(scale)
        zeros.append(zero)
    best = torch.cat(errors, -1).argmin(-1, keepdim=True)
    return Grid(torch.cat(scales, -1).gather(-1, best), torch.cat(zeros, -1).gather(-1, best), bits)


def round_matrix(
    weight: Tensor,
    covariance: Tensor | None,
    bits: int,
    group_size: int,
    symmetric: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Grid]:
    """The matrix on its grid.

    With the `covariance` of its inputs, later columns make up for earlier ones' errors.
    """
    groups = weight.unflatten(1, (-1, group_size))
    importance = (
        torch.ones(()) if covariance is None else covariance.diagonal().view(-1, group_size)
    )
    grid = fit_grid(groups, importance, bits, symmetric, dtype)
    if covariance is None:
        return grid.nearest(groups).flatten(1), grid

    # The inputs that matter most are rounded first.
    order = covariance.diagonal().argsort(descending=True)
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + 1e-12)
    spread = torch.linalg.cholesky(
        torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True
    ).float()
    columns = weight.T[order].contiguous()
    scales, zeros = (each[..., 0].T[order // group_size] for each in (grid.scale, grid.zero))
    for start in range(0, len(columns), BLOCK):
        end, errors = min(start + BLOCK, len(columns)), []
        for at in range(start, end):
            rounded = Grid(scales[at], zeros[at], bits).nearest(columns[at])
            errors.append((columns[at] - rounded) / spread[at, at])
            columns[at] = rounded
            columns[at + 1 : end].addr_(spread[at, at + 1 : end], errors[-1], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, torch.stack(errors), alpha=-1)
    return columns[order.argsort()].T.contiguous(), grid
