"""The fields that define a model, and the rules between them.

Only the standard library is imported here, so that a recipe is checked before torch loads.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(kw_only=True, repr=False)
class Architecture:
    """The defaults are Llama's. Fields left at None are derived from the others."""

    vocab_size: int = 32000
    unpadded_vocab_size: int | None = None  # ids from here on are padding: never predicted, never generated
    hidden_size: int = 768
    intermediate_size: int | None = None
    num_hidden_layers: int = 12
    layer_pattern: list[Literal["attention"]] = field(default_factory=lambda: ["attention"])

    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    qk_norm: bool = False
    attention_bias: bool = False
    attention_output_bias: bool | None = None

    position_embedding_type: Literal["rope", "learned", "none"] = "rope"
    max_position_embeddings: int = 2048
    rope_parameters: dict[str, Any] | None = None

    hidden_act: str = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    norm_type: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    rms_norm_eps: float = 1e-6  # of either norm type
    tie_word_embeddings: bool = False

    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    embedding_dropout: float = 0.0
    initializer_range: float = 0.02
    depth_scaled_init: bool = False  # divides the spread of the projections into the residual by sqrt(2 x layers)

    def complete(self) -> None:
        """Derive the fields left at None. Raises ValueError where the fields contradict each other."""
        self._check_ranges()
        width = self.hidden_size
        heads = self.num_attention_heads = self.num_attention_heads or max(1, width // (self.head_dim or 64))
        if self.head_dim is None and width % heads:
            nearest = min((n for n in range(1, width + 1) if width % n == 0), key=lambda n: abs(n - heads))
            raise ValueError(
                f"num_attention_heads ({heads}) does not divide hidden_size ({width}). "
                f"Use {nearest} heads, or set head_dim."
            )
        self.head_dim = self.head_dim or width // heads
        self.num_key_value_heads = self.num_key_value_heads or heads
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) does not divide num_attention_heads ({heads}). "
                f"Use one of {[n for n in range(1, heads + 1) if heads % n == 0]}."
            )
        if self.position_embedding_type == "rope" and self.head_dim % 2:
            raise ValueError(f"RoPE rotates pairs, but a head has {self.head_dim} dimensions. Set an even head_dim.")
        if self.intermediate_size is None:
            self.intermediate_size = -(-8 * width // (3 * 64)) * 64 if self.gated_mlp else 4 * width
        if self.attention_output_bias is None:
            self.attention_output_bias = self.attention_bias

    def _check_ranges(self) -> None:
        for name in (
            *("vocab_size", "unpadded_vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
            *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"),
            "initializer_range",
        ):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        for name in ("attention_dropout", "hidden_dropout", "embedding_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if self.position_embedding_type not in ("rope", "learned", "none"):
            raise ValueError(f"position_embedding_type is rope, learned or none, not {self.position_embedding_type}.")
        if not self.layer_pattern:
            raise ValueError("layer_pattern is empty. Use [attention].")
