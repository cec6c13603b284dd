"""Faster ways to run the same model: fused products, compilation, TF32, FP8, oneDNN and the CPU's kernels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tokenmill.modeling import TokenmillForCausalLM, fused_loss, products
from tokenmill.modeling.attention import Attention
from tokenmill.modeling.layers import MLP, RMSNorm, SharedInput
from tokenmill.train.compile_cache import using_compile_cache
from tokenmill.train.ops import cross_entropy, fp8_head, pointwise, tiled_attention  # noqa: F401 - attention registers itself
from tokenmill.train.ops.library import has_kernels
from tokenmill.train.runtime import Runtime, takes_fp8

DYNAMO_SETTINGS = {
    # With shortcuts and value embeddings there are more kinds of block than the 8 at which torch gives up.
    "recompile_limit": 64,
    # FlashAttention reads a layer's number. As a constant, that would give each layer a graph of its own.
    "allow_unspec_int_on_nn_module": True,
    # DDP would cut each graph at its buckets, to overlap the all-reduce. A graph here is one block, so it overlaps.
    "optimize_ddp": False,
}


@contextmanager
def kernel_settings(runtime: Runtime) -> Iterator[None]:
    """These are the whole process's, so they last only as long as the run."""
    with ExitStack() as stack:
        stack.enter_context(using_compile_cache())
        if runtime.device == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if runtime.tf32 else "highest")
        if runtime.compiled:
            stack.enter_context(torch._dynamo.config.patch(DYNAMO_SETTINGS))
        yield


def speed_up(model: TokenmillForCausalLM, runtime: Runtime) -> TokenmillForCausalLM:
    """Call after freezing, and before sharding, so that an engine's hooks stay outside what is compiled."""
    model.ignores_head_hooks = True
    if runtime.fp8:
        _convert_to_fp8(model, runtime)
    elif runtime.parallel.tensor == 1:  # these read weights directly, so no rank may hold only a part
        _fuse_projections(model)
        if runtime.device == "cpu" and runtime.precision == "fp32":
            products.use_onednn(model.model.layers)
    if runtime.fp8_head:
        model.head_pass = fp8_head.head_pass
    if runtime.recompute:
        # Transformers renamed this within the range of versions that we support.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if runtime.device == "cpu" and has_kernels(runtime.dtype):
        model.score_logits = cross_entropy.score_logits
        if not runtime.compiled:  # the compiler fuses these steps with their neighbours
            _use_pointwise_kernels(model)
    if runtime.compiled:
        _compile(model, runtime)
    return model


def _convert_to_fp8(model: TokenmillForCausalLM, runtime: Runtime) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # Padding lets a micro-batch have any number of tokens. The head stays as it is, within the fused loss.
    config = Float8LinearConfig(emulate=runtime.device == "cpu", pad_inner_dim=True)
    convert_to_float8_training(model.model.layers, config=config, module_filter_fn=takes_fp8)


def _fuse_projections(model: TokenmillForCausalLM) -> None:
    for module in model.modules():
        if isinstance(module, SharedInput):
            trained = [layer.weight.requires_grad for layer in module.projections]
            module.is_fused = len(trained) > 1 and len(set(trained)) == 1  # a frozen layer spares its gradient


def _use_pointwise_kernels(model: TokenmillForCausalLM) -> None:
    for module in model.modules():
        if type(module) is RMSNorm:
            module.forward = MethodType(_rms_norm, module)  # type: ignore[method-assign]
        elif isinstance(module, Attention):
            module.rotate = pointwise.rotate
        elif type(module) is MLP and module.is_fused and model.config.hidden_act == "silu":
            module.forward = MethodType(_swiglu_mlp, module)  # type: ignore[method-assign]


def _rms_norm(norm: RMSNorm, x: Tensor) -> Tensor:
    assert norm.eps is not None
    return pointwise.rms_norm(x, norm.weight, norm.eps)


def _swiglu_mlp(mlp: MLP, x: Tensor) -> Tensor:
    return mlp.down_proj(pointwise.swiglu(mlp.joined_product(x)))


def _compile(model: TokenmillForCausalLM, runtime: Runtime) -> None:
    if runtime.device == "cuda":
        model.score_logits = torch.compile(fused_loss.score_logits, fullgraph=True)
        if runtime.fp8_head:
            model.head_pass = torch.compile(fp8_head.head_pass, fullgraph=True)
        for norm in (model.model.embedding_norm, model.model.norm):
            if not isinstance(norm, torch.nn.Identity):
                norm.forward = torch.compile(norm.forward)
    # Having met oneDNN's convolutions, the compiler would copy attention's tensors into the layout of images.
    options: dict[str, Any] = {"layout_optimization": False} if runtime.device == "cpu" else {}
    for block in model.model.layers:  # blocks that are alike share one compilation
        block.forward = torch.compile(block.forward, options=options)
