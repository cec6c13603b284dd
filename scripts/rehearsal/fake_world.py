"""The first rank of several, on a process group whose collectives do nothing."""

import warnings
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch._C._distributed_c10d import Logger
from torch.nn.parallel import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from tokenmill.scripts.rehearsal.device import GPU
from tokenmill.scripts.rehearsal.runtime_api import replace, returning
from tokenmill.train.distributed.hardware import find_device
from tokenmill.train.distributed.world import World

Value = TypeVar("Value")


class FakeWorld(World):
    def __init__(self, size: int, is_sharded: bool) -> None:
        super().__init__(find_device())
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        self.size = size
        self.device = GPU
        self.is_sharded = is_sharded
        warnings.filterwarnings("ignore", "Set timeout is now only supported")
        # No other rank would answer.
        replace(distributed, _verify_param_shape_across_processes=returning(None))
        # DDP's timers need CUDA's events.
        replace(Logger, set_runtime_stats_and_log=returning(None))
        if size > 1:  # Accelerate then wraps the model in the real DistributedDataParallel
            for state in (PartialState(), self.accelerator.state):
                state.distributed_type = DistributedType.MULTI_GPU
                state.num_processes = size

    def gather(self, value: Value, background: bool = False) -> list[Value]:
        """The other ranks say the same.

        But where this one names its shard of a tensor, theirs follow it.
        """
        if not self.is_sharded:
            return [value] * self.size
        return [_shards_of(rank, value) for rank in range(self.size)]


def _shards_of(rank: int, value: Any) -> Any:
    def shifted(first: range) -> range:
        return range(rank * len(first), (rank + 1) * len(first))

    return tree_map_only(range, shifted, value)
