"""The fields that define a model, and the rules between them.

Only the standard library is imported here, so that a recipe is checked before torch loads. A `#:`
comment beside or above a field is its meaning in the manual.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

Item = TypeVar("Item")
RECURRENT = ("kda", "gdn", "gla")
# Any other mixer is a subclass of `Recurrent`: one of those, or a plug-in's.
NOT_RECURRENT = ("attention", "none")
# In a field's annotation: a run that starts from trained weights may change it. The others decide
# what weights mean.
ADJUSTABLE = "adjustable"
EXPERT_FIELDS = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "first_k_dense_replace",
    "router",
    "norm_topk_prob",
)
POSITIVE_FIELDS = (
    "vocab_size",
    "unpadded_vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "initializer_range",
    "embedding_initializer_range",
    "attention_scale",
    "sliding_window",
    "final_logit_softcapping",
    "linear_num_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "retrieval_chunk_length",
    "retrieval_encoder_layers",
)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@dataclass(kw_only=True, repr=False)
class Architecture:
    """The defaults are Llama's. Fields left at None are derived from the others."""

    #: Rows in the embedding. In a recipe, by default the tokenizer's size, rounded up to a multiple
    #: of 64.
    vocab_size: int = 32000
    #: Ids from this one up are padding, and are never predicted. In a recipe, by default the
    #: tokenizer's size.
    unpadded_vocab_size: Annotated[int | None, ADJUSTABLE] = None
    hidden_size: int = 768  #: The model's width.
    #: The MLP's inner size; by default 8/3 of the width, rounded up to a multiple of 64, or 4 times
    #: the width without a gate.
    intermediate_size: int | None = None
    num_hidden_layers: int = 12  #: The number of blocks.
    #: Each layer's mixer: `attention`, `kda`, `gdn`, `gla`, or one from a plug-in. Layers after the
    #: first may have `none`.
    layer_pattern: list[str] = field(default_factory=lambda: ["attention"])

    num_attention_heads: int | None = None  #: By default the width divided by `head_dim`, or by 64.
    #: By default one per attention head. Fewer gives grouped-query attention.
    num_key_value_heads: int | None = None
    head_dim: int | None = None  #: By default width / heads.
    qk_norm: bool = False  #: RMSNorm on each head's queries and keys.
    attention_bias: bool = False  #: Biases on queries, keys and values.
    #: A bias on the output projection; by default as `attention_bias`.
    attention_output_bias: bool | None = None
    #: Multiplies the attention scores; by default 1 / sqrt(`head_dim`).
    attention_scale: float | None = None
    #: How many tokens each token attends to, including itself.
    sliding_window: Annotated[int | None, ADJUSTABLE] = None
    #: Each layer's window, as a fraction of `sliding_window`, or `null` for full attention.
    window_pattern: Annotated[list[float | None], ADJUSTABLE] = field(default_factory=lambda: [1.0])
    key_shift: bool = False  #: Take the non-rotary part of each key from the previous token.
    #: Which value-embedding table each layer uses, counted from 0, or `null` for none.
    value_embedding_pattern: list[int | None] = field(default_factory=lambda: [None])

    #: Heads in a recurrent mixer; by default width / `linear_key_head_dim`.
    linear_num_heads: int | None = None
    #: Their key size; by default width / heads, and at most 128.
    linear_key_head_dim: int | None = None
    linear_value_head_dim: int | None = None  #: Their value size; by default the key size.
    #: Kernel size of the short convolutions; by default 4. 0 removes them.
    linear_conv_kernel_dim: int | None = None

    #: Layers with cross-attention to retrieved neighbours, counted from 0.
    retrieval_layers: list[int] | None = None
    retrieval_chunk_length: int | None = None  #: Tokens per retrieval chunk; by default 64.
    retrieval_encoder_layers: int | None = None  #: Layers in the neighbour encoder; by default 2.

    position_embedding_type: Literal["rope", "learned", "none"] = "rope"  #: The position encoding.
    #: The context length. In a recipe, by default the longest `seq_len`.
    max_position_embeddings: Annotated[int, ADJUSTABLE] = 2048
    #: RoPE's base and scaling, as in Transformers; by default base 10,000.
    rope_parameters: Annotated[dict[str, Any] | None, ADJUSTABLE] = None

    num_experts: int | None = None  #: Replace each MLP with this many [experts](experts.md).
    num_experts_per_tok: int | None = None  #: Experts that each token is routed to; by default 2.
    #: Each expert's inner size; by default `intermediate_size` / `num_experts_per_tok`.
    moe_intermediate_size: int | None = None
    #: Add a shared expert of this inner size, which every token goes through.
    shared_expert_intermediate_size: int | None = None
    first_k_dense_replace: int = 0  #: Keep a dense MLP in this many first layers.
    #: How experts are scored. `sigmoid` balances them with a bias instead of a loss.
    router: Literal["softmax", "sigmoid"] = "softmax"
    #: Normalize the chosen experts' weights to sum to 1; by default if several are chosen.
    norm_topk_prob: bool | None = None

    hidden_act: str = "silu"  #: Any of Transformers' activations; `relu2` is the squared ReLU.
    gated_mlp: bool = True  #: Use a gated MLP, as in SwiGLU.
    mlp_bias: bool = False  #: Biases in the MLP.
    #: The norm before each mixer and MLP, and at the end.
    norm_type: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    rms_norm_eps: float = 1e-6  #: The epsilon of either norm type.
    norm_gain: bool = True  #: Give the norms learned weights.
    embedding_norm: bool = False  #: Add a norm after the embedding.
    #: Feed each block a learned mix of its input and the embedding.
    embedding_shortcut: bool = False
    #: Add each lower-half block's output to the input of its mirror in the upper half.
    unet_shortcuts: bool = False
    tie_word_embeddings: bool = False  #: Share weights between the embedding and the head.
    final_logit_softcapping: float | None = None  #: Soft-cap each logit z to cap x tanh(z / cap).

    attention_dropout: Annotated[float, ADJUSTABLE] = 0.0  #: Dropout on the attention weights.
    hidden_dropout: Annotated[float, ADJUSTABLE] = 0.0  #: Dropout on each mixer's and MLP's output.
    embedding_dropout: Annotated[float, ADJUSTABLE] = 0.0  #: Dropout on the embedding.
    #: The standard deviation of the initial matrices.
    initializer_range: Annotated[float, ADJUSTABLE] = 0.02
    #: The same for embeddings; by default `initializer_range`.
    embedding_initializer_range: Annotated[float | None, ADJUSTABLE] = None
    #: Initialize the projections into the residual stream sqrt(2 x layers) times smaller.
    depth_scaled_init: Annotated[bool, ADJUSTABLE] = False
    #: Initialize those projections, and an untied head, to 0.
    zero_init: Annotated[bool, ADJUSTABLE] = False

    def by_layer(self, pattern: list[Item]) -> list[Item]:
        return [pattern[index % len(pattern)] for index in range(self.num_hidden_layers)]

    def windows(self, longest: int | None = None) -> list[int | None]:
        """The tokens that each layer sees, itself included.

        `longest` stands in for `sliding_window` in a warm-up.
        """
        longest = longest or self.sliding_window
        shares = self.by_layer(self.window_pattern)
        return [max(1, round(longest * share)) if longest and share else None for share in shares]

    @property
    def mixers(self) -> list[str]:
        return list(self.by_layer(self.layer_pattern))

    @property
    def is_recurrent(self) -> bool:
        return any(mixer not in NOT_RECURRENT for mixer in self.mixers)

    @property
    def sparse_layers(self) -> range:
        """Those with experts."""
        return range(self.first_k_dense_replace, self.num_hidden_layers if self.num_experts else 0)

    @property
    def real_vocab_size(self) -> int:
        return self.unpadded_vocab_size or self.vocab_size

    @property
    def value_tables(self) -> int:
        return len(set(self.by_layer(self.value_embedding_pattern)) - {None})

    @property
    def rotary_dim(self) -> int:
        assert self.head_dim is not None
        share = (self.rope_parameters or {}).get("partial_rotary_factor", 1.0)
        return int(self.head_dim * share) if self.position_embedding_type == "rope" else 0

    def complete(self) -> None:
        """Derive the fields left at None.

        Raises ValueError where the fields contradict each other.
        """
        self._check_ranges()
        self._complete_heads()
        self._check_rotary()
        self._check_patterns()
        self._complete_mlp()
        self._complete_experts()
        if self.attention_output_bias is None:
            self.attention_output_bias = self.attention_bias
        if self.is_recurrent:
            self._complete_recurrent()
        if self.retrieval_layers:
            self._complete_retrieval(self.retrieval_layers)

    def _complete_heads(self) -> None:
        width = self.hidden_size
        heads = self.num_attention_heads or max(1, width // (self.head_dim or 64))
        self.num_attention_heads = heads
        if self.head_dim is None and width % heads:
            nearest = min(_divisors(width), key=lambda divisor: abs(divisor - heads))
            raise ValueError(
                f"num_attention_heads ({heads}) does not divide hidden_size ({width}). "
                f"Use {nearest} heads, or set head_dim."
            )
        self.head_dim = self.head_dim or width // heads
        self.num_key_value_heads = self.num_key_value_heads or heads
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) does not divide "
                f"num_attention_heads ({heads}). Use one of {_divisors(heads)}."
            )

    def _complete_mlp(self) -> None:
        if self.intermediate_size is not None:
            return
        if self.gated_mlp:
            # 8/3 of the width, rounded up to a multiple of 64.
            self.intermediate_size = -(-8 * self.hidden_size // (3 * 64)) * 64
        else:
            self.intermediate_size = 4 * self.hidden_size

    def _complete_experts(self) -> None:
        if self.num_experts is None:
            for name in EXPERT_FIELDS:
                if getattr(self, name) != getattr(Architecture, name):
                    raise ValueError(f"{name} does nothing without experts. Set num_experts.")
            return
        assert self.intermediate_size is not None
        chosen = self.num_experts_per_tok = self.num_experts_per_tok or min(2, self.num_experts)
        if chosen > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok ({chosen}) is more than num_experts ({self.num_experts}). "
                "Lower it."
            )
        if self.first_k_dense_replace not in range(self.num_hidden_layers):
            raise ValueError(
                f"first_k_dense_replace ({self.first_k_dense_replace}) must leave a layer for the "
                f"experts. Use 0 to {self.num_hidden_layers - 1}."
            )
        if self.router not in ("softmax", "sigmoid"):
            raise ValueError(f"router is softmax or sigmoid, not {self.router}.")
        if self.mlp_bias:
            raise ValueError("Experts have no biases. Set mlp_bias to false.")
        # Rounded up to a multiple of 8, which grouped matmuls need.
        share = -(-self.intermediate_size // (8 * chosen)) * 8
        self.moe_intermediate_size = self.moe_intermediate_size or share
        if self.norm_topk_prob is None:
            # A single weight would always be 1, and the router would learn nothing from the text.
            self.norm_topk_prob = chosen > 1

    def _complete_recurrent(self) -> None:
        width = self.hidden_size
        if not self.linear_key_head_dim:
            width_per_head = width // (self.linear_num_heads or 1)
            self.linear_key_head_dim = min(128, width_per_head) or 1
        self.linear_value_head_dim = self.linear_value_head_dim or self.linear_key_head_dim
        self.linear_num_heads = self.linear_num_heads or max(1, width // self.linear_key_head_dim)
        if self.linear_conv_kernel_dim is None:
            self.linear_conv_kernel_dim = 4

    def _complete_retrieval(self, layers: list[int]) -> None:
        self.retrieval_chunk_length = self.retrieval_chunk_length or 64
        self.retrieval_encoder_layers = self.retrieval_encoder_layers or 2
        for index in layers:
            if index not in range(self.num_hidden_layers):
                raise ValueError(
                    f"There is no layer {index} for retrieval. Choose from 0 to "
                    f"{self.num_hidden_layers - 1}."
                )

    def _check_ranges(self) -> None:
        for name in POSITIVE_FIELDS:
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        for name in ("attention_dropout", "hidden_dropout", "embedding_dropout"):
            value = getattr(self, name)
            if not 0 <= value < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value}.")
        if (self.linear_conv_kernel_dim or 0) < 0:
            raise ValueError(
                f"linear_conv_kernel_dim must be at least 0, not {self.linear_conv_kernel_dim}."
            )
        if self.position_embedding_type not in ("rope", "learned", "none"):
            raise ValueError(
                "position_embedding_type is rope, learned or none, not "
                f"{self.position_embedding_type}."
            )

    def _check_rotary(self) -> None:
        share = (self.rope_parameters or {}).get("partial_rotary_factor", 1.0)
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ValueError(f"partial_rotary_factor must be above 0 and at most 1, not {share}.")
        if self.position_embedding_type == "rope" and (self.rotary_dim % 2 or not self.rotary_dim):
            if share == 1:
                fix = "Set an even head_dim."
            else:
                fix = "Change head_dim or partial_rotary_factor."
            raise ValueError(
                f"RoPE rotates pairs, but a head has {self.rotary_dim} dimensions to rotate. {fix}"
            )
        if self.key_shift and not 0 < self.rotary_dim < (self.head_dim or 0):
            raise ValueError(
                "key_shift moves the part of a key that RoPE leaves alone. Use RoPE with "
                "partial_rotary_factor=0.5."
            )

    def _check_patterns(self) -> None:
        for name, usual in (("layer", "attention"), ("window", "1"), ("value_embedding", "null")):
            if not getattr(self, f"{name}_pattern"):
                raise ValueError(f"{name}_pattern is empty. Use [{usual}].")
        if self.layer_pattern[0] == "none":
            raise ValueError(
                "layer_pattern starts with none, but the first layer keeps the cache's length. "
                "Move it."
            )
        if any(share is not None and not 0 < share <= 1 for share in self.window_pattern):
            raise ValueError(
                "window_pattern holds shares of sliding_window. Use numbers above 0 up to 1, or "
                "null."
            )
        if self.sliding_window is None and set(self.window_pattern) - {1, None}:
            raise ValueError(
                "window_pattern holds shares of sliding_window, which is not set. Set it."
            )
        tables = self.by_layer(self.value_embedding_pattern)
        if set(tables) - {None} != set(range(self.value_tables)):
            raise ValueError(
                "value_embedding_pattern leaves a table out. Number them 0, 1, 2 without a gap."
            )
        for table, mixer in zip(tables, self.mixers, strict=True):
            if table is not None and mixer != "attention":
                raise ValueError(
                    "value_embedding_pattern gives a table to a layer without attention. "
                    "Put null there."
                )
