"""fla-core's kernels as torch operators, so that a compiled block stays one graph.

fla-core's public functions opt out of compilation. These call the functions beneath them, whose
signatures are those of `FLA_SERIES`. Every shape follows from the inputs' shapes, so nothing here
makes the host wait for the GPU.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

FLA_SERIES = "0.6"
CHUNK = 64
# A process may hold this file several times, from tokenmill and from checkpoints of any age. Each
# gets a namespace.
NAMESPACE = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in __name__)
# Registering a name again would free the operators that an earlier import's models still call.
while hasattr(getattr(torch.ops, NAMESPACE), "delta_rule"):
    NAMESPACE += "_again"

NO_BIAS: dict[str, Any] = {"bias": None, "initial_states": None, "silu_activation": True}


def _packed(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _scan_arguments(q: Tensor, k: Tensor, v: Tensor, **gates: Tensor | None) -> dict[str, Any]:
    """What every chunkwise kernel takes, for whole sequences from an empty state."""
    options = {"scale": k.shape[-1] ** -0.5, "initial_state": None, "chunk_size": CHUNK}
    return {"q": q, "k": k, "v": v, **gates, **options}


@torch.library.custom_op(f"{NAMESPACE}::delta_rule", mutates_args=())
def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """The output, then what the backward pass needs.

    g is shaped as k for KDA, and as beta for Gated DeltaNet.
    """
    q, k, v, g, beta = _packed(q, k, v, g, beta)
    with torch.cuda.device_of(q):
        normalize = import_module("fla.modules.norm.l2norm").l2norm_fwd
        (q, q_rstd), (k, k_rstd) = normalize(q), normalize(k)
        arguments = _scan_arguments(q, k, v, g=g, beta=beta)
        if g.dim() == 4:
            kernel = import_module("fla.ops.kda.chunk_fwd").chunk_kda_fwd
            output, _, summed_g, *scores = kernel(**arguments, output_final_state=False)[:5]
        else:
            kernel = import_module("fla.ops.gated_delta_rule.chunk_fwd").chunk_gated_delta_rule_fwd
            summed_g, output, *scores = kernel(**arguments, output_final_state=False)[:3]
    return [output.to(v.dtype), q, q_rstd, k, k_rstd, summed_g, *scores]


@_delta_rule.register_fake
def _delta_rule_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    def normalized(x: Tensor) -> list[Tensor]:
        return [x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)]

    scores = [k.new_empty(*beta.shape, CHUNK) for _ in range(2 if g.dim() == 4 else 1)]
    return [
        v.new_empty(v.shape),
        *normalized(q),
        *normalized(k),
        g.new_empty(g.shape, dtype=torch.float32),
        *scores,
    ]


@torch.library.custom_op(f"{NAMESPACE}::delta_rule_backward", mutates_args=())
def _delta_rule_backward(grad: Tensor, v: Tensor, beta: Tensor, kept: list[Tensor]) -> list[Tensor]:
    grad, v, beta, q, q_rstd, k, k_rstd, summed_g, *scores = _packed(grad, v, beta, *kept)
    arguments = _scan_arguments(q, k, v, g=summed_g, beta=beta)
    with torch.cuda.device_of(q):
        if summed_g.dim() == 4:
            kernel = import_module("fla.ops.kda.chunk_bwd").chunk_kda_bwd
            grads = kernel(**arguments, Aqk=scores[0], Akk=scores[1], do=grad, dht=None)
        else:
            kernel = import_module("fla.ops.gated_delta_rule.chunk_bwd").chunk_gated_delta_rule_bwd
            grads = kernel(**arguments, A=scores[0], do=grad, dht=None)
        q_grad, k_grad, v_grad, beta_grad, g_grad = grads[:5]
        through_norm = import_module("fla.modules.norm.l2norm").l2norm_bwd
        q_grad, k_grad = through_norm(q, q_rstd, q_grad), through_norm(k, k_rstd, k_grad)
    return _packed(
        q_grad.to(q), k_grad.to(k), v_grad.to(v), g_grad.to(summed_g), beta_grad.to(beta)
    )


@_delta_rule_backward.register_fake
def _delta_rule_backward_shapes(
    grad: Tensor, v: Tensor, beta: Tensor, kept: list[Tensor]
) -> list[Tensor]:
    q, _, k, _, summed_g, *_ = kept
    return [x.new_empty(x.shape) for x in (q, k, v, summed_g, beta)]


def _keep_for_delta_rule(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    _, _, v, _, beta = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(v, beta, *output[1:])


def _differentiate_delta_rule(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, ...]:
    v, beta, *kept = ctx.saved_tensors
    return tuple(_delta_rule_backward(grads[0], v, beta, kept))


_delta_rule.register_autograd(_differentiate_delta_rule, setup_context=_keep_for_delta_rule)


@torch.library.custom_op(f"{NAMESPACE}::gla", mutates_args=())
def _gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> list[Tensor]:
    """The output, then what the backward pass needs."""
    q, k, v, g = _packed(q, k, v, g)
    arguments = _scan_arguments(q, k, v, g=g, g_cumsum=None)
    with torch.cuda.device_of(q):
        kernel = import_module("fla.ops.gla.chunk").chunk_gla_fwd
        summed_g, scores, _, _, output = kernel(**arguments, output_final_state=False)
    return [output, summed_g, scores]


@_gla.register_fake
def _gla_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> list[Tensor]:
    scores = q.new_empty(*q.shape[:-1], CHUNK, dtype=torch.float32)
    return [v.new_empty(v.shape), g.new_empty(g.shape, dtype=torch.float32), scores]


@torch.library.custom_op(f"{NAMESPACE}::gla_backward", mutates_args=())
def _gla_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, summed_g: Tensor, scores: Tensor
) -> list[Tensor]:
    grad, q, k, v, summed_g, scores = _packed(grad, q, k, v, summed_g, scores)
    arguments = _scan_arguments(q, k, v, g=None, g_cumsum=summed_g)
    with torch.cuda.device_of(q):
        kernel = import_module("fla.ops.gla.chunk").chunk_gla_bwd
        q_grad, k_grad, v_grad, g_grad, _ = kernel(**arguments, h=None, A=scores, do=grad, dht=None)
    return _packed(q_grad.to(q), k_grad.to(k), v_grad.to(v), g_grad.to(summed_g))


@_gla_backward.register_fake
def _gla_backward_shapes(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, summed_g: Tensor, scores: Tensor
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, summed_g)]


def _keep_for_gla(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    q, k, v, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(q, k, v, *output[1:])


def _differentiate_gla(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(_gla_backward(grads[0], *ctx.saved_tensors))


_gla.register_autograd(_differentiate_gla, setup_context=_keep_for_gla)


def scan_rows(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
    """The recurrence from an empty state. This scales q, and with `beta` normalises q and k."""
    if beta is None:
        return _gla(q, k, v, log_decay)[0]
    return _delta_rule(q, k, v, log_decay, beta)[0]


def _channels_last(x: Tensor) -> Tensor:
    """[batch, channels, time], aligned as causal-conv1d demands.

    A slice of a fused projection needs no copy.
    """
    steps = (x.stride(0), x.stride(1), x.storage_offset())
    is_aligned = x.stride(2) == 1 and not any(step % 8 for step in steps)
    if not is_aligned:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.mT


@torch.library.custom_op(f"{NAMESPACE}::convolve", mutates_args=())
def convolve(x: Tensor, weight: Tensor, documents: Tensor | None, by_cuda: bool) -> Tensor:
    """The causal convolution of [batch, time, channels] with SiLU, by causal-conv1d or fla-core.

    Only causal-conv1d takes `documents`, which numbers each token's document in int32.
    """
    weight = weight.contiguous()
    if by_cuda:
        kernel = import_module("causal_conv1d.cpp_functions").causal_conv1d_fwd_function
        output = kernel(
            x=_channels_last(x), weight=weight, seq_idx=documents, final_states_out=None, **NO_BIAS
        )
        return output.mT.contiguous()
    assert documents is None
    kernel = import_module("fla.modules.causal_conv1d").causal_conv1d_fwd
    output, _ = kernel(x=x, weight=weight, bias=None, residual=None, activation="silu")
    return output


@convolve.register_fake
def _convolve_shapes(x: Tensor, weight: Tensor, documents: Tensor | None, by_cuda: bool) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op(f"{NAMESPACE}::convolve_backward", mutates_args=())
def _convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Tensor | None, by_cuda: bool
) -> list[Tensor]:
    weight = weight.contiguous()
    if by_cuda:
        kernel = import_module("causal_conv1d.cpp_functions").causal_conv1d_bwd_function
        tensors = {
            "x": _channels_last(x),
            "weight": weight,
            "dout": _channels_last(grad),
            "seq_idx": documents,
        }
        x_grad, weight_grad, *_ = kernel(
            **tensors, dx=None, dfinal_states=None, return_dinitial_states=False, **NO_BIAS
        )
        return _packed(x_grad.mT, weight_grad)
    with torch.cuda.device_of(x):
        kernel = import_module("fla.modules.causal_conv1d").causal_conv1d_bwd
        x_grad, weight_grad, *_ = kernel(x=x, dy=grad, dht=None, weight=weight, activation="silu")
    return _packed(x_grad, weight_grad)


@_convolve_backward.register_fake
def _convolve_backward_shapes(
    grad: Tensor, x: Tensor, weight: Tensor, documents: Tensor | None, by_cuda: bool
) -> list[Tensor]:
    return [x.new_empty(x.shape), weight.new_empty(weight.shape)]


def _keep_for_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.by_cuda = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_convolution(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad, weight_grad = _convolve_backward(grad, *ctx.saved_tensors, ctx.by_cuda)
    return x_grad, weight_grad, None, None


convolve.register_autograd(_differentiate_convolution, setup_context=_keep_for_convolution)
