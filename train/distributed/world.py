"""The processes of a run, set up by Accelerate, and the few ways in which they talk."""

import copy
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tokenmill import InputError, RunFailed
from tokenmill.common.display import first_line
from tokenmill.train import compat
from tokenmill.train.distributed.groups import made_once
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.distributed.network import GLOO_INTERFACE, gloo_on_the_right_interface

Result = TypeVar("Result")

LONGEST_TIMEOUT_MINUTES = 365 * 24 * 60  # a longer timeout is cut to this
# Converting data or writing final/ may take long. The heartbeat still notices a dead host.
PATIENCE = timedelta(hours=24)


class World:
    def __init__(self, device: Device, timeout_minutes: float = 10) -> None:
        on_cpu = device.kind == "cpu"
        started = int(os.environ.get("WORLD_SIZE", 1))
        self.timeout = timedelta(minutes=min(timeout_minutes, LONGEST_TIMEOUT_MINUTES))
        if started > 1:
            _allow_many_sockets()

        # DDP re-orders its buckets after a launch's first step, and with three ranks or more the
        # order of a sum then depends on where a run resumed. Looking for unused parameters turns
        # that off.
        keeps_buckets = on_cpu and started > 2
        ddp = DistributedDataParallelKwargs(
            gradient_as_bucket_view=True, find_unused_parameters=keeps_buckets
        )
        handlers = [InitProcessGroupKwargs(timeout=self.timeout), ddp]
        with gloo_on_the_right_interface(self.timeout) if started > 1 else nullcontext():
            self.accelerator = Accelerator(
                cpu=on_cpu, mixed_precision="no", kwargs_handlers=handlers
            )

        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.device = torch.device("cpu") if on_cpu else self.accelerator.device
        if self.size != started:
            raise InputError(
                f"{started} processes were started, but {self.size} connected. "
                "Use accelerate_configs/."
            )

        self.group: dist.ProcessGroup | None = None  # for tensors; None is all ranks
        self.setup_group: dist.ProcessGroup | None = None  # for objects
        # For the thread that saves: two threads must not share a group.
        self.save_group: dist.ProcessGroup | None = None
        if self.size > 1:
            self.setup_group = self._gloo_group("setup")
            self.save_group = self._gloo_group("save")

    def _gloo_group(self, purpose: str) -> dist.ProcessGroup:
        try:
            group = made_once(purpose, lambda: dist.new_group(backend="gloo", timeout=self.timeout))
        except RuntimeError as error:
            raise RunFailed(
                f"The hosts cannot connect to each other on {os.environ.get(GLOO_INTERFACE)} "
                f"({first_line(error)}). Set {GLOO_INTERFACE} to a network that they share."
            ) from error
        compat.set_timeout(group, self.timeout)  # an earlier run may have had another
        return group

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def ensure_process_group(self) -> None:
        """The sharded engines need a group even when they run alone."""
        if not dist.is_initialized():
            backend = "gloo" if self.device.type == "cpu" else "nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]

    def device_mesh(self, sizes: dict[str, int]) -> DeviceMesh:
        """The last axis runs fastest over the ranks."""
        self.ensure_process_group()
        layout = (self.device.type, tuple(sizes.values()))
        names = tuple(sizes)
        mesh = made_once((layout, names), lambda: init_device_mesh(*layout, mesh_dim_names=names))
        for group in mesh.get_all_groups():
            compat.set_timeout(group, self.timeout)
        return mesh

    def within(self, group: dist.ProcessGroup) -> "World":
        """A `World` of only the ranks in `group`."""
        some = copy.copy(self)
        some.rank = group.rank()
        some.size = group.size()
        some.group = some.setup_group = group
        return some

    def among(self, groups: list[list[int]]) -> "World":
        """A `World` of the one of `groups` that has this rank. All ranks call this together."""
        own = made_once(str(groups), lambda: dist.new_subgroups_by_enumeration(groups)[0])
        if own is None:
            return self.alone()
        compat.set_timeout(own, self.timeout)
        return self.within(own)

    def alone(self) -> "World":
        lone = copy.copy(self)
        lone.rank = 0
        lone.size = 1
        return lone

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce in place, without making the host wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def queue_max(self, *numbers: float) -> Tensor:
        """The largest of each number over the ranks, on the device, without waiting for a GPU."""
        tensor = torch.tensor(numbers, dtype=torch.float64)
        # A copy from pageable memory may wait for all that is queued.
        if self.device.type == "cuda":
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor

    def max(self, *numbers: float) -> list[float]:
        return self.queue_max(*numbers).tolist()

    def exchange(self, outgoing: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank in turn its `sent` elements of a flat tensor.

        Gives what they sent here, in their order.
        """
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        return incoming

    def concatenate(self, own: Tensor) -> Tensor:
        """Every rank's flat tensor, in their order. All are of one size."""
        whole = own.new_empty(self.size * len(own))
        compat.all_gather(whole, own, self.group)
        return whole

    def gather(self, value: Result, background: bool = False) -> list[Result]:
        """Every rank's object. `background` is for the thread that saves."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            group = self.save_group if background else self.setup_group
            dist.all_gather_object(values, value, group)
        return values

    def start_sending(self, tensor: Tensor, to: int, tag: int) -> Any:
        """From host memory, for the thread that saves. Gives something to `wait` for."""
        return dist.isend(tensor, to, self.save_group, tag)

    def start_receiving(self, tensor: Tensor, sender: int, tag: int) -> Any:
        return dist.irecv(tensor, sender, self.save_group, tag)

    def together(self, work: Callable[[], Result], may_take_long: bool = False) -> Result:
        """Run `work` on every rank.

        A refusal or an I/O error on one is raised on all, so that none is left waiting.
        """
        result, problem = _attempt(work)
        with self._patience() if may_take_long else nullcontext():
            _raise_any(problem, self.gather(problem))
        return result

    def on_main(self, work: Callable[[], Result]) -> Result:
        """The same, but only the main rank works, and all get its result."""
        own = _attempt(work) if self.is_main else (None, None)
        with self._patience():
            result, problem = self.gather(own)[0]
        _raise_any(own[1], [problem])
        return result  # type: ignore[return-value]

    @contextmanager
    def _patience(self) -> Iterator[None]:
        if self.setup_group is None:
            yield
            return
        compat.set_timeout(self.setup_group, PATIENCE)
        try:
            yield
        finally:
            compat.set_timeout(self.setup_group, self.timeout)


def _attempt(work: Callable[[], Result]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except (InputError, RunFailed, OSError) as error:
        return None, error


def _raise_any(own: Exception | None, of_all_ranks: list[Exception | None]) -> None:
    """A rank prefers its own error, which still has its traceback and its cause."""
    for problem in (own, *of_all_ranks):
        if problem:
            raise problem


def _allow_many_sockets() -> None:
    """Each gloo group takes a socket per rank, so 512 ranks pass the usual 1,024 open files."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
