"""A stock model's FLOPs and memory, estimated from its shapes and from its trial."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from tokenmill.release.load import field_of
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.models.head_loss import HeadLoss
from tokenmill.train.models.recomputation import RECOMPUTED_BLOCKS
from tokenmill.train.models.stock_roles import is_of_experts
from tokenmill.train.models.stock_trial import Findings

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "moe_top_k")
LOGIT_COPIES = 3  # in fp32: the logits, their logarithms and their gradient
SELECTIVELY_KEPT = 7  # hidden states: the input, three projections, and three results
SCORE_COPIES = 3  # that eager attention keeps


def active_share(config: PreTrainedConfig, name: str) -> float:
    """Of a parameter, for one token."""
    if not is_of_experts(name):
        return 1.0
    experts = _first_field(config, EXPERT_COUNTS)
    chosen = _first_field(config, CHOSEN_COUNTS)
    return min(1.0, chosen / experts) if experts and chosen else 1.0


def matmul_flops(
    config: PreTrainedConfig,
    findings: Findings,
    matrices: Mapping[str, torch.Size],
    trained: Collection[str],
) -> int:
    """Per token: 6 for each weight that it meets, or 4 for a frozen one."""
    total = 0.0
    for name, shape in matrices.items():
        calls = (n for block, n in findings.block_calls.items() if name.startswith(f"{block}."))
        uses = next(calls, 1) * active_share(config, name)
        total += (6 if name in trained else 4) * uses * shape.numel()
    return round(total)


def attention_flops(config: PreTrainedConfig, layers: int, width: int, seq_len: int) -> int:
    """Per token, as the native model counts them. A recurrent mixer's own work is left out."""
    heads = _first_field(config, ["num_attention_heads"])
    if not heads:
        return 0
    head_dim = _first_field(config, ["qk_head_dim", "head_dim"]) or width // heads
    window = _first_field(config, ["sliding_window"]) or seq_len
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    seen = [
        min(window, seq_len) if "sliding" in kind else seq_len
        for kind in kinds
        if "attention" in kind and "linear" not in kind
    ]
    return 12 * heads * head_dim * sum(seen)


def activation_bytes(
    config: PreTrainedConfig,
    findings: Findings,
    runtime: Runtime,
    shape: tuple[int, int, int],
    layers: int,
) -> float:
    """`shape` is that of the hidden states: batch, time, width."""
    batch_size, seq_len, width = shape
    tokens = batch_size * seq_len
    itemsize = runtime.dtype.itemsize
    block = itemsize * findings.kept_numbers / max(1, len(findings.block_calls))
    if runtime.attention == "eager":
        heads = _first_field(config, ["num_attention_heads"]) or 0
        block += SCORE_COPIES * itemsize * heads * seq_len
    body = layers * block
    if runtime.recompute:
        kept = SELECTIVELY_KEPT if runtime.recompute == "selective" else 1
        body = layers * kept * itemsize * width + RECOMPUTED_BLOCKS * block

    if findings.head:
        head = HeadLoss.peak_bytes(runtime, tokens, config.vocab_size, width)
    else:
        head = tokens * config.vocab_size * (itemsize + 4 * LOGIT_COPIES)
    return tokens * (body + 4 * itemsize * width) + head


def _first_field(config: PreTrainedConfig, names: Collection[str]) -> Any:
    sections = [config, *(getattr(config, name) for name in config.sub_configs)]
    values = (field_of(each, name) for each in sections if each is not None for name in names)
    return next((value for value in values if isinstance(value, int) and value), None)
