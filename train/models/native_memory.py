"""What the native model keeps for its backward pass, estimated from its shapes.

All sizes are bytes per token.
"""

from dataclasses import dataclass
from typing import Any

import torch

from tokenmill.modeling import fla_kernels
from tokenmill.modeling.masks import TILED
from tokenmill.modeling.recurrence import CHUNK
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.models.head_loss import HeadLoss
from tokenmill.train.models.recomputation import RECOMPUTED_BLOCKS
from tokenmill.train.ops import banded_attention

# What the PyTorch scan keeps for each number of a key.
KEY_FLOATS = {"kda": 45, "gdn": 16, "gla": 30}


@dataclass(frozen=True)
class NativeActivations:
    config: Any  # a completed TokenmillConfig
    runtime: Runtime
    seq_len: int
    neighbors: int

    def total_bytes(self, batch_size: int, layers: int) -> float:
        config = self.config
        tokens = batch_size * self.seq_len // self.runtime.parallel.context
        body = layers * self.block
        if self.runtime.recompute:
            body = layers * self.kept_through_recomputation + RECOMPUTED_BLOCKS * self.block
        kept = tokens * (body + self.retrieval + 4 * self.hidden)
        # The loss and an MLP's backward pass each need room briefly, but not at the same time.
        head = HeadLoss.peak_bytes(self.runtime, tokens, config.vocab_size, config.hidden_size)
        return kept + max(head, tokens * self.mlp)

    @property
    def itemsize(self) -> int:
        return self.runtime.dtype.itemsize

    @property
    def hidden(self) -> int:
        return self.itemsize * self.config.hidden_size

    @property
    def own_hidden(self) -> float:
        """Tensor-parallel ranks share the residual stream out."""
        return self.hidden / self.runtime.parallel.tensor

    @property
    def kept_through_recomputation(self) -> float:
        if self.runtime.recompute != "selective":
            return self.own_hidden
        config = self.config
        heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
        mixer = self.itemsize * heads * config.head_dim / self.runtime.parallel.tensor
        return 3 * self.own_hidden + mixer  # the input, and what the mixer and the MLP add

    @property
    def block(self) -> float:
        config = self.config
        # Each norm's input, and its output once that is gathered for the matmuls.
        norms = 2 * self.own_hidden + 2 * self.hidden
        shortcuts = self.own_hidden * (config.embedding_shortcut + config.unet_shortcuts / 2)
        mean_mixer = sum(map(self.mixer, config.mixers)) / len(config.mixers)
        return norms + shortcuts + self.mlp + mean_mixer / self.runtime.parallel.tensor

    @property
    def mlp(self) -> float:
        config = self.config
        copies = 2  # before and after the activation
        if config.gated_mlp:
            is_fused = self.runtime.compiled or self.runtime.attention == TILED
            copies = 3 if is_fused else 4
        numbers = copies * config.intermediate_size
        if config.num_experts:
            # A token's rows: their inputs, their inner activations, and those once weighed.
            row = config.hidden_size + (copies + 1) * config.moe_intermediate_size
            sparse = config.num_experts_per_tok * row
            sparse += copies * (config.shared_expert_intermediate_size or 0)
            share = len(config.sparse_layers) / config.num_hidden_layers
            numbers = share * sparse + (1 - share) * numbers
        return self.itemsize * numbers / self.runtime.parallel.tensor

    @property
    def retrieval(self) -> float:
        config = self.config
        if not config.retrieval_layers:
            return 0
        encoder = (config.retrieval_encoder_layers + 0.5) * (10 * self.hidden + self.mlp)
        cross_attention = 4 * self.hidden * len(config.retrieval_layers)
        retrieved_tokens = 2 * self.neighbors  # each neighbour comes with its continuation
        return retrieved_tokens * (encoder + cross_attention)

    def mixer(self, kind: str) -> float:
        return self.attention if kind in ("attention", "none") else self.recurrent(kind)

    @property
    def attention(self) -> float:
        config = self.config
        heads = config.num_attention_heads
        queries = heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        before_norms = queries + keys if config.qk_norm else 0

        # The values keep the whole output of the fused matmul alive.
        if self.runtime.attention == TILED:
            numbers = 3 * (queries + keys)
        elif self.runtime.attention == banded_attention.NAME:
            scores = heads * (self.seq_len + banded_attention.BAND) // 2
            numbers = 4 * queries + before_norms + scores
        else:
            numbers = 2 * (queries + keys) + before_norms
            # SDPA then falls back to plain matmuls.
            if config.attention_dropout and not self.runtime.on_gpu:
                numbers += 3 * heads * self.seq_len
        return self.itemsize * numbers

    def recurrent(self, kind: str) -> float:
        config = self.config
        keys = config.linear_num_heads * config.linear_key_head_dim
        values = config.linear_num_heads * config.linear_value_head_dim
        if self.runs_on_fla:  # which recomputes what lies within a chunk
            return self.itemsize * (10 * keys + 12 * values)
        per_key = KEY_FLOATS.get(kind, max(KEY_FLOATS.values()))
        per_value = 10 + config.linear_key_head_dim / CHUNK
        return 4 * (per_key * keys + per_value * values)

    @property
    def runs_on_fla(self) -> bool:
        if not self.runtime.on_gpu or self.config.linear_key_head_dim > fla_kernels.LONGEST_KEY:
            return False
        is_only_planned = not torch.cuda.is_available()  # a plan assumes that fla-core is there
        return is_only_planned or fla_kernels.fla_runs_on("cuda", fla_kernels.LONGEST_KEY)
