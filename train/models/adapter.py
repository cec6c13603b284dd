"""What the trainer asks of a model.

A `ModelAdapter` describes the whole model without holding a value of it, and builds a `ModelPart`:
the module that one rank trains. Parameters go by their names in the whole model, under every engine
and in every checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenmill.release.weights import Reader, RegionReader, StoredTensors, Weights
from tokenmill.train.config.layout import LayoutLimits
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.distributed.mesh import Mesh
from tokenmill.train.models.head_loss import HeadLoss
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.models.recomputation import fully_recomputed, selectively_recomputed
from tokenmill.train.models.transfer import Carried
from tokenmill.train.models.vocabulary import Growth
from tokenmill.train.ops.router_tap import RouterTap


class Role(Enum):
    """What a parameter is to the optimizer."""

    EMBEDDING = auto()  # also a head that is tied to it
    HEAD = auto()
    MATRIX = auto()  # of a block, or a stack of its experts' matrices
    OTHER_MATRIX = auto()  # such as a router: decayed like those, but always under AdamW
    DECAY = auto()  # of a recurrent state: it stays in fp32, and gets no weight decay
    OTHER = auto()  # gains, biases and learned factors
    UNREACHED = auto()  # by the loss, as far as is known: without weight decay it stays as it is


@dataclass(frozen=True)
class Routers:
    """What the trainer needs to balance a model's experts. The lists go by sparse layer."""

    layers: Sequence[int]
    experts: int
    per_token: int
    weights: list[str]
    biases: list[str]  # the buffers that balance them, if they have any
    stacks: frozenset[str]  # the parameters of all experts


