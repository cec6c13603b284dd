"""Naming the host that holds a run up, and ending a run that would wait for it for ever.

A failed collective tells each survivor only that some peer is gone. A host that has lost its power
or its link tells them nothing at all. So every rank keeps a heartbeat in the rendezvous store, from
a thread. The main rank reads all of them, and its own carries its finding to the others.
"""

import json
import logging
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from tokenmill.train import compat
from tokenmill.train.distributed import groups
from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.5
BEATS_IN_A_TIMEOUT = 24  # at least
BEATS_TO_MISS = 3
# Shares of the timeout. A rank that hears nothing waits longer than the main one, which knows more.
STALL_REPORTED, SILENCE_ENDS_MAIN, SILENCE_ENDS_OTHERS = 0.5, 0.7, 0.85
SLOW_ROUND_TRIP = 0.25  # seconds


class Beat(NamedTuple):
    number: int
    progress: list[int]  # the points of the loop and the collectives that the rank has reached
    round_trip: float  # to the store, in seconds
    finding: str | None  # the main rank's
    ends_run: bool


class Heartbeat:
    def __init__(self, world: World, give_up: Callable[[str], None]) -> None:
        """`give_up` gets the reason, in a thread, while the run's own may be stuck."""
        self.world = world
        self.give_up = give_up
        self.hosts = world.gather(socket.gethostname())
        self.timeout = world.timeout.total_seconds()
        self.interval = min(BEAT_SECONDS, self.timeout / BEATS_IN_A_TIMEOUT)

        self.passed = 0  # the points of the loop that this rank has reached
        self.round_trips = deque([0.0], maxlen=BEATS_TO_MISS)
        self.heard: dict[int, Beat] = {}  # the latest, by rank
        # Time is counted in turns of the watch, so that a suspended job misses no beats.
        self.turn = 0
        self.heard_at: dict[int, int] = {}
        self.passed_at = 0

        self.closed = threading.Event()
        self.threads = [
            threading.Thread(target=work, daemon=True)
            for work in (self._keep_beating, self._keep_watching)
        ]
        if world.size > 1:
            self.groups = [dist.group.WORLD, world.setup_group]
            self.store: Any = dist.PrefixStore("heartbeat", compat.rendezvous_store())  # type: ignore[attr-defined]
            self._beat(0)
            world.gather(None)  # so that no rank reads a beat that is not there yet
            self._listen()
            for thread in self.threads:
                thread.start()

    def close(self) -> None:
        self.closed.set()
        # A thread or a group that lives on until Python exits would abort the process.
        if self.world.size > 1:
            for thread in self.threads:
                thread.join(BEATS_TO_MISS * self.interval)
            self.groups = []

    def arrive(self) -> None:
        """Call before the collectives of a step."""
        self.passed += 1
        self.passed_at = self.turn

    def culprit(self) -> str | None:
        """Which rank is at fault, after a collective has failed. It takes a few seconds."""
        if self.world.size == 1:
            return None
        known_before = self._finding()
        time.sleep((BEATS_TO_MISS + 2) * self.interval)
        # A rank that has given up in the meantime is silent too, but not to blame.
        return known_before or self._finding()

    # The thread that talks to the store, and may be stuck in that.

    def _keep_beating(self) -> None:
        number = 0
        with suppress(dist.DistError):  # the store is gone, and the watch will see that
            while not self.closed.wait(self.interval):
                number += 1
                self._beat(number)
                self._listen()

    def _beat(self, number: int) -> None:
        progress = [self.passed, *map(compat.collectives_begun, self.groups)]
        is_judge = self.world.is_main and bool(self.heard)
        beat = Beat(
            number=number,
            progress=progress,
            round_trip=statistics.median_high(self.round_trips),
            finding=self._finding() if is_judge else None,
            ends_run=is_judge and self._is_over(),
        )
        self.store.set(str(self.world.rank), json.dumps(beat))

    def _listen(self) -> None:
        ranks = range(self.world.size) if self.world.is_main else [0]
        started = time.monotonic()
        values = self.store.multi_get([str(rank) for rank in ranks])
        self.round_trips.append(time.monotonic() - started)
        for rank, value in zip(ranks, values, strict=True):
            beat = Beat(*json.loads(value))
            if beat != self.heard.get(rank):
                self.heard_at[rank] = self.turn
                self.heard[rank] = beat

    # The thread that watches, and never waits for the network.

    def _keep_watching(self) -> None:
        reported = 0
        while not self.closed.wait(self.interval):
            self.turn += 1
            if any(map(compat.nccl_has_failed, groups.all_groups())):
                self.give_up(f"A collective has failed or timed out in NCCL. {self._explanation()}")
            if self._is_over():
                finding = self._explanation()
                if self.world.is_main:  # the others are to hear it first
                    time.sleep(2 * self.interval)
                self.give_up(finding)
            stalled = (self.turn - self.passed_at) * self.interval
            is_new = self.passed != reported
            if self.world.is_main and is_new and stalled > STALL_REPORTED * self.timeout:
                reported = self.passed
                log.error(f"No step has ended for {stalled:.0f} seconds. {self._explanation()}")

    def _is_over(self) -> bool:
        if self.world.is_main:
            return bool(self._silent_for(SILENCE_ENDS_MAIN * self.timeout))
        return self.heard[0].ends_run or bool(self._silent_for(SILENCE_ENDS_OTHERS * self.timeout))

    def _silent_for(self, seconds: float) -> list[int]:
        return [
            rank
            for rank, turn in self.heard_at.items()
            if (self.turn - turn) * self.interval > seconds
        ]

    def _explanation(self) -> str:
        return self._finding() or "All ranks answer, and none is behind the others."

    def _finding(self) -> str | None:
        silent = self._silent_for(BEATS_TO_MISS * self.interval)
        if not self.world.is_main and (self.heard[0].finding or not silent):
            return self.heard[0].finding
        if 0 in silent:
            own = self.hosts[self.world.rank]
            return f"{own} has lost contact with {self.hosts[0]}, where the ranks meet."
        slow = [rank for rank, beat in self.heard.items() if beat.round_trip > SLOW_ROUND_TRIP]
        if slow and set(silent) <= set(slow):
            seconds = self.heard[slow[0]].round_trip
            return self._name(slow, f"has a slow link, on which an answer takes {seconds:.1f} s")
        if silent:
            return self._name(silent, "does not answer")
        furthest = max(beat.progress for beat in self.heard.values())
        behind = [rank for rank, beat in self.heard.items() if beat.progress < furthest]
        is_stalled = self.turn - self.passed_at > BEATS_TO_MISS
        if behind and is_stalled:
            return self._name(behind, "is alive, but has not reached the others")
        return None

    def _name(self, ranks: list[int], state: str) -> str:
        hosts = list(dict.fromkeys(self.hosts[rank] for rank in ranks))
        others = set(self.hosts) - {self.hosts[0]}
        if len(others) > 1 and set(hosts) == others:
            return f"All other hosts seem at fault to {self.hosts[0]}, so check its own link first."
        more = f" (also ranks {', '.join(map(str, ranks[1:]))})" if ranks[1:] else ""
        return (
            f"Rank {ranks[0]} on {hosts[0]} {state}{more}. "
            f"If that recurs, exclude {','.join(hosts)}."
        )
