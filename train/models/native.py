"""The adapter for `TokenmillForCausalLM`."""

import copy
import logging
import re
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill import InputError
from tokenmill.common.display import counted
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, stock, stock_experts
from tokenmill.modeling.architecture import EXPERT_FIELDS, NOT_RECURRENT, Architecture
from tokenmill.modeling.experts import Experts, Router
from tokenmill.modeling.layers import Head
from tokenmill.modeling.masks import TILED
from tokenmill.modeling.recurrent import Decay, Recurrent
from tokenmill.modeling.short_convolution import ShortConvolution
from tokenmill.release.load import stored_config, weights_of
from tokenmill.release.locate import model_folder
from tokenmill.release.megatron import checkpoint_in
from tokenmill.release.megatron.model import MegatronModel
from tokenmill.release.mixer_code import mixer_files
from tokenmill.release.weights import Reader, RegionReader, StoredTensors, Weights, cutting
from tokenmill.train import compat
from tokenmill.train.config.layout import LayoutLimits
from tokenmill.train.config.recipe import Recipe, TransferConfig
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.models import freezing, native_config, native_kernels, upcycling
from tokenmill.train.models.adapter import ModelAdapter, ModelPart, Role, Routers
from tokenmill.train.models.native_config import architecture_of, empty_model
from tokenmill.train.models.native_memory import NativeActivations
from tokenmill.train.models.native_part import NativePart
from tokenmill.train.models.transfer import carried_tensors
from tokenmill.train.models.vocabulary import Growth
from tokenmill.train.ops import selection

