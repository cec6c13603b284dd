"""Time each recurrence, forward and backward, beside Transformers' fallback, SDPA and fla-core.

Batch 1, 2 heads, keys of 128 and values of 256; SDPA is causal, with 2 heads of 128. On a CPU each
measurement has a process of its own, and memory is what the pass adds to that process's peak.
"""

import inspect
import itertools
import logging
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.modeling.fla_kernels import fla_runs_on, fla_scan
from tokenmill.modeling.recurrence import scan
from tokenmill.scripts.measure.peak import peak_memory

HEADS, KEYS, VALUES = 2, 128, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LONGEST_FOR_FALLBACK = 2048  # KDA's takes minutes beyond that
Inputs = dict[str, Tensor]


def inputs_of(mixer: str, length: int, dtype: torch.dtype = torch.float32) -> Inputs:
    """Log-decays span what a new layer has."""
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, 1, length, HEADS, KEYS), dim=-1)
    tensors = {"q": q, "k": k, "v": torch.randn(1, length, HEADS, VALUES)}
    if mixer != "gla":
        tensors["beta"] = torch.rand(1, length, HEADS)
    decay_width = 1 if mixer == "gdn" else KEYS
    log_decay = -1.6 * torch.rand(1, length, HEADS, decay_width, device=DEVICE) ** 4
    inputs = {name: tensor.to(DEVICE, dtype) for name, tensor in tensors.items()}
    inputs["g"] = log_decay  # stays in fp32
    return {name: tensor.requires_grad_() for name, tensor in inputs.items()}


def ours(mixer: str, x: Inputs) -> Tensor:
    x = {name: tensor.float() for name, tensor in x.items()}
    return scan(x["q"] * KEYS**-0.5, x["k"], x["v"], x["g"].exp(), x.get("beta"))[0]


def fallback(mixer: str, x: Inputs) -> Tensor:
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    rule: Callable[..., Any]
    if mixer == "kda":
        rule = chunk_kimi_delta_attention
        g = x["g"]
    else:
        rule = torch_chunk_gated_delta_rule
        g = x["g"][..., 0]
    rule = inspect.unwrap(rule)  # Transformers 5.17 would hand over to fla-core, even on a CPU
    return rule(x["q"], x["k"], x["v"], g=g, beta=x["beta"])[0]


def fla(mixer: str, x: Inputs) -> Tensor:
    return fla_scan(mixer, x["q"], x["k"], x["v"], x["g"], x.get("beta"))[0]


def sdpa(mixer: str, x: Inputs) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (x["q"], x["k"], x["v"][..., :KEYS]))
    return scaled_dot_product_attention(q, k, v, is_causal=True)


def measure(
    contender: Callable[[str, Inputs], Tensor], mixer: str, length: int, repeats: int
) -> tuple[float, int]:
    """The best time in seconds, and the peak in bytes."""
    contender(mixer, inputs_of(mixer, 64)).sum().backward()  # loads what it needs
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    x = inputs_of(mixer, length, dtype)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before = peak_memory()
    best = float("inf")
    peak = 0
    for _ in range(repeats):
        started = time.perf_counter()
        # One expression, so that no tensor outlives the pass. `item` waits for the GPU.
        torch.autograd.grad(
            contender(mixer, x).square().sum(), list(x.values()), allow_unused=True
        )[0].sum().item()
        best = min(best, time.perf_counter() - started)
        if not peak:
            peak = peak_memory() - before
    return best, peak


def contenders_for(mixer: str, length: int) -> list[Callable[[str, Inputs], Tensor]]:
    contenders: list[Callable[[str, Inputs], Tensor]] = [ours, sdpa]
    has_fallback = mixer == "gdn" or (mixer == "kda" and length <= LONGEST_FOR_FALLBACK)
    if DEVICE == "cpu" and has_fallback:
        contenders.append(fallback)
    if fla_runs_on(DEVICE, KEYS):
        contenders.append(fla)
    return contenders


def compare(lengths: list[int], repeats: int = 3) -> dict[tuple[str, int, str], tuple[float, int]]:
    """Seconds and bytes by mixer, length and contender."""
    logging.getLogger("transformers").setLevel(logging.ERROR)
    figures = {}
    print(f"{'':12}{'ours':>20}   then each other's time and memory over ours")
    for mixer, length in itertools.product(("kda", "gdn", "gla"), lengths):
        line = f"{mixer} {length:>6,}  "
        for contender in contenders_for(mixer, length):
            if DEVICE == "cpu":
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    seconds, memory = pool.apply(measure, (contender, mixer, length, repeats))
            else:
                seconds, memory = measure(contender, mixer, length, repeats)
            figures[mixer, length, contender.__name__] = seconds, memory
            if contender is ours:
                line += f"{seconds * 1e3:8.1f} ms {memory / 1e6:5.0f} MB"
            else:
                own_seconds, own_memory = figures[mixer, length, "ours"]
                time_ratio = seconds / own_seconds
                memory_ratio = memory / max(1, own_memory)
                line += f"   {contender.__name__} {time_ratio:5.2f}x {memory_ratio:5.2f}x"
        print(line, flush=True)
    return figures
