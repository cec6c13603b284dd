"""The recurrence behind KDA, Gated DeltaNet and GLA in plain PyTorch, by chunks or by tokens.

Each head has a state S of [key width, value width]. For each token, in this order:

    S = decay * S                        decay is per key channel, or one number
    S = S + k (beta * (v - S' k))'       the delta rule; without beta, S = S + k v'
    output = S' q

The usual chunkwise form takes exponentials of differences of summed log-decays, which overflow if
they are split and cost chunk x chunk x width if they are not. This one only multiplies decays,
which are at most 1. So nothing can overflow, and a decay of 0 cuts a document off exactly.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 32  # a power of two


def step(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One token: as `scan`, without the time dimension."""
    state = state * decay[..., None]
    written = v[..., None, :]
    if beta is not None:
        written = beta[..., None, None] * (written - k[..., None, :] @ state)
    state = state.addcmul(k[..., None], written)
    return (q[..., None, :] @ state).squeeze(-2), state


def scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as `v`, and the last state. Time and memory are linear in the length.

    q, k and v are [batch, time, heads, width]; decay is as k, or has width 1; beta is [batch, time,
    heads]; the state is [batch, heads, key width, value width]. All have one type, fp32 or better.
    """
    batch, length, heads, _ = k.shape
    if state is None:
        state = k.new_zeros(batch, heads, k.shape[-1], v.shape[-1])
    if length == 1:
        token_beta = None if beta is None else beta[:, 0]
        output, state = step(q[:, 0], k[:, 0], v[:, 0], decay[:, 0], token_beta, state)
        return output[:, None], state
    size = min(CHUNK, 1 << (length - 1).bit_length())  # a power of two

    def in_chunks(x: Tensor, filler: float = 0.0) -> Tensor:
        """[chunks, batch x heads, size, width]. The filler at the end leaves the state alone."""
        if length % size:
            x = pad(x, (0, 0, 0, 0, 0, -length % size), value=filler)
        return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()

    q, k, v = in_chunks(q), in_chunks(k), in_chunks(v)
    # The delta rule reads the state twice: with the query, and with the key, to see what is stored
    # there already.
    readers = q[..., None, :] if beta is None else torch.stack((q, k), dim=-2)
    scores, readers, writers, total_decay = _within_chunks(readers, k, in_chunks(decay, filler=1.0))
    query_scores, *key_scores = scores.unbind(-2)
    query_scores = query_scores + torch.diag_embed((q * k).sum(-1))
    solutions: tuple[Tensor | None, ...] = (None,) * len(k)
    if beta is not None:  # each write is corrected by the chunk's earlier ones: a triangular system
        beta = in_chunks(beta[..., None])
        solutions = torch.linalg.solve_triangular(
            beta * key_scores[0], torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
        ).unbind()

    state = state.flatten(0, 1)  # [batch x heads, key width, value width]
    outputs = []
    chunks = (
        x.unbind() for x in (readers.flatten(2, 3), writers.mT, total_decay.mT, v, query_scores)
    )
    for reader, writer, fading, written, score, solution in zip(*chunks, solutions, strict=True):
        output = torch.bmm(reader, state)
        if solution is not None:
            output, stored = output.unflatten(1, (size, 2)).unbind(2)
            written = torch.bmm(solution, written - stored)
        outputs.append(
            torch.baddbmm(output, score, written).unflatten(0, (batch, heads)).transpose(1, 2)
        )
        state = (state * fading).baddbmm_(writer, written)
    return torch.cat(outputs, dim=1)[:, :length], state.unflatten(0, (batch, heads))


def _within_chunks(
    readers: Tensor, keys: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The part of each chunk's work that does not depend on the state.

    `readers` is [..., size, count, width], and `keys` is [..., size, width].

    Gives the readers' scores on each earlier key, [..., size, count, size]; the readers decayed
    from the chunk's start; the keys decayed to its end; and the whole chunk's decay.
    """
    if decay.shape[-1] > 1:
        return _merge_blocks(readers, keys, decay)
    ones = torch.ones_like(decay)  # one decay for all channels can be applied after the matmuls
    between, from_start, to_end, total = _merge_blocks(ones[..., None], ones, decay)
    scores = (readers.flatten(-3, -2) @ keys.mT).unflatten(-2, readers.shape[-3:-1])
    return scores * between, readers * from_start, keys * to_end, total


def _pairs(blocks: Tensor) -> tuple[Tensor, ...]:
    """The left and the right block of each neighbouring pair."""
    return blocks.unflatten(0, (-1, 2)).unbind(1)


def _merge_blocks(
    readers: Tensor, keys: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Neighbouring blocks of 1, 2, 4... tokens merge, until one is left.

    In a block, readers are decayed from its start and keys to its end. So the scores of a right
    block on its left neighbour are one plain matmul.
    """
    *outer, size, count, width = readers.shape
    # Each is [blocks, its rows, width].
    readers = (readers * decay[..., None, :]).reshape(-1, count, width)
    keys = keys.reshape(-1, 1, width)
    total = decay.reshape(-1, 1, width)
    scores = readers.new_zeros(len(readers), count, 1)
    for _ in range(size.bit_length() - 1):
        left_readers, right_readers = _pairs(readers)
        left_keys, right_keys = _pairs(keys)
        left_total, right_total = _pairs(total)
        upper, lower = _pairs(scores)
        across = torch.bmm(right_readers, left_keys.mT)
        # The merged scores are the block matrix [[upper, 0], [across, lower]].
        scores = torch.cat(
            (pad(upper, (0, upper.shape[-1])), torch.cat((across, lower), dim=2)), dim=1
        )
        readers = torch.cat((left_readers, right_readers * left_total), dim=1)
        keys = torch.cat((left_keys * right_total, right_keys), dim=1)
        total = left_total * right_total
    return (
        scores.view(*outer, size, count, size),
        readers.view(*outer, size, count, width),
        keys.view(*outer, size, width),
        total.view(*outer, 1, width),
    )
