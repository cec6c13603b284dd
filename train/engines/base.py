"""What the loop asks of an engine, and the part of it that all engines share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.modeling.fused_loss import IGNORE
from tokenmill.release.weights import Region, RegionReader, StoredTensors
from tokenmill.train import compat
from tokenmill.train.choices import MOMENTS, OPTIMIZERS, class_of, moments_of
from tokenmill.train.config.recipe import OptimizerConfig
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.world import World
from tokenmill.train.engines.balancing import Balancer
from tokenmill.train.engines.buffers import Buffers
from tokenmill.train.engines.exact_decay import ExactDecay
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.models.adapter import ModelAdapter, ModelPart, Role
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.optim.groups import group_of, matrix_scale

# With the optimizer's MOMENTS, the kinds of tensor that a parameter has.
WEIGHT = "weight"
GRADIENT = "gradient"
NORM_CHUNK = 2**14


class Engine(ABC):
    """Owns the model and the optimizer.

    All ranks call every method together. A step should not wait for a GPU.
    """

    model: Any  # what this rank holds of it
    wrapped: nn.Module  # what is called for a forward pass
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        adapter: ModelAdapter,
        runtime: Runtime,
        settings: OptimizerConfig,
        world: World,
        updates: Mapping[str, int],
    ) -> None:
        """Builds with storage unfilled: `load` comes next.

        `updates` names the tensors to train, each with the steps that its moments have seen. The
        others are frozen.
        """
        self.adapter = adapter
        self.runtime = runtime
        self.settings = settings
        self.world = world
        # The ranks that hold the same layers and heads, and see different tokens.
        self.replicas = world
        # The ranks among which each master weight is divided, if it is.
        self.shards: World | None = None
        self.shapes = adapter.shapes
        self.groups = {
            name: group_of(adapter, name, settings, count) for name, count in updates.items()
        }
        self.prepared: list[ModelPart] = []

        self.build()
        # Last, so that recomputation repeats whatever the engine has wrapped around a block.
        for part in self.prepared:
            if runtime.recompute and not (runtime.compiled and part.recomputes_within_graph):
                part.recompute_blocks(runtime)
        self.exact_decay = self._keep_decays_exact()
        self.buffers = Buffers(adapter, self.prepared, self.replicas)
        self.balancer: Balancer | None = None
        if adapter.routers:
            self.balancer = Balancer(adapter.routers, self.prepared, runtime.loss, updates, world)
        self.terms: dict[str, Tensor] = {}  # what the last step has measured beside its loss
        self._attach_matrix_optimizer()

    @abstractmethod
    def build(self) -> None:
        """Set `model`, `wrapped` and `optimizer`."""

    def new_part(self, layers: range | None = None) -> ModelPart:
        """Build `layers`, or the whole model, on the meta device, ready to be sharded."""
        with torch.device("meta"):
            part = self.adapter.build(self.runtime.attention, self.groups, layers)
        return self.prepare(part)

    def prepare(self, part: ModelPart) -> ModelPart:
        part.speed_up(self.runtime)
        self.prepared.append(part)
        return part

    def _keep_decays_exact(self) -> ExactDecay:
        decays = {}
        if self.shards is not None:  # such an engine rounds every parameter, decays included
            names = [name for name, role in self.adapter.roles.items() if role is Role.DECAY]
            decays = {name: self.shapes[name] for name in names if self.holds(name)}
        pieces = {name: self.piece(name) for name in decays if name in self.groups}
        sharers = self.shards or self.replicas
        return ExactDecay(self.prepared, decays, pieces, self.runtime.dtype, sharers)

    def _attach_matrix_optimizer(self) -> None:
        code = OPTIMIZERS[self.settings.name].code
        names = [name for name, group in self.groups.items() if group.method == self.settings.name]
        if code is None or not any(map(self.holds, names)):
            return
        pieces = {name: self.piece(name) for name in names if self.holds(name)}
        shapes = {name: self.matrix_shape(name) for name in pieces}
        dtype = torch.bfloat16 if self.runtime.precision == "bf16" else torch.float32
        hook = class_of(code)(pieces, shapes, self.settings, dtype, self.replicas)
        for name in pieces:
            hook.scales[name] *= matrix_scale(self.adapter, name, self.settings)
        hook.attach(self.optimizer)
        is_offloaded = self.optimizer_device.type != self.runtime.device_type
        if self.runtime.compiled and not is_offloaded:
            hook.compile()

    def matrix_shape(self, name: str) -> torch.Size:
        """The shape of the matrix, or the stack of matrices, that `piece` is cut from."""
        return self.adapter.as_matrices(name)

    def close(self) -> None:  # noqa: B027 - not every engine has any
        """Let go of whatever would keep the tensors alive beyond this object."""

    # State, by parameter name.

    def holds(self, name: str) -> bool:
        return True

    def shapes_of(self, kind: str) -> dict[str, torch.Size]:
        """The shapes of the parameters that have this kind of tensor, by name."""
        if kind not in MOMENTS:
            return self.shapes
        return {
            name: self.shapes[name]
            for name, group in self.groups.items()
            if kind in moments_of(group.method)
        }

    @abstractmethod
    def read(self, name: str, kind: str) -> Tensor:
        """One whole tensor in fp32. It may be the engine's own storage, so copy what must last."""

    def region(self, name: str, kind: str) -> Region:
        """The part of a tensor that this rank holds."""
        return Region.whole(self.shapes[name])

    def read_own(self, name: str, kind: str) -> Tensor:
        """The values in this rank's `region` of a tensor."""
        return self.read(name, kind)

    @abstractmethod
    def write(self, name: str, kind: str, value: Tensor) -> None:
        """Set the values in this rank's `region`. A whole tensor comes in its own shape."""

    @abstractmethod
    def piece(self, name: str) -> Piece:
        """This rank's part of a parameter.

        Either all of its sharers have the whole, or no two have the same part.
        """

    @torch.no_grad()
    def load(self, weights: RegionReader, moments: Mapping[str, StoredTensors]) -> None:
        """Fill each tensor by its parameter's name. Moments that are not stored stay 0."""
        for name in filter(self.holds, self.shapes):
            self._fill(name, WEIGHT, weights)
        for kind, stored in moments.items():
            for name in filter(self.holds, self.shapes_of(kind)):
                if name in stored.files:
                    self._fill(name, kind, stored.read)
        self.exact_decay.load(weights)
        self.buffers.load(weights)

    def _fill(self, name: str, kind: str, read: RegionReader) -> None:
        region = self.region(name, kind)
        value = read(name, region).float()
        is_whole = region == Region.whole(self.shapes[name])
        self.write(name, kind, value.reshape(self.shapes[name]) if is_whole else value)

    # A step.

    def forward_backward(self, micro_batches: list[MicroBatch], loss_scale: float) -> Tensor:
        """Gradients of the mean loss over the targets of all ranks and micro-batches.

        Returns that loss.
        """
        counts = [(micro.targets != IGNORE).sum() for micro in micro_batches]
        own_targets = torch.stack(counts).sum()
        targets = self.replicas.sum(own_targets).clamp(min=1)
        # Every engine averages the gradients over the replicas, and their sum is wanted.
        scale = loss_scale * self.replicas.size / targets
        if self.balancer:
            self.balancer.begin(micro_batches, loss_scale, self.replicas)
        summed = self.accumulate(micro_batches, scale)
        self.terms = {name: total / targets for name, total in self._summed_terms().items()}
        if self.balancer:
            self.terms |= self.balancer.finish()
        return self.replicas.sum(summed) / targets

    def _summed_terms(self) -> dict[str, Tensor]:
        """The auxiliary losses, each summed over the targets of all ranks."""
        last = self.prepared[-1]
        terms = {}
        if last.auxiliary_loss is not None:
            terms["aux_loss"] = self.replicas.sum(last.auxiliary_loss)
            last.auxiliary_loss = None
        if self.runtime.loss.z_weight:
            # Only a pipeline's last stage has it, and each of its tensor ranks has the same sum.
            own = torch.zeros((), device=self.world.device)
            if last.head_loss and last.is_last:
                own += last.head_loss.take_z_loss()
            terms["z_loss"] = self.world.sum(own) / self.runtime.parallel.tensor
        return terms

    def accumulate(self, micro_batches: list[MicroBatch], scale: Tensor) -> Tensor:
        """The gradients of `scale` times this replica's summed loss. Returns that loss."""
        total = torch.zeros((), device=self.world.device)
        for number, micro in enumerate(micro_batches, 1):
            with self.accumulating(last=number == len(micro_batches)):
                loss = self.summed_loss(micro)
                self.backward(loss * scale)
            total += loss.detach()
        return total

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """The summed loss of this replica's sequences.

        Every replica gives the same number of micro-batches.
        """
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for micro in micro_batches:
            total += self.summed_loss(micro)
        return total

    def summed_loss(self, micro: MicroBatch) -> Tensor:
        return self.wrapped(micro)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """The context around a micro-batch's forward and backward passes."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def grad_norm(self) -> Tensor:
        """The gradient's L2 norm over all ranks, with the loss scale still in it."""

    def step(
        self, *, lr: float, momentum: float, grad_norm: Tensor, loss_scale: float, discard: Tensor
    ) -> None:
        """Clip, unscale and update in one pass, or change nothing if `discard` is true.

        Clears the gradients.
        """
        excess = torch.ones_like(grad_norm)
        if self.settings.clip:
            excess = ((grad_norm + 1e-6) / self.settings.clip).clamp(min=1.0)
        device = self.optimizer_device
        grad_scale = (excess * loss_scale).float().to(device)
        compat.set_step_conditions(self.optimizer, grad_scale, discard.float().to(device))
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
            group["momentum"] = momentum
        self.update()
        self.exact_decay.refresh()
        self.buffers.commit(discard)
        if self.balancer:
            self.balancer.commit(self.buffers.values, discard)

    @abstractmethod
    def update(self) -> None:
        """Step the optimizer, and clear the gradients."""

    @property
    def optimizer_device(self) -> torch.device:
        return self.world.device


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of all the tensors together.

    Chunked on a CPU, where sequential fp32 summation loses 0.2% at 32M elements.
    """
    parts = [part for tensor in tensors for part in _with_short_sums(tensor)]
    return torch.nn.utils.get_total_norm(parts)


def _with_short_sums(tensor: Tensor) -> list[Tensor]:
    """Tensors that together have this one's norm."""
    if not tensor.is_cpu or tensor.numel() <= NORM_CHUNK:
        return [tensor]
    flat = tensor.flatten()
    in_chunks = len(flat) // NORM_CHUNK * NORM_CHUNK
    chunk_norms = torch.linalg.vector_norm(flat[:in_chunks].view(-1, NORM_CHUNK), dim=1)
    return [chunk_norms, flat[in_chunks:]]
