"""A mixture of experts in place of an MLP. Names and layout are those of Transformers' own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid
from transformers.activations import ACT2FN

from .configuration_tokenmill import TokenmillConfig
from .dispatch import Assignment, grouped_linear
from .layers import MLP, matmul_flops, weight_flops

BIAS = "e_score_correction_bias"
# From the tokens, the experts that each has chosen, and their weights.
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Routing(NamedTuple):
    logits: Tensor  # [tokens, experts], in fp32
    shares: Tensor  # [tokens, experts]: the scores, scaled to add up to 1
    chosen: Tensor  # [tokens, chosen]
    weights: Tensor  # [tokens, chosen]


class Router(nn.Module):
    e_score_correction_bias: Tensor | None

    def __init__(self, config: TokenmillConfig) -> None:
        super().__init__()
        assert config.num_experts and config.num_experts_per_tok
        self.per_token = config.num_experts_per_tok
        self.normalizes = config.norm_topk_prob
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        has_bias = config.router == "sigmoid"
        self.register_buffer(BIAS, torch.zeros(config.num_experts) if has_bias else None)

    def forward(self, x: Tensor) -> Routing:
        with torch.autocast(x.device.type, enabled=False):
            logits = linear(x.float(), self.weight.float())
        bias = self.e_score_correction_bias
        # In logarithms, scores that are all near 0 still have their ratios.
        log_scores = logits if bias is None else logsigmoid(logits)
        shares = log_scores.softmax(-1)
        scores = shares if bias is None else logits.sigmoid()
        ranking = logits if bias is None else scores + bias  # the bias does not weigh
        chosen = ranking.detach().topk(self.per_token, sorted=False).indices
        if self.normalizes:
            weights = log_scores.gather(1, chosen).softmax(-1)
        else:
            weights = scores.gather(1, chosen)
        return Routing(logits, shares, chosen, weights)


class Experts(nn.Module):
    """Their matrices are two stacks. A trainer may keep only some, and flatten the stacks."""

    def __init__(self, config: TokenmillConfig) -> None:
        super().__init__()
        assert config.num_experts and config.moe_intermediate_size
        self.width = config.hidden_size
        self.inner = config.moe_intermediate_size
        self.is_gated = config.gated_mlp
        self.act_fn = ACT2FN[config.hidden_act]
        # Each expert's gate comes first. Without a gate, there is only the other half.
        outputs = 2 * self.inner if self.is_gated else self.inner
        self.gate_up_proj = nn.Parameter(torch.empty(config.num_experts, outputs, self.width))
        self.down_proj = nn.Parameter(torch.empty(config.num_experts, self.width, self.inner))

    def stacks(self) -> tuple[Tensor, Tensor]:
        down = self.down_proj.view(-1, self.width, self.inner)
        return self.gate_up_proj.view(len(down), -1, self.width), down

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x is [tokens, width]."""
        gate_up, down = self.stacks()
        assignment = Assignment.of(chosen, len(down))
        projected = grouped_linear(assignment.spread(x), gate_up, assignment.counts)
        # Weighing here spares keeping the wider results for the backward pass.
        inner = self.activate(projected) * assignment.by_row(weights.to(x.dtype))
        return assignment.collect(grouped_linear(inner, down, assignment.counts))

    def activate(self, projected: Tensor) -> Tensor:
        if not self.is_gated:
            return self.act_fn(projected)
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class ExpertLayers(nn.ModuleList):
    """`Experts` as one MLP per expert, since quantizers know only linear layers."""

    def __init__(self, config: TokenmillConfig) -> None:
        experts = range(config.num_experts or 0)
        super().__init__(MLP(config, config.moe_intermediate_size) for _ in experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        assignment = Assignment.of(chosen, len(self))
        groups = assignment.spread(x).split(assignment.counts.tolist())
        y = torch.cat(
            [expert(rows) for expert, rows in zip(self, groups, strict=True) if len(rows)]
        )
        return assignment.collect(y * assignment.by_row(weights.to(y.dtype)))


class SparseMLP(nn.Module):
    def __init__(self, config: TokenmillConfig) -> None:
        super().__init__()
        self.gate = Router(config)
        is_quantized = getattr(config, "quantization_config", None)
        self.experts = ExpertLayers(config) if is_quantized else Experts(config)
        shared = config.shared_expert_intermediate_size
        self.shared_experts = MLP(config, shared) if shared else None
        # A trainer may put these here: one that sees each routing and gives its weights, and one
        # that reaches the experts of other processes.
        self.tap: Callable[[Routing, Tensor | None], Tensor] | None = None
        self.run_experts: RunExperts | None = None

    def forward(self, x: Tensor, is_real: Tensor | None = None) -> Tensor:
        """`is_real` is [batch, time], and lets the `tap` leave padding out."""
        tokens = x.flatten(0, -2)
        routing = self.gate(tokens)
        weights = routing.weights if self.tap is None else self.tap(routing, is_real)
        run = self.experts if self.run_experts is None else self.run_experts
        mixed = run(tokens, routing.chosen, weights).view_as(x)
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x)

    def flops(self) -> int:
        """Training FLOPs per token."""
        per_expert = sum(map(weight_flops, self.experts.parameters())) // len(self.gate.weight)
        routed = weight_flops(self.gate.weight) + self.gate.per_token * per_expert
        return routed + matmul_flops(self.shared_experts)
