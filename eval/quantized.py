"""What quantizing costs: size, and perplexity before and after."""

from itertools import islice
from pathlib import Path
from typing import Any

from tokenmill.common.display import without_secrets
from tokenmill.common.terminal import without_library_bars
from tokenmill.data.records import Record
from tokenmill.data.stdlib_text import standard_library
from tokenmill.eval import perplexity
from tokenmill.eval.request import Request
from tokenmill.eval.run import check
from tokenmill.eval.subject import Subject
from tokenmill.release.load import tokenizer_of
from tokenmill.release.quantize import quantize

MEASURED_TOKENS = 16384
CONTEXT = 1024
CALIBRATION_TOKENS = {8: 0, 4: 8192}  # by bits


def quantize_and_measure(
    model: str,
    bits: int,
    output: Path,
    text: str | None = None,
    tokens: str | None = None,
    group_size: int | None = None,
    calibration_tokens: int | None = None,
) -> dict[str, Any]:
    """The later perplexity is that of the written folder, loaded as a user would."""
    if text or tokens:
        check(Request(text=text, tokens=tokens))
    source = Subject.of(model)
    source = source.with_context(min(source.context, CONTEXT))
    windows: list[perplexity.Window] = []
    if tokens or text or tokenizer_of(source.folder):
        texts = perplexity.pieces(source, text) if text else map(Record, standard_library())
        if tokens:
            every = perplexity.token_windows(source, tokens)
        else:
            every = perplexity.text_windows(source, texts)
        windows = list(islice(every, MEASURED_TOKENS // source.context))
    before = None
    if windows or text or tokens:
        before = perplexity.perplexity(source, windows, limit=None)
    fp32_bytes = 4 * source.model.num_parameters()
    source.loaded.clear()

    if calibration_tokens is None:
        calibration_tokens = CALIBRATION_TOKENS[bits]
    with without_library_bars():
        quantize(source.folder, bits, output, group_size, calibration_tokens)
    after = None
    if before:
        after = perplexity.perplexity(Subject.of(output, source.context), windows, limit=None)
    return {
        "bytes": sum(file.stat().st_size for file in output.glob("*.safetensors")),
        "fp32_bytes": fp32_bytes,
        "perplexity_before": before and before[0]["perplexity"],
        "perplexity_after": after and after[0]["perplexity"],
        "tokens": before and before[1]["tokens"],
        "measured_on": without_secrets(tokens or text or "Python's standard library"),
    }
