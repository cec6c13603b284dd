"""How much memory a device needs, estimated from shapes alone."""

from dataclasses import dataclass

from tokenmill.modeling import TokenmillConfig
from tokenmill.modeling.fused_loss import chunk_rows
from tokenmill.train import cpu_attention

MIB = 2**20
BASE = {"cpu": 480 * MIB, "cuda": 1536 * MIB}  # libraries; the CUDA context and workspaces
SLACK = {"cpu": 1.2, "cuda": 1.1}  # what the allocator holds beyond the activations that it hands out
SHARDED = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp2": 3}  # moments; also gradients; also weights


@dataclass(frozen=True)
class Footprint:
    """All that decides memory, but for the micro-batch's shape."""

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
    muon_parameters: int  # they have one moment, not two

    def total(self, rows: int, seq_len: int) -> int:
        """On a CPU, the whole process."""
        passing = self.activations(rows, seq_len) * SLACK[self.device]
        # On a CPU, the copy that a checkpoint is written from lies in the same memory, partly in freed pages.
        snapshot = self.checkpoint_bytes / self.devices / 2 if self.device == "cpu" else 0
        return int(BASE[self.device] + self.state() + passing + snapshot)

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.parameters - 4 * self.muon_parameters

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def state(self) -> float:
        """Weights, gradients and optimizer."""
        level = SHARDED[self.engine]
        moments, gradients, weights = (1 / self.devices if level >= needed else 1 for needed in (1, 2, 3))
        if self.engine.startswith("zero"):  # a working copy beside the fp32 masters
            away = self.device == "cuda" and self.offload != "none"
            working = 0 if away and self.offload == "all" else self.width * weights
            per_parameter = working + (self.width * gradients if away else 4 * gradients + 16 * moments)
        else:
            per_parameter = 4 * weights + 4 * gradients + 8 * moments + (2 if level == 0 and self.width == 2 else 0)
        if not (self.device == "cuda" and self.offload != "none"):
            per_parameter -= 4 * moments * self.muon_parameters / self.parameters
        tables = self.config.vocab_size * self.config.hidden_size * (1 if self.config.tie_word_embeddings else 2)
        value_width = (self.config.num_key_value_heads or 0) * (self.config.head_dim or 0)
        tables += self.config.value_tables * self.config.vocab_size * value_width
        block = (self.parameters - tables) / self.config.num_hidden_layers
        gathered = (self.width + 4) * (tables + 2 * block) if level == 3 else 0
        return per_parameter * self.parameters + gathered

    def activations(self, rows: int, seq_len: int) -> float:
        config, tokens = self.config, rows * seq_len
        assert (
            config.num_attention_heads and config.num_key_value_heads and config.head_dim and config.intermediate_size
        )
        hidden, heads = config.hidden_size, config.num_attention_heads
        queries, keys = heads * config.head_dim, config.num_key_value_heads * config.head_dim
        # Per token and block: what the backward pass needs. Compiling recomputes the cheap steps instead.
        norms = 2 * hidden * (4 + self.width + (0 if self.compiled else 4))
        mlp = config.intermediate_size * ((4 if config.gated_mlp else 2) - (self.compiled and config.gated_mlp))
        attention = 2 * queries + 2 * keys + (queries + keys) * config.qk_norm
        if self.attention == cpu_attention.NAME:
            attention = 4 * queries + (queries + keys) * config.qk_norm + heads * (seq_len + cpu_attention.BAND) // 2
        elif self.device == "cpu" and config.attention_dropout:  # SDPA then falls back to plain products
            attention += 3 * heads * seq_len
        block = (
            norms
            + self.width * (mlp + attention)
            + 4 * hidden * (config.embedding_shortcut + config.unet_shortcuts / 2)
        )
        layers = config.num_hidden_layers
        # One block is recomputed at a time, but with its gradients and the holes it leaves it takes about three.
        body = layers * hidden * 4 + 3 * block if self.recompute else layers * block
        logits = min(tokens, chunk_rows(config.vocab_size, self.device)) * config.vocab_size
        head = 2 * logits * (4 if self.width == 4 else 3) + 4 * config.vocab_size * hidden
        return tokens * (body + 16 * hidden) + max(head, tokens * self.width * mlp)
