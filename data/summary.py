"""What token data holds, for `tokenmill data inspect`."""

from collections.abc import Sequence
from typing import Any

from tokenmill.data.convert import chunks
from tokenmill.data.sources import Source
from tokenmill.data.stream import TokenStream
from tokenmill.data.tokenizer import Tokenizer

# Above this, the largest id comes from a sample unless a full scan is asked for.
FULL_SCAN_TOKENS = 2**30


def summarize(
    sources: Sequence[Source], tokenizer: Tokenizer | None, scan_all: bool = False
) -> dict[str, Any]:
    stream = TokenStream([shard for source in sources for shard in source.stream.shards])
    exact = scan_all or len(stream) <= FULL_SCAN_TOKENS
    parts = (tokens for _, tokens in chunks(stream, "Reading")) if exact else [stream.sample()]
    documents = None
    if stream.indexed:
        documents = sum(shard.documents or 0 for shard in stream.shards)
    summary = {
        "format": "+".join(dict.fromkeys(shard.format for shard in stream.shards)),
        "shards": len(stream.shards),
        "tokens": len(stream),
        "documents": documents,
        "target_share": stream.target_share,
        "max_token": max(int(tokens.max()) for tokens in parts),
        "max_token_is_exact": exact,
        "sources": {
            source.name: {"tokens": len(source.stream), "weight": source.weight}
            for source in sources
        },
    }
    if tokenizer:
        summary["text"] = tokenizer.decode(stream.read(0, 128, tokenizer.size))
    return summary