log = logging.getLogger(__name__)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class NativeAdapter(ModelAdapter):
    config: TokenmillConfig

    def __init__(
        self,
        config: TokenmillConfig,
        neighbors: int = 0,
        as_it_came: PreTrainedConfig | None = None,
        growth: Growth | None = None,
        transfer: TransferConfig | None = None,
    ) -> None:
        """`neighbors` are retrieved for each chunk.

        With `as_it_came`, the model is saved as that stock architecture.
        """
        self.config = config
        self.saved_config = as_it_came or config
        self.growth = growth
        self.neighbors = neighbors
        self.transfer = transfer
        self.carried = carried_tensors(config, transfer) if transfer else {}
        self.empty = empty_model(config)
        self.shapes = {name: parameter.shape for name, parameter in self.empty.named_parameters()}
        self.roles = {name: self._role_of(name) for name in self.shapes}
        self.buffers = dict(self.empty.named_buffers())
        self.routers = self._routers()
        self.tied_names = {HEAD: EMBEDDING} if config.tie_word_embeddings else {}
        self.hidden_size = config.hidden_size
        self.real_vocab_size = config.real_vocab_size
        self.layout_limits = LayoutLimits.of_native(config)
        self.flops_formula = "6N + 12LdT"
        if neighbors or config.is_recurrent:
            self.flops_formula += " and the other layers' matmuls"
        if self.routers:
            self.flops_formula += ", with N the active parameters"

    def _routers(self) -> Routers | None:
        config = self.config
        if not (config.num_experts and config.num_experts_per_tok):
            return None
        return Routers(
            layers=config.sparse_layers,
            experts=config.num_experts,
            per_token=config.num_experts_per_tok,
            weights=[name for name, role in self.roles.items() if role is Role.OTHER_MATRIX],
            biases=list(self.buffers),
            stacks=frozenset(name for name in self.shapes if ".mlp.experts." in name),
        )

    @cached_property
    def active_parameter_count(self) -> int:
        routers = self.routers
        if routers is None:
            return self.parameter_count
        of_one = sum(self.shapes[name].numel() for name in routers.stacks) // routers.experts
        return self.parameter_count - (routers.experts - routers.per_token) * of_one

    def as_matrices(self, name: str) -> torch.Size:
        shape = self.shapes[name]
        if name.endswith("experts.gate_up_proj") and self.config.gated_mlp:
            return torch.Size((2 * shape[0], shape[1] // 2, shape[2]))
        return shape

    def _role_of(self, name: str) -> Role:
        path, _, leaf = name.rpartition(".")
        owner = self.empty.get_submodule(path)
        if isinstance(owner, nn.Embedding):
            return Role.EMBEDDING
        if isinstance(owner, Head):
            return Role.HEAD
        if isinstance(owner, Experts):
            return Role.MATRIX
        if isinstance(owner, Router):
            return Role.OTHER_MATRIX
        if isinstance(owner, Decay):
            return Role.DECAY
        if isinstance(owner, nn.Linear | ShortConvolution) and leaf == "weight":
            return Role.MATRIX
        return Role.OTHER

    def recipe_fields(self) -> dict[str, Any]:
        return architecture_of(self.config)

    def check(self, recipe: Recipe, runtime: Runtime) -> None:
        # Refuses a plug-in's mixer whose code could not travel with a checkpoint.
        mixer_files(self.config)
        if recipe.fp8:
            native_kernels.check_fp8_sizes(self.empty.model.layers)
        if recipe.schedule.window_warmup_steps and not self.config.sliding_window:
            log.warning("schedule.window_warmup_steps does nothing without model.sliding_window.")

    def trained_names(self, freeze: Sequence[str]) -> list[str]:
        # A kind of mixer stands for its whole blocks.
        kinds: dict[str, set[str]] = {
            kind: set() for kind in ("attention", *Recurrent.by_kind, "recurrent")
        }
        for name in self.shapes:
            layer = _layer_of(name)
            mixer = "none" if layer is None else self.config.mixers[layer]
            if mixer != "none":
                kinds[mixer].add(name)
            if mixer not in NOT_RECURRENT:
                kinds["recurrent"].add(name)
        kinds["base"] = {name for name in self.shapes if not _is_of_retrieval(name)}
        tables = (Role.EMBEDDING, Role.HEAD)
        kinds["embeddings"] = {name for name, role in self.roles.items() if role in tables}
        return freezing.trained_names(list(self.shapes), kinds, freeze)

    def layers_of(self, name: str) -> set[int]:
        layer = _layer_of(name)
        if layer is not None:
            return {layer}
        if name in self.tied_names.values():
            return {0, self.layers}
        return {0} if name.startswith("model.embed") else {self.layers}

    def layer_costs(self, seq_len: int) -> list[float]:
        *_, head = super().layer_costs(seq_len)
        blocks: Any = self.empty.model.layers
        return [*(block.flops(seq_len, self.neighbors) for block in blocks), head]

    def with_context(self, changes: dict[str, Any], trained: int, seq_len: int) -> ModelAdapter:
        config = native_config.with_context(self.config, changes, trained, seq_len)
        stock_form = None
        if self.saved_config is not self.config:
            stock_form = native_config.stock_form(config, self.saved_config)
        return NativeAdapter(config, self.neighbors, stock_form, transfer=self.transfer)

    def choose_attention(
        self, recipe: Recipe, device: Device, precision: str, has_conversations: bool = False
    ) -> str:
        length = recipe.longest_seq_len
        windows = [window for window in self.config.windows() if window]
        comes_later = any(stage.model.get("sliding_window") for stage in recipe.all_stages)
        window_grows = bool(windows and recipe.schedule.window_warmup_steps)
        needs = selection.AttentionNeeds(
            head_dim=self.config.head_dim or 0,
            length=length,
            has_dropout=bool(self.config.attention_dropout),
            has_window=window_grows or comes_later or any(window < length for window in windows),
            isolates_documents=recipe.isolates_documents or has_conversations,
        )
        return selection.choose_attention(recipe.attention, needs, device, precision)

    def gains_from_compiling(self, runtime: Runtime) -> bool:
        """In a Llama on a CPU, every step between the matmuls has a kernel of ours."""
        config = self.config
        is_llama_like = (
            config.norm_type == "rmsnorm" and config.gated_mlp and config.hidden_act == "silu"
        )
        return runtime.attention != TILED or config.is_recurrent or not is_llama_like

    def flops_per_token(self, seq_len: int, trained: Collection[str]) -> int:
        freezing.train_only(trained, dict(self.empty.named_parameters()))
        return self.empty.flops_per_token(seq_len, self.neighbors)

    def activation_bytes(
        self, runtime: Runtime, batch_size: int, seq_len: int, layers: int
    ) -> float:
        activations = NativeActivations(self.config, runtime, seq_len, self.neighbors)
        return activations.total_bytes(batch_size, layers)

    def describe(self, runtime: Runtime) -> list[str]:
        config = self.config
        lines = []
        if self.saved_config is not config:
            lines.append(f"Architecture: {self.saved_config.model_type}, through tokenmill's model")
        if config.is_recurrent:
            kernels = selection.describe_recurrent_kernels(
                runtime.device_type,
                mixers=set(config.mixers) - set(NOT_RECURRENT),
                key_width=config.linear_key_head_dim or 0,
                taps=config.linear_conv_kernel_dim or 0,
            )
            lines.append(f"Recurrent mixers: {kernels}")
        if self.transfer:
            width = self.transfer.hidden_size or config.hidden_size
            layers = self.transfer.num_hidden_layers or config.num_hidden_layers
            lines.append(
                f"Transfer: from width {width} and {counted(layers, 'layer')} to width "
                f"{config.hidden_size} and {counted(config.num_hidden_layers, 'layer')}"
            )
        if config.num_experts:
            lines.append(
                f"Experts: {config.num_experts_per_tok} of {config.num_experts} for each token, by "
                f"{config.router}, in {counted(len(config.sparse_layers), 'layer')}; "
                f"{self.active_parameter_count:,} parameters are active"
            )
        if config.retrieval_layers:
            lines.append(f"Retrieval layers: {', '.join(map(str, config.retrieval_layers))}")
        return lines

    def build(
        self, attention: str, trained: Collection[str], layers: range | None = None
    ) -> ModelPart:
        config = copy.deepcopy(self.config)
        compat.set_attention(config, attention)
        whole = TokenmillForCausalLM(config)
        # Transformers leaves that out where it is told not to initialize.
        if config.tie_word_embeddings:
            whole.lm_head.weight = whole.model.embed_tokens.weight
        freezing.train_only(trained, dict(whole.named_parameters()))
        return NativePart(whole, attention, layers or range(self.layers + 1))

    def initial_weights(self, recipe: Recipe) -> Reader:
        def draw(name: str) -> Tensor:
            if name in self.buffers:
                return torch.zeros(self.buffers[name].shape)
            value = self.empty.initial_value(name, self.shapes[name], recipe.seed)
            return value.mul_(self.carried[name].start) if self.carried else value

        if recipe.init_from is None:
            return draw
        megatrons = checkpoint_in(recipe.init_from)
        if megatrons:
            dense = stock.fields_from(self.config) | {
                name: getattr(Architecture, name) for name in EXPERT_FIELDS
            }
            dense["retrieval_layers"] = None
            source = TokenmillConfig(**dense)
            names = [name for name, _ in empty_model(source).named_parameters()]
            stored = MegatronModel(megatrons).reader(source, names)
        else:
            folder = model_folder(recipe.init_from)
            source = TokenmillConfig(**stock.fields_from(stored_config(folder)))
            stored = self._reader_of(folder, source)
        is_retrofit = not source.retrieval_layers
        if self.config.num_experts and not source.num_experts:
            stored = upcycling.upcycled(stored, draw, self.config)

        def read(name: str) -> Tensor:
            if is_retrofit and _is_of_retrieval(name):
                return draw(name)
            tensor = stored(name)
            if name in self.shapes and tensor.shape != self.shapes[name]:
                raise InputError(
                    f"{name} in {recipe.init_from} has the shape {list(tensor.shape)}, and the "
                    f"model's fields call for {list(self.shapes[name])}. "
                    "Correct those, or download it again."
                )
            return tensor

        return read

    def _reader_of(self, folder: Path, source: TokenmillConfig) -> Reader:
        kind = stored_config(folder).model_type
        stored = weights_of(folder, empty_model(source))

        def read(name: str) -> Tensor:
            tensor = stock.weight_from(kind, stored.files, stored.read, name)
            if self.growth and _is_by_token(name) and len(tensor) == source.vocab_size:
                return self.growth.grown(tensor, self.config.vocab_size)
            return tensor

        return read

    def weights_for_checkpoint(self, read: Reader) -> Weights:
        own_types = dict.fromkeys(self.buffers, torch.float32)
        weights = Weights(self.stored_shapes, read, own_types)
        if self.saved_config.model_type != "gpt2":  # the others have our names
            return weights
        return weights.converted(
            partial(stock.weights_for, "gpt2", vocab_size=self.real_vocab_size)
        )

    def weights_for_final(self, read: Reader) -> Weights:
        """Transformers also loads the experts in stacks, but other programs do not."""
        weights = self.weights_for_checkpoint(read)
        kind = self.saved_config.model_type
        if kind not in stock_experts.FIELDS:
            return weights
        return weights.converted(partial(stock_experts.unstacked, kind))

    def weights_in(self, checkpoint: Path) -> RegionReader:
        stored = StoredTensors(checkpoint, "model")
        if self.saved_config.model_type != "gpt2":
            return stored.read
        return cutting(partial(stock.weight_from, "gpt2", stored.files, stored.read))


def _is_by_token(name: str) -> bool:
    return name in (EMBEDDING, HEAD) or name.startswith("model.embed_values.")


def _layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def _is_of_retrieval(name: str) -> bool:
    return ".retrieval." in name
