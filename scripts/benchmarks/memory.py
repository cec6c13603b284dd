#!/usr/bin/env python3
"""The memory that `tokenmill plan` expects, beside the peak of a real run with its checkpoints."""

from typing import Any

from tokenmill.scripts.measure.memory import compare
from tokenmill.scripts.measure.throughput import WORKLOADS, Workload

SHAPES: dict[str, tuple[Workload, dict[str, Any]]] = {
    "reference": (WORKLOADS["reference"], {}),
    "12 x 384, sequences of 256": (
        Workload(
            vocab_size=16384, width=384, inner=1024, layers=12, heads=6, micro_batch=8, seq_len=256
        ),
        {},
    ),
    "131K vocabulary": (
        Workload(
            vocab_size=131072, width=256, inner=768, layers=4, heads=4, micro_batch=2, seq_len=512
        ),
        {},
    ),
    "90M parameters": (
        Workload(
            vocab_size=8192, width=1024, inner=2816, layers=6, heads=16, micro_batch=2, seq_len=256
        ),
        {},
    ),
    "sequences of 2,048": (
        Workload(
            vocab_size=8192, width=256, inner=768, layers=8, heads=4, micro_batch=4, seq_len=2048
        ),
        {},
    ),
    "the same, recomputed": (
        Workload(
            vocab_size=8192, width=256, inner=768, layers=8, heads=4, micro_batch=4, seq_len=2048
        ),
        {"activation_checkpointing": True},
    ),
}


if __name__ == "__main__":
    compare(SHAPES)
