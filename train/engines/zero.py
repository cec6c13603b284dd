"""DeepSpeed's ZeRO, driven directly.

Through Accelerate, `backward` would also step, and no step could be discarded.

DeepSpeed shards and communicates. Clipping and the loss scale are left off in it, since
`Engine.step` does both the same way for every engine. The gradient norm and the state come from its
optimizers' internals, so pyproject.toml names the versions that are tested.
"""

import logging
import math
import os
import warnings
from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tokenmill import needs_extra
from tokenmill.common.patching import replaced
from tokenmill.release.weights import Region
from tokenmill.train.distributed import launcher
from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine, total_norm
from tokenmill.train.matrix_optimizer import Piece, chunk_of
from tokenmill.train.models.adapter import ModelPart
from tokenmill.train.models.micro_batch import MicroBatch
from tokenmill.train.optim.groups import ADAMW, allocate_state, build_optimizer

LARGEST_BUCKET = 200_000_000  # elements


def import_deepspeed(device: str) -> ModuleType:
    os.environ.setdefault("DS_ACCELERATOR", device)
    with needs_extra("deepspeed", "ZeRO"):
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed makes such calls at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    # It takes a minute to compile, and gloo does not need it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Zero(Engine):
    wrapped: Any

    def build(self) -> None:
        self.deepspeed = import_deepspeed(self.runtime.device_type)
        self.world.ensure_process_group()
        # The CPU then steps the optimizer.
        if self.runtime.on_gpu and self.runtime.offload != "none":
            torch.set_num_threads(launcher.withheld_threads() or torch.get_num_threads())
        # DeepSpeed reads it even where no launcher has set it.
        os.environ.setdefault("LOCAL_RANK", "0")
        self.deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        self.shards = self.world
        self.model = self.build_model()
        # The fp32 shards of frozen tensors. DeepSpeed keeps only a working copy, which bf16 rounds.
        self.frozen: dict[str, Tensor] = {}
        self.parameters: dict[str, Any] = self.model.parameters_by_name()
        self.optimizer = build_optimizer(self.parameters, self.groups, self.settings)
        self.wrapped, self.zero, _, _ = self.deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=self.deepspeed_config()
        )
        masters = [(master, self.group_of(n)) for n, master in enumerate(self.masters())]
        allocate_state(self.optimizer, masters)

    def close(self) -> None:
        self.wrapped.destroy()
        for parameter in self.model.parameters():  # stage 1's hooks in bf16 keep them alive
            parameter.data = parameter.new_empty(0)

    @abstractmethod
    def build_model(self) -> ModelPart: ...

    @abstractmethod
    def masters(self) -> list[Tensor]:
        """This rank's flat fp32 partitions, which the optimizer steps."""

    def group_of(self, partition: int) -> int:
        return partition

    @property
    def overlaps(self) -> bool:
        """Whether gradients are reduced on a stream of their own, during the backward pass."""
        return self.runtime.on_gpu and self.world.size > 1

    def deepspeed_config(self) -> dict[str, Any]:
        runtime = self.runtime
        parameters = self.adapter.parameter_count
        zero: dict[str, Any] = {
            "stage": runtime.engine_kind.shards,
            "overlap_comm": self.overlaps,
            "reduce_bucket_size": min(parameters, LARGEST_BUCKET),
            # It would replace torch's `linear` in the whole process. See `Zero3.summed_loss`.
            "memory_efficient_linear": False,
        }
        # Other optimizers step their whole group at once, so ZeRO-3 must not divide it.
        if self.settings.name != ADAMW:
            zero["sub_group_size"] = 2 * parameters
        if runtime.offload != "none":
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": runtime.on_gpu}
        if runtime.offload == "all":
            zero["offload_param"] = {"device": "cpu", "pin_memory": runtime.on_gpu}
        return {
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "train_micro_batch_size_per_gpu": 1,
            # Any count above 1 makes offload accumulate; `accumulating` says where a step ends.
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": runtime.precision == "bf16"},
            "fp16": {"enabled": runtime.precision == "fp16", "loss_scale": 1.0},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",  # a sum in bf16 errs by more with every rank
            # It would wait for the device twice in each micro-batch.
            "timers": {"throughput": {"enabled": False}},
        }

    @property
    def optimizer_device(self) -> torch.device:
        return self.masters()[0].device

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self.wrapped.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.wrapped.backward(loss, scale_wrt_gas=False)

    def update(self) -> None:
        self.wrapped.step()

    def read(self, name: str, kind: str) -> Tensor:
        if name in self.frozen:
            padded = self.world.concatenate(self.frozen[name].to(self.world.device))
            return padded[: self.shapes[name].numel()].view(self.shapes[name])
        parameter = self.parameters[name]
        tools = self.deepspeed.utils
        if kind == WEIGHT:
            return tools.safe_get_full_fp32_param(parameter).detach()
        if kind == GRADIENT:
            return tools.safe_get_full_grad(parameter)
        return tools.safe_get_full_optimizer_state(parameter, kind)

    def region(self, name: str, kind: str) -> Region:
        if name in self.groups:
            return Region(self.piece(name).elements)
        return Region(self.equal_share(name))

    def read_own(self, name: str, kind: str) -> Tensor:
        if name not in self.groups:
            return self.frozen[name][: len(self.equal_share(name))]
        piece = self.piece(name)
        if kind == WEIGHT:
            return piece.within(piece.master.detach())
        return piece.within(self.optimizer.state[piece.master][kind])

    def write(self, name: str, kind: str, value: Tensor) -> None:
        if name in self.groups:
            self.read_own(name, kind).copy_(value.flatten())
        else:
            self.frozen[name] = self.padded(name, value)
        if kind == WEIGHT:
            self.refresh_working_copy(name, value)

    @abstractmethod
    def refresh_working_copy(self, name: str, own: Tensor) -> None:
        """Copy a master to its working weight, which DeepSpeed itself does only in a step."""

    def equal_share(self, name: str) -> range:
        """This rank's elements of a flattened tensor, as ZeRO-3 cuts it."""
        return chunk_of(range(self.shapes[name].numel()), self.world.rank, self.world.size)

    def padded(self, name: str, own: Tensor) -> Tensor:
        """An equal share, with zeros past the tensor's end."""
        length = math.ceil(self.shapes[name].numel() / self.world.size)
        return torch.nn.functional.pad(own.flatten(), (0, length - own.numel()))

    @staticmethod
    def _as_norm(norm: Tensor) -> Tensor:
        # DeepSpeed reports a non-finite norm as -1.
        return torch.where(norm < 0, torch.nan, norm).float()


