"""When the recurrent mixers run on fla-core's GPU kernels, and on which.

Everything is passed by keyword, since the order of the parameters differs from kernel to kernel.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .fla_operators import FLA_SERIES, convolve, scan_rows

LONGEST_KEY = 256
# By mixer: the module, the name that its two kernels share, and what the one-token kernel calls the
# log-decay.
KERNELS = {
    "kda": ("fla.ops.kda", "kda", "g"),
    "gdn": ("fla.ops.gated_delta_rule", "gated_delta_rule", "g"),
    "gla": ("fla.ops.gla", "gla", "gk"),
}
CONVOLUTION = "fla.modules.causal_conv1d"
# The log-decay at a document's start. It leaves 1e-13 of the state, which is below fp32's rounding.
# The kernels subtract sums of log-decays, so a lower one would cost precision. fla-core's own way,
# a list of boundaries, would change its length from batch to batch, and make the host wait.
FORGET = -30.0


@functools.cache
def _load(name: str) -> ModuleType | None:
    """By name, so that Transformers does not demand the package of everyone who loads the model."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):  # missing, or built for another torch or driver
        return None


@torch.compiler.assume_constant_result
def fla_runs_on(device_type: str, key_width: int, mixer: str = "kda") -> bool:
    modules = (CONVOLUTION, *(module for module, _, _ in KERNELS.values()))
    return (
        device_type == "cuda"
        and mixer in KERNELS
        and key_width <= LONGEST_KEY
        and all(map(_load, modules))
    )


@torch.compiler.assume_constant_result
def has_operators() -> bool:
    """Whether our operators fit this fla-core.

    A checkpoint may meet any other, and then calls its public functions.
    """
    return getattr(_load("fla"), "__version__", "").startswith(f"{FLA_SERIES}.")


@torch.compiler.assume_constant_result
def has_cuda_convolution(width: int) -> bool:
    """Whether causal-conv1d takes the place of fla-core's own convolution."""
    return 2 <= width <= 4 and _load("causal_conv1d.cpp_functions") is not None


def fla_scan(
    mixer: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    keeps_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """As `recurrence.scan`, but this normalises and scales q and k.

    `starts` marks each document's first token.
    """
    if starts is not None:
        log_decay = log_decay.masked_fill(starts[..., None, None], FORGET)
    if mixer == "gdn":
        log_decay = log_decay[..., 0]
    if state is None and not keeps_state and has_operators():
        return scan_rows(q, k, v, log_decay, beta), None

    module, name, decay_name = KERNELS[mixer]
    arguments: dict[str, Any] = {
        "q": q,
        "k": k,
        "v": v,
        "initial_state": state,
        "output_final_state": keeps_state,
    }
    if beta is not None:
        arguments |= {"beta": beta, "use_qk_l2norm_in_kernel": True}
    if q.shape[1] == 1 and not torch.is_grad_enabled():
        return _call(module, f"fused_recurrent_{name}", **arguments, **{decay_name: log_decay})
    return _call(module, f"chunk_{name}", **arguments, g=log_decay)


@torch.compiler.disable
def _call(module: str, kernel: str, **arguments: Any) -> tuple[Tensor, Tensor | None]:
    return getattr(_load(module), kernel)(**arguments)


def fla_convolve(x: Tensor, weight: Tensor, starts: Tensor | None) -> Tensor | None:
    """The causal convolution of [batch, time, channels] with SiLU. None if no kernel takes it."""
    if x.shape[-1] % 8 == 0 and has_cuda_convolution(weight.shape[1]):
        documents = None if starts is None else starts.cumsum(1, dtype=torch.int32)
        return convolve(x, weight, documents, by_cuda=True)
    if starts is None and has_operators():  # fla-core's needs documents as a list of boundaries
        return convolve(x, weight, None, by_cuda=False)
    return None
