"""From the paths and weights that a user gives to named, weighted token streams."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.files import made_once_in_cache, write_bytes
from tokenmill.common.hub import HUB, download
from tokenmill.common.paths import shortest_endings
from tokenmill.data import formats, remote
from tokenmill.data.formats.megatron import TARGETS
from tokenmill.data.formats.shard import Shard
from tokenmill.data.identity import Content
from tokenmill.data.manifest import NAME, TOKENIZER, Manifest
from tokenmill.data.remote import Location, Remote, location_of
from tokenmill.data.spec import SourceSpec
from tokenmill.data.stream import TokenStream
from tokenmill.data.tokenizer import FILES as TOKENIZER_FILES
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str
    spec: SourceSpec
    stream: TokenStream
    weight: float  # a share; those of a blend add up to 1
    content: Content  # of its files, which data.split may cut
    twin: int = 0  # tells apart sources of equal content

    @property
    def key(self) -> str:
        """What a run knows this source by, wherever its files lie."""
        return f"{self.stream.fingerprint}-{self.twin}"


@dataclass(frozen=True)
class Part:
    """What one path holds: a single stream, or one source of a packed folder."""

    name: str | None
    weight: float
    train: list[Shard]
    held_out: list[Shard]

    @cached_property
    def contents(self) -> tuple[Content, Content]:
        """Of the training shards and of the held-out ones."""
        return Content.of(TokenStream(self.train)), Content.of(TokenStream(self.held_out))


@dataclass(frozen=True)
class Scan:
    parts: list[Part]
    manifest: Manifest | None = None
    tokenizer: Path | None = None

    def is_made_with(self, tokenizer: Tokenizer) -> bool:
        """Of packed data. Special tokens that were added since do not change what it means."""
        assert self.manifest is not None and self.tokenizer is not None
        if self.manifest.tokenizer_fingerprint == tokenizer.fingerprint:
            return True
        packed = load_tokenizer(self.tokenizer).vocabulary
        added = tokenizer.vocabulary.keys() - packed.keys()
        has_same_ids = packed.items() <= tokenizer.vocabulary.items()
        return has_same_ids and added <= tokenizer.special_tokens.keys()

    @property
    def holds_conversations(self) -> bool:
        return any(shard.holds_conversations for part in self.parts for shard in part.train)


class Catalog:
    """Scans each path once. Its `scans` can be sent to other ranks, which then read no headers."""

    def __init__(
        self, scans: dict[tuple[str, str | None], Scan] | None = None, as_in_format_1: bool = False
    ) -> None:
        self.as_in_format_1 = as_in_format_1
        # A rank on another machine may have copies of its own, or lack what the sender fetched, and
        # scans those itself.
        self.scans = {key: scan for key, scan in (scans or {}).items() if _is_current(scan)}

    def scan(self, spec: SourceSpec) -> Scan:
        key = (spec.path, spec.dtype)
        if key not in self.scans:
            self.scans[key] = _scan(spec, self.as_in_format_1)
        return self.scans[key]

    def open(self, specs: Sequence[SourceSpec], held_out: bool = False) -> list[Source]:
        """The blend. With `held_out`, a packed folder that has a held-out part gives that."""
        specs = [spec for spec in specs if spec.weight != 0]
        by_size = all(spec.weight is None for spec in specs)
        sources: list[Source] = []
        for spec, label in zip(specs, _labels(specs), strict=True):
            parts = [part for part in self.scan(spec).parts if part.weight > 0]
            has_held_out = held_out and any(part.held_out for part in parts)
            if has_held_out:
                parts = [part for part in parts if part.held_out]
            streams = [TokenStream(part.held_out if has_held_out else part.train) for part in parts]
            if not streams or not all(streams):
                raise InputError(
                    f"{spec.path} is empty: it holds no tokens. Remove it from the recipe, or "
                    "fill it."
                )
            weight = spec.weight or 1.0
            if by_size:
                weight = sum(map(len, streams))
            for part, stream in zip(parts, streams, strict=True):
                if part.name is None:
                    name = label
                elif len(specs) == 1:
                    name = part.name
                else:
                    name = f"{label}/{part.name}"
                share = part.weight / sum(part.weight for part in parts)
                train_content, held_out_content = part.contents
                content = held_out_content if has_held_out else train_content
                sources.append(Source(name, spec, stream, weight * share, content))
        _refuse_shared_files(sources)
        total = sum(source.weight for source in sources)
        return _number_twins([replace(source, weight=source.weight / total) for source in sources])


def reweighted(sources: Sequence[Source], weights: Mapping[str, float]) -> list[Source]:
    """A name is a source's, or that of a packed folder, whose sources then keep their shares."""
    names = [source.name for source in sources]
    shares: dict[str, float] = {}
    for name, weight in weights.items():
        members = [source for source in sources if source.name == name]
        members = members or [each for each in sources if each.name.startswith(f"{name}/")]
        alike = [source for source in sources if source.name.endswith(f"/{name}")]
        members = members or (alike if len(alike) == 1 else [])
        if not members:
            raise InputError(
                f"data.weights names {name}, but the sources are {', '.join(names)}. Use those."
            )
        total = sum(source.weight for source in members)
        for source in members:
            if source.name in shares:
                raise InputError(f"data.weights names {source.name} twice. Give it one weight.")
            shares[source.name] = weight * source.weight / total
    unnamed = [name for name in names if name not in shares]
    if unnamed:
        raise InputError(
            f"data.weights leaves out {', '.join(unnamed)}. "
            "Give each source a weight, or 0 to go without it."
        )
    total = sum(shares.values())
    if not total:
        raise InputError("Every one of data.weights is 0. Give a source a weight above 0.")
    kept = [source for source in sources if shares[source.name]]
    return [replace(source, weight=shares[source.name] / total) for source in kept]