class Zero12(Zero):
    """Stages 1 and 2: every rank holds the working weights."""

    def build(self) -> None:
        super().build()
        # In its first step, DeepSpeed would link only the first parameter group to its moments.
        self.zero._lazy_init_hp_params_optimizer_state()
        # With offload it is the host that reads the gradients next, so there it has to wait.
        if self.overlaps and self.runtime.offload == "none" and not self.has_bf16_optimizer:
            self._end_backward_without_waiting()

    def _end_backward_without_waiting(self) -> None:
        """DeepSpeed has the host wait for the reductions after each backward pass.

        Only the main stream needs to.
        """
        zero = self.zero
        accelerator = self.deepspeed.get_accelerator()
        usual_end = zero.independent_gradient_partition_epilogue

        def end() -> None:
            zero.reduce_ipg_grads()  # the last bucket
            accelerator.current_stream().wait_stream(zero.reduction_stream)
            zero.overlap_comm = False  # nothing is left to overlap, or to wait for
            try:
                usual_end()
            finally:
                zero.overlap_comm = True

        zero.independent_gradient_partition_epilogue = end

    def build_model(self) -> ModelPart:
        model = self.new_part().to(self.runtime.dtype)
        model.allocate(self.world.device)
        return model

    @property
    def has_bf16_optimizer(self) -> bool:
        """For stage 1 in bf16 with fp32 gradients, DeepSpeed picks a class with other internals."""
        return hasattr(self.zero, "fp32_groups_flat_partition")

    def masters(self) -> list[Tensor]:
        if self.has_bf16_optimizer:
            return self.zero.fp32_groups_flat_partition
        return self.zero.single_partition_of_fp32_groups

    def refresh_working_copy(self, name: str, own: Tensor) -> None:
        self.parameters[name].data.copy_(self.read(name, WEIGHT))

    def piece(self, name: str) -> Piece:
        parameter = self.parameters[name]
        mapping = parameter._hp_mapping
        if mapping is None:  # none of it lies on this rank
            methods = [group["method"] for group in self.optimizer.param_groups]
            return Piece(range(0), self.masters()[methods.index(self.groups[name].method)])
        start = mapping.lp_fragment_address.start
        return Piece(
            elements=range(start, start + mapping.lp_fragment_address.numel),
            master=self.masters()[mapping.param_group_index],
            offset=mapping.hp_fragment_address.start,
        )

    def grad_norm(self) -> Tensor:
        if self.has_bf16_optimizer:
            return total_norm(self.zero.get_grads_for_norm()[0])
        return self._as_norm(self.zero.scaled_global_norm())


