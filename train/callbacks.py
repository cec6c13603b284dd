"""A user's code, called after each step, validation and save.

`tokenmill.api.register_callback` adds to it.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.common import plugins

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Event:
    run: Path  # its folder
    step: int
    tokens: int
    # As in metrics.jsonl; empty after a save.
    metrics: Mapping[str, float] = field(default_factory=dict)
    checkpoint: Path | None = None  # after a save


class Callback:
    """Override any of these.

    They run on the main rank, and an error in one is a warning that costs the run nothing.
    """

    def after_step(self, event: Event) -> Mapping[str, float] | None:
        """What it returns joins the step's metrics."""
        return None

    def after_validation(self, event: Event) -> Mapping[str, float] | None:
        """The same, with the validation's scores among the event's metrics."""
        return None

    def after_save(self, event: Event) -> None:
        """Once the checkpoint is whole, from the thread that wrote it, while training goes on."""


# Each with the module of the plug-in that registered it. Those without one are for every run of
# this process.
REGISTERED: list[tuple[Callback, str | None]] = []


def callbacks_for(named_plugins: Sequence[str]) -> list[Callback]:
    """Only those of these plug-ins, since one process may train several recipes."""
    owners = {None, *(plugins.imported.get(name) for name in named_plugins)}
    return [callback for callback, owner in REGISTERED if owner in owners]


def notify(callbacks: Sequence[Callback], method: str, event: Event) -> dict[str, Any]:
    """Gives the metrics that they add."""
    added: dict[str, Any] = {}
    for callback in callbacks:
        try:
            returned = getattr(callback, method)(event) or {}
            added |= {str(name): float(value) for name, value in returned.items()}
        except Exception as error:  # the user's own code
            log.warning(f"{type(callback).__name__}.{method} failed: {error!r}. The run goes on.")
    return added
