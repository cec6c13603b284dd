"""Named sources of text, as `pack` and `tokenizer` take them, and a bounded sample of them."""

import logging
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.terminal import progress_bar
from tokenmill.data.records import Record
from tokenmill.data.text import TextInput, TextOptions, find_inputs, read_records

log = logging.getLogger(__name__)

# Of a file that is read for a sample; below it, reading would take longer than learning.
LEAST_SHARE = 0.02

Corpus = Mapping[str, Sequence[TextInput]]


def gather(arguments: Sequence[str], options: TextOptions) -> Corpus:
    """Group [NAME=]TEXT arguments by name. Those without one are a single source."""
    corpus = {
        name: [source for text in texts for source in find_inputs(text, options)]
        for name, texts in _group_by_name(arguments).items()
    }
    inputs = [source for sources in corpus.values() for source in sources]
    _refuse_repeats(inputs)
    if (options.split or options.subset) and not any(source.is_dataset for source in inputs):
        log.warning(
            "--split and --subset choose only within a dataset. Every file that is named is read."
        )
    return corpus


def _group_by_name(arguments: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    unnamed = []
    for argument in arguments:
        named = re.fullmatch(r"(\w[\w.-]*)=(.+)", argument)
        if named and not os.path.exists(argument):  # a file's own name may hold a "="
            groups.setdefault(named[1], []).append(named[2])
        else:
            unnamed.append(argument)
    if unnamed:
        path = Path(unnamed[0].partition("?")[0])
        stem = path.name.partition(".")[0]
        name = stem if len(unnamed) == 1 and re.fullmatch(r"\w[\w-]*", stem) else "text"
        groups.setdefault(name, []).extend(unnamed)
    return groups


def _refuse_repeats(inputs: Sequence[TextInput]) -> None:
    seen = set()
    for source in inputs:
        identity: str | tuple[int, int] = source.location
        if os.path.isabs(source.location):
            status = os.stat(source.location)
            if status.st_ino:  # sees through links, where the file system has inodes
                identity = (status.st_dev, status.st_ino)
        if (identity, source.options) in seen:
            raise InputError(
                f"{source.location} is given twice, so its text would repeat. Give it once."
            )
        seen.add((identity, source.options))


def admit(record: Record, skip_broken: bool) -> bool:
    """Whether a record can be used. A broken one is an error, unless skipping was asked for."""
    if record.fault and not skip_broken:
        raise InputError(
            f"{record.fault}. Fix it, or pass --skip-broken to leave such records out."
        )
    return record.fault is None


def sample_text(corpus: Corpus, limit: int, skip_broken: bool = False) -> Iterator[str]:
    """About `limit` characters, shared equally by the sources, from up to 256 files of each."""
    taken = broken = 0
    with progress_bar("Reading text") as update:
        for sources_left, inputs in zip(range(len(corpus), 0, -1), corpus.values(), strict=True):
            source_end = taken + (limit - taken) // sources_left
            shuffled = random.Random(0).sample(list(inputs), len(inputs))
            for inputs_left, source in zip(range(len(inputs), 0, -1), shuffled, strict=True):
                if taken >= source_end:
                    break
                input_end = taken + (source_end - taken) // min(inputs_left, 256)
                # Taking only a share of what is read spreads the sample over the file.
                share = 1.0
                if source.size:
                    share = max(LEAST_SHARE, (input_end - taken) / source.size)
                start = taken
                read = 0
                for record in read_records(source):
                    if not admit(record, skip_broken):
                        broken += 1
                    read += len(record.text)
                    if record.text.strip() and taken - start < share * read:
                        yield record.text
                        taken += len(record.text)
                        update(note=f"{taken / 1e6:.1f}M characters")
                        if taken >= input_end:
                            break
    if broken:
        log.warning(f"Broken records skipped: {broken:,}.")
    if not taken:
        raise InputError("The input holds no text. Check the files and --column.")
