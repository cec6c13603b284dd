"""`data inspect` and `data convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill import InputError
from tokenmill.cli.common import AsJson, Command, count_option, print_facts, print_json
from tokenmill.common.run_layout import progress_in
from tokenmill.common.schema import convert as convert_value
from tokenmill.common.terminal import stdout
from tokenmill.data.spec import Dtype, SourceSpec

app = typer.Typer(help="Look at token data, or rewrite it.", no_args_is_help=True)

DtypeOption = Annotated[
    str | None, typer.Option(help="The type of a headerless array, such as uint16 or uint32.")
]


class TokenFormat(StrEnum):
    llmc = "llmc"
    megatron = "megatron"


def _spec(path: str, dtype: str | None) -> SourceSpec:
    return SourceSpec(path, dtype=convert_value(Dtype | None, dtype, "--dtype"))


@app.command(cls=Command)
def inspect(
    path: Annotated[
        str, typer.Argument(help="A file, prefix, folder, glob or hf:// path; with --step, a run.")
    ],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="T", help="Decode the start with this tokenizer.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(help="Show what this step of the run trained on.")
    ] = None,
    dtype: DtypeOption = None,
    scan_all: Annotated[
        bool, typer.Option("--scan-all", help="Scan even huge data in full for its largest id.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show token data's format, counts, largest id and some text."""
    if step is not None:
        return _inspect_step(Path(path), step, as_json)
    if progress_in(Path(path)):
        raise InputError(f"{path} is a run. Add --step N to see what a step trained on.")
    from tokenmill.data.sources import Catalog
    from tokenmill.data.summary import summarize
    from tokenmill.data.tokenizer import load_tokenizer

    catalog = Catalog()
    spec = _spec(path, dtype)
    tokenizer_name = tokenizer or catalog.scan(spec).tokenizer
    sources = catalog.open([spec])
    decoder = load_tokenizer(tokenizer_name) if tokenizer_name else None
    summary = summarize(sources, decoder, scan_all)
    if as_json:
        return print_json(summary)
    facts = {key: summary[key] for key in ("format", "shards", "tokens")}
    facts["documents"] = "not stored" if summary["documents"] is None else summary["documents"]
    if summary["target_share"] < 1:
        facts["targets"] = f"{summary['target_share']:.1%} of a sample of the tokens"
    largest = "largest id" if summary["max_token_is_exact"] else "largest id in a sample"
    facts[largest] = summary["max_token"]
    if len(summary["sources"]) > 1:
        for name, source in summary["sources"].items():
            facts[f"source {name}"] = f"{source['tokens']:,} tokens, weight {source['weight']:.3f}"
    print_facts(facts)
    if "passages" in summary:
        stdout.print("\nThe targets are «marked»:\n")
        stdout.print(_marked(summary["passages"]))
    elif "text" in summary:
        stdout.print(f"\n{summary['text']}")


def _marked(passages: list[dict[str, Any]]) -> str:
    return "".join(f"«{each['text']}»" if each["is_target"] else each["text"] for each in passages)


def _inspect_step(run: Path, step: int, as_json: bool) -> None:
    from tokenmill.tools.replay import replay

    batch = replay(run, step)
    if as_json:
        return print_json(batch)
    for name, samples in batch["sources"].items():
        stdout.print(f"{name}: {len(samples)} sequences of step {step}", style="bold")
        for sample in samples:
            origin = f"{sample['file']} from token {sample['offset']:,}"
            stdout.print(f"  sequence {sample['row']}, {origin}")
            if "passages" in sample:
                stdout.print(f"    {_marked(sample['passages'])[:400]!r}")
            elif "text" in sample:
                stdout.print(f"    {sample['text'][:200]!r}")
            else:
                stdout.print(f"    {sample['tokens'][:24]}")


@app.command(cls=Command)
def convert(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Token data, joined in this order.")
    ],
    to: Annotated[TokenFormat, typer.Option(metavar="llmc|megatron", help="The format to write.")],
    output: Annotated[Path, typer.Option(metavar="PATH", help="The shard, or Megatron's prefix.")],
    max_tokens: Annotated[
        int | None, count_option("Write exactly this many; fewer in the input is an error.")
    ] = None,
    separator: Annotated[
        int | None, typer.Option(help="The id that ends a document, if the input has no index.")
    ] = None,
    dtype: DtypeOption = None,
) -> None:
    """Rewrite or cut token data."""
    from tokenmill.data import convert as converting
    from tokenmill.data.sources import Catalog

    shards = [
        shard
        for path in paths
        for part in Catalog().scan(_spec(path, dtype)).parts
        for shard in part.train
    ]
    written = converting.convert(shards, to.value, output, max_tokens, separator)
    stdout.print(f"Wrote {written:,} tokens: {output}")
