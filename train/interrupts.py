"""Requests to pause: signals and the stop file. Nothing heavy is imported, so the handlers are in place early."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
ECHO_SECONDS = 2  # a launcher may pass on a Ctrl-C that its worker has got already


class Interrupts:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._first_at = 0.0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        if not self.received:
            self.received, self._first_at = number, time.monotonic()


@contextmanager
def catch_interrupts() -> Iterator[Interrupts]:
    interrupts, earlier = Interrupts(), {}
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup means go on
                earlier[number] = signal.signal(number, interrupts._handle)
    try:
        yield interrupts
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