def _is_current(scan: Scan) -> bool:
    """Whether this machine has the scanned files, going by each part's first and last shard."""
    if scan.tokenizer and not scan.tokenizer.exists():
        return False
    return all(
        shard.tokens.is_unchanged
        for part in scan.parts
        for shard in part.train[:1] + part.train[-1:]
    )


def _scan(spec: SourceSpec, as_in_format_1: bool) -> Scan:
    path = download(spec.path) if spec.path.startswith(HUB) else spec.path
    folder = location_of(path)
    if isinstance(folder, Remote):
        remote.forget()
        folder.require_access()
    manifest = Manifest.of(folder)
    if manifest is not None:
        return _scan_packed(folder, manifest)

    shards = formats.scan(path, spec.dtype, as_in_format_1)
    if len({shard.holds_conversations for shard in shards}) > 1:
        raise InputError(
            f"{spec.path} holds both conversations and plain text. List each as a source."
        )
    parts = [Part(name=None, weight=1.0, train=shards, held_out=[])]
    if as_in_format_1:
        return Scan(parts)
    _refuse_foreign_blend(folder, shards)
    packed = _packed_folder_of(shards, spec.path)
    if packed is None:
        return Scan(parts)
    return Scan(parts, Manifest.of(packed), _tokenizer_of(packed))


def _scan_packed(folder: Location, manifest: Manifest) -> Scan:
    parts = []
    for name, source in manifest.sources.items():
        train = formats.read_shards([folder / shard for shard in source.shards])
        found = sum(shard.tokens.length for shard in train)
        if found != source.tokens:
            raise InputError(
                f"{folder} has {found:,} tokens of {name}, its manifest {source.tokens:,}. "
                "Pack again."
            )
        held_out = formats.read_shards([folder / shard for shard in source.valid_shards])
        for shard in train + held_out if source.targets else ():
            if not shard.holds_conversations:
                missing = shard.tokens.path.with_suffix(TARGETS)
                raise InputError(f"{missing} is missing. Copy it too, or pack again.")
        parts.append(Part(name, source.weight, train, held_out))
    return Scan(parts, manifest, _tokenizer_of(folder))


def _tokenizer_of(packed: Location) -> Path:
    """A remote one is small, and is copied."""
    if isinstance(packed, Path):
        return packed / TOKENIZER
    files = [packed / TOKENIZER / name for name in TOKENIZER_FILES]
    contents = {file.name: file.read_bytes() for file in files if file.exists()}

    def copy(folder: Path) -> None:
        partial = folder.with_suffix(".partial")
        partial.mkdir(exist_ok=True)
        for name, content in contents.items():
            write_bytes(partial / name, content)
        partial.rename(folder)

    digest = hashlib.sha256(b"".join(contents.values())).hexdigest()[:16]
    return made_once_in_cache(f"tokenizers/{digest}", copy)


