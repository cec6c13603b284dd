"""All that a run knows beside its tensors and its data order."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tokenmill.data.files import read_versioned, write_json

VERSION = 2
NAME = "state.json"


@dataclass
class State:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # summed over launches
    ended_at_minutes: float | None = None  # the deadline that ended the run, if one did
    updates: int = 0  # steps that changed the weights: Adam's own count
    updates_missed: dict[str, int] = field(default_factory=dict)  # by tensor: those before its moments began
    store: str | None = None  # the digest of the retrieval store that it reads
    # For each earlier launch: its last step, and the multiple at which it saved checkpoints to keep, or 0 for none.
    kept_by_launch: list[list[int]] = field(default_factory=list)
    tracker_runs: dict[str, str] = field(default_factory=dict)  # by tracker: the id that its service gave this run

    warmed: float = 0.0  # the shares of the warm-up and of the decay that lie behind
    decayed: float = 0.0

    loss_scale: float = 2.0**16  # used in fp16 only
    steps_at_scale: int = 0
    overflows: int = 0
    skipped: int = 0
    recent_skips: list[int] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_json(folder / NAME, {"version": VERSION, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "State":
        content = read_versioned(folder / NAME, VERSION)
        del content["version"]
        return cls(**content)
