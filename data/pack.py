"""Text and conversations to token shards.

A source's progress is recorded with each shard, so a killed job goes on from there.
"""

import logging
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill import InputError
from tokenmill.common.files import locked
from tokenmill.common.terminal import progress_bar
from tokenmill.data import manifest as layout
from tokenmill.data import sampling
from tokenmill.data.batches import in_threads
from tokenmill.data.corpus import Corpus, admit
from tokenmill.data.encoding import Encoded, RecordEncoder
from tokenmill.data.formats import megatron
from tokenmill.data.manifest import Manifest, PackedSource
from tokenmill.data.pack_job import (
    InputDigests,
    PackOptions,
    as_read_before_version_3,
    as_read_in_version_1,
    earlier_job,
    request_digest,
    text_changed,
)
from tokenmill.data.records import WHOLE_FILE, Record
from tokenmill.data.text import TextInput, read_records
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

BATCH_CHARACTERS = 2**17 * (os.cpu_count() or 1)


class Place(NamedTuple):
    """The position in a source just after a record."""

    input: int
    record: int
    checksum: int  # of that input's records so far


def pack(
    corpus: Corpus,
    tokenizer: Tokenizer,
    output: Path,
    options: PackOptions,
    skip_broken: bool = False,
) -> Manifest:
    weights = _weights(corpus, options)
    tokenizer = _with_separator(tokenizer, options.eos)
    separator = tokenizer.id_of("eos_token")
    assert separator is not None
    request = request_digest(corpus, options, tokenizer.fingerprint, separator)
    sources = {name: PackedSource() for name in corpus}
    manifest = Manifest(tokenizer.fingerprint, separator, request, sources)
    manifest = earlier_job(output, manifest) or manifest
    _require_same_template(output, manifest, tokenizer)
    if manifest.version >= 3:
        _try_template(corpus, RecordEncoder(tokenizer, manifest.begun_on))

    finished = output / layout.NAME
    unfinished = output / layout.UNFINISHED
    busy = f"Another process is packing into {output}. Wait for it, or choose another."
    with locked(output, busy):
        # Built even for a finished job, since each checks that its text is unchanged.
        packers = []
        for name, inputs in corpus.items():
            limit = math.inf
            if options.max_tokens is not None:
                limit = max(1, int(options.max_tokens * weights[name]))
            packer = _SourcePacker(
                name, inputs, manifest, tokenizer, output, options, skip_broken, limit
            )
            packers.append(packer)
        if finished.exists():
            return manifest

        manifest.save(unfinished)
        # A tokenizer that is already there is this one, and may be the user's own copy.
        if not _has_same_tokenizer(output, tokenizer):
            tokenizer.save(output / layout.TOKENIZER)
        for packer in packers:
            for _ in packer.shards():
                manifest.save(unfinished)

        total = sum(source.tokens for source in manifest.sources.values())
        for name, source in manifest.sources.items():
            source.weight = weights[name] if options.weights else source.tokens / total
        manifest.save(unfinished)
        unfinished.replace(finished)
    if options.valid_fraction:
        _warn_of_nothing_held_out(manifest)
    return manifest


def _warn_of_nothing_held_out(manifest: Manifest) -> None:
    for name, source in manifest.sources.items():
        if not source.valid_documents:
            log.warning(
                f"Nothing of {name} was held out, because --valid-fraction takes whole documents "
                f"and it has only {source.documents:,}. To validate on it, raise the fraction, or "
                'set data.split="90,10" in the recipe.'
            )


def _try_template(corpus: Corpus, encoder: RecordEncoder) -> None:
    """On each source that begins with a conversation, before anything is written."""
    for first_input, *_ in corpus.values():
        if first_input.files:  # a stream would be opened twice
            with closing(read_records(first_input)) as records:
                encoder.encode([record for record in islice(records, 1) if record.conversation])


def _has_same_tokenizer(output: Path, tokenizer: Tokenizer) -> bool:
    """Its vocabulary is known to be the same."""
    folder = output / layout.TOKENIZER
    if not (folder / "tokenizer_config.json").exists():
        return False
    stored = load_tokenizer(folder).settings.get("chat_template")
    return stored == tokenizer.settings.get("chat_template")


