"""How evenly the experts are used: for the metrics, and for a warning when routing collapses."""

import logging
from typing import Any

import numpy as np

from tokenmill.train.models.adapter import Routers

log = logging.getLogger(__name__)

WATCHED_STEPS = 50  # at a time, since the first few of any run are uneven
# A layer has collapsed once one expert gets this share of all tokens, and twice its own share,
NEARLY_ALL = 0.8
# or once this share of its experts is dead.
MANY_DEAD = 0.25


class ExpertLoad:
    def __init__(self, routers: Routers) -> None:
        self.routers = routers
        shape = (len(routers.layers), routers.experts)
        self.since_record = np.zeros(shape)
        self.watched = np.zeros(shape)
        self.watched_steps = 0
        self.has_collapsed = False

    def count(self, step: int, counts: list[list[int]]) -> None:
        """Add the tokens, by layer and expert, of a step that was applied."""
        self.since_record += counts
        self.watched += counts
        self.watched_steps += 1
        if self.watched_steps == WATCHED_STEPS:
            self._look_for_collapse(step)
            self.watched[:] = 0
            self.watched_steps = 0

    def take(self, in_full: bool) -> dict[str, Any]:
        """Of the steps since the last record. An expert's load is 1 at an even share."""
        if not self.since_record.any():
            return {}
        load = _load_of(self.since_record)
        self.since_record[:] = 0
        metrics: dict[str, Any] = {
            "expert_imbalance": float(load.max()),
            "dead_experts": int((load == 0).sum()),
        }
        if in_full:
            metrics["expert_load"] = load.round(3).tolist()
        return metrics

    def _look_for_collapse(self, step: int) -> None:
        routers = self.routers
        load = _load_of(self.watched)
        limit = max(2, NEARLY_ALL * routers.experts / routers.per_token)
        collapsed = (load.max(1) >= limit) | ((load == 0).mean(1) >= MANY_DEAD)
        if collapsed.any() and not self.has_collapsed:
            worst = np.flatnonzero(collapsed)[load[collapsed].max(1).argmax()]
            key = "balance_bias_rate" if routers.biases else "balance_weight"
            log.warning(
                f"Routing has collapsed by step {step}: in layer {routers.layers[worst]}, one "
                f"expert gets {load[worst].max():.1f} times its share, and "
                f"{(load[worst] == 0).sum()} of {routers.experts} get nothing. "
                f"Raise loss.{key}, or lower optimizer.lr."
            )
        elif self.has_collapsed and not collapsed.any():
            log.info(f"Routing has recovered by step {step}.")
        self.has_collapsed = bool(collapsed.any())


def _load_of(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.mean(1, keepdims=True), 1e-9)
