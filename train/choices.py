"""The engines and optimizers that a recipe can name. A new one is a file, and a line here that points to it.

Their code is named rather than imported, so that a recipe is checked before torch loads.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class EngineKind:
    code: str  # a subclass of `Engine`
    shards: int = 0  # 1 is the optimizer's moments, 2 also the gradients, 3 also the weights
    on_deepspeed: bool = False  # which keeps working weights beside the fp32 ones, and can offload
    takes_parallel: bool = False  # the `Parallel` engine can treat its replicas in the same way

    @property
    def swaps_weights(self) -> bool:
        """Within a forward pass, where a compiled graph would hold on to the old ones."""
        return self.on_deepspeed and self.shards == 3


@dataclass(frozen=True)
class OptimizerKind:
    """For the blocks' matrices. All other tensors go to AdamW."""

    title: str
    code: str | None  # a subclass of `MatrixOptimizer`, or of its base `MatrixHook`
    moments: int  # the tensors of state that it keeps for each matrix: 1 or 2


ENGINES = {
    "ddp": EngineKind("tokenmill.train.engines.ddp:DDP", takes_parallel=True),
    "zero1": EngineKind("tokenmill.train.engines.zero:Zero12", shards=1, on_deepspeed=True),
    "zero2": EngineKind("tokenmill.train.engines.zero:Zero12", shards=2, on_deepspeed=True),
    "zero3": EngineKind("tokenmill.train.engines.zero:Zero3", shards=3, on_deepspeed=True),
    "fsdp2": EngineKind("tokenmill.train.engines.fsdp2:FSDP2", shards=3, takes_parallel=True),
}
OPTIMIZERS = {
    "adamw": OptimizerKind("AdamW", None, moments=2),
    "muon": OptimizerKind("Muon", "tokenmill.train.muon:Muon", moments=1),
}

if TYPE_CHECKING:
    EngineName = str
    OptimizerName = str
else:
    EngineName, OptimizerName = Literal[*ENGINES], Literal[*OPTIMIZERS]
