"""Naming a rank that computes slowly or waits for its data, since all others wait for it."""

import logging
import statistics

from tokenmill.train.distributed import hardware
from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)

FIRST_PROBE_SECONDS = 120
PROBE_EVERY_SECONDS = 600
SLOW_BELOW = 0.7  # of the median rank's speed
UNUSUAL_WAIT = 0.1  # of the time, beyond the median rank's


class Stragglers:
    def __init__(self, world: World, hosts: list[str]) -> None:
        self.world = world
        self.hosts = hosts
        self.waited = 0.0  # for data, since the last probe
        self.probed_at = 0.0
        self.next_probe: float | None = None

    def look(self, seconds: float, data_seconds: float) -> None:
        """All ranks call it after each step, with the same `seconds`.

        Collectives make every rank's step equally long, so speed is measured by a matmul instead.
        """
        self.waited += data_seconds
        if self.next_probe is None:
            self.probed_at = seconds
            self.next_probe = seconds + FIRST_PROBE_SECONDS
        if self.world.size == 1 or seconds < self.next_probe:
            return
        waits = self.world.gather(self.waited / max(seconds - self.probed_at, 1e-9))
        self.waited = 0.0
        self.probed_at = seconds
        self.next_probe = seconds + PROBE_EVERY_SECONDS

        slow = self._slow_ranks()
        again = self._slow_ranks() if slow else {}  # once may be chance
        for rank in slow.keys() & again.keys():
            host = self.hosts[rank]
            log.warning(
                f"Rank {rank} on {host} computes at {again[rank]:.0%} of the median speed. "
                f"Exclude {host}."
            )
        for rank, wait in enumerate(waits):
            if wait > statistics.median_low(waits) + UNUSUAL_WAIT:
                log.warning(
                    f"Rank {rank} on {self.hosts[rank]} waits for its data {wait:.0%} of the time."
                )

    def _slow_ranks(self) -> dict[int, float]:
        speeds = self.world.gather(
            hardware.measure_flops_per_second(self.world.device, seconds=0.1)
        )
        usual = statistics.median_high(speeds)
        return {
            rank: speed / usual for rank, speed in enumerate(speeds) if speed < SLOW_BELOW * usual
        }
