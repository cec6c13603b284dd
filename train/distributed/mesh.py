"""The ranks as a grid with an axis for each kind of parallelism, and its process groups.

Ranks are numbered as in Megatron: tensor neighbours first, so that they share a node, and pipeline
stages last.
"""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.groups import made_once
from tokenmill.train.distributed.world import World

PIPELINE = "pipeline"  # holds other layers
REPLICATE = "replicate"  # holds the same weights, and reads other sequences
SHARD = "shard"  # holds another share of the weights, and reads other sequences
TENSOR = "tensor"  # holds other heads of the same layers, and reads the same sequences


class Mesh:
    def __init__(self, world: World, runtime: Runtime) -> None:
        shards = runtime.replicas if runtime.engine_kind.shards else 1
        self.sizes = {
            PIPELINE: runtime.parallel.pipeline,
            REPLICATE: runtime.replicas // shards,
            SHARD: shards,
            TENSOR: runtime.parallel.tensor,
        }
        self.devices = world.device_mesh(self.sizes)

        # Of each group, this rank's own.
        self.stages = world.within(self.devices.get_group(PIPELINE))
        self.tensor_neighbors = world.within(self.devices.get_group(TENSOR))
        self.shards = world.within(self.devices.get_group(SHARD))
        self.replicas = world.within(self.devices.get_group(SHARD if shards > 1 else REPLICATE))

    @property
    def for_fsdp(self) -> DeviceMesh:
        """Over which gradients are averaged. With two axes, FSDP2 replicates along the first."""
        if self.sizes[REPLICATE] == 1:
            return self.devices[SHARD]
        return self.devices[REPLICATE, SHARD]

    def pipeline_ends(self) -> dist.ProcessGroup:
        """Pairs each rank of the first stage with its like on the last.

        All ranks call this together.
        """
        first_and_last = self.devices.mesh[[0, -1]]
        pairs = first_and_last.flatten(1).T.tolist()
        own, _ = made_once(str(pairs), lambda: dist.new_subgroups_by_enumeration(pairs))
        return own
