#!/usr/bin/env python3
"""Train every causal language model of the installed Transformers at toy size, on the CPU.

A model passes if its first loss is the stock class's, if a run that pauses and resumes on two
sharded processes follows one process, and if its checkpoint and final/ give the run's validation
loss in a process without tokenmill. Otherwise it must be refused, with a reason. Exits with 1 if
one does neither, or if fewer than 85% of all pass.
"""

import argparse
import contextlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from toy_models import MODEL_TYPES, VOCAB, NoToy, save_toy
from walk_rank import launch
from workers import WorkerDied, Workers

from tokenmill import InputError, api

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "open-models.md"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # the tolerances are a CPU's
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
SEQ_LEN = 24
BATCH = 4
STEPS = 4
PAUSE = 2  # two steps follow: the first shows the weights that were read, the second the moments
SEPARATOR = 2
TOLERANCE = 1e-4
BF16_TOLERANCE = 3e-2
LEAST_PASSING = 0.85


class Mismatch(Exception):
    pass


class Refused(Exception):
    pass


@dataclass
class Finding:
    model_type: str
    refusal: str | None = None
    failure: str | None = None
    features: dict[str, str | None] = field(default_factory=dict)  # None, or why it is refused


class Walk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ranks = Workers(HERE / "walk_rank.py", count=2)
        self.reference = Workers(HERE / "walk_reference.py")
        random = np.random.default_rng(0)
        # Ids at either end are left to the toys' special tokens.
        self.tokens = random.integers(SEPARATOR + 1, VOCAB - 8, (STEPS + 1) * BATCH * SEQ_LEN + 1)
        self.tokens[random.random(len(self.tokens)) < 0.1] = SEPARATOR
        self.valid = self.tokens[-(BATCH * SEQ_LEN + 1) :]
        np.save(folder / "train.npy", self.tokens[: -BATCH * SEQ_LEN].astype(np.uint16))
        np.save(folder / "valid.npy", self.valid.astype(np.uint16))
        self.runs = folder / "runs"
        self.source = self.runs / "source"

    def close(self) -> None:
        self.ranks.close()
        self.reference.close()

    def verdict(self, model_type: str, features: list[str]) -> Finding:
        shutil.rmtree(self.runs, ignore_errors=True)
        verdict = Finding(model_type)
        doing = "the basics"
        try:
            save_toy(model_type, self.source)
            self.check_basics()
            for doing in features:
                try:
                    FEATURES[doing](self)
                    verdict.features[doing] = None
                except (Refused, InputError) as refusal:
                    verdict.features[doing] = self.plainly(refusal)
        except NoToy as error:
            verdict.refusal = self.refusal_without_toy(model_type)
            verdict.failure = None if verdict.refusal else str(error)
        except Refused as refusal:
            verdict.refusal = self.plainly(refusal)
        except Exception as error:  # a model's code may raise anything
            cause = str(error) if isinstance(error, WorkerDied | Mismatch) else repr(error)
            verdict.failure = f"In {doing}: {cause}"
        return verdict

    def plainly(self, refusal: Exception) -> str:
        return str(refusal).replace(str(self.source), "The model").splitlines()[0]

    def refusal_without_toy(self, model_type: str) -> str | None:
        """With no checkpoint to start from, the type is tried from scratch."""
        try:
            model = {"model_type": model_type, "vocab_size": VOCAB}
            api.plan(api.recipe_from(self.recipe("scratch", init_from=None, model=model)))
        except InputError as refusal:
            return f"Tried only from scratch: {self.plainly(refusal)}"
        return None

    # What every model must do.

    def check_basics(self) -> None:
        alone = self.train("alone")
        first = self.windows(self.tokens[: BATCH * SEQ_LEN + 1])
        expected = self.reference.call(folder=str(self.source), documents=first, is_source=True)
        require_close("The first loss", alone["loss"][:1], [expected])

        self.train("sharded", ranks=True, engine="fsdp2", checkpoint={"pause_at_step": PAUSE})
        sharded = self.train("sharded", ranks=True, engine="fsdp2")
        require_same_curve(sharded, alone)
        run = self.runs / "sharded"
        for saved in (run / "final", max((run / "checkpoints").glob("step-*"))):
            loss = self.reference.call(folder=str(saved), documents=self.windows(self.valid))
            require_close(f"The loss of {saved.name}", [loss], sharded["valid_loss"][-1:])
        self.alone = alone

    # What it may also do.

    def check_isolation(self) -> None:
        data = self.data() | {"isolate_documents": True, "separator_first": False}
        isolated = self.train("isolated", data=data, budget={"steps": 1})
        documents = []
        for window in self.windows(self.tokens[: BATCH * SEQ_LEN + 1]):
            starts = [at + 1 for at, id_ in enumerate(window[:-2]) if id_ == SEPARATOR]
            documents += [window[a : b + 1] for a, b in pairwise([0, *starts, SEQ_LEN])]
        expected = self.reference.call(folder=str(self.source), documents=documents, is_source=True)
        require_close("The isolated loss", isolated["loss"], [expected])

    def check_bf16(self) -> None:
        """With Muon and recomputation, as a large run has it."""
        optimizer = {"name": "muon", "lr": 1e-3}
        rounded = self.train(
            "bf16", precision="bf16", optimizer=optimizer, activation_checkpointing=True
        )
        require_close("The first loss", rounded["loss"][:1], self.alone["loss"][:1], BF16_TOLERANCE)
        require_close("The last loss", rounded["loss"][-1:], self.alone["loss"][-1:], 0.1)

    def check_layout(self, **layout: Any) -> None:
        shutil.rmtree(self.runs / "layout", ignore_errors=True)
        require_same_curve(self.train("layout", ranks=True, **layout), self.alone)

    def check_tools(self) -> None:
        final = self.runs / "alone" / "final"
        scores = api.evaluate(final, tokens=str(self.folder / "valid.npy"), context=SEQ_LEN)
        loss = scores["results"]["perplexity"]["loss"]
        require_close("The loss of eval", [loss], self.alone["valid_loss"][-1:])
        api.export(final, "hub", self.runs / "exported")
        cost = api.quantize(final, 8, self.runs / "small", tokens=str(self.folder / "valid.npy"))
        perplexities = [cost["perplexity_after"]], [cost["perplexity_before"]]
        require_close("The quantized perplexity", *perplexities, BF16_TOLERANCE)

    def check_scratch(self) -> None:
        """From the fields of the source's config.json, and with the class's own initialization."""
        fields = transformers.AutoConfig.from_pretrained(
            self.runs / "alone" / "final"
        ).to_diff_dict()
        trained = self.train("scratch", init_from=None, model=fields, seed=7, budget={"steps": 1})
        torch.manual_seed(7)
        config = transformers.AutoConfig.for_model(**fields)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.runs / "new")
        first = self.windows(self.tokens[: BATCH * SEQ_LEN + 1])
        expected = self.reference.call(folder=str(self.runs / "new"), documents=first)
        require_close("The first loss", trained["loss"], [expected])

    # Runs.

    def data(self) -> dict[str, Any]:
        paths = {part: str(self.folder / f"{part}.npy") for part in ("train", "valid")}
        return paths | {"seq_len": SEQ_LEN, "shuffle": "none", "separator": SEPARATOR}

    def windows(self, tokens: Any) -> list[list[int]]:
        starts = range(0, len(tokens) - 1, SEQ_LEN)
        return [tokens[start : start + SEQ_LEN + 1].tolist() for start in starts]

    def recipe(self, name: str, **changes: Any) -> dict[str, Any]:
        return {
            "output": str(self.runs / name),
            "init_from": str(self.source),
            "data": self.data(),
            "batch": {"global": BATCH, "micro": 2},
            # Under a smaller eps, Adam would blow up the rounding errors of gradients near 0.
            "optimizer": {"lr": 1e-3, "eps": 1e-5},
            "schedule": {"warmup_steps": 0},
            "budget": {"steps": STEPS},
            "precision": "fp32",
            "log": {"every_steps": 1, "trackers": []},
        } | changes

    def train(self, name: str, ranks: bool = False, **changes: Any) -> dict[str, list[float]]:
        """Gives each metric's values."""
        recipe = self.recipe(name, **changes)
        refusal = self.ranks.call(recipe=recipe) if ranks else launch(recipe)
        if refusal:
            raise Refused(refusal)
        curves = defaultdict(list)
        for record in api.metrics(self.runs / name):
            for key, value in record.items():
                curves[key].append(value)
        return curves


