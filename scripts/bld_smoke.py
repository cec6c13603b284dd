#!/usr/bin/env python3
"""Check that the BLD recipe freezes, unfreezes, changes to Muon and reloads, at toy size.

Run it as `python -m tokenmill.scripts.bld_smoke`. It tries each mixer with both methods, makes its
own data from Python's standard library, and runs on a GPU if there is one.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.common.run_layout import checkpoints_of, read_metrics
from tokenmill.common.yaml_files import setting
from tokenmill.data.corpus import gather
from tokenmill.data.pack import pack
from tokenmill.data.pack_job import PackOptions
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.stdlib_text import standard_library
from tokenmill.data.text import TextOptions
from tokenmill.data.tokenizer import train_tokenizer
from tokenmill.release.load import load_model
from tokenmill.scripts.bld import METHODS
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import load_recipe

SEQ_LEN = 64
VALID_SEQUENCES = 8
MODEL = {
    "vocab_size": 512,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
TOY = [
    setting("model", MODEL),
    f"data.seq_len={SEQ_LEN}",
    "data.shuffle=none",
    "precision=auto",
    "log.trackers=[]",
    "stages.0.budget.steps=5",
    "stages.0.batch.global=4",
    "stages.0.schedule.warmup_steps=2",
    "stages.1.budget.steps=15",
    "batch.global=8",
    "schedule.warmup_steps=2",
    f"validation.tokens={SEQ_LEN * VALID_SEQUENCES}",
]


def make_data(folder: Path) -> list[str]:
    modules = list(islice((text for text in standard_library() if len(text) > 10_000), 12))
    tokenizer = train_tokenizer(modules, MODEL["vocab_size"])
    overrides = []
    for number, key in enumerate(("stages.0.data.train", "data.train", "data.valid")):
        lines = [json.dumps({"text": module}) + "\n" for module in modules[number::3]]
        text = folder / f"{number}.jsonl"
        text.write_text("".join(lines))
        pack(gather([str(text)], TextOptions()), tokenizer, folder / str(number), PackOptions())
        overrides.append(setting(key, [folder / str(number)]))
    return overrides


def count_changed(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> int:
    return sum(not before[name].equal(after[name]) for name in before)


def count_in_muon(saved: Checkpoint) -> int:
    """Muon keeps one moment of a tensor, and AdamW two."""
    return len(saved.tensors("exp_avg").files) - len(saved.tensors("exp_avg_sq").files)


def check(mixer: str, method: str, data: list[str], output: Path) -> bool:
    """Train one case, print its row of the table, and return whether it passed."""
    pattern = setting("model.layer_pattern", ["attention", mixer, mixer, mixer])
    recipe = load_recipe(
        "bld-180m", [*TOY, *data, pattern, *METHODS[method], setting("output", output)]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        train(recipe)
    boundary, last = (Checkpoint(path) for path in checkpoints_of(output).values())
    model = load_model(output / "final")
    records = read_metrics(output / "metrics.jsonl")

    # The first stage of BLD freezes the recurrent blocks, which are all but layer 0.
    shapes = {
        name: parameter.shape
        for name, parameter in model.named_parameters()
        if ".layers." in name and ".layers.0." not in name
    }
    at_start = {
        name: model.initial_value(name, shape, recipe.seed) for name, shape in shapes.items()
    }
    at_boundary = {name: boundary.tensors("weight").read(name) for name in shapes}
    at_end = {name: last.tensors("weight").read(name) for name in shapes}
    changed_early = count_changed(at_start, at_boundary)
    changed_main = count_changed(at_boundary, at_end)
    expected_early = 0 if method == "bld" else len(shapes)
    froze = changed_early == expected_early and changed_main == len(shapes)

    muon_early = count_in_muon(boundary)
    muon_main = count_in_muon(last)
    changed_to_muon = muon_early == 0 and muon_main > 0

    stream = Catalog().open([SourceSpec(recipe.data.valid[0].path)])[0].stream
    tokens = torch.from_numpy(stream.read(0, SEQ_LEN * VALID_SEQUENCES + 1))
    sequences = tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN).to(model.device)
    with torch.no_grad():
        reloaded_loss = model(sequences, labels=sequences).loss.item()
    first_loss = records[0]["loss"]
    last_loss = records[-1]["valid_loss"]
    learned = last_loss < first_loss
    reloads = abs(reloaded_loss / last_loss - 1) < 1e-2

    passed = froze and changed_to_muon and learned and reloads
    verdict = "ok" if passed else "FAILED"
    print(
        f"{mixer:6}{method:9}{changed_early:>4}/{len(shapes)}{changed_main:>4}/{len(shapes)}"
        f"{muon_early:>8}{muon_main:>5}"
        f"{first_loss:>9.3f}{last_loss:>7.3f}{reloaded_loss:>9.3f}  {verdict}",
        flush=True,
    )
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tokenmill.scripts.bld_smoke", description=__doc__
    )
    parser.parse_args()
    print(
        "                 recurrent tensors     tensors in\n"
        "                 that changed          Muon       loss"
    )
    print("mixer method     early   main    early main    first   last reloaded")
    with tempfile.TemporaryDirectory() as scratch:
        overrides = make_data(Path(scratch))
        results = []
        for mixer in ("kda", "gdn", "gla"):
            for method in METHODS:
                results.append(check(mixer, method, overrides, Path(scratch, f"{mixer}-{method}")))
        sys.exit(0 if all(results) else 1)
