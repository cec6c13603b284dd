#!/usr/bin/env python3
"""Time whole commands to a validation loss, beside the stock Trainer and nanochat.

The data must be packed with an 8,192-entry tokenizer. Every saved model is loaded and scored on the
same 128 windows of 512 tokens. The first contender of a race sets the loss to reach.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
import torch
import transformers

import tokenmill.scripts.quiet  # isort: split

import tokenmill.modeling  # noqa: F401
from tokenmill.common.run_layout import read_metrics
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.train.distributed import hardware

WINDOWS, LENGTH = 128, 512
SMALL_NANOCHAT = "nanochat --layers 2 --width 64 --rows 8 --length 128 --rate 0.4 --allocator"
TUNED_NANOCHAT = "nanochat --layers 3 --width 128 --length 256 --rate 0.5 --allocator"
# Each contender's command, and whether it runs once for every seed. The slow peers run once.
RACES = {
    "short": {
        "Trainer, 4 x 256": (
            "trainer --layers 4 --width 256 --rows 2 --length 512 --rate 6e-4 --steps 1200",
            False,
        ),
        "Trainer, 2 x 128": (
            "trainer --layers 2 --width 128 --rows 2 --length 512 --rate 2e-3 --steps 1100",
            False,
        ),
        "nanochat, 2 x 64": (f"{SMALL_NANOCHAT} --steps 330", False),
        "speedrun-cpu": ("tokenmill speedrun-cpu", True),
    },
    "long": {
        "nanochat, 3 x 128": (f"{TUNED_NANOCHAT} --rows 16 --seconds 480", False),
        "speedrun-cpu-long": ("tokenmill speedrun-cpu-long", True),
    },
    "other-text": {
        "nanochat, 3 x 128": (f"{TUNED_NANOCHAT} --rows 8 --seconds 120", False),
        "demo": ("tokenmill demo budget.minutes=0.75 data.max_epochs=null", False),
    },
}
PRECISIONS = ("fp32", "bf16")
LLAMA = {
    "model": {
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    },
    "data": {"seq_len": 512},
    "batch": {"global": 2},
    "optimizer": {"lr": 1e-3},
    "budget": {"steps": 300},
    "validation": {"batches": 1},
}
ABLATED = "tokenmill demo budget.minutes=null budget.steps=400"
ABLATIONS = {
    "As it is": "",
    "Another seed": "seed=1",
    "Without Muon (AdamW at 4e-3)": "optimizer.name=adamw optimizer.lr_scale.matrices=0.2",
    "Without the key shift": "model.key_shift=false",
    "Without the key shift and partial rotary": (
        "model.key_shift=false model.partial_rotary_factor=1"
    ),
    "Without the sampled softmax": "sampled_softmax=null",
    "Without squared ReLU (GELU)": "model.hidden_act=gelu",
    "Without zero-initialised projections": "model.zero_init=false",
    "Without a learning rate for each group": (
        "optimizer.lr_scale.embeddings=1 optimizer.lr_scale.head=1"
    ),
    "Without QK-norm": "model.qk_norm=false",
    "Without the sliding window": "model.sliding_window=null",
    "Without value embeddings": "model.value_embedding_pattern=[null]",
    "Without the embedding shortcut": "model.embedding_shortcut=false",
    "With U-net shortcuts": "model.unet_shortcuts=true",
    "With a soft cap of 15": "model.final_logit_softcapping=15",
    "With a window warm-up": "schedule.window_warmup_steps=200",
    "With a momentum warm-up": "schedule.momentum_warmup_steps=200 schedule.momentum_start=0.75",
    "With document masking": "data.isolate_documents=true",
    "With a batch ramp, on as many tokens": (
        "batch.ramp.start=4 batch.ramp.tokens=200k budget.steps=null budget.tokens=819200"
    ),
}


@dataclass(frozen=True)
class Result:
    output: Path
    arguments: list[str]
    seconds: float


class Track:
    """Runs commands on the same data, and scores what they save."""

    def __init__(self, train: str, valid: str, folder: Path) -> None:
        self.data = [f"data.train={json.dumps(train)}", f"data.valid={json.dumps(valid)}"]
        self.folder = folder
        np.save(folder / "train.npy", _tokens(train).astype("<u2"))
        tokens = torch.from_numpy(_tokens(valid))
        self.windows = torch.stack(
            [tokens[i * (len(tokens) - LENGTH) // WINDOWS :][:LENGTH] for i in range(WINDOWS)]
        )

    def run(self, command: str, seed: int, **variables: str) -> Result:
        output = Path(tempfile.mkdtemp(dir=self.folder)) / "run"
        program, *words = command.split()
        if program == "tokenmill":
            arguments = [
                "-m",
                "tokenmill.cli",
                "train",
                words[0],
                f"output={output}",
                f"seed={seed}",
            ]
            arguments += self.data + words[1:]
        else:
            arguments = [
                peers.__file__,
                program,
                *words,
                f"--tokens={self.folder / 'train.npy'}",
                f"--output={output}",
            ]
            arguments.append(f"--seed={seed}")
            if hardware.find_device().has_bf16:
                arguments.append("--bf16")
        environment = (
            os.environ | variables | {"TORCHINDUCTOR_CACHE_DIR": str(output.parent / "cold")}
        )
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        return Result(output, arguments[1:], time.perf_counter() - started)

    def run_side_by_side(self, commands: list[str]) -> list[Result]:
        """One thread for each run, and as many runs at once as there are threads."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(
                pool.map(lambda command: self.run(command, 0, OMP_NUM_THREADS="1"), commands)
            )

    @torch.no_grad()
    def score(self, result: Result) -> float:
        if result.arguments[0] == "nanochat":
            logits = map(peers.load_nanochat(peers.parse(result.arguments)), self.windows.split(1))
        else:
            folder = result.output if result.arguments[0] == "trainer" else result.output / "final"
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            logits = map(lambda window: model(window).logits, self.windows.split(1))
        pairs = zip(logits, self.windows, strict=True)
        return statistics.mean(
            torch.nn.functional.cross_entropy(z[0, :-1], ids[1:]).item() for z, ids in pairs
        )