FEATURES: dict[str, Callable[[Walk], None]] = {
    "scratch": Walk.check_scratch,
    "isolation": Walk.check_isolation,
    "bf16": Walk.check_bf16,
    "tools": Walk.check_tools,
    "tensor": lambda walk: walk.check_layout(parallel={"tensor": 2}),
    "pipeline": lambda walk: walk.check_layout(parallel={"pipeline": 2}),
    "ddp": lambda walk: walk.check_layout(engine="ddp"),
    "zero2": lambda walk: walk.check_layout(engine="zero2"),
    "zero3": lambda walk: walk.check_layout(engine="zero3"),
    "selective": lambda walk: walk.check_layout(
        engine="zero3", activation_checkpointing="selective"
    ),
    "compile": lambda walk: walk.check_layout(engine="fsdp2", compile=True),
}
IN_THE_TABLE = ("isolation", "tensor", "pipeline")


def require_close(
    what: str, actual: list[float], expected: list[float], tolerance: float = TOLERANCE
) -> None:
    is_whole = len(actual) == len(expected) > 0 and None not in actual
    if not (is_whole and np.allclose(actual, expected, rtol=tolerance, atol=0)):
        raise Mismatch(f"{what} is {actual}, not {expected}.")


def require_same_curve(actual: dict[str, list[float]], expected: dict[str, list[float]]) -> None:
    require_close("The loss", actual["loss"], expected["loss"])
    require_close("The first gradient norm", actual["grad_norm"][:1], expected["grad_norm"][:1])
    # Later ones move with the rounding of the weights, in some toys a hundred times as far.
    require_close("The gradient norm", actual["grad_norm"], expected["grad_norm"], 100 * TOLERANCE)


