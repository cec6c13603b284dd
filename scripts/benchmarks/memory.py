#!/usr/bin/env python3
"""The memory that `tokenmill plan` expects, beside the peak of a real run with its checkpoints."""

from typing import Any

from tokenmill.scripts.measure.memory import compare
from tokenmill.scripts.measure.throughput import WORKLOADS, Workload

SHAPES: dict[str, tuple[Workload, dict[str, Any]]] = {
    "reference": (WORKLOADS["reference"], {}),
    "12 x 384, sequences of 256": (Workload(16384, 384, 1024, 12, 6, 8, 256), {}),
    "131K vocabulary": (Workload(131072, 256, 768, 4, 4, 2, 512), {}),
    "90M parameters": (Workload(8192, 1024, 2816, 6, 16, 2, 256), {}),
    "sequences of 2,048": (Workload(8192, 256, 768, 8, 4, 4, 2048), {}),
    "the same, recomputed": (
        Workload(8192, 256, 768, 8, 4, 4, 2048),
        {"activation_checkpointing": True},
    ),
}


if __name__ == "__main__":
    compare(SHAPES)
