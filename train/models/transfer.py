"""Carrying settings that were tuned on a small shape to a wider and deeper one (CompleteP).

The method multiplies each residual branch by 1 / depth and the logits by 1 / width. Under Adam or
Muon, a factor in the forward pass equals that factor on a tensor's start and on its learning rate.
So it is folded into those, and the model itself stays a plain one.
"""

import math
from dataclasses import dataclass
from typing import Any

from tokenmill import InputError
from tokenmill.modeling import TokenmillConfig, stock
from tokenmill.train.config.recipe import TransferConfig
from tokenmill.train.models.native_config import empty_model

# What grows with the width. The size of a head does not.
WIDTHS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_heads",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
INTO_THE_STREAM = (
    "o_proj.weight",
    "o_proj.bias",
    "down_proj.weight",
    "down_proj.bias",
    "down_proj",
)


@dataclass(frozen=True)
class Carried:
    """How one tensor differs from the same tensor in the tuned model. All are ratios to that."""

    inputs: float = 1.0  # a matrix's fan-in
    outputs: float = 1.0  # its fan-out
    folded: float = 1.0  # the factor that stands for one in the forward pass
    start: float = 1.0  # the size of its initial values
    gradient: float = 1.0  # the size of its gradient's entries, which Adam's epsilon follows


def carried_tensors(config: TokenmillConfig, base: TransferConfig) -> dict[str, Carried]:
    """By parameter name."""
    width = config.hidden_size / (base.hidden_size or config.hidden_size)
    depth = config.num_hidden_layers / (base.num_hidden_layers or config.num_hidden_layers)
    if config.tie_word_embeddings and not config.norm_gain and width != 1:
        raise InputError(
            "Under `transfer`, a tied head is scaled through the last norm's gain. "
            "Set model.norm_gain=true, or model.tie_word_embeddings=false."
        )
    readout = "model.norm." if config.tie_word_embeddings else "lm_head."

    # Which dimensions grow with the width shows in a model of twice the width.
    fields: dict[str, Any] = stock.fields_from(config)
    wider = empty_model(
        TokenmillConfig(**fields | {name: 2 * fields[name] for name in WIDTHS if fields[name]})
    )
    carried = {}
    for name, tensor in empty_model(config).named_parameters():
        sizes = zip(tensor.shape, wider.get_parameter(name).shape, strict=True)
        growth = [1.0 if own == doubled else width for own, doubled in sizes]
        is_in_block = name.startswith("model.layers.")
        outputs, inputs = growth[-2:] if is_in_block and len(growth) > 1 else (1.0, 1.0)

        folded = 1.0
        start = inputs**-0.5
        if name.startswith(readout):
            folded = 1 / width
        elif is_in_block and name.endswith(INTO_THE_STREAM) and ".encoder." not in name:
            folded = 1 / depth
            if config.depth_scaled_init:  # keep the tuned depth's scaling, not this depth's
                start *= math.sqrt(depth)
        gradient = 1 / (width * folded * (depth if is_in_block else 1))
        carried[name] = Carried(inputs, outputs, folded, start * folded, gradient)
    return carried
