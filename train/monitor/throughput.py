"""Tokens per second and MFU, as means between two records.

Validation and checkpoints are left out.
"""

from dataclasses import dataclass


@dataclass
class Sums:
    steps: int = 0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    data_seconds: float = 0.0  # the part of those spent waiting for a batch


class Throughput:
    def __init__(self, peak_flops: float | None) -> None:
        """`peak_flops` is that of all devices together, per second."""
        self.peak_flops = peak_flops
        self.sums = Sums()

    def count_step(self, *, tokens: int, flops: float, seconds: float, data_seconds: float) -> None:
        self.sums.steps += 1
        self.sums.tokens += tokens
        self.sums.flops += flops
        self.sums.seconds += seconds
        self.sums.data_seconds += data_seconds

    def take(self) -> dict[str, float | None]:
        """The means since the last call."""
        sums = self.sums
        self.sums = Sums()
        return {
            "tokens_per_second": sums.tokens / sums.seconds,
            "mfu": sums.flops / sums.seconds / self.peak_flops if self.peak_flops else None,
            "step_seconds": sums.seconds / sums.steps,
            "data_seconds": sums.data_seconds / sums.steps,
        }
