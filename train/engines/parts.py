"""One part of a model: some of its layers, with their heads and the vocabulary shared out over a tensor mesh."""

import functools
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.modeling.fused_loss import IGNORE, fused_cross_entropy, score_logits
from tokenmill.modeling.layers import look_up
from tokenmill.train.feed import MicroBatch

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PER_HEAD = ("q_norm.weight", "k_norm.weight")  # whole on each rank, but a rank's gradient is of its own heads only


class Elsewhere(nn.Module):
    """Holds the place of another part's layer, so that names stay those of the whole model."""

    skip_scale = None

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


class ShardedEmbedding(nn.Module):
    """Each rank looks up its own ids. DTensor's own way would form the whole table's gradient on every rank."""

    def __init__(self, whole: Tensor, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh, self.first = mesh, _first_id(len(whole), mesh)
        self.weight: Any = nn.Parameter(
            distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None), whole.requires_grad
        )

    def forward(self, ids: Tensor) -> Tensor:
        rows, ids = self.weight.to_local(), ids - self.first
        own = look_up(ids.clamp(0, len(rows) - 1), rows) * ((ids >= 0) & (ids < len(rows)))[..., None]
        return DTensor.from_local(own, self.mesh, [Partial()], run_check=False).full_tensor()


def _first_id(vocab_size: int, mesh: DeviceMesh) -> int:
    return -(-vocab_size // mesh.size()) * mesh.get_local_rank()


class Part(nn.Module):
    """Gives hidden states, or, if it is the last, a micro-batch's summed loss."""

    def __init__(self, whole: TokenmillForCausalLM, layers: range) -> None:
        super().__init__()
        self.config, self.score_logits, self.head_pass = whole.config, whole.score_logits, whole.head_pass
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(whole.model.layers)
        self.model = cast(Any, whole.model)
        self.lm_head = whole.lm_head if self.is_last else None
        self.blocks: list[Any] = [self.model.layers[index] for index in layers]
        self.model.layers = nn.ModuleList(b if b in self.blocks else Elsewhere() for b in self.model.layers)
        if not self.is_first:
            self.model.embed_tokens = self.model.embed_positions = None
            self.model.embedding_norm = self.model.dropout = nn.Identity()
        if not self.is_last:
            self.model.norm = nn.Identity()
        self.mesh: DeviceMesh | None = None

    def split_over(self, mesh: DeviceMesh) -> None:
        """Megatron's cut: two all-reduces in each block's forward pass, and two in its backward pass."""
        self.mesh = mesh
        for block in self.blocks:
            for module, output in ((block.self_attn, "o_proj"), (block.mlp, "down_proj")):
                if module is not None:
                    linears = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
                    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in linears}
                    parallelize_module(module, mesh, plan | {output: RowwiseParallel()}, src_data_rank=None)
                    module.register_forward_pre_hook(functools.partial(_replicate_input, mesh))
        if self.is_first:
            self.model.embed_tokens = ShardedEmbedding(self.model.embed_tokens.weight, mesh)
        if self.lm_head is not None:
            parallelize_module(self.lm_head, mesh, ColwiseParallel(), src_data_rank=None)
        self.tie()

    def tie(self) -> None:
        if self.config.tie_word_embeddings and self.is_first and self.lm_head is not None:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, x: Tensor, micro: MicroBatch) -> Tensor:
        """`x` is the output of the part before."""
        inputs = dict(micro)
        targets, (ids, offsets) = inputs.pop("shift_labels"), inputs.pop("sampled_vocabulary", (None, None))
        if not self.is_first:
            inputs |= {"input_ids": None, "inputs_embeds": x}
        hidden = self.model(**inputs, use_cache=False).last_hidden_state
        if self.lm_head is None:
            return hidden
        weight: Any = self.lm_head.weight if ids is None else nn.functional.embedding(ids, self.lm_head.weight)
        real, cap = self.config.real_vocab_size, self.config.final_logit_softcapping
        if self.mesh is None:
            loss = fused_cross_entropy(
                hidden, weight, targets, real, self.score_logits, cap, offsets, through_head=self.head_pass
            )
            return loss[None]
        first = _first_id(len(weight), self.mesh)
        softmax_loss = functools.partial(_sharded_softmax_loss, first=first, group=self.mesh.get_group())
        hidden = _replicate_input(self.mesh, self, (hidden,))[0].to_local(grad_placements=[Partial()])
        own, widest = max(0, real - first), -(-len(weight) // self.mesh.size())
        score = functools.partial(score_logits, softmax_loss=softmax_loss)
        return fused_cross_entropy(hidden, weight.to_local(), targets, own, score, cap, widest=widest)[None]


def _replicate_input(mesh: DeviceMesh, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Once for all the projections that read it, so that their gradients are summed over the ranks once too."""
    return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False), *inputs[1:]


def _sharded_softmax_loss(
    logits: Tensor, targets: Tensor, real: int, first: int, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """The loss and its gradient for this rank's `real` ids from `first` on. Three numbers per token travel."""
    logits[:, real:] = -torch.inf
    top = logits.amax(-1, keepdim=True)
    dist.all_reduce(top, dist.ReduceOp.MAX, group)
    columns = targets[:, None] - first
    is_own, columns = (columns >= 0) & (columns < real), columns.clamp(0, max(0, real - 1))
    chosen = torch.where(is_own, logits.sub_(top).gather(1, columns), 0.0)
    sums = torch.stack((logits.exp_().sum(-1, keepdim=True), chosen))
    dist.all_reduce(sums, group=group)
    gradient = logits.div_(sums[0]).scatter_add_(1, columns, -is_own.float())
    return torch.where(targets != IGNORE, (sums[0].log() - sums[1])[:, 0], 0.0).sum(), gradient
