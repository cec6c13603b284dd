"""The recurrent mixers on fla-core and causal-conv1d, against their PyTorch form."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tokenmill.common.patching import replaced
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, fla_kernels, recurrent
from tokenmill.modeling.architecture import RECURRENT
from tokenmill.scripts.gpu_checks.runs import ON_GPU, Finding, Runs, relative, worst
from tokenmill.scripts.measure import mixers


def _always(answer: bool, *_: Any) -> bool:
    return answer


def _without_fla() -> AbstractContextManager[None]:
    return replaced(recurrent, fla_runs_on=partial(_always, False))


def check_kernels(runs: Runs) -> Iterator[Finding]:
    has_fla = fla_kernels.fla_runs_on(mixers.DEVICE, mixers.KEYS)
    for mixer in RECURRENT:
        cases: Iterable[tuple[str, float | None]] = [("all", None)]
        if has_fla:
            cases = _against_pytorch(mixer)
        for case, error in cases:
            yield f"{mixer} on fla-core in bf16 against PyTorch in fp32, {case}", error, 3e-2
    figures = mixers.compare([2048, 16384]) if has_fla else {}
    for mixer in RECURRENT:
        share = None
        if has_fla:
            fla_seconds, _ = figures[mixer, 16384, "fla"]
            pytorch_seconds, _ = figures[mixer, 16384, "ours"]
            share = fla_seconds / pytorch_seconds
        yield f"{mixer}'s time on fla-core over PyTorch's, at 16,384 tokens", share, 1


def _against_pytorch(mixer: str) -> Iterator[tuple[str, float]]:
    fields: dict[str, Any] = {
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "layer_pattern": [mixer, "attention"],
    }
    config = TokenmillConfig(
        vocab_size=512, linear_value_head_dim=256, initializer_range=0.05, **fields
    )
    model = TokenmillForCausalLM(config).cuda()
    ids = torch.randint(512, (2, 333), device="cuda")
    # Two documents in each sequence.
    positions = torch.cat((torch.arange(100), torch.arange(233))).cuda().expand(2, -1)

    def trained(**options: Any) -> list[Tensor]:
        output = model(ids, labels=ids, use_cache=False, **options)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return [output.logits, torch.cat([gradient.flatten() for gradient in gradients])]

    @torch.no_grad()
    def decoded() -> list[Tensor]:
        cache = DynamicCache(config=config)
        return [model(part, cache=cache).logits for part in ids.split([200, 131, 1, 1], dim=1)]

    cases: dict[str, Callable[[], list[Tensor]]] = {"whole sequences": trained, "decoding": decoded}
    cases["documents"] = lambda: trained(position_ids=positions)
    for uses_cuda in {False, fla_kernels.has_cuda_convolution(4)}:
        for case, work in cases.items():
            with _without_fla():
                expected = work()
            with (
                torch.autocast("cuda", torch.bfloat16),
                replaced(fla_kernels, has_cuda_convolution=partial(_always, uses_cuda)),
            ):
                name = f"{case}, with causal-conv1d" if uses_cuda else case
                yield name, max(map(relative, work(), expected))


def check_stages(runs: Runs) -> Iterator[Finding]:
    stages = [
        {"budget": {"steps": 3}, "freeze": ["recurrent"]},
        {"budget": {"steps": 3}, "optimizer": {"name": "muon"}},
    ]
    model = {"layer_pattern": ["attention", *RECURRENT], "num_hidden_layers": 4}
    settings: dict[str, Any] = {"model": model, "stages": stages, "budget": {}}
    with _without_fla():
        reference = runs("hybrid", True, **settings)
    engines = ("ddp", "fsdp2") if ON_GPU else ("ddp",)
    for engine in engines:
        fast = runs(
            f"hybrid-{engine}",
            True,
            **settings,
            engine=engine,
            precision="bf16",
            attention="auto",
            compile=ON_GPU,
        )
        name = f"a hybrid's two stages under {engine}, compiled in bf16, against fp32"
        yield name, worst(fast, reference), 5e-2
