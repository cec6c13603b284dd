"""The processes of a run, set up by Accelerate, and the few ways in which they talk."""

import copy
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tokenmill import InputError, RunFailed
from tokenmill.train.hardware import Device

Result = TypeVar("Result")

LONGEST_TIMEOUT_MINUTES = 365 * 24 * 60  # which stands for any longer one
PATIENCE = timedelta(hours=24)  # converting data or writing final/ may take long; a dead peer is still noticed at once


class World:
    def __init__(self, device: Device, timeout_minutes: float = 10) -> None:
        on_cpu, asked = device.kind == "cpu", int(os.environ.get("WORLD_SIZE", 1))
        timeout = timedelta(minutes=min(timeout_minutes, LONGEST_TIMEOUT_MINUTES))
        if asked > 1:  # each gloo group takes a socket for every rank, so 512 ranks pass the usual 1,024 open files
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        # DDP re-orders its buckets after a launch's first step, and with three ranks or more the order of a sum
        # then depends on where a run resumed. Looking for unused parameters turns that off.
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, find_unused_parameters=on_cpu and asked > 2)
        self.accelerator = Accelerator(
            cpu=on_cpu, mixed_precision="no", kwargs_handlers=[InitProcessGroupKwargs(timeout=timeout), ddp]
        )
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.size != asked:
            raise InputError(f"{asked} processes were started, but {self.size} connected. Use accelerate_configs/.")
        self.group: dist.ProcessGroup | None = None  # None is all ranks
        self.timeout = timeout
        # Background saves get a group of their own: two threads must not share one.
        self._setup_group = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None
        self._save_group = dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def ensure_process_group(self) -> None:
        """The sharded engines need a group even when they run alone."""
        if not dist.is_initialized():
            backend = "gloo" if self.device.type == "cpu" else "nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]

    def mesh(self, sizes: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
        self.ensure_process_group()
        mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)
        for group in mesh.get_all_groups():
            dist.distributed_c10d._set_pg_timeout(self.timeout, group)
        return mesh

    def within(self, group: dist.ProcessGroup) -> "World":
        """The same ways to talk, among some of the ranks."""
        some = copy.copy(self)
        some.rank, some.size, some.group, some._setup_group = group.rank(), group.size(), group, group
        return some

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, and without making the host wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def queue_max(self, *numbers: float) -> Tensor:
        """The largest of each number over the ranks, on the device, without making the host wait for a GPU."""
        tensor = torch.tensor(numbers, dtype=torch.float64)
        if self.device.type == "cuda":  # a copy from pageable memory may wait for all that is queued
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor

    def max(self, *numbers: float) -> list[float]:
        return self.queue_max(*numbers).tolist()

    def exchange(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank in turn its `sent` elements of a flat tensor. Gives what they sent here, in their order."""
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        return incoming

    def concatenate(self, own: Tensor) -> Tensor:
        """Every rank's flat tensor, in their order. All are of one size."""
        whole = own.new_empty(self.size * len(own))
        # torch renamed this within the range of versions that we support.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        all_gather(whole, own, self.group)
        return whole

    def gather(self, value: Result, background: bool = False) -> list[Result]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._save_group if background else self._setup_group)
        return values

    def together(self, work: Callable[[], Result], only_main: bool = False) -> Result:
        """Run `work` on all ranks, or share the main rank's result. A refusal or an I/O error is raised on each."""
        result, problem = None, None
        try:
            result = work() if self.is_main or not only_main else None
        except (InputError, RunFailed, OSError) as error:
            problem = error
        outcomes = self.gather((result if only_main else None, problem))
        if problem := next((problem for _, problem in outcomes if problem), None):
            raise problem
        return outcomes[0][0] if only_main else result  # type: ignore[return-value]

    def on_main(self, work: Callable[[], Result]) -> Result:
        return self.together(work, only_main=True)