def _packed_folder_of(shards: Sequence[Shard], path: str) -> Location | None:
    """Shards that `pack` wrote belong to their tokenizer, also where they are named one by one."""
    files = {shard.tokens.path.resolve() for shard in shards if shard.format == "megatron"}
    folders = {}
    for folder in sorted({file.parent.parent for file in files}, key=str):
        manifest = Manifest.of(folder)
        if manifest:
            listed = {
                folder / name
                for each in manifest.sources.values()
                for name in each.shards + each.valid_shards
            }
            if listed & files:
                folders[manifest.tokenizer_fingerprint] = folder
    if len(folders) > 1:
        first, second, *_ = folders.values()
        raise InputError(
            f"{path} takes in {first} and {second}, which have different tokenizers. Name one of "
            "them."
        )
    return next(iter(folders.values()), None)


def _refuse_foreign_blend(folder: Location, shards: Sequence[Shard]) -> None:
    """Nayara's manifest gives its sources weights, but does not say which files are whose."""
    try:
        sources = json.loads((folder / NAME).read_bytes())["sources"]
        weights = {name: float(source["weight"]) for name, source in sources.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return
    if len(weights) < 2:
        return
    blend = []
    for name, weight in weights.items():
        own = [
            shard.tokens.path
            for shard in shards
            if name in str(shard.tokens.path).removeprefix(str(folder))
        ]
        if len(own) == 1:
            path = own[0]
        elif (folder / name).is_dir():
            path = folder / name
        else:
            path = folder / f"{name}*"
        blend.append({"path": str(path), "weight": weight})
    raise InputError(
        f"{folder / NAME} blends {len(weights)} sources, and the folder would be read as one. "
        "Check these paths, and write the blend into the recipe as\n"
        f"  data.train: {json.dumps(blend)}"
    )


def _labels(specs: Sequence[SourceSpec]) -> list[str]:
    """Each path's name: the one given, or its shortest ending that tells it from the others."""
    endings = shortest_endings([spec.shown_path for spec in specs])
    return [spec.name or ending.lstrip("/") for spec, ending in zip(specs, endings, strict=True)]


def file_identities(source: Source) -> dict[tuple[int, int], Location]:
    """The source's files by device and inode, which see through links."""
    statuses = ((shard.tokens.path, shard.tokens.path.stat()) for shard in source.stream.shards)
    return {(status.st_dev, status.st_ino): path for path, status in statuses}


def refuse_overlap(earlier: Sequence[Source], later: Sequence[Source]) -> None:
    """Files are told by their first tokens, so that a copy or a cut is found as well as a link."""
    seen = {
        TokenStream([shard]).opening: shard for source in earlier for shard in source.stream.shards
    }
    later_shards = [shard for source in later for shard in source.stream.shards]
    for shard in later_shards:
        twin = seen.get(TokenStream([shard]).opening)
        if twin:
            raise InputError(
                f"A stage with fresh_data reads {shard.tokens.path}, whose tokens an earlier "
                f"stage has from {twin.tokens.path}. Give each stage its own data, or set "
                "fresh_data to false."
            )


def _refuse_shared_files(sources: Sequence[Source]) -> None:
    if len(sources) < 2:
        return
    seen: set[tuple[int, int]] = set()
    for source in sources:
        files = file_identities(source)
        shared = seen & files.keys()
        if shared:
            raise InputError(
                f"{files[shared.pop()]} is in two sources of one blend, so it would be repeated "
                "unseen. List it once, with the sum of the weights."
            )
        seen |= files.keys()
    names = Counter(source.name for source in sources)
    repeated = [name for name, count in names.items() if count > 1]
    if repeated:
        raise InputError(f"Two sources are named {repeated[0]}. Give each its own `name`.")


def _number_twins(sources: Sequence[Source]) -> list[Source]:
    numbered: list[Source] = []
    for source in sources:
        twins = [
            other for other in numbered if other.stream.fingerprint == source.stream.fingerprint
        ]
        if twins:
            log.warning(
                f"{source.name} seems to hold the same tokens as {twins[0].name}; the blend reads "
                "both."
            )
        numbered.append(replace(source, twin=len(twins)))
    return numbered
