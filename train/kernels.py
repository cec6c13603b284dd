"""Faster ways to run the same model: compilation and its cache, TF32, FP8 and oneDNN."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.modeling import TokenmillForCausalLM, products
from tokenmill.train.runtime import Runtime, takes_fp8

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
KINDS_OF_BLOCK = 64  # with shortcuts and value embeddings, more than the 8 graphs at which torch gives up


@contextmanager
def kernel_settings(runtime: Runtime, compile_cache: Path) -> Iterator[None]:
    """These are the whole process's, so they last only as long as the run."""
    with ExitStack() as stack:
        if runtime.device == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if runtime.tf32 else "highest")
        if runtime.compiled:
            from torch._inductor.runtime.cache_dir_utils import default_cache_dir, temporary_cache_dir

            stack.enter_context(torch._dynamo.config.patch(recompile_limit=KINDS_OF_BLOCK))
            if os.environ.get(CACHE_VARIABLE) in (None, default_cache_dir()):  # torch sets it too, to its default
                stack.enter_context(temporary_cache_dir(str(compile_cache)))
        yield


def speed_up(model: TokenmillForCausalLM, runtime: Runtime) -> TokenmillForCausalLM:
    """Call before sharding, so that an engine's hooks stay outside what is compiled."""
    if runtime.fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        # Padding lets a micro-batch have any number of tokens. The head stays as it is, within the fused loss.
        config = Float8LinearConfig(emulate=runtime.device == "cpu", pad_inner_dim=True)
        convert_to_float8_training(model.model.layers, config=config, module_filter_fn=takes_fp8)
    elif runtime.device == "cpu" and products.ONEDNN_IS_FASTER and runtime.parallel.tensor == 1:
        for module in model.model.layers.modules():  # a convolution cannot take a weight that ranks divide
            if isinstance(module, nn.Linear) and min(module.in_features, module.out_features) >= products.NARROWEST:
                module.forward = MethodType(_by_faster_library, module)  # type: ignore[method-assign]
    if runtime.recompute:
        # Transformers renamed this within the range of versions that we support.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if runtime.compiled:
        model.compile_loss = runtime.device == "cuda"  # on a CPU the eager form is as fast
        # Having met oneDNN's convolutions, the compiler would copy attention's tensors into the layout of images.
        options: dict[str, Any] = {"layout_optimization": False} if runtime.device == "cpu" else {}
        for block in model.model.layers:  # blocks that are alike share one compilation
            block.forward = torch.compile(block.forward, options=options)
    return model


def _by_faster_library(layer: nn.Linear, x: Tensor) -> Tensor:
    return products.linear(x, layer.weight, layer.bias)
