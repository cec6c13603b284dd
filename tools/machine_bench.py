"""How well each device, link and disk does, for `doctor --bench`."""

import os
import shutil
import socket
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenmill.train.distributed import hardware
from tokenmill.train.distributed.hardware import GIB
from tokenmill.train.distributed.world import World

SPEEDS = {
    "matmul_tflops": "matmuls",
    "all_reduce_gb_s": "all-reduce",
    "write_gb_s": "writing",
    "read_gb_s": "reading",
}
OUTLIER_BELOW = 0.8  # of the median


def bench(folders: list[Path]) -> list[dict[str, Any]] | None:
    """Every rank's measurements, on the main rank; None on the others.

    Ranks measure at once, as they would train.
    """
    world = World(hardware.find_device())
    own: dict[str, Any] = {"host": socket.gethostname(), "rank": world.rank}
    world.gather(None)  # a barrier, so that all ranks start together
    own["matmul_tflops"] = hardware.measure_flops_per_second(world.device, seconds=4) / 1e12
    own["all_reduce_gb_s"] = _all_reduce_bandwidth(world) if world.size > 1 else None
    rows = []
    for folder in folders:
        disk = world.together(partial(_disk_speeds, folder, ranks=world.size))
        rows.append(own | disk)
    everyone = [row for rank_rows in world.gather(rows) for row in rank_rows]
    return everyone if world.is_main else None


def outliers(rows: list[dict[str, Any]]) -> list[str]:
    found = []
    for row in rows:
        peers = [other for other in rows if other["folder"] == row["folder"]]
        for key, activity in SPEEDS.items():
            speed = row[key]
            if speed is None:
                continue
            usual = statistics.median_high(peer[key] for peer in peers if peer[key] is not None)
            if speed < OUTLIER_BELOW * usual:
                where = f"{row['host']}, rank {row['rank']}"
                found.append(f"{where}: {activity} at {speed / usual:.0%} of the median")
    return list(dict.fromkeys(found))


def _all_reduce_bandwidth(world: World) -> float:
    """Bus bandwidth, as nccl-tests report it."""
    elements = 2**26 if world.device.type == "cuda" else 2**23
    tensor = torch.zeros(elements, device=world.device)
    best = 0.0
    for _ in range(8):
        start = time.perf_counter()
        world.sum(tensor)[0].item()  # reading a value waits for the device
        best = max(best, tensor.nbytes / (time.perf_counter() - start))
    return best * 2 * (world.size - 1) / world.size / 1e9


def _disk_speeds(folder: Path, ranks: int) -> dict[str, Any]:
    block = os.urandom(2**24)
    free = shutil.disk_usage(folder).free
    limit = min(GIB, free // (4 * ranks))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        while file.tell() < limit and time.perf_counter() - start < 5:
            file.write(block)
            os.fsync(file.fileno())
        size = file.tell()
        written = time.perf_counter()
        if hasattr(os, "posix_fadvise"):  # or the read would come from memory
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        while file.read(len(block)):
            pass
        speeds = {
            "write_gb_s": size / (written - start) / 1e9,
            "read_gb_s": size / (time.perf_counter() - written) / 1e9,
        }
    return {"folder": str(folder), "free_gib": free / GIB} | speeds
