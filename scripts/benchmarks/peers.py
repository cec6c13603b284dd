#!/usr/bin/env python3
"""The peers of time_to_loss.py: each trains on a .npy file of tokens and saves its weights.

A peer imports only what it needs, since its start-up is timed too. nanochat comes from a checkout
on PYTHONPATH.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 8192


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("trainer", "nanochat"))
    parser.add_argument("--tokens", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    for name in ("layers", "width", "rows", "length", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument(
        "--rate", type=float, required=True, help="for nanochat, a factor on its own learning rates"
    )
    parser.add_argument("--steps", type=int)
    parser.add_argument(
        "--seconds", type=float, help="instead of --steps: nanochat's schedule follows the clock"
    )
    parser.add_argument(
        "--allocator", action="store_true", help="with tokenmill's allocator setting"
    )
    parser.add_argument(
        "--bf16", action="store_true", help="with the peer's own switch for that format"
    )
    return parser.parse_args(arguments)


def shuffled_sequences(options: argparse.Namespace, length: int) -> torch.Tensor:
    tokens = torch.from_numpy(np.load(options.tokens).astype(np.int64))
    sequences = tokens.unfold(0, length, options.length)
    return sequences[torch.randperm(len(sequences))]


def train_trainer(options: argparse.Namespace) -> None:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=max(1, options.width // 64),
        use_cache=False,
    )
    arguments = transformers.TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.rows,
        learning_rate=options.rate,
        lr_scheduler_type="cosine",
        warmup_steps=options.steps // 10,
        adam_beta2=0.95,
        weight_decay=0.1,
        seed=options.seed,
        use_cpu=True,
        bf16=options.bf16,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    sequences = shuffled_sequences(options, options.length)
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config), arguments, train_dataset=dataset
    )
    trainer.train()
    trainer.model.save_pretrained(options.output)


def nanochat_model(options: argparse.Namespace) -> Any:
    # Read as it is imported.
    os.environ["NANOCHAT_DTYPE"] = "bfloat16" if options.bf16 else "float32"
    from nanochat.gpt import GPT, GPTConfig

    heads = max(1, options.width // 64)
    model = GPT(GPTConfig(options.length, VOCAB_SIZE, options.layers, heads, heads, options.width))
    model.init_weights()
    return model


def train_nanochat(options: argparse.Namespace) -> None:
    """Its model, optimizer and schedule shape, with 5 steps of warm-up and no Muon decay.

    Eager is faster here.
    """
    import psutil

    torch.compiler.set_stance("force_eager")
    model = nanochat_model(options)
    factor = options.rate
    born = psutil.Process().create_time()
    optimizer = model.setup_optimizer(
        0.008 * factor, 0.3 * factor, 0.02 * factor, 0.0, 0.5 * factor
    )
    for step, batch in enumerate(
        shuffled_sequences(options, options.length + 1).repeat(4, 1).split(options.rows)
    ):
        done = step / options.steps if options.steps else (time.time() - born) / options.seconds
        if done >= 1:
            break
        cooled = max(0.0, done - 0.35) / 0.65
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(1, (step + 1) / 5) * (1 - 0.95 * cooled)
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.12 * step / 400 if step < 400 else 0.97 - 0.07 * cooled
        model(batch[:, :-1], batch[:, 1:].contiguous()).backward()
        optimizer.step()
        model.zero_grad()
    print(f"{step} steps")
    options.output.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), options.output / "model.safetensors")


def load_nanochat(options: argparse.Namespace) -> Callable[[torch.Tensor], torch.Tensor]:
    model = nanochat_model(options)
    model.load_state_dict(load_file(options.output / "model.safetensors"))
    return model


if __name__ == "__main__":
    chosen = parse()
    torch.manual_seed(chosen.seed)
    # As keep_freed_memory, without the time that importing tokenmill would add.
    if chosen.allocator:
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    (train_trainer if chosen.peer == "trainer" else train_nanochat)(chosen)
