"""All that a run knows beside its tensors and its data order."""

import uuid
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from tokenmill.common.files import read_versioned, write_json
from tokenmill.train.optim.guard import GuardState
from tokenmill.train.optim.schedule import ScheduleState

VERSION = 3
NAME = "state.json"


def new_run_id() -> str:
    return uuid.uuid4().hex


@dataclass
class RunState:
    run_id: str = field(default_factory=new_run_id)
    step: int = 0  # the last that was taken
    tokens: int = 0
    seconds: float = 0.0  # summed over launches
    ended_at_minutes: float | None = None  # the deadline that ended the run, if one did
    updates: int = 0  # steps that changed the weights: Adam's own count
    # By tensor: the updates from before its moments were last started, as while it was frozen.
    updates_missed: dict[str, int] = field(default_factory=dict)
    precision: str | None = None  # of the launch that saved this
    store: str | None = None  # the digest of the retrieval store that it reads
    # For each earlier launch: its last step, and the multiple at which it saved checkpoints to
    # keep, or 0 for none.
    kept_by_launch: list[list[int]] = field(default_factory=list)
    # By tracker: the id that its service gave this run.
    tracker_runs: dict[str, str] = field(default_factory=dict)
    # By sparse layer: each expert's tokens in the last step that was applied.
    expert_counts: list[list[int]] = field(default_factory=list)

    # The file holds the fields of these two beside the others.
    schedule: ScheduleState = field(default_factory=ScheduleState)
    guard: GuardState = field(default_factory=GuardState)

    def begin_training(self, trained: list[str], with_moments: set[str]) -> dict[str, int]:
        """For a new engine. Gives the updates that each trained tensor's moments have seen."""
        if with_moments != set(trained):  # the gradient norms so far say nothing of those to come
            self.guard.recent_norms = []
        missed = dict.fromkeys(trained, self.updates)
        missed |= {
            name: self.updates_missed.get(name, 0) for name in trained if name in with_moments
        }
        self.updates_missed = {name: count for name, count in missed.items() if count}
        return {name: self.updates - count for name, count in missed.items()}

    def save(self, folder: Path) -> None:
        values = asdict(self)
        nested = values.pop("schedule") | values.pop("guard")
        write_json(folder / NAME, {"version": VERSION} | values | nested)

    @classmethod
    def load(cls, folder: Path) -> "RunState":
        values = read_versioned(folder / NAME, VERSION)
        del values["version"]

        def take(part: Any) -> Any:
            names = [each.name for each in fields(part) if each.name in values]
            return part(**{name: values.pop(name) for name in names})

        schedule = take(ScheduleState)
        guard = take(GuardState)
        return cls(**values, schedule=schedule, guard=guard)
