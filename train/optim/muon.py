"""Muon: momentum, orthogonalised per matrix, for weights that any engine may have sharded.

Matrices of one shape go through a step together, in rounds that bound the extra memory.
Orthogonalising a shard is another optimizer, so each matrix of a round is dealt to one rank, which
works on the whole and shares the result.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenmill.train.distributed.world import World
from tokenmill.train.matrix_optimizer import Factors, MatrixHook, descend

Item = TypeVar("Item")

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
SCALINGS: dict[str, Callable[[float, float], float]] = {
    "original": lambda rows, columns: max(1, rows / columns) ** 0.5,
    "match_rms_adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
}
# The most elements of whole matrices that a rank holds in a round. It takes at least one matrix.
ROUND_ELEMENTS = 2**26
# Matrices in one matmul or one compiled call: enough to fill a GPU, and quick to compile.
BATCH = 16


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near 1.

    It is nearly all matmuls, and is never compiled: the compiler would make a whole pass of the
    diagonal's update.
    """
    a, b, c = NEWTON_SCHULZ
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        # Adding a * x to the matmul below would first copy x.
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = torch.bmm(x, polynomial) if is_tall else torch.bmm(polynomial, x)
    return x


def look_ahead(
    gradients: list[Tensor],
    averages: list[Tensor],
    results: list[Tensor],
    momentum: Tensor,
    factors: Factors,
) -> None:
    """Update the gradients' averages, and write Nesterov's blend of the two to `results`."""
    intake = (1 - momentum) * factors.applies
    # With torch's foreach operations, the compiler would write each intermediate result to memory.
    for gradient, average, result in zip(gradients, averages, results, strict=True):
        clean = (gradient / factors.grad_scale).masked_fill_(factors.discard, 0)
        average.lerp_(clean, intake)
        result.copy_(clean.lerp_(average, momentum))


