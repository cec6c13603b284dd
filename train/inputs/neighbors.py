"""Reading a retrieval store in training."""

import logging
import os
from dataclasses import replace

from tokenmill import InputError
from tokenmill.data.retrieval import Store
from tokenmill.data.retrieval.store import Use
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.train.config.recipe import Recipe, RetrievalConfig
from tokenmill.train.inputs.stage_data import StageData

log = logging.getLogger(__name__)


def uses_of(stages: list[StageData]) -> list[Use]:
    """Every source of every stage, as `Store.check` takes them."""
    uses = []
    for data in stages:
        uses += [(source.stream, data.sequences.seq_len, True) for source in data.train]
        uses += [(source.stream, data.sequences.seq_len, False) for source in data.valid]
    return uses


def with_neighbors(
    recipe: Recipe, stages: list[StageData], tokenizer: Tokenizer | None
) -> list[StageData]:
    """The stages, with sequences that bring their neighbours.

    Raises InputError if the store does not fit.
    """
    retrieval = recipe.retrieval
    if retrieval is None:
        return stages
    store = Store.open(retrieval.store)
    if tokenizer is None:
        raise InputError(
            "Retrieval needs the data's tokenizer. Name it as `tokenizer` in the recipe."
        )
    store.check(uses_of(stages), tokenizer.fingerprint, retrieval.chunk_length, retrieval.neighbors)
    _compare_settings(recipe, retrieval, stages[0].sequences.separator, store)
    return [
        replace(data, sequences=replace(data.sequences, store=store, neighbors=retrieval.neighbors))
        for data in stages
    ]


def _compare_settings(
    recipe: Recipe, retrieval: RetrievalConfig, separator: int | None, store: Store
) -> None:
    built = store.manifest.settings
    if (built.separator, built.separator_first) != (separator, bool(recipe.data.separator_first)):
        raise InputError(
            f"The store {store.folder} has other document boundaries: "
            f"data.separator={built.separator} and data.separator_first={built.separator_first}. "
            "Match them, or build a new retrieval.store."
        )
    keys = ["index", "search"]
    # A folder's embedder is known by its weights, which need not be on the machine that trains.
    if not os.path.isabs(retrieval.embedder):
        keys.append("embedder")
    for key in keys:
        if getattr(built, key) != getattr(retrieval, key):
            log.warning(
                f"retrieval.{key} has no effect now: {store.folder} was built with "
                f"{getattr(built, key)}."
            )


def store_digest(stages: list[StageData], earlier: str | None) -> str | None:
    """`earlier` is that of the store which the run has read so far."""
    store = stages[0].sequences.store
    if store is None:
        return earlier
    if earlier not in (None, store.manifest.digest):
        log.warning(
            f"{store.folder} is not the store that this run has read so far. "
            "Its neighbours will differ."
        )
    return store.manifest.digest
