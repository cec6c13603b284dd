"""What one step asked of the GPU, and which code asked."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from types import FrameType

import torch

OWN_FOLDER = str(Path(__file__).parent)
TORCH_FOLDER = str(Path(torch.__file__).parent)


class Phase(StrEnum):
    MODEL = "model"  # the batch, and the forward and backward passes
    OPTIMIZER = "optimizer"  # the gradient norm and the update


class Work(StrEnum):
    MATMUL = "matmul"
    FP8_MATMUL = "fp8_matmul"
    ATTENTION = "attention"
    COMPILED = "compiled"  # a Triton kernel that Inductor wrote
    EAGER = "eager"  # any other operation
    COLLECTIVE = "collective"


@dataclass(frozen=True)
class Entry:
    phase: Phase
    work: Work
    source: str
    kernel: str


@dataclass
class Ledger:
    # FLOPs, or else bytes.
    amounts: defaultdict[Entry, float] = field(default_factory=lambda: defaultdict(float))
    launches: Counter[Entry] = field(default_factory=Counter)
    syncs: Counter[str] = field(default_factory=Counter)
    graphs_by_block: defaultdict[torch.nn.Module, set[str]] = field(
        default_factory=lambda: defaultdict(set)
    )
    phase: Phase = Phase.MODEL
    graph: str | None = None  # the compiled graph that is running

    def clear(self) -> None:
        for records in (self.amounts, self.launches, self.syncs, self.graphs_by_block):
            records.clear()

    def add(self, work: Work, kernel: str, amount: float) -> None:
        entry = Entry(self.phase, work, self.graph or _eager_source(), kernel)
        self.amounts[entry] += amount
        self.launches[entry] += 1

    def add_sync(self, cause: str) -> None:
        self.syncs[f"{cause} in {caller()}"] += 1

    def total(self, phase: Phase, *works: Work) -> float:
        return sum(
            amount
            for entry, amount in self.amounts.items()
            if entry.phase == phase and entry.work in works
        )


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller() -> str:
    """The innermost line that belongs to neither torch nor the rehearsal."""
    for frame in frames():
        file = frame.f_code.co_filename
        is_internal = file.startswith((OWN_FOLDER, TORCH_FOLDER, "<"))
        if not is_internal and Path(file).name != "contextlib.py":
            return f"{'/'.join(Path(file).parts[-2:])}:{frame.f_lineno}"
    return "torch"


def _eager_source() -> str:
    node = torch._C._current_autograd_node()
    return caller() if node is None else node.name().removeprefix("torch::autograd::")
