"""Throughput and memory at full size."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenmill.common.yaml_files import setting
from tokenmill.scripts.gpu_checks.runs import ON_GPU, Finding, Runs
from tokenmill.scripts.measure import memory, throughput
from tokenmill.train.compat import compile_counters as counters
from tokenmill.train.distributed import hardware


def check_speedrun(runs: Runs) -> Iterator[Finding]:
    """The recipe's own model and sequence length, for 20 steps at batch size 1, with restarts."""
    changes = [
        setting("data.valid", runs.tokens),
        "data.separator=0",
        "tokenizer=null",
        "batch.global=1",
        "budget.steps=20",
        "schedule.window_warmup_steps=20",
        "validation.tokens=100",
    ]
    toy = [
        "model={vocab_size: 8192, hidden_size: 24, intermediate_size: 32, sliding_window: 16}",
        "data.seq_len=32",
    ]
    changes += ["compile=true"] if ON_GPU else toy
    for pause in (10, 15, 20):
        if pause == 15:
            torch.compiler.reset()
            counters.clear()
        records = runs.shipped("speedrun", [*changes, f"checkpoint.pause_at_step={pause}"])
        if pause == 15:  # the last launch also compiles for validation
            breaks = len(counters["graph_break"]) if ON_GPU else None
            yield "graph breaks", breaks, 0
            cache_misses = counters["inductor"]["fxgraph_cache_miss"] if ON_GPU else None
            yield "graphs compiled anew after a restart", cache_misses, 0
    tokens_per_second = statistics.median(record["tokens_per_second"] for record in records)
    name = (
        f"the last loss over the first, at {tokens_per_second:,.0f} tokens/s (the record: 484,000)"
    )
    yield name, records[-1]["loss"] / records[0]["loss"], 0.9


def check_memory(runs: Runs) -> Iterator[Finding]:
    nayara = throughput.Workload(
        vocab_size=32000, width=1024, inner=2816, layers=24, heads=16, micro_batch=64, seq_len=1024
    )
    shapes: dict[str, tuple[throughput.Workload, dict[str, Any]]] = {
        "124m, eager": (throughput.WORKLOADS["124m"], {"compile": False}),
        "nayara": (nayara, {"compile": True}),
        "nayara, recomputed": (nayara, {"compile": True, "activation_checkpointing": True}),
    }
    if not ON_GPU:
        shapes = {"toy": (throughput.WORKLOADS["toy"], {})}
    tolerance = 0.2 if ON_GPU else 0.5
    for name, ratio in zip(shapes, memory.compare(shapes), strict=True):
        yield f"planned against measured memory, {name}", abs(ratio - 1), tolerance


def speed_of(workload: str) -> Callable[[Runs], Iterator[Finding]]:
    """Each finding is a target over what was reached, and is judged only on an H100."""

    def measure(runs: Runs) -> Iterator[Finding]:
        if not ON_GPU and workload != "124m":
            return
        peers = throughput.peers_for(hardware.find_device())
        if ON_GPU:
            figures = throughput.compare(throughput.WORKLOADS[workload], peers, rounds=5)
        else:
            peers = peers[:1]
            figures = throughput.compare(throughput.WORKLOADS["toy"], peers, rounds=1)
        ours = figures[throughput.OURS]
        is_h100 = "H100" in hardware.find_device().name
        targets = {
            "124m": {"llm.c's 468,000 tokens/s": 468_000 / ours["tokens_per_second"]},
            "350m": {
                "50% MFU": 0.5 * 989e12 / ours["flops"],
                "1.5 times the eager peer": 1.5 / figures[peers[0].name]["ratio"],
            },
            "experts-350m": {
                "1.8 times the fastest peer": 1.8
                / min(figures[each.name]["ratio"] for each in peers)
            },
        }
        for name, share in targets[workload].items():
            yield f"{name}, over ours", share if is_h100 else None, 1

    return measure
