#!/usr/bin/env python3
"""Spaced Retrieval: which layers learn to fetch a key over a gap, with recurrence frozen or not.

The defaults are those of Shen et al., "Competing Learning in Hybrid Architectures", and want a GPU.
"""

import argparse
import copy
import math
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from spaced_task import (
    HELD_OUT,
    MOST_INDENT,
    VOCABULARY,
    Keys,
    accuracy,
    layer_scores,
    rows_of,
    sequences_per_pass,
)

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.common.allocator import keep_freed_memory
from tokenmill.common.exits import exit_on_errors
from tokenmill.common.files import write_json
from tokenmill.common.ownership import require_vacant
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.train.distributed.hardware import find_device

BATCH_SIZE = 32
WARMUP_STEPS = 100
FINAL_LR_SHARE = 1 / 30


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--output", type=Path, required=True, help="a new folder for results.json and results.png")
    add("--width", type=int, default=256, help="of the model; heads and MLP follow it")
    add("--mixer", choices=["kda", "gdn", "gla"], default="kda", help="of layers 0 and 2")
    add("--short-gap", type=int, default=64, help="spaces between the keys of a short sequence")
    add("--long-gap", type=int, default=8192, help="and of a long one")
    add("--short-percent", type=int, default=50, help="of the sequences")
    add("--steps", type=int, default=1500, help="of 32 sequences")
    add("--lr", type=float, default=3e-4, help="the peak learning rate")
    add(
        "--freeze-after",
        type=int,
        nargs="*",
        default=[175],
        help="steps; each starts a branch of the unfrozen run",
    )
    add("--unfreeze-at", type=int, help="the step from which the branches train all blocks again")
    add("--evaluate-every", type=int, default=25, help="steps")
    add(
        "--pairs",
        type=int,
        default=HELD_OUT,
        help="held-out keys, with their twins, in each evaluation",
    )
    add("--seed", type=int, default=0, help="of the keys, the sequences and the weights")
    options = parser.parse_args(arguments)
    limits = {
        "width": (2, 8192),
        "short_gap": (0, 2**17),
        "long_gap": (0, 2**17),
        "short_percent": (0, 100),
    }
    limits |= {
        "steps": (1, 10**6),
        "evaluate_every": (1, 10**6),
        "pairs": (1, HELD_OUT),
        "seed": (0, 2**32),
    }
    for name, (least, most) in limits.items():
        if not least <= getattr(options, name) <= most:
            parser.error(f"--{name.replace('_', '-')} must lie between {least} and {most}")
    if options.width % 2 or not options.lr > 0:
        parser.error("--width must be even, for two heads, and --lr above 0")
    if not all(
        0 <= step < min(options.steps, options.unfreeze_at or math.inf)
        for step in options.freeze_after
    ):
        parser.error("--freeze-after must lie before --steps and --unfreeze-at")
    return options


def build_model(width: int, mixer: str) -> TokenmillForCausalLM:
    fields: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 2 * width,
    }
    fields |= {
        "num_hidden_layers": 4,
        "layer_pattern": [mixer, "attention"],
        "num_attention_heads": 2,
    }
    fields |= {
        "linear_num_heads": 2,
        "linear_key_head_dim": width // 2,
        "linear_value_head_dim": width,
    }
    return TokenmillForCausalLM(
        TokenmillConfig(**fields, position_embedding_type="none", tie_word_embeddings=True)
    )


@dataclass
class Branch:
    model: TokenmillForCausalLM
    optimizer: torch.optim.Optimizer
    is_frozen: bool = False
    records: list[dict[str, Any]] = field(default_factory=list)

    def step(self, batches: list[tuple[torch.Tensor, torch.Tensor]], lr: float) -> float:
        for block in self.model.model.layers:
            block.requires_grad_(not (self.is_frozen and block.linear_attn))
        device, total = self.model.device, 0.0
        for tokens, labels in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = (
                    self.model(tokens.to(device), labels=labels.to(device), use_cache=False).loss
                    * len(tokens)
                    / BATCH_SIZE
                )
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total


def first_branch(options: argparse.Namespace) -> Branch:
    torch.manual_seed(options.seed)
    model = build_model(options.width, options.mixer).to(find_device().kind)
    groups = [
        {
            "params": [p for name, p in model.named_parameters() if (".decay." in name) == exempt],
            "weight_decay": decay,
        }
        for exempt, decay in ((False, 0.1), (True, 0.0))
    ]
    return Branch(model, torch.optim.AdamW(groups, betas=(0.9, 0.95)))


def lr_at(step: int, options: argparse.Namespace) -> float:
    if step <= WARMUP_STEPS:
        return options.lr * step / WARMUP_STEPS
    height = (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (options.steps - WARMUP_STEPS))) / 2
    return options.lr * (FINAL_LR_SHARE + (1 - FINAL_LR_SHARE) * height)


