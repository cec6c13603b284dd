"""Norms, learned factors, projections, the MLP, and each parameter's initialization."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from .configuration_tokenmill import TokenmillConfig
from .matmul import linear


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast a head's input is bf16 and the gain fp32, a mix that torch's fused kernel
        # does not take.
        gain = self.weight.to(x.dtype) if self.elementwise_affine else None
        return nn.functional.rms_norm(x, self.normalized_shape, gain, self.eps).to(x.dtype)


NORMS = {"rmsnorm": RMSNorm, "layernorm": nn.LayerNorm}


def build_norm(config: TokenmillConfig) -> nn.Module:
    return NORMS[config.norm_type](config.hidden_size, config.rms_norm_eps, config.norm_gain)


class Scale(nn.Module):
    """One learned factor."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self.start = start
        self.weight = nn.Parameter(torch.empty(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.to(x.dtype)


class Mix(nn.Module):
    """A learned weighted sum of a stream and what joins it."""

    def __init__(self, own: float, joined: float) -> None:
        super().__init__()
        self.own = Scale(own)
        self.joined = Scale(joined)

    def forward(self, stream: Tensor, joining: Tensor) -> Tensor:
        return self.own(stream) + self.joined(joining.to(stream.dtype))


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return look_up(ids, self.weight)


def look_up(ids: Tensor, table: Tensor) -> Tensor:
    """As `nn.functional.embedding`, but a row's gradient is summed in fp32.

    A GPU does that anyway. A CPU sums in the table's own format, where a frequent token's sum soon
    stops growing.
    """
    is_half_on_cpu = table.is_cpu and table.itemsize == 2
    needs_fp32_sum = is_half_on_cpu and table.requires_grad and torch.is_grad_enabled()
    if not needs_fp32_sum or torch.compiler.is_compiling():  # compiled code sums in fp32 too
        return nn.functional.embedding(ids, table)
    distinct, places = ids.unique(return_inverse=True)
    rows = nn.functional.embedding(distinct, table)
    return nn.functional.embedding(places, rows.float()).to(table.dtype)


class SharedInput(nn.Module):
    """A module with linear layers that read the same input.

    A trainer can have them run as one matmul. That is not the default, since it bypasses the layers
    themselves, which adapters and quantizers replace.
    """

    is_fused = False
    # The layers' weights, one below the other, where a trainer keeps them so.
    joined_weight: Tensor | None = None

    @property
    def projections(self) -> list[nn.Linear]:
        raise NotImplementedError

    def project(self, x: Tensor) -> Sequence[Tensor]:
        layers = self.projections
        if not self.is_fused:
            return [layer(x) for layer in layers]
        return self.joined_matmul(x).split([layer.out_features for layer in layers], dim=-1)

    def joined_matmul(self, x: Tensor) -> Tensor:
        """The layers' outputs, side by side."""
        layers = self.projections
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        if self.joined_weight is not None:
            return linear(x, self.joined_weight, bias)
        return _JoinedMatmul.apply(x, bias, *(layer.weight for layer in layers))


class _JoinedMatmul(torch.autograd.Function):
    """Joins the weights anew in the backward pass.

    Autograd would keep the joined copy: most of the model once more, and whole where it is sharded.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, *weights)
        return linear(x, torch.cat(weights), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        needs_x, needs_bias, needs_weights = ctx.needs_input_grad[:3]
        by_token = gradient.flatten(0, -2)  # [tokens, outputs]
        x_grad = linear(gradient, torch.cat(weights).T) if needs_x else None
        bias_grad = by_token.sum(0) if needs_bias else None
        if not needs_weights:  # layers are only fused if all of them train, or none
            return x_grad, bias_grad, *[None] * len(weights)
        joined_grad = linear(by_token.T, x.flatten(0, -2).T)  # [outputs, inputs]
        return x_grad, bias_grad, *joined_grad.split([len(weight) for weight in weights])


class HeadExchange:
    """A mixer needs all the tokens of a head. Here it has them already.

    A trainer whose processes each hold a stretch of a sequence puts its own in a mixer.
    """

    def by_head(self, x: Tensor) -> Tensor:
        """[batch, own tokens, heads, ...] -> [batch, all tokens, own heads, ...]"""
        return x

    def by_token(self, x: Tensor) -> Tensor:
        """The way back."""
        return x


class Head(nn.Linear):
    """From the last hidden state to the vocabulary."""


class ResidualProjection(nn.Linear):
    """A linear layer into the residual stream, whose initialization may shrink with depth."""


class ZeroProjection(ResidualProjection):
    """One that always starts at 0, so that adding its layer to a trained model changes nothing."""


class MLP(SharedInput):
    def __init__(self, config: TokenmillConfig, inner: int | None = None) -> None:
        super().__init__()
        width = config.hidden_size
        inner = inner or config.intermediate_size
        assert inner is not None
        bias = config.mlp_bias
        self.gate_proj = nn.Linear(width, inner, bias) if config.gated_mlp else None
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = ResidualProjection(inner, width, bias)
        self.act_fn = ACT2FN[config.hidden_act]

    @property
    def projections(self) -> list[nn.Linear]:
        return [self.up_proj] if self.gate_proj is None else [self.gate_proj, self.up_proj]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(x)))
        gate, up = self.project(x)
        return self.down_proj(self.act_fn(gate) * up)


def weight_flops(weight: Tensor) -> int:
    """The training FLOPs of one token in a matmul with `weight`."""
    return _flops_per_element(weight) * weight.numel()


def _flops_per_element(weight: Tensor) -> int:
    """2 in the forward pass, and 2 each for the input's gradient and, unless frozen, its own."""
    return 6 if weight.requires_grad else 4


def matmul_flops(*modules: nn.Module | None) -> int:
    """The training FLOPs of one token in all their linear layers."""
    total = 0
    for module in modules:
        if not module:
            continue
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                total += _flops_per_element(layer.weight) * layer.in_features * layer.out_features
    return total


def initialize(
    tensor: Tensor,
    module: nn.Module,
    name: str,
    config: TokenmillConfig,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Fill `tensor` with the initialization of the parameter `name` of `module`.

    Only `nn.init` may write here: Transformers makes those calls skip the weights that it has just
    loaded.
    """
    draw = getattr(module, "draw", None)  # a module may initialize its own parameters
    if draw:
        return draw(tensor, name, generator)
    if name == "bias" or isinstance(module, ZeroProjection):
        return nn.init.zeros_(tensor)
    if isinstance(module, nn.RMSNorm | nn.LayerNorm):
        return nn.init.ones_(tensor)
    if isinstance(module, Scale):
        return nn.init.constant_(tensor, module.start)
    # The experts' projections are one stack, and no layers.
    is_residual = isinstance(module, ResidualProjection) or name == "down_proj"
    if is_residual and config.zero_init:
        return nn.init.zeros_(tensor)
    if isinstance(module, Head) and config.zero_init and not config.tie_word_embeddings:
        return nn.init.zeros_(tensor)
    std = config.initializer_range
    is_tied_head = isinstance(module, Head) and config.tie_word_embeddings
    if isinstance(module, nn.Embedding) or is_tied_head:
        std = config.embedding_initializer_range or std
    if is_residual and config.depth_scaled_init:
        std /= math.sqrt(2 * config.num_hidden_layers)
    return nn.init.normal_(tensor, std=std, generator=generator)
