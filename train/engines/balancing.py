"""Keeping the experts' loads even, from the counts of a whole step on all ranks.

A softmax router gets a loss that pushes scores away from the busy experts. A sigmoid router has a
bias for that, which takes no gradient.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from tokenmill.train.config.recipe import LossConfig
from tokenmill.train.distributed.world import World
from tokenmill.train.models.adapter import ModelPart, Routers
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.ops.router_tap import TERMS, RouterTap

USUAL_BALANCE_WEIGHT = 0.01  # for each expert that a token goes to, as Transformers' loss grows too
COUNTS = "expert_counts"


class Balancer:
    def __init__(
        self,
        routers: Routers,
        parts: Sequence[ModelPart],
        settings: LossConfig,
        trained: Collection[str],
        world: World,
    ) -> None:
        self.routers = routers
        self.world = world
        self.bias_rate = settings.balance_bias_rate
        # A frozen router keeps its bias too.
        self.moving_biases = {
            number: bias
            for number, bias in enumerate(routers.biases)
            if routers.weights[number] in trained
        }
        balance_weight = settings.balance_weight
        if balance_weight is None:
            balance_weight = 0.0 if routers.biases else USUAL_BALANCE_WEIGHT * routers.per_token

        device = world.device
        shape = (len(routers.layers), routers.experts)
        self.weights = torch.tensor([balance_weight, settings.router_z_weight]).to(device)
        self.scaled_weights = torch.zeros_like(self.weights)
        self.load = torch.full(shape, 1 / routers.experts, device=device)
        self.counts = torch.zeros(shape, device=device)  # of the current step
        self.tokens = torch.ones((), device=device)
        self.tallies = [
            torch.zeros(routers.experts + len(TERMS), device=device, requires_grad=True)
            for _ in routers.layers
        ]
        taps = {
            layer: RouterTap(tally, load, self.scaled_weights)
            for layer, tally, load in zip(routers.layers, self.tallies, self.load, strict=True)
        }
        for part in parts:
            part.tap_routers(taps)

    def restore(self, counts: list[list[int]]) -> None:
        """Set the load from the counts of the last step that was applied, if there was one."""
        if counts:
            self.load.copy_(_shares(torch.tensor(counts, dtype=torch.float32)))

    def begin(self, micro_batches: list[MicroBatch], loss_scale: float, replicas: World) -> None:
        real = [
            torch.ones_like(micro.input_ids) if micro.is_real is None else micro.is_real
            for micro in micro_batches
        ]
        self.tokens = replicas.sum(torch.stack([each.sum() for each in real]).sum()).clamp(min=1)
        # As for the main loss, the engine averages over the replicas, and their sum is wanted.
        self.scaled_weights.copy_(self.weights * (loss_scale * replicas.size / self.tokens))

    def finish(self) -> dict[str, Tensor]:
        """After the backward passes. The terms are means over the tokens and the layers."""
        own = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.tallies]
        for tally in self.tallies:
            tally.grad = None
        summed = self.world.sum(torch.stack(own))  # [layers, experts + terms]
        self.counts, terms = summed.split([self.routers.experts, len(TERMS)], dim=1)
        means = dict(zip(TERMS, terms.mean(0) / self.tokens, strict=True))
        return means | {COUNTS: self.counts.long()}

    @torch.no_grad()
    def commit(self, buffers: Mapping[str, Tensor], discard: Tensor) -> None:
        load = _shares(self.counts)
        self.load.copy_(torch.where(discard, self.load, load))
        # A bias moves in proportion to its expert's shortfall from an even share. A step of fixed
        # size would either converge slowly or oscillate.
        steps = self.bias_rate * (1 - self.routers.experts * load).clamp(min=-1)
        steps = torch.where(discard, 0, steps - steps.mean(-1, keepdim=True))
        for number, name in self.moving_biases.items():
            buffers[name].add_(steps[number])


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True).clamp(min=1)
