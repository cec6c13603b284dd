"""How well each device, link and disk does, for `doctor --bench`."""

import os
import shutil
import socket
import statistics
import tempfile
import time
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
    world.gather(None)
    own["matmul_tflops"] = hardware.matmul_flops(world.device, seconds=4) / 1e12
    own["all_reduce_gb_s"] = _all_reduce_bandwidth(world) if world.size > 1 else None
    rows = [own | world.together(lambda: _disk_speeds(folder, world.size)) for folder in folders]  # noqa: B023
    everyone = [row for rank_rows in world.gather(rows) for row in rank_rows]
    return everyone if world.is_main else None


def outliers(rows: list[dict[str, Any]]) -> list[str]:
    found = []
    for row in rows:
        for key, activity in SPEEDS.items():
            peers = [
                other[key]
                for other in rows
                if other["folder"] == row["folder"] and other[key] is not None
            ]
            if row[key] is not None and row[key] < OUTLIER_BELOW * (
                usual := statistics.median_high(peers)
            ):
                found.append(
                    f"{row['host']}, rank {row['rank']}: {activity} at {row[key] / usual:.0%} of "
                    "the median"
                )
    return list(dict.fromkeys(found))


def _all_reduce_bandwidth(world: World) -> float:
    """Bus bandwidth, as nccl-tests report it."""
    tensor, best = (
        torch.zeros(2**26 if world.device.type == "cuda" else 2**23, device=world.device),
        0.0,
    )
    for _ in range(8):
        start = time.perf_counter()
        world.sum(tensor)[0].item()
        best = max(best, tensor.nbytes / (time.perf_counter() - start))
    return best * 2 * (world.size - 1) / world.size / 1e9


def _disk_speeds(folder: Path, ranks: int) -> dict[str, Any]:
    block, free = os.urandom(2**24), shutil.disk_usage(folder).free
    limit = min(GIB, free // (4 * ranks))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        start = time.perf_counter()
        while file.tell() < limit and time.perf_counter() - start < 5:
            file.write(block)
            os.fsync(file.fileno())
        size, written = file.tell(), time.perf_counter()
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
