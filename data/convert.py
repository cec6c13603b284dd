"""Rewriting token data in another format, streamed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tokenmill import InputError
from tokenmill.common.files import atomic_write
from tokenmill.common.terminal import progress_bar
from tokenmill.data.formats import llmc, megatron
from tokenmill.data.formats.shard import Integers, Shard
from tokenmill.data.storage import release_files
from tokenmill.data.stream import TokenStream


def convert(
    shards: Sequence[Shard], to: str, output: Path, max_tokens: int | None, separator: int | None
) -> int:
    """Write the shards' tokens, or exactly the first `max_tokens`, and return how many that is."""
    available = len(TokenStream(shards))
    needed = max_tokens or 1
    if available < needed:
        raise InputError(
            f"The input has {available:,} tokens, and {needed:,} are needed. Add shards."
        )
    stream = TokenStream(shards, stop=max_tokens)
    if stream.is_masked:
        raise InputError(
            f"The input has a loss mask, which {to} files cannot hold. Train on the input as it is."
        )
    if to == "llmc" and len(stream) > llmc.MOST_TOKENS:
        raise InputError(
            f"An llm.c shard holds at most {llmc.MOST_TOKENS:,} tokens. Use --max-tokens or --to "
            "megatron."
        )
    prefix = output.with_suffix("") if output.suffix in (".bin", ".idx") else output
    files = [output] if to == "llmc" else [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    for file in files:
        if file.exists():
            raise InputError(f"{file} already exists. Choose another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)

    # Wide files often hold narrow ids, and modded-nanogpt reads only 16 bits.
    largest = 0
    if any(shard.tokens.width > 2 for shard in stream.shards):
        largest = max(int(tokens.max()) for _, tokens in chunks(stream, "Checking ids"))
    if to == "llmc":
        dtype = "<u2" if largest < 2**16 else "<u4"
        with atomic_write(output) as shard:
            shard.write(llmc.header(dtype, len(stream)))
            for _, tokens in chunks(stream, "Converting"):
                shard.write(tokens.astype(dtype, copy=False).data)
        return len(stream)

    with megatron.write(prefix, megatron.dtype_for(largest)) as writer:
        for position, tokens in chunks(stream, "Converting"):
            if stream.indexed:
                # Each document's start ends the one before, except at the stream's start.
                starts = stream.document_starts(position, len(tokens))
                writer.add(tokens, [at for at in starts if position + at > 0])
                release_files()
            else:
                writer.add(tokens, np.flatnonzero(tokens == separator) + 1)
    return len(stream)


def chunks(stream: TokenStream, label: str) -> Iterator[tuple[int, Integers]]:
    """A stream from its first shard's start, a few MB at a time, each with its position."""
    position = 0
    with progress_bar(label) as update:
        for shard in stream.shards:
            for tokens in shard.tokens.chunks():
                tokens = tokens[: len(stream) - position]
                if tokens.dtype != np.uint16 and not 0 <= tokens.min() <= tokens.max() < 2**31:
                    raise InputError(
                        f"{shard.tokens.path} holds values that are no token ids. Check the file."
                    )
                yield position, tokens
                position += len(tokens)
                if position == len(stream):
                    return
                update(completed=position, total=len(stream))
            release_files()  # or each remote shard's last chunk would stay in memory