def _tokens(path: str) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    sources = Catalog().open([SourceSpec(path)])
    return np.concatenate(
        [source.stream.read(0, len(source.stream), peers.VOCAB_SIZE) for source in sources]
    )


def race(track: Track, contenders: dict[str, tuple[str, bool]], seeds: int) -> None:
    print(f"{'':20}{'seed':>5}{'loss':>8}{'seconds':>9}{'first / it':>12}")
    first = None
    for name, (command, is_repeated) in contenders.items():
        for seed in range(seeds if is_repeated else 1):
            result = track.run(command, seed)
            loss = track.score(result)
            first = first or (loss, result.seconds)
            verdict = "" if loss <= first[0] else "  short of the loss"
            speedup = first[1] / result.seconds
            line = f"{name:20}{seed:5}{loss:8.3f}{result.seconds:9.1f}{speedup:11.1f}x{verdict}"
            print(line, flush=True)


def compare_precisions(track: Track, seeds: int) -> None:
    """The reference Llama under AdamW, on the same initialization and batches in both formats."""
    recipe = track.folder / "llama.yaml"
    recipe.write_text(json.dumps(LLAMA))
    print(f"{'':6}{'mean':>8}{'deviation':>11}  the loss by seed")
    commands = [
        f"tokenmill {recipe} precision={name} seed={seed}"
        for name in PRECISIONS
        for seed in range(seeds)
    ]
    losses = np.reshape(
        [track.score(result) for result in track.run_side_by_side(commands)], (-1, seeds)
    )
    for name, by_seed in zip(PRECISIONS, losses, strict=True):
        print(
            f"{name:6}{by_seed.mean():8.4f}{by_seed.std(ddof=1):11.4f}  {by_seed.round(4).tolist()}"
        )


def ablate(track: Track) -> None:
    results = track.run_side_by_side([f"{ABLATED} {change}" for change in ABLATIONS.values()])
    print(f"{'':44}{'loss':>7}{'change':>9}{'tokens/s':>10}")
    losses = [track.score(result) for result in results]
    for name, result, loss in zip(ABLATIONS, results, losses, strict=True):
        throughput = statistics.median(
            record["tokens_per_second"] for record in read_metrics(result.output / "metrics.jsonl")
        )
        print(f"{name:44}{loss:7.3f}{loss - losses[0]:+9.3f}{throughput:10,.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*RACES, "ablation", "precision"])
    parser.add_argument("--train", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument(
        "--nanochat", type=Path, help="a checkout of karpathy/nanochat; the races need it"
    )
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.what in RACES:
        if not (options.nanochat and (options.nanochat / "nanochat" / "gpt.py").is_file()):
            parser.error("--nanochat must name a checkout of karpathy/nanochat")
        sys.path.append(str(options.nanochat))
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.environ.get("PYTHONPATH"), str(options.nanochat)])
        )
    transformers.logging.disable_progress_bar()
    print(f"{hardware.find_device()}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        on_track = Track(options.train, options.valid, Path(scratch))
        if options.what in RACES:
            race(on_track, RACES[options.what], options.seeds)
        elif options.what == "ablation":
            ablate(on_track)
        else:
            compare_precisions(on_track, options.seeds)
