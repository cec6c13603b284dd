"""From a recipe to its retrieval store: building it, and looking at what it gives."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import InputError
from tokenmill.common.run_layout import run_of
from tokenmill.data.retrieval import Searcher, Store
from tokenmill.data.retrieval.layout import NONE, Settings
from tokenmill.data.retrieval.store import window_chunks
from tokenmill.data.sources import Catalog
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.eval import retrieval as scoring
from tokenmill.eval.subject import Subject
from tokenmill.release.load import best_device
from tokenmill.train.checkpoint import search
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.config.recipe import Recipe, RetrievalConfig
from tokenmill.train.distributed.hardware import find_device
from tokenmill.train.distributed.world import World
from tokenmill.train.inputs.neighbors import uses_of, with_neighbors
from tokenmill.train.inputs.stage_data import StageData, open_stages
from tokenmill.train.inputs.tokenizer_choice import base_model, resolve_tokenizer
from tokenmill.train.monitor.validation import choose_windows
from tokenmill.train.setup.shared_data import shared_catalog

log = logging.getLogger(__name__)


def _catalog(recipe: Recipe) -> Catalog:
    return Catalog(as_in_format_1=search.began_in_format_1(search.likely_origin(recipe)))


def _open_data(recipe: Recipe, catalog: Catalog) -> tuple[Tokenizer, list[StageData]]:
    origin = search.likely_origin(recipe)
    base = base_model(recipe, origin.path if origin else None)
    tokenizer = resolve_tokenizer(recipe, catalog, base)
    if tokenizer is None:
        raise InputError(
            "The embedder reads text, and this data has no tokenizer. Name its `tokenizer` in "
            "the recipe."
        )
    stages = open_stages(recipe, catalog, tokenizer, tokenizer.size)
    for data in stages:
        for source in data.train + data.valid:
            if not source.stream.indexed and data.sequences.separator is None:
                raise InputError(
                    f"{source.spec.path} stores no document boundaries. Set data.separator."
                )
    return tokenizer, stages


def build(recipe: Recipe) -> dict[str, float]:
    """Build or complete the store, as one rank if a launcher started this.

    Gives each phase's chunks per second.
    """
    from tokenmill.data.retrieval import build as building
    from tokenmill.data.retrieval.embedder import identity_of
    from tokenmill.data.retrieval.index import use_threads

    world = World(find_device())
    retrieval = recipe.retrieval
    assert retrieval is not None
    # torchrun leaves each rank one thread, and Faiss needs the CPU.
    if world.size > 1 and world.device.type == "cuda":
        share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
        use_threads(max(1, min(share, len(os.sched_getaffinity(0)))))
    catalog = shared_catalog(recipe, world, _catalog(recipe).as_in_format_1)
    tokenizer, stages = world.together(lambda: _open_data(recipe, catalog))
    embedder = world.on_main(lambda: identity_of(retrieval.embedder))
    settings = Settings(
        tokenizer=tokenizer.fingerprint,
        separator=stages[0].sequences.separator,
        separator_first=bool(recipe.data.separator_first),
        chunk_length=retrieval.chunk_length,
        embedder=embedder,
        index=retrieval.index,
        search=retrieval.search,
        stored_neighbors=retrieval.stored_neighbors,
    )
    return building.build(
        Path(retrieval.store), settings, uses_of(stages), tokenizer, retrieval.embedder, world
    )


def inspect(recipe: Recipe, sample: int) -> dict[str, Any]:
    """A training sample with the neighbours that training reads.

    Samples count through the sources as stored.
    """
    retrieval = recipe.retrieval
    assert retrieval is not None
    store = Store.open(retrieval.store)
    tokenizer, stages = _open_data(recipe, _catalog(recipe))
    store.check(uses_of(stages), tokenizer.fingerprint, retrieval.chunk_length, retrieval.neighbors)
    sources = {
        (source.stream.fingerprint, data.sequences.seq_len): source
        for data in stages
        for source in data.train
    }
    window = sample
    for (_, seq_len), source in sources.items():
        windows = len(source.stream) // seq_len
        if window < windows:
            break
        window -= windows
    else:
        raise InputError(
            f"There are {sample - window:,} training samples, counted from 0. Give a smaller "
            "--sample."
        )

    stream = source.stream
    start = window * seq_len
    database = store.database
    end = min(start + seq_len + 1, len(stream))
    positions = database.offsets[stream.fingerprint] + np.arange(start, end)
    found = store.neighbor_chunks(stream, seq_len, start, retrieval.neighbors)

    def describe(chunk: int) -> dict[str, Any]:
        tokens = database.with_continuations(np.array([chunk])).reshape(2, -1)
        text, continuation = (tokenizer.decode(half[half != NONE]) for half in tokens)
        return {
            "document": database.documents(np.array([chunk])).item(),
            "text": text,
            "continuation": continuation,
        }

    chunk_tokens = window_chunks(stream, seq_len, start, store.chunk_length)
    overlaps = store.overlap(stream, seq_len, start).tolist()
    chunks = [
        {
            "text": tokenizer.decode(tokens),
            "overlap": overlap,
            "neighbors": [describe(chunk) for chunk in neighbors[neighbors != NONE]],
        }
        for tokens, neighbors, overlap in zip(chunk_tokens, found, overlaps, strict=True)
    ]
    return {
        "sample": sample,
        "source": source.name,
        "start": start,
        "documents": np.unique(database.documents_at(positions)).tolist(),
        "neighbor_documents": database.documents(found[found != NONE]).tolist(),
        "chunks": chunks,
    }


def score(
    recipe: Recipe, model: str | None = None, baseline: str | None = None, limit: int | None = None
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Token by token, and summed up, on the last stage's validation samples.

    `model` is by default the run's own.
    """
    model = model or recipe.output
    if model is None:
        raise InputError("There is no model to score. Give --model, or the recipe's `output`.")
    tokenizer, stages = _open_data(recipe, _catalog(recipe))
    data = with_neighbors(recipe, stages, tokenizer)[-1]
    if not data.valid:
        raise InputError(
            "There is no validation data. Set data.valid or data.split, and build a store with it."
        )
    if data.sequences.mask_borders:
        log.warning(
            "These scores include each document's first token, which data.mask_borders leaves "
            "out in training."
        )
    store = data.sequences.store
    assert store is not None
    seq_len = data.sequences.seq_len
    neighbors = data.sequences.neighbors
    subject = Subject.of(model)
    other = Subject.of(baseline) if baseline else None
    for each in filter(None, (subject, other)):
        scoring.require_fit(each, store, retrieves=each is subject)
        each.require_length(seq_len, "A sample")

    starts_by_source = choose_windows(data, limit or 2**62, seq_len)
    windows = [
        (source.stream, seq_len, start)
        for source, starts in zip(data.valid, starts_by_source, strict=True)
        for start in starts
    ]
    tokens = scoring.token_losses(subject, store, windows, neighbors, other)
    summary = scoring.summarize(tokens, tokenizer.byte_lengths())
    return tokens, summary | {"neighbors": neighbors}


def searcher_for(
    subject: Subject, folder: Path | None, is_wanted: bool
) -> tuple[Searcher | None, int]:
    """Live search in a store, and the number of neighbours that the model trained with.

    The store is by default that of the model's run.
    """
    run = run_of(subject.folder)
    recipe = RunFolder(run).recipe() if run else None
    retrieval = recipe.retrieval if recipe else None
    if folder is None and retrieval and os.path.isdir(retrieval.store):
        folder = Path(retrieval.store)
    if folder is None:
        if is_wanted:
            raise InputError(
                f"No store is at hand for {subject.folder}. Give a model with retrieval layers, "
                "and --store."
            )
        log.warning(
            "This model can retrieve, but has no store here, so it writes from memory. Give "
            "--store."
        )
        return None, 0
    store = Store.open(folder)
    scoring.require_fit(subject, store)
    neighbors = retrieval.neighbors if retrieval else RetrievalConfig.neighbors
    return Searcher(store, str(best_device())), neighbors