@dataclass(frozen=True)
class Round:
    """Matrices of one shape, which the same ranks hold in the same way.

    The first `per_rank` are dealt to rank 0, and so on, while they last.
    """

    names: Sequence[str]
    shape: torch.Size
    per_rank: int
    world: World
    elements_by_rank: list[dict[str, range]]  # each rank's piece of each matrix
    solve: Callable[["Round", Tensor], Tensor]  # from this rank's pieces to their directions
    column_blocks: int

    def dealt_to(self, rank: int) -> Sequence[str]:
        return self.names[rank * self.per_rank : (rank + 1) * self.per_rank]

    def orthogonalize(self, flat: Tensor) -> Tensor:
        """`flat` holds whole matrices, end to end. Each expert of a stack counts as a matrix."""
        if not len(flat):  # the round has fewer matrices than there are ranks
            return flat
        rows, columns = self.shape[-2:]
        blocks = flat.view(-1, self.column_blocks, rows, columns // self.column_blocks)
        solved = orthogonalize(blocks.transpose(1, 2).flatten(2))
        return solved.unflatten(2, (self.column_blocks, -1)).transpose(1, 2).flatten()


class Muon(MatrixHook):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        scaling = SCALINGS[self.settings.muon_scaling]
        self.own_scales = {name: scaling(*self.shapes[name][-2:]) for name in self.pieces}
        self.sizes = {name: len(piece.elements) for name, piece in self.pieces.items()}
        self.rounds: list[Round] = []
        self.look_ahead: Callable[..., None] = look_ahead
        self.descend: Callable[..., None] = descend

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        alike = defaultdict(list)
        for name, piece in self.pieces.items():
            kind = (self.shapes[name], self.scales[name], piece.sharers, piece.column_blocks)
            alike[kind].append(name)
        self.rounds = [round_ for names in alike.values() for round_ in self._plan_rounds(names)]
        super().attach(optimizer)

    def compile(self) -> None:
        """Fuse the elementwise steps, so that each makes one pass over memory."""
        self.look_ahead = torch.compile(look_ahead, dynamic=False)
        self.descend = torch.compile(descend, dynamic=False)

    def _plan_rounds(self, names: list[str]) -> Iterator[Round]:
        shape = self.shapes[names[0]]
        piece = self.pieces[names[0]]
        world = piece.sharers or self.world
        by_rank = world.gather({name: self.pieces[name].elements for name in names})
        pieces = [each for own in by_rank for each in own.values()]
        is_replicated = all(len(each) == shape.numel() for each in pieces)
        solve: Callable[[Round, Tensor], Tensor] = _solve_sharded
        if is_replicated:
            solve = _solve_replicated
        elif all(_is_whole_experts(each, shape) for each in pieces):
            solve = Round.orthogonalize  # nothing needs to travel

        # A replica also holds the matrices of the other ranks.
        copies = world.size if is_replicated else 1
        most = min(BATCH, max(1, ROUND_ELEMENTS // (copies * shape.numel())))
        rounds = math.ceil(len(names) / (world.size * most))
        # Rounds that are alike share their compilation.
        per_rank = math.ceil(len(names) / (world.size * rounds))
        for batch in _batches(names, world.size * per_rank):
            share = math.ceil(len(batch) / world.size)
            yield Round(batch, shape, share, world, by_rank, solve, piece.column_blocks)

    def update(self, gradients: dict[str, Tensor], momentum: float, factors: Factors) -> None:
        momentum_on_device = torch.full_like(factors.applies, momentum)
        for round_ in self.rounds:
            self._update_round(round_, gradients, momentum_on_device, factors)

    def _update_round(
        self, round_: Round, gradients: dict[str, Tensor], momentum: Tensor, factors: Factors
    ) -> None:
        device = momentum.device  # the CPU, for an optimizer that is offloaded
        held = [name for name in round_.names if self.sizes[name]]
        sizes = [self.sizes[name] for name in held]

        pieces = torch.empty(sum(sizes), dtype=self.dtype, device=device)
        for names, results in _by_batch(held, pieces.split_with_sizes(sizes)):
            averages = [self.moments[name][0] for name in names]
            self.look_ahead(
                [gradients[name] for name in names], averages, results, momentum, factors
            )

        pieces = round_.solve(round_, pieces.to(self.world.device)).to(device)

        first = round_.names[0]
        lr = factors.lr * (self.own_scales[first] * self.scales[first])
        for names, directions in _by_batch(held, pieces.split_with_sizes(sizes)):
            self.descend([self.weights[name] for name in names], directions, lr, factors.decay)


def _is_whole_experts(elements: range, shape: torch.Size) -> bool:
    matrix = shape[-2:].numel()
    return len(shape) > 2 and elements.start % matrix == 0 and len(elements) % matrix == 0


def _solve_replicated(round_: Round, matrices: Tensor) -> Tensor:
    """Orthogonalise whole matrices, which lie end to end, and of which every rank has all."""
    world = round_.world
    if world.size == 1:
        return round_.orthogonalize(matrices)
    share = round_.per_rank * round_.shape.numel()
    own = round_.orthogonalize(matrices[world.rank * share :][:share])
    if len(own) < share:
        own = torch.nn.functional.pad(own, (0, share - len(own)))
    return world.concatenate(own)[: len(matrices)]


def _solve_sharded(round_: Round, pieces: Tensor) -> Tensor:
    """Send this rank's pieces to the ranks that orthogonalise their matrices, and back."""
    world = round_.world
    ranks = range(world.size)
    elements = round_.elements_by_rank
    own = round_.dealt_to(world.rank)
    sent = [sum(len(elements[world.rank][name]) for name in round_.dealt_to(to)) for to in ranks]
    received = [sum(len(elements[rank][name]) for name in own) for rank in ranks]

    # The sizes of the pieces of this rank's matrices: as they travel, and as they fit together.
    by_rank = {(rank, name): len(elements[rank][name]) for rank in ranks for name in own}
    fitting = sorted(by_rank, key=lambda key: (key[1], elements[key[0]][key[1]].start))
    by_matrix = {key: by_rank[key] for key in fitting}

    matrices = _reorder(world.exchange(pieces, sent, received), by_rank, by_matrix)
    solved = _reorder(round_.orthogonalize(matrices), by_matrix, by_rank)
    return world.exchange(solved, received, sent)


def _reorder(flat: Tensor, sizes: dict[Item, int], order: Iterable[Item]) -> Tensor:
    if not len(flat):
        return flat
    cells = dict(zip(sizes, flat.split_with_sizes(list(sizes.values())), strict=True))
    return torch.cat([cells[key] for key in order])


def _batches(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _by_batch(
    names: Sequence[str], tensors: Sequence[Tensor]
) -> Iterator[tuple[list[str], list[Tensor]]]:
    return zip(_batches(names, BATCH), _batches(tensors, BATCH), strict=True)
