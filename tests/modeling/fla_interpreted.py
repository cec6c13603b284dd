"""Runs the mixers on fla-core's real kernels in Triton's interpreter, and prints their errors against the PyTorch form.

A program of its own, since Triton chooses the interpreter when a kernel is defined.
"""

import copy
import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache
from triton.runtime.autotuner import Autotuner

from tokenmill.modeling import TokenmillConfig, TokenmillModel, fla_kernels, fla_operators, recurrent
from tokenmill.modeling.short_convolution import Layout


class Index(int):
    """On a GPU a loop's variable is a tensor, which the kernels cast."""

    def to(self, dtype):
        return self


def indices(*bounds):
    return map(Index, range(*(bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds)))


def prepare_interpreter():
    tuned_run = Autotuner.run

    def untuned_run(kernel, *arguments, **options):
        del kernel.configs[1:]  # timing them would need a GPU
        return tuned_run(kernel, *arguments, **options)

    Autotuner.run = untuned_run
    assert fla_kernels.fla_runs_on("cuda", 16)
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.", "fla.modules.")):
            module.range = indices


class CheckedOperators(TorchDispatchMode):
    """Holds each operator's real results to what its fake implementation tells the compiler."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == fla_operators.NAMESPACE:
            promised = operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))
            assert described(result) == described(promised), operator
            self.names.add(operator.__name__.removesuffix(".default"))
        return result


def described(tensors):
    return tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype, x.is_contiguous()), tensors)


def trained(mixer, x, starts=None):
    x = x.to(mixer.o_proj.weight.dtype).detach().requires_grad_()
    output = mixer(x, Layout(starts=starts), None)[0].float()
    return [output, *torch.autograd.grad(output.sin().sum(), [x, *mixer.parameters()])]


@torch.no_grad()
def decoded(mixer, x, config):
    cache = DynamicCache(config=config)
    return [mixer(part, Layout(), cache)[0] for part in x.split([3, 1], dim=1)]


def error(on_fla, in_pytorch):
    recurrent.fla_runs_on = lambda *_: False
    expected = in_pytorch()
    recurrent.fla_runs_on = lambda *_: True
    errors = [(actual - wanted).norm() / wanted.norm() for actual, wanted in zip(on_fla(), expected, strict=True)]
    return torch.stack(errors).max().item()  # which keeps a NaN


def errors_of(kind):
    torch.manual_seed(0)
    heads = {"linear_num_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
    config = TokenmillConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=1, layer_pattern=[kind], initializer_range=0.2, **heads
    )
    mixer = TokenmillModel(config).layers[0].linear_attn
    half = copy.deepcopy(mixer).half()  # the interpreter has no bf16
    if kind != "gla":
        half.decay = mixer.decay
    rows, long_row = torch.randn(2, 4, 16), torch.randn(1, 70, 16)
    # Documents of one token, whose log-decays add up, and one that crosses the chunks' border at 64.
    starts = torch.isin(torch.arange(70), torch.tensor([0, 9, 10, 11, 12, 13, 40, 67]))[None]
    return {
        "documents": error(lambda: trained(mixer, long_row, starts), lambda: trained(mixer, long_row, starts)),
        "fp16": error(lambda: trained(half, rows), lambda: trained(mixer, rows)),
        "decoding": error(lambda: decoded(mixer, rows[:1], config), lambda: decoded(mixer, rows[:1], config)),
    }


if __name__ == "__main__":
    prepare_interpreter()
    with CheckedOperators() as operators:
        errors = {kind: errors_of(kind) for kind in fla_kernels.KERNELS}
    print(json.dumps({"errors": errors, "operators": sorted(operators.names)}))
