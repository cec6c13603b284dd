"""`plan`, `train` and `doctor`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenmill import InputError, api
from tokenmill.cli.common import AsJson, count_option, print_facts, print_json
from tokenmill.common.display import counted, duration, in_bytes
from tokenmill.common.terminal import stdout

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, as in optimizer.lr=3e-4."),
]


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    devices: Annotated[
        int | None, count_option("Devices to plan for; by default those here.")
    ] = None,
    mfu: Annotated[
        float | None, typer.Option(min=0.001, max=1, help="The MFU to assume, from 0 to 1.")
    ] = None,
    as_json: AsJson = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="A GPU to plan for, such as H100 or MI250X.")
    ] = None,
) -> None:
    """Show what a recipe will do and cost, without training."""
    result = api.plan(api.load_recipe(recipe, overrides or ()), devices=devices, mfu=mfu, gpu=gpu)
    if as_json:
        return print_json(result)
    from tokenmill.train.setup.preamble import describe_sources

    facts = {key: result[key] or "until the deadline" for key in ("parameters", "steps", "tokens")}
    if result["active_parameters"] < result["parameters"]:
        facts["parameters"] = f"{result['parameters']:,}, {result['active_parameters']:,} active"
    facts = {"shape": _shape_words(result)} | facts
    if result["flops"]:
        per_parameter = result["tokens"] / result["active_parameters"]
        facts["tokens"] = f"{result['tokens']:,}, or {per_parameter:,.3g} for each parameter"
        facts["FLOPs"] = f"{result['flops']:.2e}"
    if result["suggestion"]:
        facts["suggested"] = _suggestion_words(result["suggestion"], result["seq_len"])
    facts["devices"] = f"{result['devices']} x {result['device']}"
    facts["engine"] = (
        f"{result['engine']}, {result['precision']}, micro-batch {result['micro_batch']}"
    )
    facts |= _stage_facts(result["stages"])
    facts |= _layout_facts(result)
    time = duration(3600 * result["hours"])
    facts["time"] = f"{time} at {result['assumed_mfu']:.0%} of the peak throughput"
    facts["memory"] = f"{result['memory_bytes'] / 2**30:.1f} GiB per device"
    facts["checkpoint"] = in_bytes(result["checkpoint_bytes"])
    if result["disk_bytes"]:
        kept = counted(result["checkpoints_kept"], "checkpoint")
        facts["disk"] = f"{in_bytes(result['disk_bytes'])} for {kept} and final/"
    if result["proposal"]:
        facts["fastest layout"] = _proposal_words(result["proposal"])
    for form, obstacles in result["export_obstacles"].items():
        facts[f"export {form}"] = f"no, for {', '.join(obstacles)}" if obstacles else "yes"
    print_facts(facts)
    stdout.print("\n".join(["sources", *describe_sources(result["sources"])]))


def _shape_words(result: dict[str, Any]) -> str:
    names = ("layers", "width", "heads", "MLP")
    shape = zip(names, result["shape"].values(), strict=True)
    words = ", ".join(f"{name} {size}" for name, size in shape if size)
    return f"{words}; {result['size']:,} parameters without embeddings"


def _suggestion_words(suggestion: dict[str, Any], seq_len: int) -> str:
    def settings(law: dict[str, Any]) -> str:
        sequences = max(1, round(law["batch_tokens"] / seq_len))
        return f"optimizer.lr={law['lr']:.2g} batch.global={sequences}"

    words = f"{settings(suggestion)}, for AdamW, by the Step Law"
    words += f"\n{settings(suggestion['deepseek'])}, by DeepSeek's law"
    if suggestion["extrapolates"]:
        words += f"\nThat extrapolates in {' and '.join(suggestion['extrapolates'])}, "
        words += "so check it with `tokenmill sweep`."
    return words


def _stage_facts(stages: list[dict[str, Any]]) -> dict[str, str]:
    if len(stages) <= 1:
        return {}
    facts = {}
    for stage in stages:
        steps = "to the deadline" if stage["steps"] is None else f"{stage['steps']:,} steps"
        frozen = ", ".join(stage["freeze"]) or "nothing"
        facts[f"stage {stage['name']}"] = f"{steps}, {stage['optimizer']}, frozen: {frozen}"
    return facts


def _layout_facts(result: dict[str, Any]) -> dict[str, str]:
    facts = {}
    parallel = result["parallel"]
    if result["devices"] > 1:
        facts["layout"] = result["layout"]
    if parallel["pipeline"] > 1:
        facts["bubble"] = f"{result['pipeline_bubble']:.1%} of a step"
    traffic = result["traffic_bytes"]
    sent = [f"{in_bytes(size)} {kind}" for kind, size in traffic.items() if size]
    if sent:
        facts["traffic"] = f"{', '.join(sent)}, from each device in a step"
    return facts


def _proposal_words(proposal: dict[str, Any]) -> str:
    if proposal["overrides"] is None:
        return "none fits; use more devices, or a shorter data.seq_len"
    if not proposal["overrides"]:
        return "this one, by estimate"
    words = f"{proposal['layout']} under {proposal['engine']}"
    words += f", in {proposal['memory_bytes'] / 2**30:.1f} GiB"
    if proposal["speedup"]:
        words += f", an estimated {proposal['speedup']:.2f} times as fast"
    return f"{words}:\n{' '.join(proposal['overrides'])}"


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on all visible GPUs, or resume what is in the recipe's output."""
    from tokenmill.train import pretrain
    from tokenmill.train.distributed import launcher

    arguments = [recipe, *(overrides or ())]
    pretrain.check(arguments)
    launcher.spread_over_gpus(["-m", "tokenmill.train.pretrain", *arguments])
    pretrain.main(arguments)


def doctor(
    bench: Annotated[
        bool, typer.Option("--bench", help="Measure devices, links and disks, under any launcher.")
    ] = False,
    disk: Annotated[
        list[Path] | None, typer.Option(help="A folder whose disk to measure; by default this one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show devices, versions and kernels, and how to get the missing ones."""
    from tokenmill.train.distributed import launcher

    folders = disk or [Path.cwd()]
    missing = [folder for folder in folders if not folder.is_dir()]
    if missing:
        raise InputError(
            f"--disk {missing[0]} is no folder. Name one on the disk that will hold data or "
            "checkpoints."
        )
    if bench:
        flags = [f"--disk={folder}" for folder in folders]
        if as_json:
            flags.append("--json")
        launcher.join(["doctor", "--bench", *flags])
    from tokenmill.tools import machine_bench
    from tokenmill.tools.doctor import examine

    findings = examine()
    rows = machine_bench.bench(folders) if bench else []
    launcher.leave()
    if rows is None:  # only the main rank reports
        return None
    slow = machine_bench.outliers(rows)
    if as_json:
        measured = {"bench": rows, "outliers": slow} if bench else {}
        return print_json(findings | measured)
    print_facts(findings)
    for row in rows:
        link = f", all-reduce {row['all_reduce_gb_s']:.2f} GB/s" if row["all_reduce_gb_s"] else ""
        stdout.print(
            f"{row['host']} rank {row['rank']}: {row['matmul_tflops']:.3g} TFLOP/s{link}; "
            f"{row['folder']} writes {row['write_gb_s']:.2f} GB/s, reads {row['read_gb_s']:.2f} "
            f"GB/s, has {row['free_gib']:.0f} GiB free"
        )
    if len(rows) > len(folders):  # several ranks
        stdout.print("\n".join(f"Outlier: {line}" for line in slow) or "No outliers.")
