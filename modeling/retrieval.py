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
    """Retrieved text: embeddings up to the first retrieval layer, and encoded from there on."""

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
        self.head_dim = config.head_dim
        self.dropout = config.attention_dropout
        width = config.hidden_size
        inner = config.num_attention_heads * config.head_dim
        self.q_proj = nn.Linear(width, inner, config.attention_bias)
        self.k_proj = nn.Linear(width, inner, config.attention_bias)
        self.v_proj = nn.Linear(width, inner, config.attention_bias)
        self.o_proj = output(inner, width, bool(config.attention_output_bias))

    @property
    def projections(self) -> list[nn.Linear]:
        return [self.k_proj, self.v_proj]

    def forward(self, x: Tensor, source: Tensor, is_real: Tensor, first: int = 0) -> Tensor:
        """x and source are [batch, passages, tokens, width].

        Positions restart in each passage, x's from `first`.
        """
        by_head = (-1, self.head_dim)
        # Each becomes [batch, passages x tokens, heads, head_dim].
        query = self._rotate(self.q_proj(x).unflatten(-1, by_head), first).flatten(1, 2)
        key, value = (projected.unflatten(-1, by_head) for projected in self.project(source))
        key = self._rotate(key, first=0).flatten(1, 2)
        value = value.flatten(1, 2)

        is_real = is_real.flatten(1)[:, None]  # [batch, 1, keys]
        # A softmax over no keys is NaN, so such queries see every key and their output is zeroed.
        has_keys = is_real.any(-1, keepdim=True)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        mask = (is_real | ~has_keys)[:, None]
        dropout = self.dropout if self.training else 0.0
        mixed = scaled_dot_product_attention(query, key, value, mask, dropout)
        return (self.o_proj(mixed.transpose(1, 2).flatten(2)) * has_keys).view(x.shape)

    def flops(self, queries: int, sources: int, seen: int) -> int:
        """Per decoder token, with so many queries and source tokens, and `seen` keys per query."""
        per_query = matmul_flops(self.q_proj, self.o_proj) + 12 * self.q_proj.out_features * seen
        return queries * per_query + sources * matmul_flops(self.k_proj, self.v_proj)

    def _rotate(self, x: Tensor, first: int) -> Tensor:
        pairs = self.head_dim // 4
        positions = torch.arange(first, first + x.shape[-3], device=x.device)
        exponents = torch.arange(pairs, dtype=torch.float32, device=x.device) / pairs
        frequencies = ROTARY_BASE**-exponents
        angles = positions[:, None, None] * frequencies
        return rotate(x, angles.cos(), angles.sin())


class EncoderLayer(nn.Module):
    def __init__(self, config: TokenmillConfig, is_conditioned: bool) -> None:
        super().__init__()
        self.input_layernorm = build_norm(config)
        self.self_attn = CrossAttention(config)
        self.chunk_layernorm = build_norm(config) if is_conditioned else None
        self.chunk_attn = CrossAttention(config) if is_conditioned else None
        self.post_attention_layernorm = build_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, x: Tensor, is_real: Tensor, chunks: Tensor) -> Tensor:
        """x is [chunks, neighbours, tokens, width].

        Each neighbour sees itself, and the chunk that retrieved it.
        """
        # [chunks x neighbours, 1, tokens, width]
        normed = self.input_layernorm(x).flatten(0, 1)[:, None]
        x = x + self.dropout(self.self_attn(normed, normed, is_real.flatten(0, 1))).view(x.shape)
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
        x = self.norm(x)
        size = self.chunk_length
        if self.encoder:
            neighbors = self._encode(x, neighbors, cache or RetrievalCache())
        chunks = neighbors.states.shape[1]
        if not chunks:
            return torch.zeros_like(x), neighbors
        # The first position to see the first of these chunks, counted within this call. It may lie
        # before the call.
        start = max(1, neighbors.offset // size) * size - 1 - neighbors.offset
        end = start + chunks * size - x.shape[1]
        # Negative padding crops. The result is [batch x chunks, 1, chunk length, width].
        windows = pad(x, (0, 0, -start, end)).reshape(-1, 1, size, x.shape[-1])
        source = neighbors.states.flatten(0, 1)
        is_real = neighbors.is_real.flatten(0, 1)
        added = self.cross_attn(windows, source, is_real, first=size - 1)
        return pad(added.view(len(x), chunks * size, -1), (0, 0, start, -end)), neighbors

    def flops(self, neighbors: int) -> int:
        """Training FLOPs per token of the decoder.

        A neighbour with its continuation is two chunks long.
        """
        size = self.chunk_length
        retrieved = 2 * neighbors  # retrieved tokens per decoder token
        total = self.cross_attn.flops(queries=1, sources=retrieved, seen=retrieved * size)
        for layer in self.encoder.children():
            assert isinstance(layer, EncoderLayer)
            total += layer.self_attn.flops(queries=retrieved, sources=retrieved, seen=2 * size)
            total += retrieved * matmul_flops(layer.mlp)
            if layer.chunk_attn:
                total += layer.chunk_attn.flops(queries=retrieved, sources=1, seen=size)
        return total

    def _encode(self, x: Tensor, given: Neighbors, cache: RetrievalCache) -> Neighbors:
        assert self.encoder_norm is not None
        states = x if cache.pending is None else torch.cat((cache.pending, x), dim=1)
        whole = states.shape[1] // self.chunk_length * self.chunk_length  # tokens in whole chunks
        encoded = given.states
        is_real = given.is_real
        if whole:
            chunks = states[:, :whole].reshape(-1, self.chunk_length, x.shape[-1])
            hidden = encoded.flatten(0, 1)  # [batch x chunks, neighbours, tokens, width]
            for layer in self.encoder:
                hidden = layer(hidden, is_real.flatten(0, 1), chunks)
            encoded = self.encoder_norm(hidden).view(encoded.shape)

        # This call's first tokens still see the neighbours of the last chunk before it.
        if cache.encoded is not None and cache.is_real is not None:
            encoded = torch.cat((cache.encoded, encoded), dim=1)
            is_real = torch.cat((cache.is_real, is_real), dim=1)
        cache.pending = states[:, whole:]
        cache.encoded = encoded[:, -1:]
        cache.is_real = is_real[:, -1:]
        return Neighbors(encoded, is_real, given.offset)
