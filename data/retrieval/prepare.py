"""A build's start, in one process: all checks, the chunks, and copies of tokenizer and encoder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.files import atomic_write, sync_folder
from tokenmill.common.ownership import require_vacant
from tokenmill.data.retrieval import layout
from tokenmill.data.retrieval.documents import cut
from tokenmill.data.retrieval.embedder import Embedder
from tokenmill.data.retrieval.factory import choose_factory, vectors_needed
from tokenmill.data.retrieval.index import Index
from tokenmill.data.retrieval.layout import Settings, StoreManifest
from tokenmill.data.retrieval.parts import progress
from tokenmill.data.retrieval.store import Use, digests_of, has_other_content, samples_of
from tokenmill.data.tokenizer import Tokenizer


def earlier_build(folder: Path, settings: Settings, uses: Sequence[Use]) -> StoreManifest | None:
    """What this same build has left in the folder. Anything else there is refused."""
    manifest = StoreManifest.of(folder)
    if manifest is None:
        require_vacant(folder)
        return None
    stored = asdict(manifest.settings)
    differences = [
        f"{key} {stored[key]}, not {new}"
        for key, new in asdict(settings).items()
        if stored[key] != new
    ]
    if set(manifest.samples) != set(samples_of(uses)) or has_other_content(manifest, uses):
        differences.append("other data, data.split or data.seq_len")
    if differences:
        raise InputError(
            f"{folder} holds a store with {'; '.join(differences)}. Choose another retrieval.store."
        )
    return manifest


def prepare(
    folder: Path, settings: Settings, uses: Sequence[Use], tokenizer: Tokenizer, encoder: str
) -> StoreManifest:
    """Nothing shows in the folder before the last check has passed.

    The chunks appear last, and mark this as done.
    """
    embedder = Embedder(encoder, tokenizer)
    if settings.index != "auto":
        Index.empty(settings.index, settings.search, embedder.dimensions)
    sources = {stream.fingerprint: stream for stream, _, is_training in uses if is_training}
    chunks = documents = position = 0
    owners: set[int] = set()  # documents that have chunks; two are enough to know
    with (
        atomic_write(folder / layout.CHUNKS) as chunks_file,
        atomic_write(folder / layout.CHUNK_DOCUMENTS) as documents_file,
        atomic_write(folder / layout.DOCUMENT_STARTS) as starts_file,
        progress("Cutting chunks", sum(map(len, sources.values()))) as advance,
    ):
        for stream in sources.values():
            first_document = documents
            for block in cut(stream, settings, tokenizer.size):
                numbers = first_document + block.documents
                chunks_file.write(block.chunks.astype("<i4").tobytes())
                documents_file.write(numbers.astype("<i8").tobytes())
                starts_file.write((position + block.starts).astype("<i8").tobytes())
                chunks += len(block.chunks)
                documents += len(block.starts)
                if len(owners) < 2:
                    owners.update(numbers.tolist())
                advance(block.tokens_read)
            position += len(stream)
        if len(owners) < 2:
            raise InputError(
                "The training data has fewer than two documents, and no sample may retrieve from "
                f"its own. Add documents, or check data.separator (now {settings.separator})."
            )
        factory = choose_factory(settings.index, chunks)
        index = Index.empty(factory, settings.search, embedder.dimensions)
        needed = vectors_needed(index.index)
        if needed > chunks:
            raise InputError(
                f"retrieval.index {factory} needs at least {needed:,} vectors to be fitted, and "
                f"the training data has {chunks:,} chunks. Use auto, or a smaller index."
            )
        manifest = StoreManifest(
            settings, samples_of(uses), chunks, documents, factory, digests=digests_of(uses)
        )
        manifest.save(folder)
        tokenizer.save(folder / layout.TOKENIZER)
        embedder.save(folder / layout.EMBEDDER)
        sync_folder(folder / layout.EMBEDDER)
    return manifest
