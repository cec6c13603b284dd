"""RMSNorm, RoPE and SwiGLU on a CPU, by csrc/pointwise.h: fused without waiting to compile."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from tokenmill.train.ops.library import run_kernel

TOKENS_PER_TASK = 64


class _Rows(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("token_stride", ctypes.c_int64),
        ("head_stride", ctypes.c_int64),
    ]


class _PointwiseCall(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("tokens", "heads", "width")),
        *((name, _Rows) for name in ("input", "output", "output_grad")),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("gain", "gain_grads", "cos", "sin")),
        *((name, ctypes.c_int64) for name in ("positions", "pairs")),
        ("turn", ctypes.c_double),
    ]


def _by_token(tensor: Tensor) -> Tensor:
    """[tokens, heads, width]. A slice of a fused matmul's output is taken as it lies."""
    rows = tensor.reshape(-1, tensor.shape[2] if tensor.dim() == 4 else 1, tensor.shape[-1])
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _run(
    kernel: str,
    x: Tensor,
    output_grad: Tensor | None = None,
    width: int | None = None,
    **fields: Any,
) -> Tensor:
    """Gives a tensor like `x`, or of another `width`.

    The tensors in `fields` are contiguous fp32.
    """
    output = x.new_empty(*x.shape[:-1], width or x.shape[-1])
    tensors = [_by_token(tensor) for tensor in (x, output, output_grad) if tensor is not None]
    assert all(tensor.dtype == x.dtype for tensor in tensors)  # the kernel trusts its pointers
    rows = (_Rows(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in tensors)
    values = {
        name: value.data_ptr() if isinstance(value, Tensor) else value
        for name, value in fields.items()
    }
    run_kernel(kernel, x.dtype, _PointwiseCall(*tensors[0].shape, *rows, **values))
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
        assert gain is None or gain.shape == x.shape[-1:]
        gain = None if gain is None else gain.float().contiguous()
        ctx.save_for_backward(x, gain)
        ctx.epsilon = epsilon
        return _run("rms_norm", x, gain=gain, epsilon=epsilon)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain = ctx.saved_tensors
        by_task = None
        if ctx.needs_input_grad[1]:
            tasks = math.ceil(len(_by_token(x)) / TOKENS_PER_TASK)
            by_task = gain.new_zeros(tasks, len(gain))
        x_grad = _run(
            "rms_norm_backward", x, output_grad, gain=gain, gain_grads=by_task, epsilon=ctx.epsilon
        )
        return x_grad, None if by_task is None else by_task.sum(0), None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        assert cos.shape == sin.shape
        assert cos.shape[1] == x.shape[1]
        assert 2 * cos.shape[-1] <= x.shape[-1]
        ctx.angles = {
            "cos": cos.float().contiguous(),
            "sin": sin.float().contiguous(),
            "positions": cos.shape[:2].numel(),
            "pairs": cos.shape[-1],
        }
        return _run("rotate", x, turn=1, **ctx.angles)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        return _run("rotate", output_grad, turn=-1, **ctx.angles), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        return swiglu_forward(joined)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Tensor:
        return swiglu_backward(ctx.saved_tensors[0], output_grad)


def swiglu_forward(joined: Tensor) -> Tensor:
    return _run("swiglu", joined, width=joined.shape[-1] // 2)


def swiglu_backward(joined: Tensor, output_grad: Tensor) -> Tensor:
    return _run("swiglu_backward", joined, output_grad)


def rms_norm(x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    return _RMSNorm.apply(x, gain, epsilon)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As `modeling.rotary.rotate`."""
    return _Rotation.apply(x, cos, sin)


def swiglu(joined: Tensor) -> Tensor:
    """silu(gate) * up, for the two side by side in the last dimension."""
    return _SwiGLU.apply(joined)
