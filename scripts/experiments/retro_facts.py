#!/usr/bin/env python3
"""Does retrieval work?

Invented people get random facts, which a model can only know by looking them up.

Each person has three files in the database. A fourth, worded and ordered anew, is held out. The
same model is trained with and without retrieval, and scored on the facts of the held-out files.
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

import numpy as np
import tokenizers

from tokenmill.common.exits import exit_on_errors
from tokenmill.common.files import write_text
from tokenmill.common.logs import messages_to
from tokenmill.common.ownership import require_vacant
from tokenmill.common.terminal import stdout
from tokenmill.common.yaml_files import setting
from tokenmill.data.corpus import gather
from tokenmill.data.pack import pack
from tokenmill.data.pack_job import PackOptions
from tokenmill.data.text import END_OF_TEXT, TextOptions
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import load_recipe

# A file is two chunks of 16 words, its separator included: who it is about, and the facts.
CHUNK, FILES, VALUES, NAMES = 16, 3, 50, 200
OPENINGS = (
    "{0} : this is the file on {0} , who is {0} :",
    "{0} : here is the file of {0} , known as {0} :",
    "{0} : that is our file for {0} , signed by {0} :",
)
FACTS = {"lives in": "town", "works at": "firm", "rides bus": "line", "holds key": "lock"}


def invent(people: int, held_out: int) -> tuple[list[str], list[str]]:
    chance = random.Random(0)
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    words = chance.sample(
        sorted({"".join(parts) for parts in product(syllables, syllables, "klnrs")}), NAMES
    )
    names = chance.sample(
        [f"{first} {last}" for first, last in product(words, words) if first < last], people
    )
    facts = {
        name: [f"{verb} {noun}{chance.randrange(VALUES)}" for verb, noun in FACTS.items()]
        for name in names
    }

    def file_on(name: str) -> str:
        return (
            f"{chance.choice(OPENINGS).format(name)} "
            f"{' , '.join(chance.sample(facts[name], len(FACTS)))}"
        )

    stored = [file_on(name) for name in names * FILES]
    return chance.sample(stored, len(stored)), [file_on(name) for name in names[:held_out]]


def word_tokenizer(texts: list[str]) -> Tokenizer:
    words = [END_OF_TEXT, *sorted({word for text in texts for word in text.split()})]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, END_OF_TEXT)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend, {})


def main(output: Path, people: int, extra: list[str]) -> dict[str, float]:
    from tokenmill.tools import retro

    if not (output / "train.jsonl").exists():
        require_vacant(output)
    output.mkdir(parents=True, exist_ok=True)
    parts = dict(zip(("train", "valid"), invent(people, held_out=min(people, 400)), strict=True))
    tokenizer = word_tokenizer(parts["train"])
    for part, texts in parts.items():
        text = output / f"{part}.jsonl"
        write_text(text, "".join(json.dumps({"text": each}) + "\n" for each in texts))
        pack(gather([str(text)], TextOptions()), tokenizer, output / part, PackOptions())
    overrides = [setting(f"data.{part}", [output / part]) for part in parts]
    overrides += [
        "model={hidden_size: 64, num_hidden_layers: 2}",
        "data.seq_len=64",
        "batch.global=8",
    ]
    overrides += [
        setting("retrieval", {"store": output / "store", "chunk_length": CHUNK, "layers": [1]})
    ]
    overrides += [f"budget.tokens={people * FILES * 2 * CHUNK}", "log.every_steps=100", *extra]
    recipe = load_recipe("retro-cpu", [*overrides, setting("output", output / "retro")])
    with messages_to(stdout):
        retro.build(recipe)
    baseline = load_recipe(
        "retro-cpu", [*overrides, setting("output", output / "gpt"), "retrieval=null"]
    )
    for each in (recipe, baseline):
        if train(each) == "paused":
            raise SystemExit
    tokens, _ = retro.score(recipe, baseline=str(output / "gpt"))
    is_fact = np.isin(
        tokens["id"], [id_ for word, id_ in tokenizer.vocabulary.items() if word[-1].isdigit()]
    )
    losses = {
        name: float(tokens[name][is_fact].mean()) for name in ("baseline", "true", "random", "none")
    }
    print(f"\nLoss on {is_fact.sum():,} held-out facts (guessing gives {np.log(VALUES):.3f}):")
    for name, loss in losses.items():
        label = {"baseline": "the baseline", "none": "no neighbours"}.get(
            name, f"{name} neighbours"
        )
        print(f"  {label:18}{loss:7.3f}  {loss / losses['baseline']:5.0%}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, required=True, help="a new folder, or that of a stopped run"
    )
    parser.add_argument("--people", type=int, default=4000, help="from 100 to 19,000")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    if not 100 <= options.people <= 19_000:
        parser.error("--people must lie between 100 and 19,000")
    with exit_on_errors():
        found = main(options.output, options.people, options.overrides)
    if not found["true"] < found["baseline"] / 2 < found["random"]:
        raise SystemExit("Retrieval has not halved the loss, or random neighbours have too.")
