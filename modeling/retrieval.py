"""Retro: an encoder for retrieved neighbours, and chunked cross-attention to them.

Chunk u is positions u m to u m + m - 1. Its neighbours were found with all of those tokens, so they
are first seen from its last position, and up to the last but one of the next chunk.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from .configuration_tokenmill import TokenmillConfig
from .layers import MLP, ResidualProjection, SharedInput, ZeroProjection, build_norm, matmul_flops
from .rotary import rotate

ROTARY_BASE = 10_000.0


@dataclass
class RetrievalCache:
    """What decoding keeps beside Transformers' cache.

    Pass the same one, empty at first, to each call.
    """

    length: int = 0
    pending: Tensor | None = None  # the decoder's states in the chunk that is not whole yet
    encoded: Tensor | None = None  # the last whole chunk's neighbours
    is_real: Tensor | None = None


class Neighbors(NamedTuple):
    """On their way through the blocks: embeddings up to the first retrieval layer, encoded from
    there on.
    """

    states: Tensor  # [batch, chunks, neighbours, tokens, width]
    is_real: Tensor  # [batch, chunks, neighbours, tokens]
    offset: int  # the tokens before this call


class CrossAttention(SharedInput):
    """From every query to every real key.

    Half of each head rotates with the position, whatever the decoder uses.
    """

    def __init__(
        self, config: TokenmillConfig, output: type[ResidualProjection] = ResidualProjection
    ) -> None:
        super().__init__()
        assert config.head_dim and config.num_attention_heads
        self.head_dim, self.dropout = config.head_dim, config.attention_dropout
        width, inner = config.hidden_size, config.num_attention_heads * config.head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(width, inner, config.attention_bias) for _ in range(3)
        )
        self.o_proj = output(inner, width, bool(config.attention_output_bias))

    @property
    def projections(self) -> list[nn.Linear]:
        return [self.k_proj, self.v_proj]

    def forward(self, x: Tensor, source: Tensor, is_real: Tensor, first: int = 0) -> Tensor:
        """x and source are [rows, passages, tokens, width].

        Positions restart in each passage, x's from `first`.
        """
        query = self._rotate(self.q_proj(x).unflatten(-1, (-1, self.head_dim)), first).flatten(1, 2)
        key, value = (
            projected.unflatten(-1, (-1, self.head_dim)) for projected in self.project(source)
        )
        key, value = self._rotate(key, 0).flatten(1, 2), value.flatten(1, 2)
        is_real = is_real.flatten(1)[:, None]
        # A softmax over nothing is NaN, so such rows see all and get 0.
        has_keys = is_real.any(-1, keepdim=True)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        mixed = scaled_dot_product_attention(
            query, key, value, (is_real | ~has_keys)[:, None], dropout
        )
        return (self.o_proj(mixed.transpose(1, 2).flatten(2)) * has_keys).view(x.shape)

    def flops(self, queries: int, sources: int, seen: int) -> int:
        """Per token of the decoder, for so many queries and source tokens, and `seen` keys for each
        query.
        """
        per_query = matmul_flops(self.q_proj, self.o_proj) + 12 * self.q_proj.out_features * seen
        return queries * per_query + sources * matmul_flops(self.k_proj, self.v_proj)

    def _rotate(self, x: Tensor, first: int) -> Tensor:
        pairs = self.head_dim // 4
        positions = torch.arange(first, first + x.shape[-3], device=x.device)
        frequencies = ROTARY_BASE ** -(
            torch.arange(pairs, dtype=torch.float32, device=x.device) / pairs
        )
        angles = positions[:, None, None] * frequencies
        return rotate(x, angles.cos(), angles.sin())


class EncoderLayer(nn.Module):
    def __init__(self, config: TokenmillConfig, is_conditioned: bool) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = build_norm(config), CrossAttention(config)
        self.chunk_layernorm = build_norm(config) if is_conditioned else None
        self.chunk_attn = CrossAttention(config) if is_conditioned else None
        self.post_attention_layernorm, self.mlp = build_norm(config), MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, x: Tensor, is_real: Tensor, chunks: Tensor) -> Tensor:
        """x is [chunks, neighbours, tokens, width].

        Each neighbour sees itself, and the chunk that retrieved it.
        """
        each = self.input_layernorm(x).flatten(0, 1)[:, None]
        x = x + self.dropout(self.self_attn(each, each, is_real.flatten(0, 1))).view(x.shape)
        if self.chunk_attn and self.chunk_layernorm:
            all_real = is_real.new_ones(chunks.shape[:2])
            x = x + self.dropout(
                self.chunk_attn(self.chunk_layernorm(x), chunks[:, None], all_real)
            )
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Retrieval(nn.Module):
    """A block's chunked cross-attention. That of the first such block also holds the encoder."""

    def __init__(self, config: TokenmillConfig, is_first: bool) -> None:
        super().__init__()
        assert config.retrieval_chunk_length and config.retrieval_encoder_layers
        self.chunk_length = config.retrieval_chunk_length
        self.norm = build_norm(config)
        # So that a retrofit starts as the model it was.
        self.cross_attn = CrossAttention(config, ZeroProjection)
        layers = range(config.retrieval_encoder_layers if is_first else 0)
        self.encoder = nn.ModuleList(
            EncoderLayer(config, is_conditioned=index == 0) for index in layers
        )
        self.encoder_norm = build_norm(config) if is_first else None

    def forward(
        self, x: Tensor, neighbors: Neighbors, cache: RetrievalCache | None
    ) -> tuple[Tensor, Neighbors]:
        """What to add to x, and the neighbours for the next retrieval layer."""
        x, size = self.norm(x), self.chunk_length
        if self.encoder:
            neighbors = self._encode(x, neighbors, cache or RetrievalCache())
        if not (chunks := neighbors.states.shape[1]):
            return torch.zeros_like(x), neighbors
        # The first position to see the first of these chunks, counted within this call. It may lie
        # before the call.
        start = max(1, neighbors.offset // size) * size - 1 - neighbors.offset
        end = start + chunks * size - x.shape[1]
        windows = pad(x, (0, 0, -start, end)).reshape(-1, 1, size, x.shape[-1])
        source, is_real = neighbors.states.flatten(0, 1), neighbors.is_real.flatten(0, 1)
        added = self.cross_attn(windows, source, is_real, first=size - 1)
        return pad(added.view(len(x), chunks * size, -1), (0, 0, start, -end)), neighbors

    def flops(self, neighbors: int) -> int:
        """Training FLOPs per token of the decoder.

        A neighbour with its continuation is two chunks long.
        """
        size, retrieved = self.chunk_length, 2 * neighbors
        total = self.cross_attn.flops(1, retrieved, retrieved * size)
        for layer in self.encoder.children():
            assert isinstance(layer, EncoderLayer)
            total += layer.self_attn.flops(
                retrieved, retrieved, 2 * size
            ) + retrieved * matmul_flops(layer.mlp)
            total += layer.chunk_attn.flops(retrieved, 1, size) if layer.chunk_attn else 0
        return total

    def _encode(self, x: Tensor, given: Neighbors, cache: RetrievalCache) -> Neighbors:
        assert self.encoder_norm is not None
        states = x if cache.pending is None else torch.cat((cache.pending, x), dim=1)
        whole = states.shape[1] // self.chunk_length * self.chunk_length
        encoded, is_real = given.states, given.is_real
        if whole:
            chunks, rows = (
                states[:, :whole].reshape(-1, self.chunk_length, x.shape[-1]),
                encoded.flatten(0, 1),
            )
            for layer in self.encoder:
                rows = layer(rows, is_real.flatten(0, 1), chunks)
            encoded = self.encoder_norm(rows).view(encoded.shape)
        if cache.encoded is not None and cache.is_real is not None:
            encoded, is_real = (
                torch.cat((cache.encoded, encoded), dim=1),
                torch.cat((cache.is_real, is_real), dim=1),
            )
        cache.pending, cache.encoded, cache.is_real = (
            states[:, whole:],
            encoded[:, -1:],
            is_real[:, -1:],
        )
        return Neighbors(encoded, is_real, given.offset)
