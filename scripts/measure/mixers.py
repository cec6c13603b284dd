"""One forward and backward pass of each recurrence, beside Transformers' fallback, causal SDPA and
fla-core.

Batch 1, 2 heads, keys of 128 and values of 256; SDPA has 2 heads of 128. On a CPU each measurement
has a process of its own, and memory is what the pass adds to that process's peak.
"""

import inspect
import logging
import multiprocessing
import time
from collections.abc import Callable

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
    tensors |= {} if mixer == "gla" else {"beta": torch.rand(1, length, HEADS)}
    decay = {
        "g": -1.6 * torch.rand(1, length, HEADS, 1 if mixer == "gdn" else KEYS, device=DEVICE) ** 4
    }
    return {
        n: x.requires_grad_()
        for n, x in ({n: x.to(DEVICE, dtype) for n, x in tensors.items()} | decay).items()
    }


def ours(mixer: str, x: Inputs) -> Tensor:
    x = {name: tensor.float() for name, tensor in x.items()}
    return scan(x["q"] * KEYS**-0.5, x["k"], x["v"], x["g"].exp(), x.get("beta"))[0]


def fallback(mixer: str, x: Inputs) -> Tensor:
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    rule, g = (
        (chunk_kimi_delta_attention, x["g"])
        if mixer == "kda"
        else (torch_chunk_gated_delta_rule, x["g"][..., 0])
    )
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
    x, best = (
        inputs_of(mixer, length, torch.bfloat16 if DEVICE == "cuda" else torch.float32),
        float("inf"),
    )
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    before, peak = peak_memory(), 0
    for _ in range(repeats):
        started = time.perf_counter()
        torch.autograd.grad(
            contender(mixer, x).square().sum(), list(x.values()), allow_unused=True
        )[0].sum().item()
        best, peak = min(best, time.perf_counter() - started), peak or peak_memory() - before
    return best, peak


def compare(lengths: list[int], repeats: int = 3) -> dict[tuple[str, int, str], tuple[float, int]]:
    """Seconds and bytes by mixer, length and contender."""
    logging.getLogger("transformers").setLevel(logging.ERROR)
    figures = {}
    print(f"{'':12}{'ours':>20}   then each other's time and memory over ours")
    for mixer, length in ((mixer, length) for mixer in ("kda", "gdn", "gla") for length in lengths):
        has_fallback = DEVICE == "cpu" and (
            mixer == "gdn" or (mixer == "kda" and length <= LONGEST_FOR_FALLBACK)
        )
        line = f"{mixer} {length:>6,}  "
        for contender in (
            [ours, sdpa] + [fallback] * has_fallback + [fla] * fla_runs_on(DEVICE, KEYS)
        ):
            if DEVICE == "cpu":
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    seconds, memory = pool.apply(measure, (contender, mixer, length, repeats))
            else:
                seconds, memory = measure(contender, mixer, length, repeats)
            figures[mixer, length, contender.__name__] = seconds, memory
            own_seconds, own_memory = figures[mixer, length, "ours"]
            ratios = (
                f"   {contender.__name__} {seconds / own_seconds:5.2f}x "
                f"{memory / max(1, own_memory):5.2f}x"
            )
            line += (
                f"{seconds * 1e3:8.1f} ms {memory / 1e6:5.0f} MB" if contender is ours else ratios
            )
        print(line, flush=True)
    return figures
