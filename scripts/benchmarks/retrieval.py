#!/usr/bin/env python3
"""Time a retrieval store's build at two sizes, and its approximate index beside exact search.

Each size is a real build with an exact index, in a fresh process. Its vectors then fill the index
that `auto` gives a large corpus, and both indexes answer the same training samples, each with its
own documents ruled out.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.common.exits import exit_on_errors
from tokenmill.data import formats
from tokenmill.data.corpus import gather
from tokenmill.data.formats import megatron
from tokenmill.data.retrieval import Searcher, Store
from tokenmill.data.retrieval.store import window_chunks
from tokenmill.data.stdlib_text import standard_library
from tokenmill.data.stream import TokenStream
from tokenmill.data.text import TextOptions, read_records
from tokenmill.data.tokenizer import Tokenizer, train_tokenizer
from tokenmill.scripts.measure.peak import peak_memory
from tokenmill.train.config.recipe import RetrievalConfig
from tokenmill.train.recipe_files import recipe_from

CHUNK, SEQ_LEN, QUERY_SAMPLES = 64, 512, 64


def write_corpus(prefix: Path, documents: list[str], tokenizer: Tokenizer, tokens: int) -> None:
    """Documents in a seeded order.

    None is over a twentieth of the whole, so that a small corpus has many.
    """
    with megatron.write(prefix, "<u2") as writer:
        for number in np.random.default_rng(0).permutation(len(documents)):
            ids = [
                *tokenizer.backend.encode(documents[number]).ids[: tokens // 20],
                tokenizer.id_of("eos_token"),
            ]
            writer.add(np.array(ids), [len(ids)])
            if writer.tokens >= tokens:
                return
    sys.exit(
        f"The text has {writer.tokens:,} of {tokens:,} tokens. Give more --text, or fewer --chunks."
    )


@exit_on_errors()
def measure(data: Path, tokenizer: Path, embedder: str) -> dict[str, Any]:
    from tokenmill.data.retrieval.build import RECALL_QUERIES
    from tokenmill.data.retrieval.factory import approximate_factory
    from tokenmill.data.retrieval.index import Index, exact_nearest
    from tokenmill.tools import retro

    retrieval = {
        "store": f"{data}-store",
        "embedder": embedder,
        "index": "Flat",
        "chunk_length": CHUNK,
    }
    values = {
        "tokenizer": str(tokenizer),
        "data": {"train": str(data), "seq_len": SEQ_LEN},
        "budget": {"steps": 1},
    }
    throughputs = retro.build(recipe_from(values | {"retrieval": retrieval}))
    peak = peak_memory() / 2**20

    store, stream = Store.open(f"{data}-store"), TokenStream(formats.scan(str(data)))
    searcher, chunks, windows = Searcher(store), store.database.size, len(stream) // SEQ_LEN
    starts = (np.unique(np.arange(QUERY_SAMPLES) * windows // QUERY_SAMPLES) * SEQ_LEN).tolist()
    queries = searcher.embedder(
        np.concatenate([window_chunks(stream, SEQ_LEN, at, CHUNK) for at in starts])
    )
    own = np.array([[store.database.chunks_around(at, at + SEQ_LEN + 1)] for at in starts]).repeat(
        SEQ_LEN // CHUNK, 0
    )

    vectors, factory = searcher.index.index.reconstruct_n(0, chunks), approximate_factory(chunks)
    began = time.perf_counter()
    approximate = Index.empty(factory, None, vectors.shape[1])
    approximate.fit([vectors], chunks)
    approximate.add(vectors)
    row = {
        "chunks": chunks,
        **{phase.lower(): throughput for phase, throughput in throughputs.items()},
        "peak_mib": peak,
    }
    row |= {"approximate_indexing": chunks / (time.perf_counter() - began), "queries": len(queries)}
    # Tuned as a build tunes it, on the database's own chunks. The recall below is that of other
    # queries.
    sample = np.unique(np.arange(RECALL_QUERIES) * chunks // RECALL_QUERIES)
    excluded = store.database.own_documents(sample)[:, None]
    exact = exact_nearest(vectors[sample], [vectors], store.stored_neighbors, excluded)
    approximate.widen_for(vectors[sample], exact, excluded)
    found = {}
    for name, index in (("exact", searcher.index), ("approximate", approximate)):
        began = time.perf_counter()
        found[name], _ = index.nearest(queries, store.stored_neighbors, own)
        row[f"{name}_lookups"] = len(queries) / (time.perf_counter() - began)

    def recall(count: int) -> float:
        return float(
            (found["exact"][:, :count, None] == found["approximate"][:, None, :count]).any(2).mean()
        )

    recalls = {"recall": recall(store.stored_neighbors), "recall_of_2": recall(2)}
    return row | recalls | {"factory": factory, "nprobe": approximate.lists.nprobe}


def describe(row: dict[str, Any]) -> str:
    return (
        "{chunks:,} chunks, peak memory {peak_mib:,.0f} MiB\n"
        "  chunks/s of the build: embedding {embedding:,.0f}, indexing {indexing:,.0f}, "
        "searching {searching:,.0f} (with the embedding of the queries)\n"
        "  Flat: {exact_lookups:,.0f} lookups/s\n"
        "  {factory}, nprobe={nprobe}: indexing {approximate_indexing:,.0f} chunks/s, "
        "{approximate_lookups:,.0f} lookups/s, recall {recall:.1%} of the nearest 10 and "
        "{recall_of_2:.1%} of the nearest 2, {queries} queries"
    ).format(**row)


@exit_on_errors()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", nargs="*", default=[], help="by default, Python's standard library"
    )
    parser.add_argument("--chunks", type=int, default=900, help="the smaller size")
    parser.add_argument(
        "--times", type=int, nargs="+", default=[1, 10], help="the sizes, as multiples of it"
    )
    parser.add_argument("--embedder", default=RetrievalConfig.embedder)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    documents: list[str] = []
    if options.text:
        for inputs in gather(options.text, TextOptions()).values():
            documents += [record.text for each in inputs for record in read_records(each)]
    documents = documents or standard_library()
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tokenizer"
        tokenizer = train_tokenizer(documents, 8192)
        tokenizer.save(folder)
        for times in options.times:
            data = Path(scratch) / str(len(rows))
            write_corpus(data, documents, tokenizer, tokens=options.chunks * times * CHUNK)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows.append(pool.submit(measure, data, folder, options.embedder).result())
            if not options.json:
                print(describe(rows[-1]), flush=True)
    if options.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
