"""Tensor and pipeline parallelism for a stock model, by the plans in its configuration."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from tokenmill.release.load import field_of
from tokenmill.train.config.layout import LayoutLimits
from tokenmill.train.models.stock_loss import Auxiliary
from tokenmill.train.models.stock_trial import Findings

# Transformers' names, with the side of the weight that each divides.
STYLES: dict[str, tuple[Callable[[], ParallelStyle], int]] = {
    "colwise": (ColwiseParallel, 0),
    "rowwise": (RowwiseParallel, 1),
    "colwise_gather_output": (partial(ColwiseParallel, output_layouts=Replicate()), 0),
    "rowwise_split_input": (partial(RowwiseParallel, input_layouts=Replicate()), 1),
}
# Each rank holds it whole, and has only its own heads' gradient.
SUMMED_OVER_HEADS = "replicated_with_grad_allreduce"
HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")


def limits_of(model: Any, findings: Findings) -> LayoutLimits:
    plan = tensor_plan(model)
    sizes = {name: field_of(model.config, name) for name in HEAD_COUNTS}
    for name, style in plan.items():
        module = _module(model, name)
        if style in STYLES and isinstance(module, nn.Linear):
            sizes[_for_any_layer(name)] = module.weight.shape[STYLES[style][1]]
    everywhere = ["buffers that training changes"] if findings.changing_buffers else []
    return LayoutLimits(
        layers=max(1, len(findings.block_calls)),
        tensor_dimensions={name: size for name, size in sizes.items() if isinstance(size, int)},
        head_counts={},
        against_context=[f"{model.config.model_type}, which runs as a stock model"],
        against_tensor=everywhere + _against_tensor(model, plan),
        against_pipeline=everywhere + _against_pipeline(model, findings),
    )


def tensor_plan(model: Any) -> dict[str, str]:
    """The style of each module or parameter within the layers. The tables stay whole."""
    entries = model.config.base_model_tp_plan or {}
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    styles = {prefix + pattern: style for pattern, style in entries.items() if "*" in pattern}
    patterns = {name: _for_any_layer(name) for name in names}
    return {name: styles[pattern] for name, pattern in patterns.items() if pattern in styles}


def split_over(model: Any, mesh: DeviceMesh) -> None:
    for name, style in tensor_plan(model).items():
        if style in STYLES:
            module = model.get_submodule(name)
            parallelize_module(module, mesh, STYLES[style][0](), src_data_rank=None)


def matmuls_around_heads(model: Any) -> tuple[list[str], list[str]]:
    """Those whose results stay divided among the ranks, and those that join them again."""
    plan = tensor_plan(model).items()
    dividing = [name for name, style in plan if style == "colwise"]
    return dividing, [name for name, style in plan if style == "rowwise"]


def _for_any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _module(model: Any, name: str) -> nn.Module | None:
    """None for a parameter."""
    parent, _, leaf = name.rpartition(".")
    found = getattr(model.get_submodule(parent), leaf)
    return found if isinstance(found, nn.Module) else None


def _against_tensor(model: Any, plan: dict[str, str]) -> list[str]:
    own = f"{model.config.model_type}, whose tensor plan"
    if not plan:
        return [f"{model.config.model_type}, which has no tensor plan"]
    for name, style in plan.items():
        is_linear = isinstance(_module(model, name), nn.Linear)
        if style != SUMMED_OVER_HEADS and not (style in STYLES and is_linear):
            return [f"{own} has {style} for {_for_any_layer(name)}"]

    # Between a split matmul and the one that joins its results, each rank sees only its own heads.
    # A plan is made for inference, and may leave out a weight there whose gradient needs a sum.
    planned = tuple(f"{name}." for name in plan)
    for parent in {name.rpartition(".")[0] for name, style in plan.items() if style == "colwise"}:
        for name, _ in model.get_submodule(parent).named_parameters(parent):
            if not f"{name}.".startswith(planned):
                return [f"{own} leaves out {_for_any_layer(name)}"]
    return []


def _against_pipeline(model: Any, findings: Findings) -> list[str]:
    kind = model.config.model_type
    plan = list(model.config.base_model_pp_plan or ())
    children = dict(model.base_model.named_children())
    if len(plan) != 3 or not children.keys() >= set(plan):
        return [f"{kind}, which has no pipeline plan of an embedding, layers and a norm"]
    if findings.auxiliary is not Auxiliary.NONE:
        return ["an auxiliary loss"]

    head = model.get_output_embeddings()
    modules = [head, *(children[name] for name in plan)]
    planned = {each for module in modules for each in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in planned:
            return [f"{kind}, whose pipeline plan leaves out {name}"]
    calls = list(findings.block_calls.values())
    if calls != [1] * len(children[plan[1]]) or not findings.hands_on_only_hidden_states:
        return [f"{kind}, whose layers share more than the hidden states"]
    return []


class PipelineCut:
    """Empties the layers of the other parts, whose names and attributes stay for the model's loop.

    Hidden states enter and leave between two layers, past whatever the model does before the first
    and after the last.
    """

    def __init__(self, model: Any, layers: range) -> None:
        embedding, blocks, norm = map(
            model.base_model.get_submodule, model.config.base_model_pp_plan
        )
        self.is_first = layers.start == 0
        self.is_last = len(blocks) in layers  # one past the last layer is the head
        self.received: list[Tensor] = []
        self.sent: list[Tensor] = []

        elsewhere = [block for number, block in enumerate(blocks) if number not in layers]
        if not self.is_first:
            elsewhere.append(embedding)
        if not self.is_last:
            elsewhere += [norm, model.get_output_embeddings()]
        for module in elsewhere:
            _empty(module)
        if not self.is_first:
            blocks[layers.start - 1].forward = lambda *_, **__: self.received.pop()
        if not self.is_last:
            blocks[layers.stop].forward = self._send

    def going_on_from(self, hidden: Tensor) -> dict[str, Tensor]:
        """The model's arguments. It makes its masks and positions from their shape."""
        self.received.append(hidden)
        return {"inputs_embeds": hidden.detach().clone()}

    def take_output(self) -> Tensor:
        return self.sent.pop()

    def _send(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        self.sent.append(hidden)
        return hidden.detach().clone()


def _empty(module: nn.Module) -> None:
    members = (
        *module.named_children(),
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    )
    for name, _ in members:
        delattr(module, name)
    module.forward = lambda hidden, *_, **__: hidden