class ModelPart(nn.Module, ABC):
    """All of a model, or in a pipeline some of its layers."""

    blocks: list[nn.Module]  # the units that are compiled, sharded and recomputed
    is_first = True
    is_last = True
    # Whether activation checkpointing goes inside `torch.compile`. The compiler then recomputes
    # only what the backward pass needs, but a graph break would leave the whole block uncompiled.
    recomputes_within_graph = True
    head_loss: HeadLoss | None = None
    auxiliary_loss: Tensor | None = None  # summed over the targets, since it was last taken

    @abstractmethod
    def forward(self, micro: MicroBatch, hidden: Tensor | None = None) -> Tensor:
        """The last part gives the loss, summed over the targets.

        Any other gives the `hidden` of the next.
        """

    @property
    @abstractmethod
    def embedding(self) -> nn.Module: ...

    @abstractmethod
    def weights_read_directly(self) -> list[Tensor]:
        """The weights that are used without calling their module, as the head's is by the loss."""

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def write_buffers(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        """Fill all its buffers: the `stored` ones, and those that follow from the configuration."""

    def buffer(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def with_auxiliary(self, loss: Tensor, auxiliary: Tensor) -> Tensor:
        """A loss with the gradient of the sum, but the value of `loss`, which stays comparable."""
        earlier = 0 if self.auxiliary_loss is None else self.auxiliary_loss
        self.auxiliary_loss = earlier + auxiliary.detach()
        return loss + (auxiliary - auxiliary.detach())

    @abstractmethod
    def allocate(self, device: torch.device) -> None:
        """Give it storage. Its parameters are left unfilled."""

    @abstractmethod
    def speed_up(self, runtime: Runtime) -> None:
        """Put faster forms of the same function in place.

        Call before sharding, whose hooks are not to be compiled.
        """

    @abstractmethod
    def spread_over(self, mesh: Mesh) -> None:
        """Tensor, context and expert parallelism."""

    @property
    def experts(self) -> list[nn.Module]:
        """The modules that hold `Routers.stacks`."""
        return []

    def tap_routers(self, taps: Mapping[int, RouterTap]) -> None:
        """Attach each layer's tap to its router. Only a model with `Routers` needs this."""
        raise NotImplementedError

    def hidden_length(self, tokens: int) -> int:
        """The time dimension of the hidden states between two parts, for sequences of `tokens`."""
        return tokens

    def fused_projections(self) -> dict[nn.Module, list[Tensor]]:
        """The modules that run several weights as one matmul, read from `joined_weight` if set."""
        return {}

    def recompute_blocks(self, runtime: Runtime) -> None:
        """Activation checkpointing.

        It wraps what each block's `forward` is by now, and none of its hooks.
        """
        # The compiler may recompute a router with other rounding, and so choose other experts.
        # Elsewhere the top-k repeats exactly, and some stock routers overwrite its result.
        keeps_top_k = runtime.compiled and self.recomputes_within_graph
        for block in self.blocks:
            if runtime.recompute == "selective":
                widest = self._widest_output(block) // runtime.parallel.tensor
                block.forward = selectively_recomputed(block.forward, widest, keeps_top_k)
            else:
                block.forward = fully_recomputed(block.forward)

    def _widest_output(self, block: nn.Module) -> int:
        """The most output features of any matmul in the block. Fused projections count as one."""
        fused = self.fused_projections()
        widths = [0]
        for module in block.modules():
            if module in fused:
                widths.append(sum(layer.out_features for layer in module.projections))  # type: ignore[union-attr]
            elif isinstance(module, nn.Linear):
                widths.append(module.out_features)
            elif isinstance(module, Conv1D):  # GPT-2's linear layer
                widths.append(module.nf)
        return max(widths)

    def compile_blocks(self, runtime: Runtime) -> None:
        """One at a time, so that blocks which are alike share a compilation."""
        if runtime.recompute and self.recomputes_within_graph:
            self.recompute_blocks(runtime)
        options: dict[str, Any] = {}
        if not runtime.on_gpu:
            # Having met oneDNN's convolutions, the compiler would copy attention's tensors into the
            # layout of images.
            options["layout_optimization"] = False
        for block in self.blocks:
            block.forward = torch.compile(block.forward, options=options)


class ModelAdapter(ABC):
    config: Any  # Transformers'
    saved_config: Any  # that of its checkpoints and final/, which may be of another class
    growth: Growth | None  # of the vocabulary, from that of `init_from`
    roles: dict[str, Role]  # by parameter name. A tied tensor has one.
    shapes: dict[str, torch.Size]
    buffers: Mapping[str, Tensor] = {}  # those that are saved with the weights, as meta tensors
    changing_buffers: Collection[str] = ()  # those of them that a training pass writes to
    tied_names: dict[str, str]  # a tied tensor's other names, each with the one that it goes by
    routers: Routers | None = None
    carried: Mapping[str, Carried] = {}  # under `transfer`
    hidden_size: int
    real_vocab_size: int  # without padding
    layout_limits: LayoutLimits
    flops_formula: str  # for the model card

    @cached_property
    def parameter_count(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @cached_property
    def active_parameter_count(self) -> int:
        """The parameters that one token uses: of the routed experts, only those chosen."""
        return self.parameter_count

    @cached_property
    def stored_shapes(self) -> dict[str, torch.Size]:
        """The shapes of the parameters, and of the buffers that are saved with them."""
        return self.shapes | {name: buffer.shape for name, buffer in self.buffers.items()}

    @property
    def layers(self) -> int:
        return self.layout_limits.layers

    def as_matrices(self, name: str) -> torch.Size:
        """A parameter's shape, with the matrices that it joins in a first dimension."""
        return self.shapes[name]

    # Before the first tensor.

    @abstractmethod
    def recipe_fields(self) -> dict[str, Any]:
        """The `model` of a recipe that leaves nothing to be derived."""

    @abstractmethod
    def check(self, recipe: Recipe, runtime: Runtime) -> None:
        """Refuse what the model cannot do for this recipe, and warn of keys that it ignores."""

    def require_isolation(self, attention: str, reason: str) -> None:  # noqa: B027
        """Refuse, with the `reason` for asking, if documents in one sequence see each other."""

    @abstractmethod
    def trained_names(self, freeze: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def layers_of(self, name: str) -> set[int]:
        """The layers that a pipeline keeps a parameter with. One past the last is the head."""

    def layer_costs(self, seq_len: int) -> list[float]:
        """The FLOPs per token of each layer, and of the head."""
        head = 6 * self.hidden_size * self.config.vocab_size
        in_layers = max(1, self.flops_per_token(seq_len, self.shapes) - head)
        return [*[in_layers / self.layers] * self.layers, head]

    @abstractmethod
    def with_context(self, changes: dict[str, Any], trained: int, seq_len: int) -> "ModelAdapter":
        """The adapter for a stage of `seq_len`, with these `changes` of RoPE and windows.

        The stages before it had at most the `trained` length.
        """

    @abstractmethod
    def choose_attention(
        self, recipe: Recipe, device: Device, precision: str, has_conversations: bool = False
    ) -> str: ...

    @abstractmethod
    def gains_from_compiling(self, runtime: Runtime) -> bool: ...

    @abstractmethod
    def flops_per_token(self, seq_len: int, trained: Collection[str]) -> int:
        """The FLOPs of the forward and backward passes, with only `trained` getting gradients."""

    def flops_spared(self, micro: MicroBatch) -> int:
        """What a sampled softmax or a loss mask skips, so that MFU counts only the work done."""
        tokens = micro.input_ids.numel()
        scored = tokens if micro.scored_places is None else len(micro.scored_places)
        ids = self.config.vocab_size if micro.sampled_ids is None else len(micro.sampled_ids)
        return 6 * self.hidden_size * (tokens * self.config.vocab_size - scored * ids)

    @abstractmethod
    def activation_bytes(
        self, runtime: Runtime, batch_size: int, seq_len: int, layers: int
    ) -> float:
        """An estimate for one micro-batch, with `layers` layers awaiting their backward pass."""

    @abstractmethod
    def describe(self, runtime: Runtime) -> list[str]:
        """Lines for the log, on what is particular to this model."""

    # Training.

    @abstractmethod
    def build(
        self, attention: str, trained: Collection[str], layers: range | None = None
    ) -> ModelPart:
        """Build `layers`, or the whole model, on the default device, which the engine chooses.

        Only the `trained` parameters want a gradient.
        """

    @abstractmethod
    def initial_weights(self, recipe: Recipe) -> Reader:
        """Drawn from the seed and the name, or read from `init_from`."""

    def has_partial_gradient(self, name: str) -> bool:
        """Whether tensor-parallel ranks must sum the gradients of a parameter each holds whole.

        Under sequence parallelism, each meets only its own heads or only its own tokens.
        """
        return self.layout_limits.is_sequence_parallel

    # Saving.

    @abstractmethod
    def weights_for_checkpoint(self, read: Reader) -> Weights:
        """As a folder with `saved_config` stores them. `read` goes by the names in training."""

    @property
    def final_config(self) -> Any:
        return self.saved_config

    def weights_for_final(self, read: Reader) -> Weights:
        return self.weights_for_checkpoint(read)

    def weights_in(self, checkpoint: Path) -> RegionReader:
        """By the names in training."""
        return StoredTensors(checkpoint, "model").read
