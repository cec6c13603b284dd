"""`export` and `quantize`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tokenmill import api
from tokenmill.cli.common import AsJson, ModelName, count_option, print_facts, print_json
from tokenmill.common.allocator import keep_freed_memory
from tokenmill.common.terminal import stdout


class Form(StrEnum):
    hub = "hub"
    stock = "stock"
    gguf = "gguf"


def export(
    model: ModelName,
    to: Annotated[
        Form,
        typer.Option(
            metavar="hub|stock|gguf",
            help="A folder with its own code, a stock architecture, or a GGUF file.",
        ),
    ],
    output: Annotated[
        Path, typer.Option(metavar="PATH", help="A new folder, or for gguf a new file.")
    ],
    dtype: Annotated[
        str | None,
        typer.Option(metavar="T", help="For gguf: f32, f16, bf16 or q8_0; by default the model's."),
    ] = None,
    scores: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Add a file from `tokenmill eval --output` to the model card."
        ),
    ] = None,
    license_id: Annotated[
        str | None,
        typer.Option(
            "--license", metavar="ID", help="The model card's license, such as apache-2.0."
        ),
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to this Hub repository.")
    ] = None,
    public: Annotated[
        bool,
        typer.Option("--public", help="Make a new repository public; by default it is private."),
    ] = False,
) -> None:
    """Export a model for the Hub, Transformers or llama.cpp, and verify its logits."""
    from tokenmill.release import push as pushing

    if push:
        pushing.check_access(push, is_folder=to != Form.gguf)
    error = api.export(model, to.value, output, scores or (), license_id, dtype and dtype.lower())
    verdict = f"match the source's within {error:.0e}" if error else "equal the source's"
    if error > 1e-4:  # a rounded type
        verdict = f"are rounded, with a median error of {error:.1%} of the largest"
    stdout.print(f"Verified: the logits {verdict}. The export: {output}")
    if push:
        stdout.print(f"Uploaded: {pushing.upload(output, push, private=not public)}")


def quantize(
    model: ModelName,
    bits: Annotated[int, typer.Option(metavar="8|4", help="Bits per weight.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    text: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Text to measure perplexity on; by default Python code."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="PATH", help="Token data to measure it on instead.")
    ] = None,
    group_size: Annotated[
        int | None,
        count_option("Weights per scale; by default 32 for 4 bits, and a whole row for 8."),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Tokens to calibrate GPTQ on; by default 8192 for 4 bits. 0 skips GPTQ.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a smaller model that `from_pretrained` loads, and measure what that costs."""
    keep_freed_memory()
    cost = api.quantize(
        model,
        bits,
        output,
        text=text,
        tokens=tokens,
        group_size=group_size,
        calibration_tokens=calibration_tokens,
    )
    if as_json:
        return print_json(cost)
    size = f"{cost['bytes'] / 1e6:,.1f} MB, {cost['bytes'] / cost['fp32_bytes']:.1%} of fp32"
    before, after = cost["perplexity_before"], cost["perplexity_after"]
    perplexity = "not measured, for want of a tokenizer; --tokens would do it"
    if before:
        change = f"{before:,.3f} -> {after:,.3f} ({after / before - 1:+z.2%})"
        perplexity = f"{change} on {cost['tokens']:,} tokens of {cost['measured_on']}"
    print_facts({"size": size, "perplexity": perplexity})
    stdout.print(f"The model: {output}")
