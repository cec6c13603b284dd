#!/usr/bin/env python3
"""Pack what a BLD recipe needs of two folders of parquet text, and train it.

The same command goes on after a stop.

docs/guides/bld.md lists the variables that it reads. Any further KEY=VALUE overrides the recipe.
"""

import argparse
import math
import os
import sys
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.exits import exit_on_errors
from tokenmill.common.yaml_files import setting
from tokenmill.data import manifest
from tokenmill.data.corpus import Corpus, gather
from tokenmill.data.pack import pack
from tokenmill.data.pack_job import PackOptions
from tokenmill.data.text import TextOptions
from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.train.config.recipe import Recipe, Stage
from tokenmill.train.distributed.launcher import torchrun_command
from tokenmill.train.recipe_files import load_recipe, shipped_recipes

SIZES = [name.removeprefix("bld-") for name in shipped_recipes() if name.startswith("bld-")]
METHODS = {"bld": [], "vanilla": ["stages.0.freeze=[]"]}
FOLDERS = ("DCLM_STAGE1", "DCLM_STAGE2")
TOKENIZER = "Qwen/Qwen3-0.6B-Base"
HELD_OUT = 0.001  # of the documents
FOOTER_BYTES = 2**16


def variable(name: str) -> str | None:
    return os.environ.get(name) or None


def number(name: str) -> int | None:
    if (text := variable(name)) and not (text.strip().isdecimal() and 0 < int(text) < 2**16):
        raise InputError(f"{name} is {text!r}. Set it to a whole number above 0, or unset it.")
    return int(text) if text else None


def tokens_needed(stage: Stage) -> int:
    return (
        stage.budget.tokens or (stage.budget.steps or 0) * stage.batch.global_ * stage.data.seq_len
    ) + 1


def disjoint_corpora() -> list[Corpus]:
    """A parquet file is told by its size and its footer, which also finds copies."""
    if unset := [name for name in FOLDERS if not variable(name)]:
        raise InputError(
            f"{unset[0]} is not set. Set {' and '.join(FOLDERS)} to two folders of parquet text."
        )
    corpora = [gather([f"dclm={variable(name)}"], TextOptions()) for name in FOLDERS]
    seen: dict[tuple[int, int], tuple[int, str]] = {}
    for stage, corpus in enumerate(corpora):
        for path in (source.location for source in corpus["dclm"] if not source.is_dataset):
            with open(path, "rb") as file:
                file.seek(max(0, (size := os.path.getsize(path)) - FOOTER_BYTES))
                first_stage, twin = seen.setdefault((size, hash(file.read())), (stage, path))
            if first_stage != stage:
                raise InputError(
                    f"{path} is in both stages, also as {twin}. Give {FOLDERS[1]} other files."
                )
    return corpora


def packed_folders(recipe: Recipe, root: Path) -> list[Path]:
    needs = [tokens_needed(stage) for stage in recipe.all_stages]
    folders = [root / "data" / f"stage{stage}-{tokens}" for stage, tokens in enumerate(needs, 1)]
    # With the variables set, packing checks that what is there was made from them.
    if any(map(variable, FOLDERS)) or not all(
        (folder / manifest.NAME).exists() for folder in folders
    ):
        corpora, tokenizer = disjoint_corpora(), load_tokenizer(variable("TOKENIZER") or TOKENIZER)
        for corpus, folder, tokens in zip(corpora, folders, needs, strict=True):
            try:
                pack(
                    corpus,
                    tokenizer,
                    folder,
                    PackOptions(max_tokens=tokens, valid_fraction=HELD_OUT),
                )
            except InputError as error:
                way_on = f" To train on what is packed, unset {' and '.join(FOLDERS)}."
                raise InputError(f"{error}{way_on * (folder / manifest.NAME).exists()}") from None
    for name, folder, tokens in zip(FOLDERS, folders, needs, strict=True):
        if (
            found := manifest.Manifest.load(folder / manifest.NAME).sources["dclm"].tokens
        ) < tokens - 1:
            raise InputError(
                f"{name} has {found:,} tokens, not the {tokens:,} needed. Add files, and delete "
                f"{folder}."
            )
        print(f"{found:,} tokens of {name}: {folder}", flush=True)
    return folders


def processes_for(recipe: Recipe) -> int:
    """The most that share every stage's batch evenly."""
    if (available := number("NPROC")) is None:
        import torch

        available = max(1, torch.cuda.device_count())
    rows = math.gcd(*(stage.batch.global_ for stage in recipe.all_stages))
    if (used := max(count for count in range(1, available + 1) if rows % count == 0)) < available:
        print(
            f"A batch of {rows} rows does not divide by {available}. To keep it, {used} processes "
            "train.",
            flush=True,
        )
    return used


def main(size: str, method: str, extra: list[str], only_packs: bool) -> None:
    root, name = Path(variable("OUTPUT_DIR") or "outputs").absolute(), f"bld-{size}"
    source = str(Path(folder, f"{name}.yaml")) if (folder := variable("CONFIG_DIR")) else name
    overrides = [setting("output", root / f"{size}-{method}"), *METHODS[method]]
    recipe, port = load_recipe(source, overrides + extra), number("MASTER_PORT")
    if len(recipe.all_stages) != len(FOLDERS):
        raise InputError(
            f"{source} has {len(recipe.all_stages)} stages, not 2. Run it with `tokenmill train`."
        )
    processes = processes_for(recipe)
    overrides += [
        setting(f"stages.{n}.data.train", [path])
        for n, path in enumerate(packed_folders(recipe, root))
    ]
    if only_packs:
        return
    _, *launcher = torchrun_command(processes, port) if processes > 1 else [sys.executable]
    command = [
        variable("PYTHON") or sys.executable,
        *launcher,
        "-m",
        "tokenmill.train.pretrain",
        source,
    ]
    os.execvpe(
        command[0],
        [*command, *overrides, *extra],
        {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"} | dict(os.environ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES, type=str.lower)
    parser.add_argument("method", choices=METHODS, type=str.lower, help="vanilla freezes nothing")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--pack-only", action="store_true", help="prepare the data, which needs no GPU, and stop"
    )
    options = parser.parse_intermixed_args()
    with exit_on_errors():
        main(options.size, options.method, options.overrides, options.pack_only)
