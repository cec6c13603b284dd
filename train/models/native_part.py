"""What one rank trains of the native model.

It is cut from outside, so the model knows nothing of parallelism.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.modeling import TokenmillForCausalLM, matmul
from tokenmill.modeling.experts import SparseMLP
from tokenmill.modeling.fla_kernels import fla_runs_on
from tokenmill.modeling.layers import SharedInput
from tokenmill.modeling.modeling_tokenmill import Stretch
from tokenmill.modeling.recurrent import Recurrent
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.mesh import TENSOR, Mesh
from tokenmill.train.distributed.world import World
from tokenmill.train.models import native_kernels, native_parallel
from tokenmill.train.models.adapter import ModelPart
from tokenmill.train.models.head_loss import HeadLoss
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.ops.all_to_all import Ulysses
from tokenmill.train.ops.library import has_kernels
from tokenmill.train.ops.router_tap import RouterTap
from tokenmill.train.ops.selection import document_arguments
from tokenmill.train.ops.sequence_parallel import TensorSplit
from tokenmill.train.ops.sharded_vocabulary import ShardedEmbedding


class Elsewhere(nn.Module):
    """Holds the place of another part's layer, so that names stay those of the whole model."""

    skip_scale = None

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


class NativePart(ModelPart):
    blocks: list[Any]
    head_loss: HeadLoss

    def __init__(self, whole: TokenmillForCausalLM, attention: str, layers: range) -> None:
        super().__init__()
        self.config = whole.config
        self.attention = attention
        self.head_loss = HeadLoss(self.config.real_vocab_size, self.config.final_logit_softcapping)
        self.model: Any = whole.model
        self.lm_head: Any = whole.lm_head
        self.blocks = list(self.model.layers[layers.start : layers.stop])
        self.split: TensorSplit | None = None
        self.context_neighbors: World | None = None
        self._keep_only(layers)

    def _keep_only(self, layers: range) -> None:
        count = len(self.model.layers)
        self.is_first = layers.start == 0
        self.is_last = count in layers  # one past the last layer is the head
        for index in range(count):
            if index not in layers:
                self.model.layers[index] = Elsewhere()
        if not self.is_first:
            self.model.embed_tokens = self.model.embed_positions = None
            self.model.embedding_norm = self.model.dropout = nn.Identity()
        if not self.is_last:
            self.model.norm = nn.Identity()
            self.lm_head = None

    def forward(self, micro: MicroBatch, hidden: Tensor | None = None) -> Tensor:
        tokens = micro.input_ids.shape[1]
        if self.split:
            self.split.tokens = tokens
        inputs: dict[str, Any]
        if self.is_first:
            inputs = {"input_ids": micro.input_ids}
        else:
            inputs = {"inputs_embeds": hidden}
        if self.config.num_experts:
            inputs["is_real"] = self._own_real_tokens(micro)
        if micro.positions is not None:
            inputs |= document_arguments(self.attention, micro.positions, micro.document_offsets)
        output = self.model(
            **inputs,
            neighbor_ids=micro.neighbor_ids,
            sliding_window=micro.window,
            stretch=self._stretch(tokens),
            use_cache=False,
        ).last_hidden_state
        if not self.is_last:
            return output
        if self.split:
            output = self.split.gather(output)
        return self.head_loss(output, self.lm_head.weight, micro)

    def _own_real_tokens(self, micro: MicroBatch) -> Tensor | None:
        if self.split is None:
            return micro.is_real
        is_real = torch.ones_like(micro.input_ids) if micro.is_real is None else micro.is_real
        length = self.hidden_length(is_real.shape[1])
        padded = nn.functional.pad(is_real, (0, length * self.split.size - is_real.shape[1]))
        return padded.narrow(1, self.split.rank * length, length)

    def _stretch(self, tokens: int) -> Stretch:
        """Context parallelism cuts a sequence first, and tensor parallelism cuts those `tokens`."""
        start = self.split.rank * self.hidden_length(tokens) if self.split else 0
        context = self.context_neighbors
        if context is None:
            return Stretch(start, tokens)
        return Stretch(context.rank * tokens + start, context.size * tokens)

    @property
    def embedding(self) -> nn.Module:
        return self.model.embed_tokens

    def weights_read_directly(self) -> list[Tensor]:
        return [self.lm_head.weight]

    @property
    def sparse_mlps(self) -> dict[int, SparseMLP]:
        """By layer."""
        mlps = {
            number: getattr(block, "mlp", None) for number, block in enumerate(self.model.layers)
        }
        return {number: mlp for number, mlp in mlps.items() if isinstance(mlp, SparseMLP)}

    @property
    def experts(self) -> list[nn.Module]:
        return [mlp.experts for mlp in self.sparse_mlps.values()]

    def tap_routers(self, taps: Mapping[int, RouterTap]) -> None:
        for layer, mlp in self.sparse_mlps.items():
            mlp.tap = taps[layer]

    def write_buffers(self, stored: Mapping[str, Tensor], device: torch.device) -> None:
        """The routers get the very tensors, so that they see each update."""
        for name, _ in list(self.named_buffers()):
            path, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(path), leaf, stored[name])

    def allocate(self, device: torch.device) -> None:
        self.to_empty(device=device)
        self._tie()  # new storage has undone that

    def _tie(self) -> None:
        if self.config.tie_word_embeddings and self.is_first and self.is_last:
            self.lm_head.weight = self.model.embed_tokens.weight

    def speed_up(self, runtime: Runtime) -> None:
        self.head_loss.speed_up(runtime)
        if runtime.fp8:
            native_kernels.convert_to_fp8(self.model.layers, emulate=not runtime.on_gpu)
        # Fused projections read their weights directly, which tensor parallelism would split.
        elif runtime.parallel.tensor == 1:
            native_kernels.fuse_projections(self)
            if not runtime.on_gpu and runtime.precision == "fp32":
                matmul.use_onednn(self.model.layers)

        if self.sparse_mlps:
            self._speed_up_experts(runtime)
        if self._has_plain_scan(runtime):  # at which the graph breaks
            self.recomputes_within_graph = False

        if runtime.compiled:
            self.compile_blocks(runtime)
            if runtime.on_gpu:
                self._compile_outer_norms()
        # The compiler would fuse these steps itself.
        elif not runtime.on_gpu and has_kernels(runtime.dtype):
            native_kernels.use_pointwise_kernels(self, self.config.hidden_act)

    def _has_plain_scan(self, runtime: Runtime) -> bool:
        mixers = (module for module in self.modules() if isinstance(module, Recurrent))
        return any(
            not fla_runs_on(runtime.device_type, mixer.key_width, mixer.kind) for mixer in mixers
        )

    def _speed_up_experts(self, runtime: Runtime) -> None:
        # Wherever the host needs the groups' sizes, the graph breaks.
        stays_on_gpu = runtime.on_gpu and runtime.precision == "bf16"
        self.recomputes_within_graph = stays_on_gpu and runtime.parallel.expert == 1
        if not runtime.on_gpu:
            native_kernels.use_cpu_experts(self, runtime.dtype, self.config.hidden_act)

    def _compile_outer_norms(self) -> None:
        for norm in (self.model.embedding_norm, self.model.norm):
            if not isinstance(norm, nn.Identity):
                norm.forward = torch.compile(norm.forward)

    def fused_projections(self) -> dict[nn.Module, list[Tensor]]:
        fused = [
            module
            for module in self.modules()
            if isinstance(module, SharedInput) and module.is_fused
        ]
        return {module: [layer.weight for layer in module.projections] for module in fused}

    def spread_over(self, mesh: Mesh) -> None:
        self.context_neighbors = mesh.context_neighbors
        if mesh.sizes[TENSOR] > 1:
            self.split = TensorSplit(mesh.devices[TENSOR])
            self._split_tensors(self.split)
        for mlp in self.sparse_mlps.values():
            native_parallel.share_experts(mlp, mesh.expert_neighbors)
        if mesh.context_neighbors.size > 1:
            exchange = Ulysses(mesh.context_neighbors)
            for mixer in filter(None, (block.mixer for block in self.blocks)):
                native_parallel.share_sequence(mixer, exchange, mesh.sizes[TENSOR])

    def _split_tensors(self, split: TensorSplit) -> None:
        for block in self.blocks:
            native_parallel.split_block(block, split)
        if self.is_first:
            self.model.embed_tokens = ShardedEmbedding(self.model.embed_tokens.weight, split)
        if self.is_last:
            split.split_outputs(self.lm_head)
        self.head_loss.mesh = split.mesh
        self._tie()

    def hidden_length(self, tokens: int) -> int:
        return self.split.own_length(tokens) if self.split else tokens
