"""Which checkpoints may be deleted."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tokenmill.train.config.recipe import CheckpointConfig


def kept_multiple(settings: CheckpointConfig) -> int:
    """The multiple of steps at which checkpoints are saved to be kept, or 0."""
    if settings.keep is None:
        return 1
    return settings.keep_every_steps or 0


@dataclass(frozen=True)
class Retention:
    """A checkpoint that `keep: null` or `keep_every_steps` kept stays in later launches too."""

    settings: CheckpointConfig
    boundaries: Collection[int] = ()  # of stages
    kept_by_launch: Sequence[Sequence[int]] = ()  # as in `RunState`

    def expired(self, steps: Iterable[int]) -> list[int]:
        if self.settings.keep is None:
            return []
        steps = sorted(steps)
        kept = {step for earlier, step in pairwise([0, *steps]) if self._is_kept(step, earlier)}
        return [step for step in steps[: -self.settings.keep] if step not in kept]

    def _is_kept(self, step: int, earlier: int) -> bool:
        """`earlier` is the step of the checkpoint before.

        A skipped step postpones a save, so the first checkpoint at or after a multiple is kept.
        """
        when_saved = next(
            (multiple for last_step, multiple in self.kept_by_launch if step <= last_step), 0
        )
        multiples = filter(None, (when_saved, kept_multiple(self.settings)))
        passes_a_multiple = any(step // multiple > earlier // multiple for multiple in multiples)
        return step in (*self.boundaries, *self.settings.keep_at_steps) or passes_a_multiple
