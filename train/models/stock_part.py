"""What one rank trains of a stock model. The model's own `forward` runs, whole."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.modeling.fused_loss import IGNORE
from tokenmill.release.load import call
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.mesh import TENSOR, Mesh
from tokenmill.train.models import stock_building, stock_loss, stock_parallel
from tokenmill.train.models.adapter import ModelPart
from tokenmill.train.models.head_loss import HeadLoss
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.models.stock_loss import Auxiliary
from tokenmill.train.models.stock_trial import Findings
from tokenmill.train.ops.selection import stock_document_arguments


@dataclass(frozen=True)
class Blueprint:
    """What a part is built from."""

    config: PreTrainedConfig
    findings: Findings
    tied_names: Mapping[str, str]
    sometimes_idle: Collection[str]  # parameters of blocks that a micro-batch may leave out
    in_fp32: Collection[str]  # buffers that are never rounded
    autocast: torch.dtype | None


class StockPart(ModelPart):
    recomputes_within_graph = False

    def __init__(self, blueprint: Blueprint, attention: str, layers: range | None) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.attention = attention
        self.dtype = torch.float32
        self.whole: Any = stock_building.build(blueprint.config, attn_implementation=attention)
        # Transformers leaves that out where it is told not to initialize.
        stock_building.tie(self.whole, blueprint.tied_names)

        findings = blueprint.findings
        names = list(findings.block_calls)
        self.cut: stock_parallel.PipelineCut | None = None
        if layers is not None and len(layers) <= len(names):
            self.cut = stock_parallel.PipelineCut(self.whole, layers)
            self.is_first = self.cut.is_first
            self.is_last = self.cut.is_last
            names = names[layers.start : layers.stop]
        self.blocks = [self.whole.get_submodule(name) for name in names]
        self.block_names = names

        self.head_inputs: list[Tensor] = []
        self.head_loss = None
        if findings.head and self.is_last:
            self.head_loss = HeadLoss(self.head.out_features, findings.head.cap)
            self.head.forward = self._instead_of_head
        if findings.auxiliary is Auxiliary.ALONE:
            self.whole.loss_function = stock_loss.no_cross_entropy

    def forward(self, micro: MicroBatch, hidden: Tensor | None = None) -> Tensor:
        arguments: dict[str, Any] = {"input_ids": micro.input_ids}
        if self.cut and hidden is not None:
            arguments = self.cut.going_on_from(hidden)
        if micro.positions is not None:
            arguments |= stock_document_arguments(
                self.attention, micro.positions, micro.document_offsets
            )
        if self.cut and not self.is_last:
            self._call(self.whole.base_model, micro, arguments)
            return self.cut.take_output()

        auxiliary = self.blueprint.findings.auxiliary if self.training else Auxiliary.NONE
        if auxiliary is not Auxiliary.NONE:
            arguments["labels"] = stock_loss.labels_for(micro.targets)
        output = self._call(self.whole, micro, arguments)
        loss = self._cross_entropy(output, micro)
        if auxiliary is Auxiliary.NONE:
            return loss
        terms = stock_loss.auxiliary_terms(auxiliary, output, arguments["labels"])
        return self.with_auxiliary(loss, terms * (micro.targets != IGNORE).sum())

    def _call(self, model: nn.Module, micro: MicroBatch, arguments: dict[str, Any]) -> Any:
        if self.blueprint.autocast is None:
            return call(model, **arguments)
        with torch.autocast(micro.input_ids.device.type, self.blueprint.autocast):
            return call(model, **arguments)

    def _instead_of_head(self, hidden: Tensor) -> Tensor:
        """Keeps the hidden states for the fused loss, and gives the logits of no tokens."""
        assert self.head_loss is not None
        self.head_inputs.append(hidden)
        return hidden.new_empty(len(hidden), 0, self.head_loss.real_vocab_size)

    def _cross_entropy(self, output: Any, micro: MicroBatch) -> Tensor:
        plain = self.blueprint.findings.head
        if plain is None or self.head_loss is None:
            return stock_loss.summed_cross_entropy(output.logits, micro.targets)
        hidden = self.head_inputs.pop()
        if plain.scale != 1:
            hidden = hidden * plain.scale
        return self.head_loss(hidden, self.head.weight, micro)

    @property
    def embedding(self) -> nn.Module:
        return self.whole.get_input_embeddings()

    @property
    def head(self) -> Any:
        return self.whole.get_output_embeddings()

    def weights_read_directly(self) -> list[Tensor]:
        return [self.head.weight] if self.head_loss else []

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        tied = self.blueprint.tied_names
        return {tied.get(name, name): each for name, each in self.whole.named_parameters()}

    def allocate(self, device: torch.device) -> None:
        self.to_empty(device=device)
        stock_building.tie(self.whole, self.blueprint.tied_names)  # new storage has undone that

    def write_buffers(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        own = [name for name, _ in self.whole.named_buffers(remove_duplicate=False)]
        computed = stock_building.computed_buffers(self.blueprint.config, self.dtype) if own else {}
        for name in own:
            value = stored.get(self.blueprint.tied_names.get(name, name), computed[name])
            dtype = value.dtype if name in self.blueprint.in_fp32 else computed[name].dtype
            stock_building.put(self.whole, name, value.to(device, dtype, copy=True))

    def buffer(self, name: str) -> Tensor:
        return self.whole.get_buffer(name)

    def speed_up(self, runtime: Runtime) -> None:
        self.dtype = self.whole.config.dtype = runtime.dtype
        if self.head_loss:
            self.head_loss.speed_up(runtime)
        if runtime.compiled:
            self.compile_blocks(runtime)
        for path, block in zip(self.block_names, self.blocks, strict=True):
            trained = [name for name, each in block.named_parameters() if each.requires_grad]
            idle = [name for name in trained if f"{path}.{name}" in self.blueprint.sometimes_idle]
            if idle:
                block.forward = _reaching(block, idle)

    def spread_over(self, mesh: Mesh) -> None:
        if mesh.sizes[TENSOR] > 1:
            stock_parallel.split_over(self.whole, mesh.devices[TENSOR])


def _reaching(block: nn.Module, names: list[str]) -> Callable[..., Any]:
    """Gives these parameters a gradient in every pass, of zeros if the block has not used them.

    Ranks that reduce different gradients would wait for each other for ever.
    """
    forward = block.forward
    getters = [attrgetter(name) for name in names]

    def forward_and_reach(*arguments: Any, **options: Any) -> Any:
        parameters = [get(block) for get in getters]
        if not arguments:
            options["hidden_states"] = _Reach.apply(options["hidden_states"], *parameters)
            return forward(**options)
        return forward(_Reach.apply(arguments[0], *parameters), *arguments[1:], **options)

    return forward_and_reach


class _Reach(torch.autograd.Function):
    """Passes `hidden` on, and gives the parameters gradients of zeros.

    It sits at a block's input, so that the zeros come last, in the same order on every rank.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [each.new_zeros(()).expand(each.shape) for each in parameters]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *ctx.zeros
