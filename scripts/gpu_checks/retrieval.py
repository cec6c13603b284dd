"""Retro's encoder and chunked cross-attention in half precision and compiled, against fp32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.scripts.gpu_checks.runs import ON_GPU, Finding, Runs, relative

CHUNK = 16


def check_retrieval(runs: Runs) -> Iterator[Finding]:
    device, width, chunks = ("cuda", 256, 32) if ON_GPU else ("cpu", 64, 2)
    config = TokenmillConfig(
        vocab_size=512,
        hidden_size=width,
        num_hidden_layers=3,
        retrieval_layers=[1, 2],
        retrieval_chunk_length=CHUNK,
    )
    model = TokenmillForCausalLM(config).to(device)
    for name, parameter in model.named_parameters():
        # It starts at 0, which would zero the gradient of everything before it.
        if name.endswith("cross_attn.o_proj.weight"):
            torch.nn.init.normal_(parameter, std=0.05)
    ids = torch.randint(512, (2, chunks * CHUNK), device=device)
    neighbors = torch.randint(512, (2, chunks, 2, 2 * CHUNK), device=device)
    neighbors[0, 0] = -1  # a chunk without neighbours
    neighbors[1, :, 1, CHUNK:] = -1  # neighbours whose documents end

    def gradient(dtype: torch.dtype) -> Tensor:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(ids, labels=ids, neighbor_ids=neighbors, use_cache=False).loss * 1024
        own = [parameter for name, parameter in model.named_parameters() if ".retrieval." in name]
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, own)])

    expected = gradient(torch.float32)
    for dtype in (torch.bfloat16, torch.float16):
        error = relative(gradient(dtype), expected)
        yield f"the retrieval layers' gradient in {dtype} against fp32", error, 3e-2
    for block in model.model.layers:
        block.forward = torch.compile(block.forward)
    compiled_error = relative(gradient(torch.bfloat16), expected) if ON_GPU else None
    yield "the same, compiled in bf16", compiled_error, 3e-2
