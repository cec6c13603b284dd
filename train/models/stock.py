"""The adapter for any causal model that Transformers has, or that a plug-in registers with it."""

import copy
import logging
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill import InputError
from tokenmill.release import published
from tokenmill.release.load import (
    caps_attention_scores,
    field_of,
    is_multimodal,
    read_whole,
    stored_config,
    whole_config,
)
from tokenmill.release.locate import model_folder
from tokenmill.release.weights import Reader, RegionReader, Weights, cutting
from tokenmill.train import compat
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.config.spellings import MODEL_TYPE
from tokenmill.train.distributed.hardware import Device
from tokenmill.train.models import freezing, stock_building, stock_costs, stock_parallel
from tokenmill.train.models.adapter import ModelAdapter, ModelPart, Role
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.models.stock_config import with_context, with_vocab_size
from tokenmill.train.models.stock_loss import Auxiliary
from tokenmill.train.models.stock_part import Blueprint, StockPart
from tokenmill.train.models.stock_roles import is_of_experts, roles_of
from tokenmill.train.models.stock_trial import TrialPass
from tokenmill.train.models.vocabulary import Growth
from tokenmill.train.ops import selection

log = logging.getLogger(__name__)

MATRICES = (Role.MATRIX, Role.OTHER_MATRIX)


