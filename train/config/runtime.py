"""How a run is carried out, once setup/settle.py has settled every `auto` of its recipe."""

from dataclasses import dataclass

import torch

from tokenmill.release.load import DTYPES
from tokenmill.train.choices import ENGINES, EngineKind
from tokenmill.train.config.recipe import ParallelConfig


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device_type: str  # cuda, which ROCm also goes by, or cpu
    devices: int
    engine: str
    offload: str
    parallel: ParallelConfig
    precision: str
    tf32: bool
    fp8: bool
    fp8_head: bool
    attention: str
    recompute: bool  # each block's activations, in the backward pass
    compiled: bool
    micro_batch_sizes: list[int]  # by stage

    @property
    def engine_kind(self) -> EngineKind:
        return ENGINES[self.engine]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def on_gpu(self) -> bool:
        return self.device_type == "cuda"

    @property
    def replicas(self) -> int:
        """The groups of ranks that read different sequences."""
        return self.parallel.replicas(self.devices)

    @property
    def number_formats(self) -> str:
        words = self.precision
        if self.tf32 and self.precision == "fp32":
            words += " with TF32 matmuls"
        in_fp8 = [part for part, is_on in (("linears", self.fp8), ("head", self.fp8_head)) if is_on]
        if in_fp8:
            kind = "FP8" if self.on_gpu else "emulated FP8"
            words += f" with {kind} {' and '.join(in_fp8)}"
        return words