def short_rows(step: int, percent: int) -> int:
    return BATCH_SIZE * step * percent // 100 - BATCH_SIZE * (step - 1) * percent // 100


def train(options: argparse.Namespace) -> dict[str, Any]:
    random = np.random.default_rng(options.seed)
    began = time.monotonic()
    keys = Keys.draw(random)
    first = first_branch(options)
    branches = {"unfrozen": first}
    gaps = list(dict.fromkeys((options.short_gap, options.long_gap)))
    results: dict[str, Any] = {
        "version": 1,
        "options": vars(options) | {"output": str(options.output)},
    }
    results |= {"parameters": first.model.num_parameters(), "mixers": first.model.config.mixers}
    print(
        f"{results['parameters']:,} parameters on {first.model.device}; layers: "
        f"{', '.join(results['mixers'])}"
    )
    for step in range(1, options.steps + 1):
        if step - 1 in options.freeze_after:
            branches[f"frozen after {step - 1}"] = branch = copy.deepcopy(first)
            branch.is_frozen = True
        chosen = keys.training[random.integers(len(keys.training), size=BATCH_SIZE)]
        indents = torch.from_numpy(random.integers(0, MOST_INDENT + 1, BATCH_SIZE))
        short, long = torch.arange(BATCH_SIZE).tensor_split(
            [short_rows(step, options.short_percent)]
        )
        batches = [
            rows_of(chosen[part], indents[part], gap)
            for gap, indices in ((options.short_gap, short), (options.long_gap, long))
            for part in indices.split(sequences_per_pass(first.model, gap))
            if len(part)
        ]
        evaluates = step % options.evaluate_every == 0 or step == options.steps
        for name, branch in branches.items():
            if step == options.unfreeze_at:
                branch.is_frozen = False
            loss = branch.step(batches, lr_at(step, options))
            for gap in gaps if evaluates else ():
                right = accuracy(branch.model, keys, gap, options.pairs)
                scores = layer_scores(branch.model, keys, gap, options.pairs)
                branch.records.append(
                    {"step": step, "gap": gap, "loss": loss, "accuracy": right, "scores": scores}
                )
                print(f"{name}: {describe(branch.records[-1])}", flush=True)
        if evaluates:  # so that a run which is stopped leaves what it has
            results |= {
                "seconds": time.monotonic() - began,
                "runs": {n: b.records for n, b in branches.items()},
            }
            write_json(options.output / "results.json", results)
            draw(results).savefig(options.output / "results.png")
    return results


def describe(record: dict[str, Any]) -> str:
    right, scores = record["accuracy"], " ".join(f"{score:5.2f}" for score in record["scores"])
    return (
        f"step {record['step']}  loss {record['loss']:.3f}  gap {record['gap']:>4}: first digit "
        f"{right['first_digit']:.0%}, digits {right['digit']:.0%}, keys {right['key']:.0%}; layer "
        f"scores {scores}"
    )


def draw(results: dict[str, Any]) -> Figure:
    """A row for each gap: the accuracy of all runs, then each run's scores by layer."""
    runs = results["runs"]
    gaps = sorted({record["gap"] for record in runs["unfrozen"]})
    figure = Figure(figsize=(4.2 * (1 + len(runs)), 3.2 * len(gaps)), layout="constrained")
    for gap, (left, *others) in zip(
        gaps, figure.subplots(len(gaps), 1 + len(runs), squeeze=False), strict=True
    ):
        for number, ((name, records), axes) in enumerate(zip(runs.items(), others, strict=True)):
            own = [record for record in records if record["gap"] == gap]
            steps = [record["step"] for record in own]
            for kind, style in (("key", "-"), ("first_digit", ":")):
                label = f"{name}, {kind.replace('_', ' ')}"
                left.plot(
                    steps,
                    [record["accuracy"][kind] for record in own],
                    style,
                    color=f"C{number}",
                    label=label,
                )
            for layer, mixer in enumerate(results["mixers"]):
                style = ("C3" if mixer == "attention" else "C9") + ("--" if layer < 2 else "-")
                axes.plot(
                    steps,
                    [record["scores"][layer] for record in own],
                    style,
                    label=f"{layer}: {mixer}",
                )
            axes.set(title=f"Gap {gap}, {name}", xlabel="step", ylabel="counterfactual score")
            if number:
                axes.sharey(others[0])
        left.set(title=f"Gap {gap}", xlabel="step", ylabel="accuracy", ylim=(-0.03, 1.03))
        for axes in (left, others[0]):
            axes.legend(fontsize="small")
    return figure


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    require_vacant(options.output)
    options.output.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    train(options)
    print(f"The plots: {options.output / 'results.png'}")


if __name__ == "__main__":
    with exit_on_errors():
        main(sys.argv[1:])
