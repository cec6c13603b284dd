#!/usr/bin/env python3
"""Pack what a BLD recipe needs of two folders of parquet text, and train it.

Run it as `python -m tokenmill.scripts.bld`. The same command resumes after a stop.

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
    text = variable(name)
    if text is None:
        return None
    if not (text.strip().isdecimal() and 0 < int(text) < 2**16):
        raise InputError(f"{name} is {text!r}. Set it to a whole number above 0, or unset it.")
    return int(text)


def tokens_needed(stage: Stage) -> int:
    tokens = stage.budget.tokens
    if not tokens:
        steps = stage.budget.steps or 0
        tokens = steps * stage.batch.global_ * stage.data.seq_len
    return tokens + 1  # the last input needs a target


def fingerprint(path: str) -> tuple[int, int]:
    """Identify a parquet file by its size and its footer, so that copies are found too."""
    with open(path, "rb") as file:
        size = os.path.getsize(path)
        file.seek(max(0, size - FOOTER_BYTES))
        return size, hash(file.read())


def disjoint_corpora() -> list[Corpus]:
    """The text of each stage. A file that is in both is refused."""
    unset = [name for name in FOLDERS if not variable(name)]
    if unset:
        raise InputError(
            f"{unset[0]} is not set. Set {' and '.join(FOLDERS)} to two folders of parquet text."
        )
    corpora = [gather([f"dclm={variable(name)}"], TextOptions()) for name in FOLDERS]
    seen: dict[tuple[int, int], tuple[int, str]] = {}
    for stage, corpus in enumerate(corpora):
        paths = [source.location for source in corpus["dclm"] if not source.is_dataset]
        for path in paths:
            first_stage, twin = seen.setdefault(fingerprint(path), (stage, path))
            if first_stage != stage:
                raise InputError(
                    f"{path} is in both stages, also as {twin}. Give {FOLDERS[1]} other files."
                )
    return corpora


def pack_stages(folders: list[Path], needs: list[int]) -> None:
    corpora = disjoint_corpora()
    tokenizer = load_tokenizer(variable("TOKENIZER") or TOKENIZER)
    for corpus, folder, tokens in zip(corpora, folders, needs, strict=True):
        try:
            options = PackOptions(max_tokens=tokens, valid_fraction=HELD_OUT)
            pack(corpus, tokenizer, folder, options)
        except InputError as error:
            message = str(error)
            if (folder / manifest.NAME).exists():
                message += f" To train on what is packed, unset {' and '.join(FOLDERS)}."
            raise InputError(message) from error


def packed_folders(recipe: Recipe, root: Path) -> list[Path]:
    needs = [tokens_needed(stage) for stage in recipe.all_stages]
    folders = [root / "data" / f"stage{stage}-{tokens}" for stage, tokens in enumerate(needs, 1)]
    is_packed = all((folder / manifest.NAME).exists() for folder in folders)
    # With the variables set, packing checks that what is there was made from them.
    if any(variable(name) for name in FOLDERS) or not is_packed:
        pack_stages(folders, needs)
    for name, folder, tokens in zip(FOLDERS, folders, needs, strict=True):
        found = manifest.Manifest.load(folder / manifest.NAME).sources["dclm"].tokens
        if found < tokens - 1:
            raise InputError(
                f"{name} has {found:,} tokens, not the {tokens:,} needed. Add files, and delete "
                f"{folder}."
            )
        print(f"{found:,} tokens of {name}: {folder}", flush=True)
    return folders


def processes_for(recipe: Recipe) -> int:
    """The most processes that share every stage's batch evenly."""
    available = number("NPROC")
    if available is None:
        import torch

        available = max(1, torch.cuda.device_count())
    batch_size = math.gcd(*(stage.batch.global_ for stage in recipe.all_stages))
    used = max(count for count in range(1, available + 1) if batch_size % count == 0)
    if used < available:
        print(
            f"A batch of {batch_size} sequences does not divide by {available}. "
            f"To keep it, {used} processes train.",
            flush=True,
        )
    return used


def main(size: str, method: str, extra: list[str], only_packs: bool) -> None:
    root = Path(variable("OUTPUT_DIR") or "outputs").absolute()
    source = f"bld-{size}"
    config_folder = variable("CONFIG_DIR")
    if config_folder:
        source = str(Path(config_folder, f"{source}.yaml"))
    overrides = [setting("output", root / f"{size}-{method}"), *METHODS[method]]
    recipe = load_recipe(source, overrides + extra)
    port = number("MASTER_PORT")
    if len(recipe.all_stages) != len(FOLDERS):
        raise InputError(
            f"{source} has {len(recipe.all_stages)} stages, not 2. Run it with `tokenmill train`."
        )
    processes = processes_for(recipe)
    for stage, folder in enumerate(packed_folders(recipe, root)):
        overrides.append(setting(f"stages.{stage}.data.train", [folder]))
    if only_packs:
        return
    command = [variable("PYTHON") or sys.executable]
    if processes > 1:
        command += torchrun_command(processes, port)[1:]  # without its own interpreter
    command += ["-m", "tokenmill.train.pretrain", source, *overrides, *extra]
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"} | dict(os.environ)
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tokenmill.scripts.bld", description=__doc__)
    parser.add_argument("size", choices=SIZES, type=str.lower)
    parser.add_argument("method", choices=METHODS, type=str.lower, help="vanilla freezes nothing")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--pack-only", action="store_true", help="prepare the data, which needs no GPU, and stop"
    )
    options = parser.parse_intermixed_args()
    with exit_on_errors():
        main(options.size, options.method, options.overrides, options.pack_only)
