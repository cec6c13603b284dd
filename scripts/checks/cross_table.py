#!/usr/bin/env python3
"""Write the tables of docs/supported.md, by asking the trainer about each pair of features."""

import argparse
import functools
import logging
import re
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

from cross_cases import (
    AXES,
    AXIS_OF,
    EXTRAS,
    MAIN,
    SEQ_LEN,
    STEPS,
    Case,
    ordered,
    recipe_of,
    with_needs,
    without,
)

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill import InputError, needs_extra
from tokenmill.common.patching import replaced
from tokenmill.release.compatibility import obstacles
from tokenmill.train.config.combinations import check_takes_conversations
from tokenmill.train.distributed import toolchain
from tokenmill.train.distributed.hardware import GIB, Device, known_device
from tokenmill.train.models import adapter_for
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.setup.settle import settle_runtime

PAGE = Path(__file__).parents[2] / "docs" / "supported.md"
CPU, GPU = Device("cpu", "a CPU", 8 * GIB, False), known_device("H100")
MODELS, ENGINES = list(AXES["model"]), list(AXES["engine"])
OPTIONS = [
    name
    for axis, names in (MAIN | EXTRAS).items()
    if axis not in ("model", "engine")
    for name in [*names][1:]
]
TABLES = re.compile(r"(<!-- (pairs|exports) -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclass(frozen=True)
class Answer:
    refusal: str | None = None
    notices: tuple[str, ...] = ()


@functools.cache
def adapter_of(model: Case) -> ModelAdapter:
    return adapter_for(recipe_of(model), None)


@functools.cache
def ask(case: Case, device: Device = CPU) -> Answer:
    """For two processes, on a machine that has a compiler and FlashAttention."""
    flash = ["flash_attention_2"] if device.kind == "cuda" else []
    said = BufferingHandler(100)
    said.setLevel(logging.WARNING)
    with (
        replaced(toolchain, missing_compiler=lambda _: None, flash_kernels=lambda _: flash),
        replaced(logging.getLogger("tokenmill"), handlers=[said], propagate=False),
    ):
        try:
            case = with_needs(case)
            if "chat" in case:
                check_takes_conversations(recipe_of(case))
            settle_runtime(
                recipe_of(case),
                adapter_of(without(case, *AXES.keys() - {"model", "mlp", "transfer"})),
                device,
                devices=2,
                tokens=STEPS * SEQ_LEN,
                has_conversations="chat" in case,
            )
        except InputError as error:
            # Without the suggested layout, which depends on the processes, or a list of every key.
            return Answer(re.split(" The nearest layout| The keys there are", str(error))[0])
    return Answer(None, tuple(record.getMessage() for record in said.buffer))


def _cell(row: str, column: str, notes: dict[str, int]) -> str:
    if AXIS_OF[row] == AXIS_OF[column]:
        return ""
    case = ordered(row, column)
    if "fp8" in case:
        case = ordered(*case, "compiled")
    has_precision = any(AXIS_OF[name] == "precision" for name in case)
    cpu = ask(case, CPU)
    gpu = ask(case if has_precision else ordered(*case, "bf16"), GPU)
    verdict = {
        (True, True): "**no**",
        (True, False): "GPU",
        (False, True): "CPU",
        (False, False): "yes",
    }
    words = dict.fromkeys(filter(None, (gpu.refusal, cpu.refusal, *gpu.notices, *cpu.notices)))
    marks = ",".join(str(notes.setdefault(each, len(notes) + 1)) for each in words)
    cell = verdict[bool(cpu.refusal), bool(gpu.refusal)]
    return f"{cell} ({marks})" if marks else cell


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (["", *heads], *rows)]
    return "\n".join([lines[0], "|---" * (len(heads) + 1) + "|", *lines[1:]])


def page() -> str:
    with needs_extra("torchao", "The table"):  # or FP8 would show as refused
        import torchao  # noqa: F401
    notes: dict[str, int] = {}
    tables = [
        _table(columns, [[row, *(_cell(row, column, notes) for column in columns)] for row in rows])
        for rows, columns in ((ENGINES + OPTIONS, MODELS), (OPTIONS, ENGINES))
    ]
    below_diagonal = [
        [
            row,
            *(_cell(row, column, notes) if m < n else "" for m, column in enumerate(OPTIONS[:-1])),
        ]
        for n, row in enumerate(OPTIONS)
    ]
    tables.append(_table(OPTIONS[:-1], below_diagonal[1:]))
    in_the_way = {
        model: obstacles(adapter_of((model,)).config, None, is_known=False)
        for model in (*MODELS, "experts", "sigmoid-experts")
    }
    exports = [
        [
            model,
            *(
                f"**no**: `{found[0].partition('=')[0]}`" if found else "yes"
                for found in by_form.values()
            ),
        ]
        for model, by_form in in_the_way.items()
    ]
    filled = {
        "pairs": "\n\n".join(
            [*tables, "\n".join(f"{number}. {words}" for words, number in notes.items())]
        ),
        "exports": _table(list(in_the_way["dense"]), exports),
    }
    return TABLES.sub(
        lambda match: f"{match[1]}{filled[match[2]]}\n\n{match[3]}", PAGE.read_text("utf-8")
    )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    PAGE.write_text(page())
    print(f"Wrote {PAGE}")
