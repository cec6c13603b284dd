#!/usr/bin/env python3
"""The data path at scale, on sparse files, and packing beside the bare tokenizer.

Each case is a fresh process.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.data.batches import SequenceFormat, in_threads
from tokenmill.data.convert import convert
from tokenmill.data.corpus import gather
from tokenmill.data.formats import llmc, megatron, scan
from tokenmill.data.order import KnownSource, Order
from tokenmill.data.pack import pack
from tokenmill.data.pack_job import PackOptions
from tokenmill.data.planner import Demand, plan_order
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.stdlib_text import standard_library
from tokenmill.data.text import TextOptions, read_records
from tokenmill.data.tokenizer import load_tokenizer, train_tokenizer
from tokenmill.scripts.measure.peak import peak_memory

SEQ_LEN = 4096
BATCH_SIZE = 1024
VOCAB = 50257


def sparse_shard(path: Path, tokens: int) -> None:
    with path.open("wb") as file:
        file.write(llmc.header("<u2", tokens))
        file.truncate(llmc.HEADER.size + 2 * tokens)


def sparse_blend(folder: Path, tokens: int, document: int) -> list[SourceSpec]:
    """Ten Megatron sources with the weights 1 to 10, each large enough for its share."""
    folder.mkdir()
    for weight in range(1, 11):
        documents = -(-tokens * weight // 55 // document) + 8
        with megatron.write(folder / str(weight), "<u2") as writer:
            writer.add(np.zeros(0, np.uint16), np.arange(1, documents + 1) * document)
            writer.file.truncate(2 * documents * document)
    return [SourceSpec(str(folder / str(weight)), weight) for weight in range(1, 11)]


def read_steps(
    specs: list[SourceSpec], steps: range, open_files: int | None = None
) -> tuple[float, float]:
    """Seconds to open the data and read the first global batch, and tokens per second overall."""
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    started = time.perf_counter()
    sources = {source.key: source for source in Catalog().open(specs)}
    for source in sources.values():
        source.stream.sample(VOCAB)
    known = {
        key: KnownSource(source.name, source.spec.path, len(source.stream))
        for key, source in sources.items()
    }
    weights = {key: source.weight for key, source in sources.items()}
    demand = Demand(BATCH_SIZE, SEQ_LEN, steps[-1], None, weights, dict.fromkeys(sources, 1.0))
    order = plan_order(Order(0, "full", SEQ_LEN), 0, known, [demand], {})
    sequences = SequenceFormat(SEQ_LEN, VOCAB)
    batches = in_threads(
        lambda n: sequences.read([(sources[key].stream, at) for key, at in order.windows(n)]),
        steps,
        4,
    )
    next(batches)
    first = time.perf_counter() - started
    tokens = BATCH_SIZE * SEQ_LEN + sum(batch.inputs.size for batch in batches)
    return first, tokens / (time.perf_counter() - started)


def cut_for_speedrun(folder: Path) -> int:
    return convert(scan(f"{folder}/*.bin"), "llmc", folder / "out" / "cut.bin", 695_992_320, None)


def index_with_megatron(specs: list[SourceSpec], samples: int, cache: str) -> float:
    import torch.distributed
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{cache}.store", rank=0, world_size=1
    )
    tokenizer = type("Tokenizer", (), {"eod": 0, "vocab_size": VOCAB, "unique_identifiers": {}})()
    started = time.perf_counter()
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        blend=([spec.path for spec in specs], [spec.weight for spec in specs]),
        split="100,0,0",
        path_to_cache=cache,
        tokenizer=tokenizer,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0][0]
    return time.perf_counter() - started


def time_pack(texts: list[str], tokenizer: Path, output: Path) -> float:
    started = time.perf_counter()
    manifest = pack(gather(texts, TextOptions()), load_tokenizer(tokenizer), output, PackOptions())
    return sum(source.tokens for source in manifest.sources.values()) / (
        time.perf_counter() - started
    )


def time_bare_tokenizer(texts: list[str], tokenizer: Path) -> float:
    inputs = [source for sources in gather(texts, TextOptions()).values() for source in sources]
    documents = [record.text for source in inputs for record in read_records(source)]
    backend = load_tokenizer(tokenizer).backend
    started = time.perf_counter()
    batches = (documents[at : at + 1000] for at in range(0, len(documents), 1000))
    tokens = sum(
        len(encoding) for batch in batches for encoding in backend.encode_batch_fast(batch)
    )
    return tokens / (time.perf_counter() - started)


def _with_peak_memory(case: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    result = case(*arguments)
    return result, f"{peak_memory() / 1e6:,.0f} MB"


def alone(case: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        return fresh_process.submit(_with_peak_memory, case, *arguments).result()


def scale(folder: Path) -> None:
    blend = sparse_blend(folder / "blend", 2 * 10**12, document=2**17)
    for step in (1, 400_000):
        (seconds, _), memory = alone(read_steps, blend, range(step, step + 1))
        print(f"2T tokens in ten sources, the batch of step {step:,}: {seconds:.2f} s, {memory}")

    (folder / "many").mkdir()
    for number in range(10_000):
        sparse_shard(folder / "many" / f"{number}.bin", 10**8)
    (seconds, _), memory = alone(read_steps, [SourceSpec(f"{folder}/many")], range(1, 2), 1024)
    print(
        f"10,000 shards under a limit of 1,024 open files, the first batch: {seconds:.2f} s, "
        f"{memory}"
    )

    (folder / "fineweb").mkdir()
    ids = np.random.default_rng(0).integers(VOCAB, size=10**8, dtype=np.uint16)
    for number in range(7):
        (folder / "fineweb" / f"{number}.bin").write_bytes(
            llmc.header("<u2", len(ids)) + ids.tobytes()
        )
    (_, throughput), _ = alone(read_steps, [SourceSpec(f"{folder}/fineweb")], range(1, 101))
    print(f"Shuffled batches from a warm cache: {throughput / 1e6:.0f}M tokens/s")
    tokens, memory = alone(cut_for_speedrun, folder / "fineweb")
    print(f"Cutting {tokens:,} tokens into one llm.c shard: {memory}")


def against_megatron(folder: Path, tokens: int) -> None:
    blend = sparse_blend(folder / "documents", int(tokens * 1.01), document=4000)
    (ours, _), our_memory = alone(read_steps, blend, range(1, 2))
    theirs, their_memory = alone(index_with_megatron, blend, tokens // SEQ_LEN, f"{folder}/cache")
    print(
        f"{tokens:,} tokens in documents of 4,000: {ours:.2f} s and {our_memory} to our first "
        "batch,"
    )
    print(f"  {theirs:.0f} s and {their_memory} for megatron-core's index")


def packing(folder: Path, texts: list[str]) -> None:
    if not texts:
        texts = [str(folder / "stdlib.jsonl")]
        Path(texts[0]).write_text(
            "".join(json.dumps({"text": module}) + "\n" for module in standard_library())
        )
    documents = [
        r.text
        for inputs in gather(texts, TextOptions()).values()
        for i in inputs
        for r in read_records(i)
    ]
    tokenizer = folder / "tokenizer"
    train_tokenizer(documents, 8192).save(tokenizer)
    for copies in (1, 8):
        lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
        corpus = folder / f"{copies}.jsonl"
        corpus.write_text(lines * copies, "utf-8")
        for attempt in range(3 if copies == 1 else 1):
            bare, _ = alone(time_bare_tokenizer, [str(corpus)], tokenizer)
            ours, memory = alone(
                time_pack, [str(corpus)], tokenizer, folder / f"packed-{copies}-{attempt}"
            )
            size = corpus.stat().st_size / 1e6
            print(
                f"Packing {size:,.0f} MB: {ours / 1e6:.2f}M tokens/s, {ours / bare:.0%} of "
                f"encode_batch_fast, {memory}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "group",
        choices=["scale", "pack", "megatron"],
        help="megatron needs megatron-core installed",
    )
    parser.add_argument(
        "--text", nargs="*", default=[], help="for pack; by default, Python's standard library"
    )
    parser.add_argument(
        "--tokens", type=float, default=2e12, help="for megatron; the default needs 25 GB of disk"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.group == "scale":
            scale(Path(scratch))
        elif options.group == "pack":
            packing(Path(scratch), options.text)
        else:
            against_megatron(Path(scratch), int(options.tokens))
