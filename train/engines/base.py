"""What the loop asks of an engine, and the part of it that all engines share."""

import copy
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.modeling.fused_loss import IGNORE
from tokenmill.train.choices import OPTIMIZERS
from tokenmill.train.engines.exact_decay import ExactDecay
from tokenmill.train.engines.working_weights import WorkingWeights
from tokenmill.train.feed import MicroBatch
from tokenmill.train.freezing import with_only
from tokenmill.train.kernels import speed_up
from tokenmill.train.matrix_optimizer import Piece
from tokenmill.train.model_setup import empty_model
from tokenmill.train.optimizer import MOMENTS, groups_of, moments_of
from tokenmill.train.recipe import Optimizer
from tokenmill.train.runtime import Runtime
from tokenmill.train.world import World

WEIGHT, GRADIENT = "weight", "gradient"  # with the optimizer's MOMENTS, the kinds of tensor that a parameter has
NORM_RUN = 2**14


class Engine(ABC):
    """Owns the model and the optimizer. All ranks call every method together. A step should not wait for a GPU."""

    model: Any  # what this rank holds of it
    wrapped: nn.Module  # what is called for a forward pass
    optimizer: torch.optim.Optimizer

    def __init__(self, runtime: Runtime, settings: Optimizer, world: World, updates: Mapping[str, int]) -> None:
        """Builds with storage unfilled: `load` comes next.

        `updates` names the tensors to train, each with the steps that its moments have seen. The others are frozen.
        """
        self.runtime = runtime
        self.settings = settings
        self.world = world
        self.replicas = world  # the ranks that hold the same part of the model, and read different rows
        self.config = copy.deepcopy(runtime.config)
        self.config._attn_implementation = runtime.attention
        whole = empty_model(runtime.config)
        self.shapes = {name: parameter.shape for name, parameter in whole.named_parameters()}
        self.groups = groups_of(whole, settings, updates)
        self.shapes_by_kind = {WEIGHT: self.shapes} | {
            kind: {name: self.shapes[name] for name, group in self.groups.items() if kind in moments_of(group.method)}
            for kind in MOMENTS
        }
        self.working = WorkingWeights(runtime.dtype)  # stays empty under an engine that casts weights itself
        self.exact_decay = ExactDecay(runtime.dtype if runtime.kind.shards else torch.float32, world.device)
        self.build()
        decays = [name for name in self.exact_decay.errors if name in self.groups and self.holds(name)]
        self.decay_pieces = {name: self.piece(name) for name in decays}
        code = OPTIMIZERS[settings.name].code
        matrices = [name for name, group in self.groups.items() if group.method == settings.name and self.holds(name)]
        if code and matrices:
            pieces = {name: self.piece(name) for name in matrices}
            dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
            hook = pkgutil.resolve_name(code)(pieces, self.shapes, settings, dtype, self.replicas)
            hook.attach(self.optimizer)
            if runtime.compiled and self.optimizer_device.type == runtime.device:  # not one that a GPU has offloaded
                hook.compile()

    @abstractmethod
    def build(self) -> None:
        """Set `model`, `wrapped` and `optimizer`."""

    def prepare(self, model: TokenmillForCausalLM) -> TokenmillForCausalLM:
        """What comes before sharding."""
        self.exact_decay.attach(model, self.shapes)
        return speed_up(with_only(list(self.groups), model), self.runtime)

    def holds(self, name: str) -> bool:
        return True

    def close(self) -> None:  # noqa: B027 - not every engine has any
        """Let go of whatever would keep the tensors alive beyond this object."""

    @abstractmethod
    def read(self, name: str, kind: str) -> Tensor:
        """One whole tensor in fp32. It may be the engine's own storage, so copy what must last."""

    @abstractmethod
    def write(self, name: str, kind: str, value: Tensor) -> None:
        """Take this rank's part of a whole tensor."""

    @abstractmethod
    def piece(self, name: str) -> Piece:
        """This rank's part of a parameter. Either all ranks have the whole, or the parts follow in the ranks' order."""

    @abstractmethod
    def grad_norm(self) -> Tensor:
        """Over all ranks, with the loss scale still in it."""

    def load(self, readers: Mapping[str, Callable[[str], Tensor | None]]) -> None:
        """Fill each kind of tensor by parameter name, one at a time. Moments for which there is nothing stay 0."""
        with torch.no_grad():
            for kind, read in readers.items():
                for name in filter(self.holds, self.shapes_by_kind[kind]):
                    if (value := read(name)) is not None:
                        self.write(name, kind, value.float())
                        if kind == WEIGHT:
                            self.exact_decay.write(name, value.float())
        self.working.refresh()

    def forward_backward(self, micro_batches: list[MicroBatch], loss_scale: float) -> Tensor:
        """Gradients of the mean loss over the targets of all ranks and micro-batches. Returns that loss."""
        targets = count_targets(micro_batches, self.replicas)
        total = torch.zeros((), device=self.world.device)
        for micro in micro_batches:
            with self.accumulating(last=micro is micro_batches[-1]):
                loss = self.summed_loss(micro) / targets
                self.backward(loss * (loss_scale * self.world.size))  # every engine averages over the ranks
            total += loss.detach()
        return self.world.sum(total)

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """The summed loss of this replica's rows. Every replica gives the same number of micro-batches."""
        nothing = torch.zeros((), dtype=torch.float64, device=self.world.device)
        return sum(map(self.summed_loss, micro_batches), nothing)

    def summed_loss(self, micro: MicroBatch) -> Tensor:
        return self.wrapped(**micro, num_items_in_batch=1, use_cache=False, return_logits=False).loss

    def step(self, rate: float, grad_norm: Tensor, loss_scale: float, discard: Tensor, momentum: float) -> None:
        """Clip, unscale and update in one pass, or change nothing if `discard` is true. Clears the gradients."""
        excess = (grad_norm + 1e-6) / self.settings.clip if self.settings.clip else torch.ones_like(grad_norm)
        optimizer: Any = self.optimizer
        optimizer.grad_scale = (excess.clamp(min=1.0) * loss_scale).float().to(self.optimizer_device)
        optimizer.found_inf = discard.float().to(self.optimizer_device)
        for group in optimizer.param_groups:
            group["lr"], group["momentum"] = rate * group["lr_scale"], momentum
        self.update()
        self.exact_decay.refresh(self.decay_pieces, self.replicas)

    @property
    def optimizer_device(self) -> torch.device:
        return self.world.device

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.working.refresh()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """A CPU adds a tensor's squares in turn, which loses 0.2% of the norm of 32M numbers. So there it takes runs."""
    return torch.nn.utils.get_total_norm([part for tensor in tensors for part in _with_short_sums(tensor)])


def _with_short_sums(tensor: Tensor) -> list[Tensor]:
    """Tensors that together have this one's norm."""
    if not tensor.is_cpu or tensor.numel() <= NORM_RUN:
        return [tensor]
    flat, whole = tensor.flatten(), tensor.numel() // NORM_RUN * NORM_RUN
    return [torch.linalg.vector_norm(flat[:whole].view(-1, NORM_RUN), dim=1), flat[whole:]]


def count_targets(micro_batches: list[MicroBatch], replicas: World) -> Tensor:
    targets = torch.stack([(micro["shift_labels"] != IGNORE).sum() for micro in micro_batches]).sum()
    return replicas.sum(targets).clamp(min=1)
