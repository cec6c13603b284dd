"""A rehearsal's figures, for JSON and as tables."""

from typing import Any

from tokenmill.scripts.rehearsal import estimate
from tokenmill.scripts.rehearsal.checks import problems_of
from tokenmill.scripts.rehearsal.ledger import Phase, Work
from tokenmill.scripts.rehearsal.step import Rehearsal

GB, TFLOP = 1e9, 1e12
SHOWN_KERNELS, SHOWN_BUILDS = 12, 4


def figures_of(rehearsal: Rehearsal) -> dict[str, Any]:
    """All are for one step on one device."""
    job = rehearsal.job
    runtime = job.runtime
    ledger = rehearsal.ledger
    seconds = estimate.seconds_by_part(job, ledger)
    step_seconds = sum(seconds.values())
    tokens = estimate.tokens_per_device(job)
    traffic = [
        {"gb": amount / GB, "launches": ledger.launches[entry], **vars(entry)}
        for entry, amount in sorted(ledger.amounts.items(), key=lambda item: -item[1])
        if entry.work in (Work.COMPILED, Work.EAGER, Work.COLLECTIVE)
    ]
    return {
        "devices": runtime.devices,
        "engine": runtime.engine,
        "precision": runtime.number_formats,
        "attention": runtime.attention,
        "compiled": runtime.compiled,
        "micro_batch": runtime.micro_batch_sizes[0],
        "tokens": tokens,
        "graphs": rehearsal.traced_graphs,
        "lowered_graphs": len(rehearsal.graphs),
        "graph_breaks": sum(rehearsal.graph_breaks.values()),
        "host_syncs": ledger.syncs.total(),
        "launches": ledger.launches.total(),
        "matmul_tflop": ledger.total(Phase.MODEL, Work.MATMUL, Work.FP8_MATMUL) / TFLOP,
        "fp8_matmul_tflop": ledger.total(Phase.MODEL, Work.FP8_MATMUL) / TFLOP,
        "attention_tflop": estimate.mixer_flops(job) / TFLOP,
        "pointwise_gb": ledger.total(Phase.MODEL, Work.COMPILED, Work.EAGER) / GB,
        "eager_pointwise_gb": ledger.total(Phase.MODEL, Work.EAGER) / GB,
        "optimizer_tflop": ledger.total(Phase.OPTIMIZER, Work.MATMUL) / TFLOP,
        "optimizer_gb": ledger.total(Phase.OPTIMIZER, Work.COMPILED, Work.EAGER) / GB,
        "collective_gb": sum(ledger.total(phase, Work.COLLECTIVE) for phase in Phase) / GB,
        "estimated_ms": {part: 1000 * each for part, each in seconds.items()},
        "estimated_step_ms": 1000 * step_seconds,
        "estimated_mfu": tokens * job.flops_per_token[0] / step_seconds / estimate.PEAK_FLOPS,
        "problems": problems_of(rehearsal),
        "syncs": dict(ledger.syncs),
        "traffic": traffic,
    }


def describe(figures: dict[str, Any]) -> str:
    sections = [
        _summary(figures),
        _costs(figures),
        _traffic(figures["traffic"]),
        _syncs(figures["syncs"]),
    ]
    if "built_kernels" in figures:
        sections.append(_built_kernels(figures["built_kernels"]))
    sections.append(figures["problems"] or ["No problem found."])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _summary(figures: dict[str, Any]) -> list[str]:
    lines = [
        "One step on a fake H100, the first of {devices}: {engine}, {precision}, {attention}",
        "{tokens:,} tokens in micro-batches of {micro_batch}, {launches:,} launches",
    ]
    if figures["compiled"]:
        lines.append(
            "{graphs} graphs traced, {lowered_graphs} lowered, {graph_breaks} graph breaks"
        )
    else:
        lines.append("Not compiled; compile=true rehearses the compiled step")
    return [line.format(**figures) for line in lines]


def _costs(figures: dict[str, Any]) -> list[str]:
    amounts = {
        "matmul": "{matmul_tflop:.1f} TFLOP, {fp8_matmul_tflop:.1f} of them in FP8",
        "attention": "{attention_tflop:.1f} TFLOP",
        "pointwise": "{pointwise_gb:.1f} GB, {eager_pointwise_gb:.1f} of them eager",
        "optimizer": "{optimizer_tflop:.1f} TFLOP and {optimizer_gb:.1f} GB",
    }
    lines = [f"{'':12}{'counted':42}{'estimated ms':>12}"]
    for part, amount in amounts.items():
        lines.append(f"{part:12}{amount.format(**figures):42}{figures['estimated_ms'][part]:12.1f}")
    lines.append(f"{'collectives':12}{figures['collective_gb']:.1f} GB, taken to be hidden")
    lines.append(f"{'step':12}{'':42}{figures['estimated_step_ms']:12.1f}")
    return [*lines, f"Estimated MFU: {figures['estimated_mfu']:.1%}"]


def _traffic(rows: list[dict[str, Any]]) -> list[str]:
    lines = [f"{'GB':>7}{'launches':>10}  {'phase':11}{'source':36}kernel (--json lists all)"]
    for row in rows[:SHOWN_KERNELS]:
        lines.append("{gb:7.2f}{launches:10}  {phase:11}{source:35} {kernel:.70}".format(**row))
    return lines


def _syncs(syncs: dict[str, int]) -> list[str]:
    return [
        f"Host syncs: {sum(syncs.values())}",
        *(f"{count:7}  {place}" for place, count in syncs.items()),
    ]


def _built_kernels(rows: list[dict[str, Any]]) -> list[str]:
    """Those that need most, by target."""
    built = sorted((row for row in rows if "error" not in row), key=lambda row: -row["registers"])
    lines = [
        f"{len(built)} kernels built",
        f"{'target':8}{'shared bytes':>14}{'registers':>11}{'spilled bytes':>15}",
    ]
    template = "{target:8}{shared_bytes:14,}{registers:11}{spilled_bytes:15,}  {kernel:.70}"
    for target in sorted({row["target"] for row in built}):
        of_target = [row for row in built if row["target"] == target]
        lines += [template.format(**row) for row in of_target[:SHOWN_BUILDS]]
    return lines