def table(verdicts: list[Finding]) -> str:
    """The models that can do the same share a row."""
    rows = defaultdict(list)
    refused = defaultdict(list)
    for verdict in verdicts:
        if verdict.refusal:
            # Without the advice at its end, and without Transformers' own words.
            reason = re.split(r"\. [A-Z]|: (?:Class val|ValueE|KeyE)", verdict.refusal)[0]
            reason = re.sub(r"In the recipe's model.*", "Transformers rejects its config", reason)
            reason = reason.removesuffix(".")
            reason = re.sub(r", of type [\w-]+,", "", reason)
            refused[reason].append(f"`{verdict.model_type}`")
        else:
            cells = tuple("no" if verdict.features[name] else "yes" for name in IN_THE_TABLE)
            rows[cells].append(f"`{verdict.model_type}`")
    passing = sum(map(len, rows.values()))
    lines = [
        f"Of the {len(verdicts)} in Transformers {transformers.__version__}, {passing} pass.",
        "",
        "| Isolated documents | Tensor parallel | Pipeline | `model_type` |",
        "|---|---|---|---|",
        *(f"| {' | '.join(key)} | {', '.join(rows[key])} |" for key in sorted(rows, reverse=True)),
        "",
        "| Refused | Why |",
        "|---|---|",
        *(f"| {', '.join(names)} | {reason} |" for reason, names in refused.items()),
    ]
    return "\n".join(lines)


def write_table(verdicts: list[Finding]) -> None:
    start, end = "<!-- models -->\n", "\n\n<!-- end -->"
    before, _, rest = PAGE.read_text("utf-8").partition(start)
    PAGE.write_text(before + start + table(verdicts) + end + rest.partition(end)[2])


def describe(verdict: Finding) -> str:
    if verdict.failure:
        return f"FAILED. {verdict.failure}"
    if verdict.refusal:
        return f"refused: {verdict.refusal}"
    refused = [name for name, refusal in verdict.features.items() if refusal]
    return "passes" + (f"; refused: {', '.join(refused)}" if refused else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default all")
    parser.add_argument("--also", nargs="*", choices=FEATURES, default=IN_THE_TABLE)
    parser.add_argument("--record", type=Path, help="JSON Lines of verdicts, to go on from")
    parser.add_argument("--write", action="store_true", help=f"the table of {PAGE.name}")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    known = {}
    if arguments.record and arguments.record.exists():
        lines = arguments.record.read_text().splitlines()
        known = {each["model_type"]: Finding(**each) for each in map(json.loads, lines)}
    verdicts = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Walk(Path(folder))) as walk:
        for model_type in arguments.model_types or MODEL_TYPES:
            verdict = known.get(model_type)
            if verdict is None or verdict.failure:
                with contextlib.redirect_stdout(io.StringIO()):
                    verdict = walk.verdict(model_type, list(arguments.also))
                if arguments.record:
                    with arguments.record.open("a") as record:
                        print(json.dumps(asdict(verdict)), file=record)
            print(f"{model_type}: {describe(verdict)}", flush=True)
            verdicts.append(verdict)

    failed = sum(bool(verdict.failure) for verdict in verdicts)
    refused = sum(bool(verdict.refusal) for verdict in verdicts)
    passing = len(verdicts) - failed - refused
    print(f"{passing} of {len(verdicts)} pass, {refused} are refused, and {failed} fail.")
    if failed or (not arguments.model_types and passing < LEAST_PASSING * len(verdicts)):
        sys.exit(1)
    if arguments.write:
        write_table(verdicts)


if __name__ == "__main__":
    main()
