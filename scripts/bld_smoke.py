#!/usr/bin/env python3
"""The BLD recipe at toy size, for each mixer and both methods: does it freeze, unfreeze, change to
Muon and reload?

It makes its own data from Python's standard library, and runs on a GPU if there is one.
"""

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

SEQ_LEN, VALID_ROWS = 64, 8
MODEL = {"vocab_size": 512, "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 96}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_heads": 2}
MODEL |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
TOY = [
    *(
        setting("model", MODEL),
        f"data.seq_len={SEQ_LEN}",
        "data.shuffle=none",
        "precision=auto",
        "log.trackers=[]",
    ),
    *("stages.0.budget.steps=5", "stages.0.batch.global=4", "stages.0.schedule.warmup_steps=2"),
    *("stages.1.budget.steps=15", "batch.global=8", "schedule.warmup_steps=2"),
    f"validation.tokens={SEQ_LEN * VALID_ROWS}",
]


def make_data(folder: Path) -> list[str]:
    modules = list(islice((text for text in standard_library() if len(text) > 10_000), 12))
    tokenizer, overrides = train_tokenizer(modules, MODEL["vocab_size"]), []
    for number, key in enumerate(("stages.0.data.train", "data.train", "data.valid")):
        (text := folder / f"{number}.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in modules[number::3])
        )
        pack(gather([str(text)], TextOptions()), tokenizer, folder / str(number), PackOptions())
        overrides.append(setting(key, [folder / str(number)]))
    return overrides


def check(mixer: str, method: str, data: list[str], output: Path) -> bool:
    pattern = setting("model.layer_pattern", ["attention", mixer, mixer, mixer])
    recipe = load_recipe(
        "bld-180m", [*TOY, *data, pattern, *METHODS[method], setting("output", output)]
    )
    with contextlib.redirect_stdout(io.StringIO()):
        train(recipe)
    border, last = (Checkpoint(path) for path in checkpoints_of(output).values())
    model, records = load_model(output / "final"), read_metrics(output / "metrics.jsonl")
    recurrent = {
        name: p.shape
        for name, p in model.named_parameters()
        if ".layers." in name and ".layers.0." not in name
    }
    weights = [
        {name: model.initial_value(name, shape, recipe.seed) for name, shape in recurrent.items()},
        *(
            {name: saved.tensors("weight").read(name) for name in recurrent}
            for saved in (border, last)
        ),
    ]
    early, main = (
        sum(not weights[n][name].equal(weights[n + 1][name]) for name in recurrent) for n in (0, 1)
    )
    # Muon keeps one moment, AdamW two.
    in_muon = [
        len(saved.tensors("exp_avg").files) - len(saved.tensors("exp_avg_sq").files)
        for saved in (border, last)
    ]
    stream = Catalog().open([SourceSpec(recipe.data.valid[0].path)])[0].stream
    rows = (
        torch.from_numpy(stream.read(0, SEQ_LEN * VALID_ROWS + 1))
        .unfold(0, SEQ_LEN + 1, SEQ_LEN)
        .to(model.device)
    )
    with torch.no_grad():
        reloaded = model(rows, labels=rows).loss.item()
    before, after = records[0]["loss"], records[-1]["valid_loss"]
    froze = early == (0 if method == "bld" else len(recurrent)) and main == len(recurrent)
    is_right = (
        froze
        and in_muon[0] == 0 < in_muon[1]
        and after < before
        and abs(reloaded / after - 1) < 1e-2
    )
    print(
        f"{mixer:6}{method:9}{early:>4}/{len(recurrent)}{main:>4}/{len(recurrent)}{in_muon[0]:>8}{in_muon[1]:>5}{before:>9.3f}{after:>7.3f}{reloaded:>9.3f} "
        f" {'ok' if is_right else 'FAILED'}",
        flush=True,
    )
    return is_right


if __name__ == "__main__":
    print(
        "                 recurrent tensors     tensors in\n"
        "                 that changed          Muon       loss"
    )
    print("mixer method     early   main    early main    first   last reloaded")
    with tempfile.TemporaryDirectory() as scratch:
        overrides = make_data(Path(scratch))
        cases = [(mixer, method) for mixer in ("kda", "gdn", "gla") for method in METHODS]
        sys.exit(
            not all([check(*case, overrides, Path(scratch, "-".join(case))) for case in cases])
        )
