"""Telling from their names that files of training data have held-out ones among them."""

import re
from collections.abc import Iterable
from pathlib import Path

HELD_OUT_WORDS = {"val", "valid", "validation", "test"}


def names_several_splits(files: Iterable[Path]) -> bool:
    """Whether these paths, within one folder, speak of both training and held-out data."""
    words = {word for file in files for word in re.findall("[a-z]+", str(file).lower())}
    return "train" in words and bool(words & HELD_OUT_WORDS)


def held_out_twin(files: Iterable[Path]) -> Path | None:
    """A file that is named like a training file among them, but for its split and its numbers.

    Text has names of every kind, so there the mere words mean little.
    """
    words_by_file = {file: re.findall("[a-z]+", str(file).lower()) for file in files}
    names = {tuple(words) for words in words_by_file.values()}
    for file, words in words_by_file.items():
        for place, word in enumerate(words):
            if word in HELD_OUT_WORDS and (*words[:place], "train", *words[place + 1 :]) in names:
                return file
    return None
