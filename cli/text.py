"""`tokenizer` and `pack`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenmill import InputError
from tokenmill.cli.common import count_option
from tokenmill.data.progress import stdout
from tokenmill.train.schema import parse_number

Texts = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]TEXT...", help="Files of text or records, folders, globs, or hf://datasets/OWNER/NAME."
    ),
]
Output = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
Column = Annotated[str, typer.Option("--column", "--text-column", help="The column that holds the text.")]
Subset = Annotated[str | None, typer.Option(help="A dataset's subset.")]
Split = Annotated[str | None, typer.Option(help="A dataset's split; train by default.")]
Revision = Annotated[str | None, typer.Option(help="A Hub dataset's branch, tag or commit.")]
Format = Annotated[
    str | None, typer.Option(metavar="F", help="text, jsonl, csv, tsv, parquet or arrow; by default from the name.")
]
SplitOn = Annotated[
    str | None, typer.Option(metavar="S", help="What ends a document in plain text: blank, line, none or a marker.")
]
Encoding = Annotated[str | None, typer.Option(metavar="E", help="Of text that is not Unicode, such as cp1252.")]
SkipBroken = Annotated[bool, typer.Option("--skip-broken", help="Count broken records and leave them out.")]


def tokenizer(
    texts: Texts,
    vocab_size: Annotated[int, count_option("Entries, the 256 bytes and the separator included.")],
    output: Output,
    sample_characters: Annotated[int, count_option("Text to learn from, shared equally by the sources.")] = 500_000_000,
    column: Column = "text",
    subset: Subset = None,
    split: Split = None,
    revision: Revision = None,
    skip_broken: SkipBroken = False,
    format: Format = None,
    split_on: SplitOn = None,
    encoding: Encoding = None,
) -> None:
    """Train a byte-level BPE tokenizer."""
    from tokenmill.data.corpus import gather, sample_text
    from tokenmill.data.ownership import require_vacant
    from tokenmill.data.text import TextOptions
    from tokenmill.data.tokenizer import train_tokenizer

    require_vacant(output := Path(output))  # also called from Python, with text
    corpus = gather(texts, TextOptions(column, subset, split, revision, format, split_on, encoding))
    trained = train_tokenizer(sample_text(corpus, sample_characters, skip_broken), vocab_size)
    trained.save(output)
    shortfall = f" (the text has too few pairs for {vocab_size:,})" if trained.size < vocab_size else ""
    stdout.print(f"A tokenizer of {trained.size:,} entries{shortfall}: {output}")


def pack(
    texts: Texts,
    tokenizer: Annotated[str, typer.Option(metavar="T", help="A folder, tokenizer.json, vocab.json or Hub id.")],
    output: Output,
    weight: Annotated[list[str] | None, typer.Option(metavar="NAME=W", help="A source's weight in the blend.")] = None,
    eos: Annotated[str | None, typer.Option(metavar="TOKEN", help="What follows each document.")] = None,
    max_tokens: Annotated[int | None, count_option("Training tokens in all, shared out by weight.")] = None,
    valid_fraction: Annotated[float, typer.Option(help="The share of documents to hold out.")] = 0.0,
    shard_tokens: Annotated[int, count_option("Tokens per file; a kill loses at most one.")] = 100_000_000,
    column: Column = "text",
    subset: Subset = None,
    split: Split = None,
    revision: Revision = None,
    skip_broken: SkipBroken = False,
    format: Format = None,
    split_on: SplitOn = None,
    encoding: Encoding = None,
) -> None:
    """Tokenize text into shards and a manifest. Run it again to go on after a kill."""
    from tokenmill.data import pack as packing
    from tokenmill.data.corpus import gather
    from tokenmill.data.pack_job import PackOptions
    from tokenmill.data.text import TextOptions
    from tokenmill.data.tokenizer import load_tokenizer

    weights = {}
    for given in weight or ():
        name, _, text = given.partition("=")
        if (number := parse_number(text)) is None:
            raise InputError(f"--weight {given} is not NAME=NUMBER. Write it as in --weight code=0.3.")
        if name in weights:
            raise InputError(f"--weight names {name} twice. Give each source one weight.")
        weights[name] = float(number)
    corpus = gather(texts, TextOptions(column, subset, split, revision, format, split_on, encoding))
    options = PackOptions(weights, eos, max_tokens, valid_fraction, shard_tokens)
    manifest = packing.pack(corpus, load_tokenizer(tokenizer), Path(output), options, skip_broken)
    for name, source in manifest.sources.items():
        parts = {
            f"{source.tokens:,} tokens in {source.documents:,} documents, weight {source.weight:.3f}": True,
            f"{source.valid_tokens:,} tokens in {source.valid_documents:,} documents held out": valid_fraction,
            f"{source.empty_documents:,} empty dropped": source.empty_documents,
            f"{source.broken_records:,} broken skipped": source.broken_records,
        }
        stdout.print(f"{name}: " + "; ".join(text for text, shown in parts.items() if shown))
    stdout.print(f"Packed: {output}")
