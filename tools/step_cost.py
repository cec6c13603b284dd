"""What a step sends between devices, and how long it takes. All of it is an estimate."""

from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.train.config.recipe import Recompute, Stage
from tokenmill.train.distributed.hardware import Links
from tokenmill.train.setup.memory import FP32, Footprint

# Of a step's FLOPs, by activation_checkpointing: a forward pass is a third of them, and the MLP's
# first matmuls are nearly half of that.
RECOMPUTED: dict[Recompute, float] = {False: 0.0, "selective": 0.15, True: 1 / 3}
HALF_SPEED_TOKENS = 256  # in a matmul, at which it waits for its weights half of the time
LINK_EFFICIENCY = 0.7  # of the nominal speed
HOP_SECONDS = 5e-6  # for each rank in a ring
OVERLAP_COST = 0.1  # the share of overlapped traffic that still slows the matmuls


class Traffic(NamedTuple):
    """Of one device in a step, within one kind of group."""

    bytes: float
    collectives: float
    ranks: int
    stride: int  # between the group's ranks
    is_overlapped: bool = False  # with the computation

    def seconds(self, links: Links) -> float:
        if self.ranks == 1:
            return 0.0
        speed = links.within_node
        spans_nodes = self.ranks * self.stride > links.per_node
        if spans_nodes:  # its ranks on a node pool their network cards
            speed = min(speed, links.between_nodes * max(1, links.per_node // self.stride))
        return self.bytes / (speed * LINK_EFFICIENCY) + self.collectives * self.ranks * HOP_SECONDS


@dataclass(frozen=True)
class StepCost:
    footprint: Footprint
    stage: Stage
    micro: int

    @property
    def bubble(self) -> float:
        footprint = self.footprint
        return footprint.runtime.pipeline.bubble(footprint.round_size(self.stage, self.micro))

    def seconds(self, matmul_seconds: float, links: Links, bubble: float) -> float:
        """`matmul_seconds` is what the model's own FLOPs take, with large micro-batches."""
        runtime = self.footprint.runtime
        tokens = self.micro * self.stage.data.seq_len / runtime.parallel.context
        busy = matmul_seconds * (1 + RECOMPUTED[runtime.recompute])
        busy *= 1 + HALF_SPEED_TOKENS / tokens

        traffic = self.traffic().values()
        busy += sum(each.seconds(links) for each in traffic if not each.is_overlapped)
        overlapped = sum(each.seconds(links) for each in traffic if each.is_overlapped)
        return max(busy / (1 - bubble), overlapped) + OVERLAP_COST * overlapped

    def traffic(self) -> dict[str, Traffic]:
        """By kind of parallelism, with ring collectives."""
        footprint = self.footprint
        runtime = footprint.runtime
        tensor, context = runtime.parallel.tensor, runtime.parallel.context
        stages = runtime.pipeline.stages
        layers = footprint.model.layers / stages
        passes = footprint.micro_batches(self.stage, self.micro)
        hidden = footprint.hidden_bytes(self.stage, passes * self.micro)

        # In each direction, a block gathers and scatters its hidden states twice. Its mixer trades
        # queries, keys, values and results.
        directions = 3 if runtime.recompute is True else 2
        exchanges = 4 * directions * layers
        whole = hidden * (tensor if footprint.model.layout_limits.is_sequence_parallel else 1)
        routers = footprint.model.routers
        expert = runtime.parallel.expert
        # There and back, in each direction.
        trips = 2 * directions * len(routers.layers) / stages if routers else 0
        rows = hidden * routers.per_token if routers else 0
        return self._of_weights(passes, layers) | {
            "expert": Traffic(
                bytes=_ring(expert) * trips * rows,
                collectives=trips * passes,
                ranks=expert,
                stride=tensor,
            ),
            "pipeline": Traffic(
                bytes=runtime.pipeline.buffer_bytes(hidden),
                collectives=0,
                ranks=stages,
                stride=runtime.devices // stages,
                is_overlapped=True,
            ),
            "tensor": Traffic(
                bytes=_ring(tensor) * exchanges * whole,
                collectives=exchanges * passes,
                ranks=tensor,
                stride=1,
            ),
            "context": Traffic(
                bytes=_ring(context) * exchanges * hidden,
                collectives=exchanges * passes,
                ranks=context,
                stride=tensor,
            ),
        }

    def _of_weights(self, passes: int, layers: float) -> dict[str, Traffic]:
        """Gradients travel in fp32, and weights in the run's precision."""
        footprint = self.footprint
        runtime = footprint.runtime
        itemsize = footprint.itemsize
        held = max(map(footprint.held, range(runtime.pipeline.stages)))
        tensor = runtime.parallel.tensor
        shards = runtime.shards
        copies = runtime.data_ranks // shards

        # The bytes per parameter, in each collective of a step.
        sent = {
            0: [],
            1: [2 * FP32, itemsize],
            2: [FP32] * passes + [itemsize],
            3: [itemsize, itemsize, FP32] * passes,
        }[runtime.engine_kind.shards]
        if runtime.pipeline.stages > 1 and sent:  # gathered and reduced once a round
            sent = [itemsize, FP32] * (passes // footprint.round_size(self.stage, self.micro))
        return {
            "shards": Traffic(
                bytes=_ring(shards) * sum(sent) * held,
                collectives=len(sent) * layers,
                ranks=shards,
                stride=tensor,
                is_overlapped=True,
            ),
            "replicas": Traffic(
                bytes=_ring(copies) * 2 * FP32 * held / shards,
                collectives=2 * layers,
                ranks=copies,
                stride=tensor * shards,
                is_overlapped=True,
            ),
        }


def _ring(ranks: int) -> float:
    """The share of a tensor that each rank sends, to gather or to scatter it."""
    return (ranks - 1) / ranks
