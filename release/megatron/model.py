"""A Megatron GPT in the terms of tokenmill's model: its fields, and its tensors by our names."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from tokenmill import InputError
from tokenmill.release.megatron import LLAMA3_ROPE, POSITIONS
from tokenmill.release.megatron.formats import MegatronTensors
from tokenmill.release.weights import Reader

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
# If any of these is set, the model computes something that ours does not.
OTHER_MODELS = (
    "num_experts",
    "multi_latent_attention",
    "apply_residual_connection_post_layernorm",
    "rotary_interleaved",
    "window_size",
    "no_rope_freq",
    "qk_l2_norm",
    "attention_output_gate",
    "quick_geglu",
    "use_mup",
    "use_alibi_position_embeddings",
    "retro_add_retriever",
    "softmax_scale",
    "glu_linear_offset",
    "activation_func_clamp_value",
)
# The two names under which Megatron has saved --apply-layernorm-1p, which stores a gain less 1.
ZERO_CENTRED_GAINS = ("apply_layernorm_1p", "layernorm_zero_centered_gamma")
REQUIRED_ARGUMENTS = (
    "padded_vocab_size",
    "hidden_size",
    "ffn_hidden_size",
    "num_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
# Our modules, each with the beginning of its tensors' names there.
MODULES = {
    "embed_tokens": "embedding.word_embeddings.",
    "embed_positions": "embedding.position_embeddings.",
    "norm": "decoder.final_layernorm.",
    "lm_head": "output_layer.",
    "input_layernorm": "self_attention.linear_qkv.layer_norm_",
    "self_attn.q_proj": "self_attention.linear_qkv.",
    "self_attn.k_proj": "self_attention.linear_qkv.",
    "self_attn.v_proj": "self_attention.linear_qkv.",
    "self_attn.q_norm": "self_attention.q_layernorm.",
    "self_attn.k_norm": "self_attention.k_layernorm.",
    "self_attn.o_proj": "self_attention.linear_proj.",
    "post_attention_layernorm": "mlp.linear_fc1.layer_norm_",
    "mlp.gate_proj": "mlp.linear_fc1.",
    "mlp.up_proj": "mlp.linear_fc1.",
    "mlp.down_proj": "mlp.linear_fc2.",
}


class MegatronModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored = MegatronTensors.of(folder)
        if EMBEDDING not in self.stored.readers:
            raise InputError(f"{folder} holds no GPT of Megatron's: it lacks {EMBEDDING}.")

    def fields(self) -> dict[str, Any]:
        """Those that its arguments tell. A checkpoint without any leaves them to the recipe."""
        given = self.stored.arguments
        if not given:
            return {"vocab_size": len(self.stored.readers[EMBEDDING]())}
        positions = given.get("position_embedding_type", "learned_absolute")
        if given.get("use_rotary_position_embeddings"):
            positions = "rope"
        in_the_way = [name for name in OTHER_MODELS if given.get(name) not in (None, False, [1])]
        if positions not in POSITIONS:
            in_the_way.append("position_embedding_type")
        if given.get("qk_layernorm") and given.get("normalization") != "RMSNorm":
            in_the_way.append("qk_layernorm")
        if given.get("softmax_type", "vanilla") != "vanilla":
            in_the_way.append("softmax_type")
        in_the_way += [name for name in REQUIRED_ARGUMENTS if not given.get(name)]
        if in_the_way:
            raise InputError(
                f"{self.folder} was trained with {in_the_way[0]}={given.get(in_the_way[0])}, "
                "which is not read. Convert it to a Transformers folder with Megatron's tools."
            )

        has_bias = given.get("add_bias_linear", True)
        heads = given["num_attention_heads"]
        is_grouped = given.get("group_query_attention")
        fields = {
            "vocab_size": given["padded_vocab_size"],
            "hidden_size": given["hidden_size"],
            "intermediate_size": given["ffn_hidden_size"],
            "num_hidden_layers": given["num_layers"],
            "num_attention_heads": heads,
            "num_key_value_heads": given["num_query_groups"] if is_grouped else heads,
            "head_dim": given.get("kv_channels") or given["hidden_size"] // heads,
            "qk_norm": bool(given.get("qk_layernorm")),
            "attention_bias": has_bias or bool(given.get("add_qkv_bias")),
            "attention_output_bias": has_bias,
            "mlp_bias": has_bias,
            "gated_mlp": bool(given.get("swiglu")),
            "hidden_act": _activation(given, has_bias),
            "norm_type": given.get("normalization", "LayerNorm").lower(),
            "rms_norm_eps": given.get("norm_epsilon") or given.get("layernorm_epsilon", 1e-5),
            "tie_word_embeddings": not given.get("untie_embeddings_and_output_weights"),
            "position_embedding_type": POSITIONS[positions],
            "max_position_embeddings": given["max_position_embeddings"],
        }
        return fields | ({"rope_parameters": _rope(given)} if positions == "rope" else {})

    def reader(self, config: Any, names: Collection[str]) -> Reader:
        """For a model of `config`, whose parameters have these `names`. None may be left over."""
        readers = self.stored.readers
        needed = {_stored_name(name) for name in names}
        stored = set(readers)
        # A pipeline's last stage has a copy of a tied embedding.
        if HEAD in stored - needed and readers[HEAD]().equal(readers[EMBEDDING]()):
            stored.remove(HEAD)
        for name in sorted(needed ^ stored):
            problem = "lacks" if name in needed else "also has"
            raise InputError(
                f"{self.folder} {problem} {name}, so it is not the recipe's model. "
                "Give `model` the fields that it was trained with."
            )
        return lambda name: self._read(name, config)

    def _read(self, name: str, config: Any) -> Tensor:
        tensor = self.stored.readers[_stored_name(name)]()
        module, leaf = name.split(".")[-2:]
        try:
            if module in ("q_proj", "k_proj", "v_proj"):
                # For each key head: its queries, its key and its value.
                groups = config.num_key_value_heads
                heads = tensor.unflatten(0, (groups, config.num_attention_heads // groups + 2, -1))
                own = {"q_proj": heads[:, :-2], "k_proj": heads[:, -2:-1], "v_proj": heads[:, -1:]}
                return own[module].flatten(0, 2)
            if module in ("gate_proj", "up_proj") and config.gated_mlp:
                halves = tensor.unflatten(0, (self.stored.gated_blocks, 2, -1))
                return halves[:, int(module == "up_proj")].flatten(0, 1)
        except RuntimeError:  # the caller refuses its shape
            return tensor
        is_gain = module.endswith("norm") and leaf == "weight"
        if is_gain and any(map(self.stored.arguments.get, ZERO_CENTRED_GAINS)):
            return tensor + 1
        return tensor


def _stored_name(name: str) -> str:
    match = re.fullmatch(r"(?:model\.)?(layers\.\d+\.)?(.+)\.(weight|bias)", name)
    if match is None or match[2] not in MODULES:
        return name
    layer, module, leaf = match.groups()
    return f"decoder.{layer}{MODULES[module]}{leaf}" if layer else MODULES[module] + leaf


def _activation(given: dict[str, Any], has_bias: bool) -> str:
    if given.get("swiglu"):
        return "silu"
    if given.get("squared_relu"):
        return "relu2"
    # Megatron's fused GELU, which needs a bias, is the tanh approximation.
    is_tanh = given.get("openai_gelu") or (has_bias and given.get("bias_gelu_fusion"))
    return "gelu_new" if is_tanh else "gelu"


def _rope(given: dict[str, Any]) -> dict[str, Any]:
    base = given.get("rotary_base") or given.get("rope_theta", 10000)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(base)}
    if given.get("rotary_percent", 1) != 1:
        rope["partial_rotary_factor"] = given["rotary_percent"]
    if given.get("use_rope_scaling"):
        factor = float(given.get("rope_scaling_factor", 8))
        return rope | {"rope_type": "llama3", "factor": factor, **LLAMA3_ROPE}
    stretch = given.get("rotary_seq_len_interpolation_factor")
    return rope | {"rope_type": "linear", "factor": float(stretch)} if stretch else rope
