"""`tokenizer` and `pack`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenmill import api
from tokenmill.cli.common import count_option
from tokenmill.common.terminal import stdout

TEXTS = typer.Argument(
    metavar="[NAME=]TEXT...",
    help="Files of text, records or conversations, folders, globs, or hf://datasets/OWNER/NAME.",
)
Output = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
Column = Annotated[
    str | None,
    typer.Option(
        "--column",
        "--text-column",
        help="The text column; by default a conversation, else `text`.",
    ),
]
Subset = Annotated[str | None, typer.Option(help="A dataset's subset.")]
Split = Annotated[str | None, typer.Option(help="A dataset's split; train by default.")]
Revision = Annotated[str | None, typer.Option(help="A Hub dataset's branch, tag or commit.")]
Format = Annotated[
    str | None,
    typer.Option(
        metavar="F",
        help="text, jsonl, csv, tsv, parquet or arrow; by default the file's extension decides.",
    ),
]
SplitOn = Annotated[
    str | None,
    typer.Option(
        metavar="S", help="What ends a document in plain text: blank, line, none or a marker."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="E", help="The encoding of text that is not UTF-8 or UTF-16, such as cp1252."
    ),
]
SkipBroken = Annotated[
    bool, typer.Option("--skip-broken", help="Skip records that cannot be parsed.")
]


def tokenizer(
    output: Output,
    texts: Annotated[list[str] | None, TEXTS] = None,
    vocab_size: Annotated[
        int | None, count_option("The total size, including special and existing tokens.")
    ] = None,
    extend: Annotated[
        str | None,
        typer.Option(
            metavar="BASE", help="A tokenizer or model to add tokens to. Its ids are kept."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Add a chat template and its special tokens.")
    ] = False,
    sample_characters: Annotated[
        int, count_option("How much text to sample, split equally between sources.")
    ] = 500_000_000,
    column: Column = None,
    subset: Subset = None,
    split: Split = None,
    revision: Revision = None,
    skip_broken: SkipBroken = False,
    format: Format = None,
    split_on: SplitOn = None,
    encoding: Encoding = None,
) -> None:
    """Train a byte-level BPE tokenizer, or extend one."""
    trained = api.train_tokenizer(
        texts or (),
        extend=extend,
        chat=chat,
        vocab_size=vocab_size,
        output=output,
        sample_characters=sample_characters,
        column=column,
        subset=subset,
        split=split,
        revision=revision,
        skip_broken=skip_broken,
        format=format,
        split_on=split_on,
        encoding=encoding,
    )
    shortfall = ""
    if vocab_size and not texts and trained.size != vocab_size:
        shortfall = " (without text, --vocab-size does nothing)"
    elif vocab_size and trained.size < vocab_size:
        shortfall = f" (the text has too few pairs for {vocab_size:,})"
    stdout.print(f"A tokenizer of {trained.size:,} entries{shortfall}: {output}")


def pack(
    texts: Annotated[list[str], TEXTS],
    tokenizer: Annotated[
        str, typer.Option(metavar="T", help="A folder, tokenizer.json, vocab.json or Hub id.")
    ],
    output: Output,
    weight: Annotated[
        list[str] | None, typer.Option(metavar="NAME=W", help="A source's weight in the blend.")
    ] = None,
    eos: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="The token that ends each document.")
    ] = None,
    max_tokens: Annotated[
        int | None, count_option("Total training tokens, split by weight.")
    ] = None,
    valid_fraction: Annotated[
        float, typer.Option(help="The share of documents to hold out.")
    ] = 0.0,
    shard_tokens: Annotated[
        int, count_option("Tokens per shard. If packing is killed, at most one shard is redone.")
    ] = 100_000_000,
    column: Column = None,
    subset: Subset = None,
    split: Split = None,
    revision: Revision = None,
    skip_broken: SkipBroken = False,
    format: Format = None,
    split_on: SplitOn = None,
    encoding: Encoding = None,
) -> None:
    """Tokenize text or conversations into shards. Run it again to resume after a kill."""
    manifest = api.pack(
        texts,
        tokenizer=tokenizer,
        output=output,
        weight=weight,
        eos=eos,
        max_tokens=max_tokens,
        valid_fraction=valid_fraction,
        shard_tokens=shard_tokens,
        column=column,
        subset=subset,
        split=split,
        revision=revision,
        skip_broken=skip_broken,
        format=format,
        split_on=split_on,
        encoding=encoding,
    )
    for name, source in manifest.sources.items():
        kind = "conversations" if source.targets else "documents"
        size = f"{source.tokens:,} tokens in {source.documents:,} {kind}"
        parts = [f"{size}, weight {source.weight:.3f}"]
        if source.targets:
            parts.append(f"{source.targets:,} targets")
            parts.append(f"the longest has {source.longest_conversation:,} tokens")
        if valid_fraction:
            parts.append(
                f"{source.valid_tokens:,} tokens in {source.valid_documents:,} {kind} held out"
            )
        if source.empty_documents:
            parts.append(f"{source.empty_documents:,} empty dropped")
        if source.without_answer:
            parts.append(f"{source.without_answer:,} without an answer dropped")
        if source.shortened_answers:
            parts.append(
                f"the template leaves out the reasoning, or the text beside a tool call, of "
                f"{source.shortened_answers:,} answers"
            )
        if source.broken_records:
            parts.append(f"{source.broken_records:,} broken skipped")
        stdout.print(f"{name}: {'; '.join(parts)}")
    stdout.print(f"Packed: {output}")
