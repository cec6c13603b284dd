"""Mixtures of experts, whose grouped matmuls have kernels of their own on a GPU."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenmill.scripts.gpu_checks.runs import ON_GPU, Finding, Runs, worst
from tokenmill.train.compat import compile_counters as counters

# Rounding sends a few tokens to other experts, which moves the gradient more than in a dense model.
TOLERANCE = 1e-1


def check_routers(runs: Runs) -> Iterator[Finding]:
    variants: dict[str, dict[str, Any]] = {
        "bf16": {},
        "selectively recomputed": {"compile": ON_GPU, "activation_checkpointing": "selective"},
        "FSDP2": {"engine": "fsdp2"},
    }
    for router in ("softmax", "sigmoid"):
        model = {"num_experts": 8, "router": router}
        reference = runs(router, model=model)
        for name, changes in variants.items():
            settings = changes | {"model": model, "precision": "bf16"}
            runs(f"{router} {name}", checkpoint={"pause_at_step": 3}, **settings)
            error = worst(runs(f"{router} {name}", **settings), reference)
            yield f"{router} router, {name}, resumed, against fp32", error, TOLERANCE


def check_recipe(runs: Runs) -> Iterator[Finding]:
    """Two of the layers of `moe-1b-7b`, which is what one GPU holds of its optimizer."""
    changes = [
        "model={vocab_size: 8192, num_hidden_layers: 2}",
        "batch.global=4",
        "budget={tokens: null, steps: 20}",
    ]
    toy = [
        "model={hidden_size: 64, num_attention_heads: 2, moe_intermediate_size: 8}",
        "data.seq_len=32",
        "optimizer.lr=1e-2",
        "requires=null",
    ]
    torch.compiler.reset()
    counters.clear()
    records = runs.shipped("moe-1b-7b", changes if ON_GPU else changes + toy)
    yield "graph breaks", len(counters["graph_break"]) if ON_GPU else None, 0
    yield "the last loss over the first", records[-1]["loss"] / records[0]["loss"], 0.9
