"""The private names of torch and Transformers that the trainer uses.

tests/train/test_compat.py holds each to its contract.
DeepSpeed's are in engines/zero.py, and lm-eval's in eval/compat.py.
"""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch._dynamo.utils
import torch.distributed as dist
from torch import Tensor, nn
from torch._inductor.runtime import cache_dir_utils
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _triton

# One launch for a list of tensors.
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_addcmul_ = torch._foreach_addcmul_

scaled_mm = torch._scaled_mm  # the matmul of two FP8 matrices
softmax_backward = torch._softmax_backward_data
compile_counters = torch._dynamo.utils.counters


def set_step_conditions(optimizer: Any, grad_scale: Tensor, discard: Tensor) -> None:
    """Fused AdamW divides the gradients by `grad_scale`, and changes nothing if `discard` is 1.

    Neither waits.
    """
    optimizer.grad_scale = grad_scale
    optimizer.found_inf = discard


def step_conditions(optimizer: Any) -> tuple[Tensor, Tensor]:
    return optimizer.grad_scale, optimizer.found_inf


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Where a module looks its own parameters up.

    Any tensor that is put there is found under that name.
    """
    return module._parameters


def set_attention(config: Any, kernel: str) -> None:
    """For the model that will be built from `config`."""
    config._attn_implementation = kernel


def attention_kernels(model: Any) -> set[str]:
    """Those that a Transformers model can be built with."""
    supports = {
        "eager": True,
        "sdpa": model._supports_sdpa,
        "flex_attention": model._supports_flex_attn,
        "flash_attention_2": model._supports_flash_attn,
        "flash_attention_3": model._supports_flash_attn,
    }
    return {kernel for kernel, is_supported in supports.items() if is_supported}


def always_in_fp32(model: Any) -> list[str]:
    """Patterns for the tensors that Transformers loads in fp32, whatever the model's type."""
    return list(model._keep_in_fp32_modules_strict or ())


def has_comm_hook(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    # The public name is new in torch 2.14, which deprecates the private one.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout, group)


def rendezvous_store() -> Any:
    """A connection of its own to the store at which the ranks met."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def collectives_begun(group: Any) -> int:
    return group._get_sequence_number_for_group()


def nccl_has_failed(group: Any) -> bool:
    """Its watchdog thread notes that, and soon after ends the process."""
    if dist.get_backend(group) != "nccl":
        return False
    return group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS"


def all_gather(whole: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    # torch renamed this within the range of versions that we support.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(whole, own, group)


def all_to_all(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    """Not in place, so that it can be compiled, and its result kept through a recomputation."""
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(
        functional.all_to_all_single(rows.contiguous(), received, sent, group.group_name)
    )


def keep_weights_gathered(schedule: Any) -> None:
    """An interleaved schedule drops all but three of a rank's parts, and gathers them again."""
    for actions in schedule.pipeline_order_with_comms.values():
        last = {
            action.stage_index: place for place, action in enumerate(actions) if _is_reshard(action)
        }
        actions[:] = [
            action
            for place, action in enumerate(actions)
            if not _is_reshard(action) or last[action.stage_index] == place
        ]


def _is_reshard(action: Any) -> bool:
    return action.computation_type.name == "RESHARD"


def dynamo_settings(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(settings)


def default_compile_cache() -> str:
    return cache_dir_utils.default_cache_dir()


def has_triton() -> bool:
    """Whether it is installed, and supports this GPU."""
    return _triton.has_triton()