class Zero3(Zero):
    """Stage 3: the weights too are sharded, from the moment that each is created."""

    def build_model(self) -> ModelPart:
        from transformers.initialization import no_init_weights

        sharded_init = self.deepspeed.zero.Init(config_dict_or_path=self.deepspeed_config())
        with sharded_init, no_init_weights():
            model = self.adapter.build(self.runtime.attention, self.groups)
        # As a leaf, each block is gathered in one collective.
        block_types = list({type(block) for block in model.blocks})
        if block_types:
            self.deepspeed.utils.set_z3_leaf_modules(model, block_types)
        # Without a gradient for a block's inputs, as behind frozen embeddings, it loses its weights
        # too early.
        model.embedding.register_forward_hook(
            lambda _module, _inputs, output: output.requires_grad_()
        )
        for weight in model.weights_read_directly():
            self.deepspeed.zero.register_external_parameter(model, weight)
        return self.prepare(model)

    def summed_loss(self, micro: MicroBatch) -> Tensor:
        """torch's `linear` saves a view of the gathered weight, which would keep that in memory.

        DeepSpeed's saves the parameter itself. A recomputed block saves neither, and must not use
        DeepSpeed's: that adds the bias in place, to a result that selective recomputation keeps.
        """
        from deepspeed.runtime.zero.linear import zero3_linear_wrap

        if self.runtime.recompute:
            return super().summed_loss(micro)
        with replaced(torch.nn.functional, linear=zero3_linear_wrap):
            return super().summed_loss(micro)

    def masters(self) -> list[Tensor]:
        return self.zero.fp32_partitioned_groups_flat

    def group_of(self, partition: int) -> int:
        return self.zero.sub_group_to_group_id[partition]

    def piece(self, name: str) -> Piece:
        parameter_id = self.zero.get_param_id(self.parameters[name])
        partition, offset, _ = self.zero.grad_position[parameter_id]
        return Piece(self.equal_share(name), self.masters()[partition], offset)

    def refresh_working_copy(self, name: str, own: Tensor) -> None:
        parameter = self.parameters[name]
        parameter.partition()  # drops a gathered copy, which small parameters keep
        parameter.ds_tensor.data.copy_(self.padded(name, own))

    def grad_norm(self) -> Tensor:
        norms = [
            self._as_norm(torch.as_tensor(norm)).to(self.world.device)
            for norm in self.zero._get_norm_groups()
        ]
        return torch.stack(norms).norm()
