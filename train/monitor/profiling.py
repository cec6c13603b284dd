"""Profiler traces of chosen steps."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from tokenmill.train.distributed.world import World

log = logging.getLogger(__name__)

LISTED = 8


@contextmanager
def profiled(folder: Path, step: int, world: World) -> Iterator[None]:
    """Each rank writes a trace that Perfetto opens, and the log names the costliest operators."""
    # There is only one cycle, but without `acc_events` torch 2.11 warns that it would drop others.
    with profiler.profile(record_shapes=True, acc_events=True) as trace:
        yield
    path = folder / f"step-{step}.rank-{world.rank}.json"
    try:
        folder.mkdir(exist_ok=True)
        trace.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        log.warning(f"{path} could not be written: {error}. The run goes on.")
        return
    events = [
        event
        for event in trace.key_averages()
        if event.device_type.name.lower() == world.device.type
    ]
    if world.device.type == "cpu":
        times = {event.key: event.self_cpu_time_total for event in events}
    else:
        times = {event.key: event.self_device_time_total for event in events}
    total = sum(times.values())
    costliest = sorted(times, key=lambda key: -times[key])[:LISTED]
    shares = "".join(
        f"\n  {times[key] / total:4.0%}  {key[:100]}" for key in costliest if times[key]
    )
    log.info(f"Step {step} spent {total / 1e3:,.0f} ms in operators; the trace is {path}{shares}")
