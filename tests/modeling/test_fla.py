"""The operators around fla-core: its real kernels in Triton's interpreter, and what the compiler makes of a block."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import HYBRID_STYLE, build_model, random_ids
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import conv1d, pad, silu

from tokenmill.modeling import fla_kernels, fla_operators, recurrent
from tokenmill.modeling.short_convolution import Layout, ShortConvolution

OPERATORS = ["convolve", "convolve_backward", "delta_rule", "delta_rule_backward", "gla", "gla_backward"]


@pytest.mark.slow
def test_the_real_kernels_agree_with_the_pytorch_form():
    if not all(map(importlib.util.find_spec, ("fla", "triton"))):
        pytest.skip("fla-core or Triton is not installed")
    program = Path(__file__).with_name("fla_interpreted.py")
    finished = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout.splitlines()[-1])
    assert report["operators"] == OPERATORS
    for kind in ("kda", "gdn", "gla"):
        assert report["errors"][kind]["documents"] < 2e-4, kind
        assert report["errors"][kind]["decoding"] < 1e-5, kind
        assert report["errors"][kind]["fp16"] < 2e-2, kind


@pytest.mark.parametrize(("kind", "isolates"), [("kda", True), ("gdn", False), ("gla", False)])
def test_all_blocks_of_a_kind_are_one_graph_that_reads_no_value(monkeypatch, kind, isolates):
    """On the meta device, where a host that waited for a value would raise."""
    monkeypatch.setattr(recurrent, "fla_runs_on", lambda *_: True)
    monkeypatch.setattr(fla_kernels, "_load", {"fla": SimpleNamespace(__version__="0.6.2")}.get)
    model = build_model(**HYBRID_STYLE | {"layer_pattern": [kind]}).to("meta", torch.bfloat16).train()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    for block in model.model.layers:
        block.forward = torch.compile(block.forward, backend=compiler, fullgraph=True)

    for document_length in (5, 3):
        positions = (torch.arange(12) % document_length).expand(2, -1).to("meta") if isolates else None
        output = model.model(random_ids(2, 12).to("meta"), position_ids=positions, use_cache=False)
        output.last_hidden_state.sum().backward()
    assert compiler.frame_count == 1
    assert fla_operators.NAMESPACE in compiler.graphs[0].print_readable(print_output=False)
    assert all(parameter.grad is not None for parameter in model.model.parameters())


def test_each_copy_of_the_file_keeps_working_operators():
    """Transformers imports a checkpoint's copy beside tokenmill's, and imports it anew when the checkpoint changes."""
    copies = [fla_operators]
    for _ in range(2):
        spec = importlib.util.spec_from_file_location("transformers_modules.step-10.fla", fla_operators.__file__)
        copies.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(copies[-1])
    assert len({module.NAMESPACE for module in copies}) == 3
    for module in copies:
        x = torch.empty(1, 4, 2, 8, device="meta", requires_grad=True)
        module.scan_rows(x, x, x, x, None).sum().backward()
        assert x.grad.shape == x.shape


def causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu_activation):
    """With the signature and the demands of causal-conv1d 1.5, which runs only on a GPU."""
    assert x.stride(1) == 1
    assert x.stride(0) % 8 == x.stride(2) % 8 == 0
    assert seq_idx.dtype == torch.int32
    assert seq_idx.is_contiguous()
    rows = []
    for row, documents in zip(x, seq_idx, strict=True):
        parts = row.split(documents.unique_consecutive(return_counts=True)[1].tolist(), dim=1)
        rows.append(torch.cat([conv1d(pad(part, (3, 0)), weight[:, None], groups=len(weight)) for part in parts], 1))
    return silu(torch.stack(rows)) if silu_activation else torch.stack(rows)


def test_causal_conv1d_gets_documents_and_channels_in_its_own_form(monkeypatch):
    convolution, starts = ShortConvolution(8, 4), (torch.arange(9) % 5 == 0).expand(2, -1)
    weight = torch.nn.init.normal_(convolution.weight)
    x, grad = torch.randn(2, 9, 11)[..., 3:].requires_grad_(), torch.randn(2, 9, 8)
    expected = convolution(x, Layout(starts=starts), None, 0, 0)
    x_grad, weight_grad = torch.autograd.grad(expected, [x, weight], grad)

    def backward(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, return_dinitial_states, silu_activation
    ):
        assert dout.equal(grad.mT)
        assert causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu_activation).equal(output.mT)
        return x_grad.mT, weight_grad, None, None

    library = SimpleNamespace(
        causal_conv1d_fwd_function=causal_conv1d_fwd_function, causal_conv1d_bwd_function=backward
    )
    monkeypatch.setitem(sys.modules, "causal_conv1d.cpp_functions", library)
    monkeypatch.setattr(fla_kernels, "_load", sys.modules.get)
    output = fla_kernels.fla_convolve(x, weight, starts)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(torch.autograd.grad(output, [x, weight], grad), (x_grad, weight_grad))
