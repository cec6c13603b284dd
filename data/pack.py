"""Text to token shards. A source's progress is recorded with each shard, so a killed job goes on from there."""

import hashlib
import logging
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np

from tokenmill import InputError
from tokenmill.data import manifest as layout
from tokenmill.data.batches import in_threads
from tokenmill.data.corpus import Corpus, admit
from tokenmill.data.files import files_under, locked, require_vacant
from tokenmill.data.formats import megatron
from tokenmill.data.formats.shard import Integers
from tokenmill.data.manifest import Manifest, PackedSource
from tokenmill.data.progress import progress_bar
from tokenmill.data.text import Record, TextInput, read_records
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

BATCH_CHARACTERS = 2**17 * (os.cpu_count() or 1)

Place = list[int]  # an input's number, and a record's number within it


@dataclass(frozen=True)
class PackOptions:
    weights: Mapping[str, float] = field(default_factory=dict)
    eos: str | None = None
    max_tokens: int | None = None
    valid_fraction: float = 0.0
    shard_tokens: int = 100_000_000


def pack(
    corpus: Corpus, tokenizer: Tokenizer, output: Path, options: PackOptions, skip_broken: bool = False
) -> Manifest:
    weights = _weights(corpus, options)
    tokenizer = _with_separator(tokenizer, options.eos)
    separator = tokenizer.id_of("eos_token")
    assert separator is not None
    # Packed folders store this digest. So the reprs of the corpus and the options must stay as they are.
    request = hashlib.sha256(repr((corpus, options, tokenizer.fingerprint, separator)).encode()).hexdigest()[:16]
    manifest = Manifest(tokenizer.fingerprint, separator, request, {name: PackedSource() for name in corpus})
    manifest = _earlier_job(output, manifest) or manifest
    with locked(output, f"Another process is packing into {output}. Wait for it, or choose another."):
        _check_unchanged(corpus, manifest, output)
        if (output / layout.NAME).exists():
            return manifest
        manifest.save(output / layout.UNFINISHED)
        tokenizer.save(output / layout.TOKENIZER)
        for name, inputs in corpus.items():
            limit = math.inf if options.max_tokens is None else max(1, int(options.max_tokens * weights[name]))
            packer = _SourcePacker(name, manifest.sources[name], tokenizer, output, options, skip_broken, limit)
            for _ in packer.shards(inputs):
                manifest.save(output / layout.UNFINISHED)
        total = sum(source.tokens for source in manifest.sources.values())
        for name, source in manifest.sources.items():
            source.weight = weights[name] if options.weights else source.tokens / total
        manifest.save(output / layout.UNFINISHED)
        (output / layout.UNFINISHED).replace(output / layout.NAME)
    return manifest


def _weights(corpus: Corpus, options: PackOptions) -> dict[str, float]:
    for name, weight in options.weights.items():
        if name not in corpus:
            raise InputError(f"--weight names {name}, but the sources are {', '.join(corpus)}. Write NAME=TEXT.")
        if not 0 < weight < math.inf:
            raise InputError(f"The weight of {name} is {weight}. Give a number above 0, or leave the source out.")
    if not 0 <= options.valid_fraction < 1:
        raise InputError(f"--valid-fraction is {options.valid_fraction}. Give a share below 1, such as 0.01.")
    weights = {name: options.weights.get(name, 1.0) for name in corpus}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _with_separator(tokenizer: Tokenizer, eos: str | None) -> Tokenizer:
    specials = ", ".join(list(tokenizer.special_tokens)[:8]) or "none"
    if eos is None and tokenizer.id_of("eos_token") is None:
        raise InputError(f"The tokenizer names no EOS token. Choose one with --eos; its special tokens: {specials}.")
    if eos is not None and eos not in tokenizer.vocabulary:
        raise InputError(f"--eos {eos} is not in the tokenizer's vocabulary. Its special tokens: {specials}.")
    return tokenizer if eos is None else Tokenizer(tokenizer.backend, tokenizer.settings | {"eos_token": eos})


def _earlier_job(output: Path, manifest: Manifest) -> Manifest | None:
    """The same job's record in `output`, finished or not."""
    record = next((file for file in (output / layout.NAME, output / layout.UNFINISHED) if file.is_file()), None)
    if record is None:
        if not (output.is_dir() and _holds_only_tokenizer(output, manifest)):
            require_vacant(output)
        return None
    earlier = Manifest.load(record)
    if earlier.request == manifest.request:
        return earlier
    if any(source.tokens for source in earlier.sources.values()):
        raise InputError(f"{output} was packed from other inputs or options. Choose another folder, or delete it.")
    return None  # a job that failed before its first shard holds nothing to lose


def _holds_only_tokenizer(output: Path, manifest: Manifest) -> bool:
    """Training the tokenizer into OUTPUT/tokenizer first is natural."""
    names = [name for name in os.listdir(output) if not name.startswith(".")]
    return (
        names == [layout.TOKENIZER] and load_tokenizer(output / names[0]).fingerprint == manifest.tokenizer_fingerprint
    )


