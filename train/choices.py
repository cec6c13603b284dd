"""The engines and optimizers that a recipe can name.

A plug-in adds to them through `tokenmill.api`.

Their code is named rather than imported, so that a recipe is checked before torch loads.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EngineKind:
    code: str | type  # a subclass of `Engine`
    shards: int = 0  # 1 is the optimizer's moments, 2 also the gradients, 3 also the weights
    on_deepspeed: bool = False  # which keeps working weights beside the fp32 ones, and can offload
    takes_parallel: bool = False  # the mesh engine can treat its replicas in the same way

    @property
    def swaps_weights(self) -> bool:
        """Within a forward pass, where a compiled graph would hold on to the old ones."""
        return self.on_deepspeed and self.shards == 3


@dataclass(frozen=True)
class OptimizerKind:
    """For the blocks' matrices. All other tensors go to AdamW."""

    title: str
    code: str | type | None  # a subclass of `MatrixOptimizer`, or of its base `MatrixHook`
    moments: int  # the tensors of state that it keeps for each matrix: 1 or 2


def class_of(code: str | type) -> Any:
    return pkgutil.resolve_name(code) if isinstance(code, str) else code


ENGINES = {
    "ddp": EngineKind("tokenmill.train.engines.ddp:DDP", takes_parallel=True),
    "zero1": EngineKind("tokenmill.train.engines.zero:Zero12", shards=1, on_deepspeed=True),
    "zero2": EngineKind("tokenmill.train.engines.zero:Zero12", shards=2, on_deepspeed=True),
    "zero3": EngineKind("tokenmill.train.engines.zero:Zero3", shards=3, on_deepspeed=True),
    "fsdp2": EngineKind(
        "tokenmill.train.engines.sharded:MeshEngine", shards=3, takes_parallel=True
    ),
}
OPTIMIZERS = {
    "adamw": OptimizerKind("AdamW", None, moments=2),
    "muon": OptimizerKind("Muon", "tokenmill.train.optim.muon:Muon", moments=1),
}
BUILT_IN_ENGINES = tuple(ENGINES)
BUILT_IN_OPTIMIZERS = tuple(OPTIMIZERS)

MOMENTS = ("exp_avg", "exp_avg_sq")  # checkpoints name their files after these


def moments_of(optimizer: str) -> tuple[str, ...]:
    return MOMENTS[: OPTIMIZERS[optimizer].moments]
