"""Naming the rank that holds a run up, with its host, so that the host can be excluded.

A failed collective tells each survivor only that some peer is gone. So every rank keeps a heartbeat
in the rendezvous store, from a thread, and the survivors look whose has stopped.
"""

import json
import logging
import socket
import statistics
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from tokenmill.train import compat
from tokenmill.train.distributed import hardware
from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.5
BEATS_TO_MISS = 3
FIRST_PROBE_SECONDS = 120
PROBE_EVERY_SECONDS = 600
SLOW_BELOW = 0.7  # of the median rank's speed
UNUSUAL_WAIT = 0.1  # of the time, beyond the median rank's


class Heartbeat:
    def __init__(self, world: World, stall_seconds: float) -> None:
        """After `stall_seconds` without a step, name the missing ranks before the timeout."""
        self.world = world
        self.stall_seconds = stall_seconds
        self.hosts = world.gather(socket.gethostname())

        self.passed = 0  # the points of the loop that this rank has reached
        self.passed_at = time.monotonic()
        self.waited = 0.0  # for data, since the last probe
        self.probed_at = 0.0
        self.next_probe: float | None = None

        self.closed = threading.Event()
        self.heart = threading.Thread(target=self._keep_beating, daemon=True)
        if world.size > 1:
            self.group = dist.group.WORLD
            self.store: Any = dist.PrefixStore("heartbeat", compat.rendezvous_store())  # type: ignore[attr-defined]
            self._beat()
            world.gather(None)  # so that no rank reads a beat that is not there yet
            self.heart.start()

    def close(self) -> None:
        self.closed.set()
        # A thread or a group that lives on until Python exits would abort the process.
        if self.world.size > 1:
            self.heart.join(BEATS_TO_MISS * BEAT_SECONDS)
            del self.group

    def arrive(self) -> None:
        """Call before the collectives of a step."""
        self.passed += 1
        self.passed_at = time.monotonic()

    def _beat(self) -> None:
        collectives = compat.collectives_begun(self.group)  # tells the ranks apart within a step
        beat = json.dumps([time.monotonic(), self.passed, collectives])
        self.store.set(str(self.world.rank), beat)

    def _keep_beating(self) -> None:
        reported = 0
        with suppress(dist.DistError):  # the store is gone, and with it the run
            while not self.closed.wait(BEAT_SECONDS):
                self._beat()
                is_stalled = time.monotonic() - self.passed_at > self.stall_seconds
                # Either may be the one that hangs.
                if is_stalled and self.world.rank < 2 and reported != self.passed:
                    reported = self.passed
                    threading.Thread(target=self._report_stall, daemon=True).start()

    def _report_stall(self) -> None:
        missing = self.missing() or "All ranks answer, and none is behind the others."
        if not self.closed.is_set():
            log.error(f"No step has ended for {self.stall_seconds:.0f} seconds. {missing}")

    def missing(self) -> str | None:
        """Which ranks are dead, or alive but behind. It takes a few seconds."""
        if self.world.size == 1:
            return None
        try:
            before = self._read()
            time.sleep(BEATS_TO_MISS * BEAT_SECONDS)
            after = self._read()
        except dist.DistError:
            return self._name([0], "does not answer")  # its node holds the store
        silent = [rank for rank in range(self.world.size) if before[rank] == after[rank]]
        if silent:
            return self._name(silent, "does not answer")
        furthest = max(beat[1:] for beat in after)
        behind = [rank for rank, beat in enumerate(after) if beat[1:] < furthest]
        return self._name(behind, "is alive, but has not reached the others") if behind else None

    def _read(self) -> list[list[float]]:
        keys = [str(rank) for rank in range(self.world.size)]
        return [json.loads(beat) for beat in self.store.multi_get(keys)]

    def _name(self, ranks: list[int], state: str) -> str:
        hosts = ",".join(dict.fromkeys(self.hosts[rank] for rank in ranks))
        others = f" (nor do ranks {', '.join(map(str, ranks[1:]))})" if ranks[1:] else ""
        return (
            f"Rank {ranks[0]} on {self.hosts[ranks[0]]} {state}{others}. "
            f"If that recurs, exclude {hosts}."
        )

    def look_for_stragglers(self, seconds: float, data_seconds: float) -> None:
        """All ranks call it after each step, with the same `seconds`.

        Their steps last alike, so this takes a probe.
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
        speeds = self.world.gather(hardware.matmul_flops(self.world.device, seconds=0.1))
        usual = statistics.median_high(speeds)
        return {
            rank: speed / usual for rank, speed in enumerate(speeds) if speed < SLOW_BELOW * usual
        }
