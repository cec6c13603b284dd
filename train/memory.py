"""How much memory a device needs, estimated from shapes alone."""

from dataclasses import dataclass

from tokenmill.modeling import TokenmillConfig
from tokenmill.modeling.fused_loss import chunk_rows
from tokenmill.modeling.masks import TILED
from tokenmill.modeling.recurrence import CHUNK
from tokenmill.train import layout
from tokenmill.train.choices import ENGINES, EngineKind
from tokenmill.train.ops import banded_attention
from tokenmill.train.recipe import Parallel

MIB = 2**20
BASE = {"cpu": 480 * MIB, "cuda": 1536 * MIB}  # libraries; the CUDA context and workspaces
SLACK = {"cpu": 1.2, "cuda": 1.1}  # what the allocator holds beyond the activations that it hands out
KEY_FLOATS = {"kda": 45, "gdn": 16, "gla": 30}  # what the PyTorch scan keeps for each number of a key


@dataclass(frozen=True)
class Footprint:
    """All that decides memory, but for the micro-batch's shape. In a pipeline it is the first stage's, the fullest."""

    config: TokenmillConfig
    parameters: int
    device: str
    devices: int
    engine: str
    offload: str
    precision: str
    attention: str
    compiled: bool
    recompute: bool
    moments: int  # numbers in the optimizer's state
    parallel: Parallel
    neighbors: int
    on_fla: bool
    batch: int  # the most rows in a step

    def total(self, rows: int, seq_len: int) -> int:
        """On a CPU, the whole process."""
        passing = self.activations(rows, seq_len) * SLACK[self.device]
        # On a CPU, the copy that a checkpoint is written from lies in the same memory, partly in freed pages.
        snapshot = self.checkpoint_bytes / self.devices / 2 if self.device == "cpu" else 0
        return int(BASE[self.device] + self.state() + passing + self.buffers(rows, seq_len) + snapshot)

    @property
    def kind(self) -> EngineKind:
        return ENGINES[self.engine]

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * (self.parameters + self.moments)

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def replicas(self) -> int:
        return self.parallel.replicas(self.devices)

    @property
    def tables(self) -> int:
        config = self.config
        value_width = (config.num_key_value_heads or 0) * (config.head_dim or 0)
        copies = 1 if config.tie_word_embeddings else 2
        return config.vocab_size * (config.hidden_size * copies + config.value_tables * value_width)

    @property
    def held(self) -> float:
        """The parameters of one rank's part, before the replicas share them out."""
        if (stages := self.parallel.pipeline) == 1:
            return self.parameters / self.parallel.tensor
        embedding = self.config.vocab_size * self.config.hidden_size
        return ((self.parameters - self.tables) / stages + embedding) / self.parallel.tensor

    def state(self) -> float:
        """Weights, gradients and optimizer."""
        level, per_moments = self.kind.shards, 4 * self.moments / self.parameters
        moments, gradients, weights = (1 / self.replicas if level >= needed else 1 for needed in (1, 2, 3))
        if self.kind.on_deepspeed:  # a working copy beside the fp32 masters
            away = self.device == "cuda" and self.offload != "none"
            working = 0 if away and self.offload == "all" else self.width * weights
            per_parameter = working + (self.width * gradients if away else 4 * gradients + (8 + per_moments) * moments)
        else:
            working = 2 if self.width == 2 and level == 0 else 0  # FSDP2 casts only what it has gathered
            per_parameter = working + 4 * weights + 4 * gradients + per_moments * moments
        block = (self.parameters - self.tables) / self.config.num_hidden_layers
        gathered = self.held if self.parallel.pipeline > 1 else (self.tables + 2 * block) / self.parallel.tensor
        return per_parameter * self.held + ((self.width + 4) * gathered if level == 3 else 0)

    @property
    def own_layers(self) -> int:
        return self.config.num_hidden_layers // self.parallel.pipeline

    @property
    def layers_under_way(self) -> int:
        """Forward passes of a layer that wait for their backward pass, at most."""
        stages, size = self.parallel.pipeline, layout.layers_per_part(self.parallel, self.config.num_hidden_layers)
        parts = self.own_layers // size
        return size * (stages if parts == 1 else (parts - 1) * stages + 2 * (stages - 1) + 1)

    def _buffer(self, rows: int, seq_len: int) -> int:
        """What a pipeline stage receives for one micro-batch: a hidden state and a gradient for each of its parts."""
        parts = len(layout.parts_of(self.parallel, self.config.num_hidden_layers, 0))
        return 2 * parts * rows * seq_len * self.config.hidden_size * self.width

    def round_size(self, count: int, rows: int, seq_len: int) -> int:
        """How many of a step's `count` micro-batches go through the pipeline in one run of its schedule."""
        return layout.round_size(self.parallel, self.config.num_hidden_layers, count, self._buffer(rows, seq_len))

    def buffers(self, rows: int, seq_len: int) -> int:
        count = max(1, self.batch // self.replicas // rows)
        return self.round_size(count, rows, seq_len) * self._buffer(rows, seq_len) * (self.parallel.pipeline > 1)

    def activations(self, rows: int, seq_len: int) -> float:
        config, tokens, tensor = self.config, rows * seq_len, self.parallel.tensor
        assert config.intermediate_size
        # Per token and block: what the backward pass needs. Compiling recomputes the cheap steps instead.
        hidden, layers = config.hidden_size, self.layers_under_way
        norm = 2 * self.width * hidden
        inner_copies = 2  # before and after the activation
        if config.gated_mlp:
            inner_copies = 3 if self.compiled or self.attention == TILED else 4
        mlp = inner_copies * config.intermediate_size / tensor
        mixer = sum(self._mixer(kind, seq_len) for kind in config.mixers) / len(config.mixers) / tensor
        shortcuts = hidden * (config.embedding_shortcut + config.unet_shortcuts / 2)
        block = 2 * norm + self.width * (mlp + shortcuts) + mixer
        # One block is recomputed at a time, but with its gradients and the holes it leaves it takes about three.
        body = layers * hidden * self.width + 3 * block if self.recompute else layers * block
        if config.retrieval_layers:  # each token has twice as many retrieved ones as it has neighbours
            encoder = ((config.retrieval_encoder_layers or 0) + 0.5) * (2 * norm + self.width * (mlp + 6 * hidden))
            body += 2 * self.neighbors * (encoder + 4 * self.width * hidden * len(config.retrieval_layers))
        vocabulary = config.vocab_size // tensor
        logits = min(tokens, chunk_rows(vocabulary, hidden, self.device)) * vocabulary
        head = 2 * logits * (4 if self.width == 4 else 3) + 4 * vocabulary * hidden
        return tokens * (body + 4 * self.width * hidden) + max(head, tokens * self.width * mlp)

    def _mixer(self, kind: str, seq_len: int) -> float:
        config = self.config
        if kind not in ("attention", "none"):
            assert config.linear_num_heads and config.linear_key_head_dim and config.linear_value_head_dim
            keys, values = (
                config.linear_num_heads * n for n in (config.linear_key_head_dim, config.linear_value_head_dim)
            )
            if self.on_fla:  # which recomputes what lies within a chunk
                return self.width * (10 * keys + 12 * values)
            by_kind = KEY_FLOATS.get(kind, max(KEY_FLOATS.values()))
            return 4 * (by_kind * keys + (10 + config.linear_key_head_dim / CHUNK) * values)
        assert config.num_attention_heads and config.num_key_value_heads and config.head_dim
        heads = config.num_attention_heads
        queries, keys = heads * config.head_dim, config.num_key_value_heads * config.head_dim
        attention = 2 * queries + 2 * keys + (queries + keys) * config.qk_norm
        if self.attention == TILED:  # the values keep the whole output of the fused product alive
            attention += (queries + keys) * (not config.qk_norm)
        elif self.attention == banded_attention.NAME:
            attention = 4 * queries + (queries + keys) * config.qk_norm + heads * (seq_len + banded_attention.BAND) // 2
        elif self.device == "cpu" and config.attention_dropout:  # SDPA then falls back to plain products
            attention += 3 * heads * seq_len
        return self.width * attention

    def traffic(self, rows: int, micro: int, seq_len: int) -> dict[str, int]:
        """The bytes that one device sends in a step of `rows`, by kind of parallelism, with ring collectives."""
        parallel, ring = self.parallel, (self.replicas - 1) / self.replicas
        tokens, passes = rows // self.replicas * seq_len, rows // self.replicas // micro
        level, hidden = self.kind.shards, tokens * self.config.hidden_size
        data = {0: 8, 1: 8 + self.width, 2: 4 * passes + self.width, 3: (4 + 2 * self.width) * passes}[level]
        if level == 3 and parallel.pipeline > 1:  # gathered and reduced once a round
            data = (4 + self.width) * passes // self.round_size(passes, micro, seq_len)
        parts = len(layout.parts_of(parallel, self.config.num_hidden_layers, 0)) * (parallel.pipeline > 1)
        return {
            "data": int(ring * data * self.held),
            "pipeline": 2 * parts * hidden * self.width,
            "tensor": int(4 * self.own_layers * hidden * self.width * 2 * (parallel.tensor - 1) / parallel.tensor),
        }