def _sizes(inputs: Sequence[TextInput], with_datasets: bool = True) -> str:
    sizes = [_size(source) if with_datasets or not source.is_dataset else 0 for source in inputs]
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]


def _size(source: TextInput) -> int:
    """0 for a dataset on the Hub. In a local one, `datasets` leaves cache files whenever it is mapped."""
    if not source.is_dataset:
        return os.path.getsize(source.location)
    files = files_under(Path(source.location)) if os.path.isabs(source.location) else []
    return sum(file.stat().st_size for file in files if not file.name.startswith("cache-"))


def _check_unchanged(corpus: Corpus, manifest: Manifest, output: Path) -> None:
    """Files that were read to their end must have kept their size. The one being read may have been mended."""
    for name, source in manifest.sources.items():
        read = corpus[name][: source.read_up_to[0]]
        # Folders from earlier releases have a digest without the datasets' sizes.
        if source.tokens and source.input_sizes not in (_sizes(read), _sizes(read, with_datasets=False)):
            raise InputError(f"The text of {name} changed since it was packed into {output}. Choose another folder.")


@dataclass
class _SourcePacker:
    name: str
    packed: PackedSource
    tokenizer: Tokenizer
    output: Path
    options: PackOptions
    skip_broken: bool
    limit: float

    def shards(self, inputs: Sequence[TextInput]) -> Iterator[None]:
        """Write the source, pausing each time that `packed` describes exactly what is on the disk."""
        packed = self.packed
        (self.output / self.name).mkdir(exist_ok=True)
        # Several batches are in work at once, so that the cores stay busy while Python unpacks one.
        records = chain.from_iterable(in_threads(self._encode, self._batches(inputs), threads=4))
        with progress_bar(f"Packing {self.name}") as update:
            while not packed.complete:
                with ExitStack() as files:
                    for place in self._fill(records, files):
                        done, total = (packed.tokens, self.limit) if self.limit < math.inf else (place[0], len(inputs))
                        update(completed=done, total=total if total > 1 else None, note=f"{packed.tokens:,} tokens")
                if not packed.tokens:
                    raise InputError(
                        f"{inputs[0].location} gives no text to train on for {self.name}. Check the files."
                    )
                if packed.complete:
                    packed.read_up_to = [len(inputs), 0]
                packed.input_sizes = _sizes(inputs[: packed.read_up_to[0]])
                yield
        if packed.tokens < self.limit < math.inf:
            log.warning(f"{self.name} has only {packed.tokens:,} tokens for its share of {self.limit:,}.")

    def _fill(self, records: Iterator[tuple[Place, Record, Integers]], files: ExitStack) -> Iterator[Place]:
        """Take whole documents until a shard is full or the source ends."""
        packed, separator = self.packed, np.array([self.tokenizer.id_of("eos_token")])
        writers: dict[bool, megatron.Writer] = {}  # by whether they hold the held-out documents
        held_out = None  # None between documents
        for place, record, ids in records:
            if not admit(record, self.skip_broken):
                packed.broken_records += 1
            if held_out is None and not len(ids):
                packed.empty_documents += record.ends_document and not record.fault
                continue
            if held_out is None:  # by content, so that copies of a document fall on one side
                share = self.options.valid_fraction
                held_out = share > 0 and zlib.crc32(record.text.encode()) < share * 2**32
            if held_out not in writers:
                writers[held_out] = files.enter_context(self._new_shard(held_out))
            room = math.inf if held_out else self.limit - packed.tokens
            if ends := record.ends_document or len(ids) + 1 >= room:
                ids = np.concatenate((ids[: int(min(len(ids), room - 1))], separator))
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
                held_out, packed.read_up_to = None, place
                if False in writers and writers[False].tokens >= self.options.shard_tokens:
                    return
        packed.complete = True

    def _new_shard(self, held_out: bool) -> AbstractContextManager[megatron.Writer]:
        shards = self.packed.valid_shards if held_out else self.packed.shards
        prefix = f"{self.name}/{'valid' if held_out else 'train'}-{len(shards):05}"
        shards.append(f"{prefix}.bin")
        return megatron.write(self.output / prefix, megatron.dtype_for(self.tokenizer.size - 1))

    def _batches(self, inputs: Sequence[TextInput]) -> Iterator[list[tuple[Place, Record]]]:
        """Records from where packing stopped, each with the place after it."""
        first_input, first_record = self.packed.read_up_to
        batch, size = [], 0
        for i in range(first_input, len(inputs)):
            passed = first_record if i == first_input else 0
            for number, record in enumerate(islice(read_records(inputs[i]), passed, None), passed + 1):
                batch.append(([i, number], record))
                if (size := size + len(record.text) + 64) >= BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _encode(self, batch: list[tuple[Place, Record]]) -> list[tuple[Place, Record, Integers]]:
        texts = ["" if record.text.isspace() else record.text for _, record in batch]
        encodings = self.tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [(*item, np.array(encoding.ids, np.int32)) for item, encoding in zip(batch, encodings, strict=True)]