class StockAdapter(ModelAdapter):
    flops_formula = "6N + 12LdT, with N the active parameters"

    def __init__(
        self, config: PreTrainedConfig, given: dict[str, Any], growth: Growth | None = None
    ) -> None:
        """`given` are the recipe's fields."""
        self.config = self.saved_config = config
        self.given = given
        self.growth = growth
        self.empty = stock_building.empty_model(config)
        self.tied_names = published.tied_names(self.empty)
        self._require_declared_ties()
        self.trial = TrialPass(config, self.tied_names)
        self.findings = self.trial.findings()
        self._autocast: torch.dtype | None = None  # `check` finds out

        parameters = dict(self.empty.named_parameters(remove_duplicate=False))
        tensors = published.stored_tensors(self.empty)
        self.shapes = {name: tensors[name].shape for name in tensors if name in parameters}
        self.buffers = {name: tensors[name] for name in tensors if name not in parameters}
        self.changing_buffers = self.findings.changing_buffers
        self.roles = roles_of(self.empty, self.shapes, self.findings.reached | self._routed)
        self.hidden_size = self.empty.get_input_embeddings().weight.shape[-1]
        self.real_vocab_size = config.vocab_size
        self.layout_limits = stock_parallel.limits_of(self.empty, self.findings)

    def _require_declared_ties(self) -> None:
        declared = self.empty.get_expanded_tied_weights_keys(all_submodels=True)
        for name, source in self.tied_names.items():
            if name not in declared:
                raise InputError(
                    f"{type(self.empty).__name__} ties {name} to {source}, but Transformers could "
                    "not load that. List it in the class's _tied_weights_keys, with "
                    "tie_word_embeddings in its configuration."
                )

    @cached_property
    def _in_blocks(self) -> dict[str, int]:
        """Each parameter of a block, with that block's number."""
        return {
            name: number
            for number, path in enumerate(self.findings.block_calls)
            for name, _ in self.empty.get_submodule(path).named_parameters(path)
        }

    @cached_property
    def _routed(self) -> set[str]:
        """The parameters of experts that are separate modules. A micro-batch may not use them."""
        return {name for name in self._in_blocks if re.search(r"experts\.\w*\d+\.", name)}

    @cached_property
    def _fixed(self) -> set[str]:
        """Never trained: frozen by the class, or outside the blocks and without a gradient."""
        return {
            name
            for name, role in self.roles.items()
            if not self.empty.get_parameter(name).requires_grad
            or (role is Role.UNREACHED and name not in self._in_blocks)
        }

    @cached_property
    def active_parameter_count(self) -> int:
        shares = {name: stock_costs.active_share(self.config, name) for name in self.shapes}
        return round(sum(shape.numel() * shares[name] for name, shape in self.shapes.items()))

    # Before the first tensor.

    def recipe_fields(self) -> dict[str, Any]:
        """The class's defaults are not written out: a checkpoint's config.json holds them."""
        given = {name: value for name, value in self.given.items() if name != MODEL_TYPE}
        return {MODEL_TYPE: self.config.model_type, **given, "vocab_size": self.config.vocab_size}

    def check(self, recipe: Recipe, runtime: Runtime) -> None:
        kind = self.config.model_type
        native_only = {
            "retrieval": recipe.retrieval,
            "fp8": recipe.fp8,
            "transfer": recipe.transfer,
            "schedule.window_warmup_steps": recipe.schedule.window_warmup_steps,
        }
        for key, value in native_only.items():
            if value:
                raise InputError(f"{key} needs tokenmill's own model, not a {kind}. Leave it out.")
        for key in ("sampled_softmax", "fp8_head", "loss.z_weight"):
            if attrgetter(key)(recipe) and self.findings.head is None:
                raise InputError(
                    f"{key} needs a head that is one matmul, which a {kind} lacks. Leave it out."
                )
        if runtime.recompute and self.changing_buffers:
            raise InputError(
                f"Each pass updates {min(self.changing_buffers)}, so a recomputed one would do so "
                "twice. Set activation_checkpointing=false."
            )
        if runtime.recompute and self.findings.blocks_get_a_cache:
            raise InputError(
                f"A {kind} writes to a cache in each pass, so a recomputed one would do so twice. "
                "Set activation_checkpointing=false."
            )
        if runtime.engine == "zero3" and not self.findings.blocks_suit_backward_hooks:
            raise InputError(
                f"A {kind} calls a block more than once, or only with keyword arguments, so ZeRO-3 "
                "cannot tell when the block's gradients are complete. Use engine=fsdp2."
            )
        self._autocast = runtime.dtype if self.trial.needs_autocast(runtime.dtype) else None
        scalars = [name for name, shape in self.shapes.items() if not shape]
        if scalars and (runtime.engine == "fsdp2" or runtime.parallel.is_used):
            raise InputError(
                f"FSDP2 cannot hold {scalars[0]}, which has no dimension. "
                "Use engine=ddp or engine=zero3, without `parallel`."
            )
        ranks = runtime.parallel.tensor
        matmuls = stock_parallel.matmuls_around_heads(self.empty)
        if ranks > 1 and not self.trial.keeps_ranks_apart(*matmuls, ranks):
            raise InputError(
                f"parallel.tensor does not combine with {kind}, which mixes what its tensor plan "
                "divides. Set parallel.tensor=1, with engine=fsdp2 if memory is short."
            )
        self._note_idle_balancing()

    def require_isolation(self, attention: str, reason: str) -> None:
        if not self.trial.isolates_documents(attention):
            raise InputError(
                f"A {self.config.model_type} does not keep the documents of a sequence apart "
                f"here, under {attention} attention. {reason}"
            )

    def _note_idle_balancing(self) -> None:
        has_weight = getattr(self.config, "router_aux_loss_coef", 0)
        is_off = getattr(self.config, "output_router_logits", None) is False
        if has_weight and is_off and any(map(is_of_experts, self.shapes)):
            log.warning(
                "The model's configuration leaves its experts' balancing loss off. "
                "model.output_router_logits=true adds it."
            )

    def trained_names(self, freeze: Sequence[str]) -> list[str]:
        names = [name for name in self.shapes if name not in self._fixed]
        tables = {name for name in names if self.roles[name] in (Role.EMBEDDING, Role.HEAD)}
        return freezing.trained_names(names, {"embeddings": tables}, freeze)

    def layers_of(self, name: str) -> set[int]:
        if name in self._in_blocks:
            return {self._in_blocks[name]}
        if name in self.tied_names.values():
            return {0, self.layers}
        return {0} if self.roles[name] is Role.EMBEDDING else {self.layers}

    def with_context(self, changes: dict[str, Any], trained: int, seq_len: int) -> ModelAdapter:
        config = with_context(self.config, changes, trained, seq_len)
        if config.to_dict() == self.config.to_dict():
            return self
        return StockAdapter(config, self.given)

    def choose_attention(
        self, recipe: Recipe, device: Device, precision: str, has_conversations: bool = False
    ) -> str:
        kernels = compat.attention_kernels(self.empty)
        if caps_attention_scores(self.config):
            kernels.discard("sdpa")
        return selection.choose_stock_attention(
            recipe.attention,
            kernels,
            selection.AttentionNeeds(
                head_dim=field_of(self.config, "head_dim") or self.hidden_size,
                length=recipe.longest_seq_len,
                has_dropout=bool(field_of(self.config, "attention_dropout")),
                has_window=bool(field_of(self.config, "sliding_window")),
                isolates_documents=recipe.isolates_documents or has_conversations,
            ),
            device,
            precision,
        )

    def gains_from_compiling(self, runtime: Runtime) -> bool:
        return True

    def flops_per_token(self, seq_len: int, trained: Collection[str]) -> int:
        names = [name for name, role in self.roles.items() if role in (*MATRICES, Role.HEAD)]
        head = self.empty.get_output_embeddings()
        names += [
            name
            for name in set(self.tied_names.values()) - set(names)
            if self.empty.get_parameter(name) is getattr(head, "weight", None)
        ]
        matrices = {name: self.shapes[name] for name in names}
        matmuls = stock_costs.matmul_flops(self.config, self.findings, matrices, trained)
        return matmuls + stock_costs.attention_flops(
            self.config, self.layers, self.hidden_size, seq_len
        )

    def flops_spared(self, micro: MicroBatch) -> int:
        return super().flops_spared(micro) if self.findings.head else 0

    def activation_bytes(
        self, runtime: Runtime, batch_size: int, seq_len: int, layers: int
    ) -> float:
        shape = (batch_size, seq_len, self.hidden_size)
        return stock_costs.activation_bytes(self.config, self.findings, runtime, shape, layers)

    def describe(self, runtime: Runtime) -> list[str]:
        line = f"Architecture: {type(self.empty).__name__}"
        if self.active_parameter_count < self.parameter_count:
            line += f", {self.active_parameter_count:,} parameters active for a token"
        if self.findings.head is None:
            line += "; its own head holds all the logits"
        if self.findings.auxiliary is not Auxiliary.NONE:
            line += "; its auxiliary loss is logged as aux_loss"
        lines = [line]
        if self._fixed:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in sorted(self._fixed))
            lines.append(f"Not trained, by the model's design: {', '.join(kinds)}")
        return lines

    # Training.

    def build(
        self, attention: str, trained: Collection[str], layers: range | None = None
    ) -> ModelPart:
        unreached = {name for name, role in self.roles.items() if role is Role.UNREACHED}
        blueprint = Blueprint(
            config=self.config,
            findings=self.findings,
            tied_names=self.tied_names,
            sometimes_idle=unreached | self._routed,
            in_fp32=self._kept_in_fp32,
            autocast=self._autocast,
        )
        part = StockPart(blueprint, attention, layers)
        freezing.train_only(trained, part.parameters_by_name())
        return part

    @cached_property
    def _kept_in_fp32(self) -> set[str]:
        patterns = compat.always_in_fp32(self.empty)
        names = self.stored_shapes
        by_class = {name for name in names if any(re.search(each, name) for each in patterns)}
        return by_class | self.findings.changing_buffers

    def initial_weights(self, recipe: Recipe) -> Reader:
        if recipe.init_from is None:
            model = stock_building.initialized_model(self.config, recipe.seed)
            return model.state_dict().__getitem__
        folder = model_folder(recipe.init_from)
        if is_multimodal(whole_config(folder)):
            log.warning(
                f"{recipe.init_from} is multimodal. Only its language model is trained and saved."
            )
        stored = read_whole(folder).state_dict()
        axes = self._vocabulary_axes()

        def read(name: str) -> Tensor:
            if self.growth and name in axes:
                axis = axes[name]
                return self.growth.grown(stored[name], self.stored_shapes[name][axis], axis)
            return stored[name]

        return read

    def require_shapes_of(self, base: str | Path) -> None:
        """A field that the recipe changes must leave each tensor as it is."""
        theirs = stored_config(base)
        if self.growth:
            theirs = with_vocab_size(theirs, self.config.vocab_size)
        before = published.stored_tensors(stock_building.empty_model(theirs))
        now = published.stored_tensors(self.empty)
        for name in sorted(before.keys() | now.keys()):
            shapes = [list(each[name].shape) if name in each else "none" for each in (now, before)]
            if shapes[0] != shapes[1]:
                raise InputError(
                    f"Under the recipe's model, {name} has the shape {shapes[0]}, but in {base} "
                    f"it has {shapes[1]}. Leave out the fields that change it."
                )

    def _vocabulary_axes(self) -> dict[str, int]:
        """The tensors that grow with the vocabulary, each with the dimension that grows."""
        if self.growth is None:
            return {}
        config = with_vocab_size(self.config, 2 * self.config.vocab_size)
        return {
            name: axis
            for name, tensor in published.stored_tensors(stock_building.empty_model(config)).items()
            for axis, size in enumerate(tensor.shape)
            if size != self.stored_shapes[name][axis]
        }

    def has_partial_gradient(self, name: str) -> bool:
        return f"{name}.".startswith(self._summed_over_heads)

    @cached_property
    def _summed_over_heads(self) -> tuple[str, ...]:
        plan = stock_parallel.tensor_plan(self.empty).items()
        return tuple(
            f"{name}." for name, style in plan if style == stock_parallel.SUMMED_OVER_HEADS
        )

    # Saving.

    def weights_for_checkpoint(self, read: Reader) -> Weights:
        """Under their names in memory where Transformers loads those, so a resume can slice."""
        return self.weights_for_final(read) if self._is_converted_in_place else self._weights(read)

    @property
    def final_config(self) -> PreTrainedConfig:
        """With the routers' logits, Transformers cannot generate for a padded batch."""
        config = copy.deepcopy(self.config)
        if self.given.get("output_router_logits"):
            config.output_router_logits = False
        return config

    def weights_for_final(self, read: Reader) -> Weights:
        return published.as_published(self._weights(read), self.empty)

    def weights_in(self, checkpoint: Path) -> RegionReader:
        if self._is_converted_in_place:
            return cutting(read_whole(checkpoint).state_dict().__getitem__)
        return super().weights_in(checkpoint)

    @cached_property
    def _is_converted_in_place(self) -> bool:
        return published.is_converted_in_place(self.empty)

    def _weights(self, read: Reader) -> Weights:
        own_types = dict.fromkeys(self._kept_in_fp32, torch.float32)
        for name, buffer in self.buffers.items():
            if not buffer.is_floating_point():
                own_types[name] = buffer.dtype
        return Weights(self.stored_shapes, read, own_types)