def _require_same_template(output: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    has_conversations = any(source.targets for source in manifest.sources.values())
    if has_conversations and not _has_same_tokenizer(output, tokenizer):
        raise InputError(f"{output} was packed with another chat template. Choose another folder.")


def _weights(corpus: Corpus, options: PackOptions) -> dict[str, float]:
    for name, weight in options.weights.items():
        if name not in corpus:
            raise InputError(
                f"--weight names {name}, but the sources are {', '.join(corpus)}. Write NAME=TEXT."
            )
        if not 0 < weight < math.inf:
            raise InputError(
                f"The weight of {name} is {weight}. Give a number above 0, or leave the source out."
            )
    if not 0 <= options.valid_fraction < 1:
        raise InputError(
            f"--valid-fraction is {options.valid_fraction}. Give a share below 1, such as 0.01."
        )
    weights = {name: options.weights.get(name, 1.0) for name in corpus}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _with_separator(tokenizer: Tokenizer, eos: str | None) -> Tokenizer:
    specials = ", ".join(list(tokenizer.special_tokens)[:8]) or "none"
    if eos is None and tokenizer.id_of("eos_token") is None:
        raise InputError(
            "The tokenizer names no EOS token. Choose one with --eos; its special tokens: "
            f"{specials}."
        )
    if eos is not None and eos not in tokenizer.vocabulary:
        raise InputError(
            f"--eos {eos} is not in the tokenizer's vocabulary. Its special tokens: {specials}."
        )
    if eos is None:
        return tokenizer
    return Tokenizer(tokenizer.backend, tokenizer.settings | {"eos_token": eos})


@dataclass
class _SourcePacker:
    name: str
    inputs: Sequence[TextInput]
    manifest: Manifest
    tokenizer: Tokenizer
    output: Path
    options: PackOptions
    skip_broken: bool
    limit: float  # training tokens; inf without --max-tokens

    def __post_init__(self) -> None:
        """Refuses text that has changed since an earlier start."""
        self.packed = self.manifest.sources[self.name]
        # None until the first record tells.
        self.is_chat = bool(self.packed.targets) if self.packed.tokens else None
        self.has_reached_limit = False
        self.encoder = RecordEncoder(self.tokenizer, self.manifest.begun_on)
        self.separator = np.array([self.manifest.separator], np.int32)
        self.opening = np.empty(0, np.int32)  # the ids put before each document, such as a BOS
        if self.manifest.version < 3:
            self.inputs = [as_read_before_version_3(source) for source in self.inputs]
        if self.manifest.version == 1:
            self.inputs = [as_read_in_version_1(source) for source in self.inputs]
        else:
            start = self.tokenizer.prompt_start
            if start != [self.manifest.separator]:  # the separator precedes documents anyway
                self.opening = np.array(start, np.int32)
            if self.limit < math.inf:
                self._prepare_sample()
        self.digests = InputDigests(self.inputs)
        manifest_file = self.output / layout.NAME
        if not manifest_file.exists():
            manifest_file = self.output / layout.UNFINISHED
        if self.packed.tokens and not self.digests.fit(self.packed, manifest_file):
            raise text_changed(self.name, self.output)

    def _prepare_sample(self) -> None:
        if not all(source.files for source in self.inputs):
            log.warning(
                f"{self.name} is streamed, so --max-tokens takes its first documents, not an even "
                "sample."
            )
            return
        self.inputs = sampling.files_to_sample(self.inputs, self.limit)
        if not self.packed.tokens:
            self.packed.sampled = sampling.first_range(self.inputs, self.limit)

    def shards(self) -> Iterator[None]:
        """Write the source, yielding whenever `packed` describes exactly what is on disk."""
        packed = self.packed
        records = self._encoded_records()
        (self.output / self.name).mkdir(exist_ok=True)
        with progress_bar(f"Packing {self.name}") as update:
            while not packed.complete:
                with ExitStack() as files:
                    for place in self._fill(records, files):
                        if self.limit < math.inf:
                            done, total = packed.tokens, self.limit
                        else:
                            done, total = place.input, len(self.inputs)
                        update(
                            completed=done,
                            total=total if total > 1 else None,
                            note=f"{packed.tokens:,} tokens",
                        )
                if not packed.tokens:
                    raise InputError(
                        f"{self.inputs[0].location} gives nothing to train on for {self.name}. "
                        "Check the files."
                    )
                if packed.complete:
                    packed.read_up_to = [len(self.inputs), 0]
                self.digests.record_in(packed)
                yield
        if packed.tokens < self.limit < math.inf and not self.has_reached_limit:
            log.warning(
                f"{self.name} has only {packed.tokens:,} tokens for its share of {self.limit:,}."
            )
        boundary = self.inputs[0].options.boundary
        documents = packed.documents + packed.valid_documents
        if boundary not in (None, WHOLE_FILE) and documents <= len(self.inputs):
            log.warning(
                f"--split-on {boundary} has split nothing in {self.name}. It applies to plain "
                "text files."
            )

    def _encoded_records(self) -> Iterator[tuple[Place, Encoded]]:
        """The records with their token ids, over as many sampling passes as it takes.

        A pass begins only when all records of the last one have been counted.
        """
        packed = self.packed
        while True:
            # Several batches are in flight, so that the cores stay busy while Python unpacks one.
            yield from chain.from_iterable(in_threads(self._encode, self._batches(), threads=4))
            done = packed.sampled[1]
            if done >= 1:
                return
            packed.sampled = sampling.next_range(done, packed.tokens, packed.documents, self.limit)
            packed.read_up_to = [0, 0]
            packed.begun_input = 0

    def _fill(self, records: Iterator[tuple[Place, Encoded]], files: ExitStack) -> Iterator[Place]:
        """Take whole documents until a shard is full or the source ends."""
        packed = self.packed
        writers: dict[bool, megatron.Writer] = {}  # by whether they hold the held-out documents
        held_out = None  # None between documents
        for place, (record, ids, is_target, shortened) in records:
            if not admit(record, self.skip_broken):
                packed.broken_records += 1
            if held_out is None and not len(ids):
                if record.ends_document and not record.fault:
                    packed.without_answer += record.conversation is not None
                    packed.empty_documents += record.conversation is None
                continue
            self._require_one_kind(record)
            if held_out is None:
                held_out = self._is_held_out(record)
                if len(self.opening) and is_target is None:
                    ids = np.concatenate((self.opening, ids))
            room = math.inf if held_out else self.limit - packed.tokens
            if is_target is not None and len(ids) > room:  # a conversation is never cut
                self.has_reached_limit = True
                break
            if held_out not in writers:
                writers[held_out] = files.enter_context(self._new_shard(held_out))

            if is_target is not None:
                ends = True
                writers[held_out].add_conversation(ids, is_target)
                packed.shortened_answers += shortened
                packed.targets += 0 if held_out else int(is_target.sum())
                packed.longest_conversation = max(packed.longest_conversation, len(ids))
            else:
                # A document that reaches the token limit is cut, leaving room for its separator.
                ends = record.ends_document or len(ids) + 1 >= room
                if ends:
                    kept = int(min(len(ids), room - 1))
                    ids = np.concatenate((ids[:kept], self.separator))
                writers[held_out].add(ids, [len(ids)] if ends else [])
            if held_out:
                packed.valid_tokens += len(ids)
                packed.valid_documents += ends
            else:
                packed.tokens += len(ids)
                packed.documents += ends
            yield place
            if packed.tokens >= self.limit:
                break
            if ends:
                held_out = None
                packed.read_up_to = [place.input, place.record]
                packed.begun_input = place.checksum
                training = writers.get(False)
                if training is not None and training.tokens >= self.options.shard_tokens:
                    return
        packed.complete = True

    def _require_one_kind(self, record: Record) -> None:
        is_chat = record.conversation is not None
        if self.is_chat not in (None, is_chat):
            raise InputError(
                f"{self.name} holds both conversations and plain text. Make each a source of its "
                "own, as in chat=CHATS text=TEXT."
            )
        self.is_chat = is_chat

    def _is_held_out(self, record: Record) -> bool:
        """Decided by content, so that copies of a document fall on one side."""
        share = self.options.valid_fraction
        return share > 0 and zlib.crc32(record.text.encode()) < share * 2**32

    def _new_shard(self, held_out: bool) -> AbstractContextManager[megatron.Writer]:
        shards = self.packed.valid_shards if held_out else self.packed.shards
        role = "valid" if held_out else "train"
        prefix = f"{self.name}/{role}-{len(shards):05}"
        shards.append(f"{prefix}.bin")
        dtype = megatron.dtype_for(self.tokenizer.size - 1)
        return megatron.write(self.output / prefix, dtype, with_targets=bool(self.is_chat))

    def _batches(self) -> Iterator[list[tuple[Place, Record]]]:
        batch = []
        size = 0
        for place, record in self._records():
            batch.append((place, record))
            size += len(record.text) + 64  # so that empty records fill a batch too
            if size >= BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        yield batch

    def _records(self) -> Iterator[tuple[Place, Record]]:
        """The records that this pass takes, from where packing stopped."""
        first_input, first_record = self.packed.read_up_to
        begun = self.packed.begun_input
        low, high = self.packed.sampled
        for index in range(first_input, len(self.inputs)):
            passed = first_record if index == first_input else 0
            checksum = 0
            number = 0
            records = read_records(self.inputs[index], self.tokenizer.settings["eos_token"])
            for number, record in enumerate(records, 1):
                checksum = zlib.crc32(record.text.encode(), checksum)
                # The user may have fixed what follows the packed part, but not that part.
                if number == passed and begun and checksum != begun:
                    raise text_changed(self.name, self.output)
                if number <= passed:
                    continue
                if (low, high) == (0, 1):
                    yield Place(index, number, checksum), record
                # The pieces of a book are drawn one by one.
                elif low <= sampling.draw(index, number) < high:
                    yield Place(index, number, checksum), record._replace(ends_document=True)
                elif record.fault:
                    admit(record, self.skip_broken)
            if number < passed:
                raise text_changed(self.name, self.output)

    def _encode(self, batch: list[tuple[Place, Record]]) -> list[tuple[Place, Encoded]]:
        encoded = self.encoder.encode([record for _, record in batch])
        return [(place, each) for (place, _), each in zip(batch, encoded, strict=True)]
