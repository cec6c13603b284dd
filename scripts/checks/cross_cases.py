"""The crossed features, a toy recipe for any choice of them, and few cases that hold every pair."""

import random
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations, product
from pathlib import Path
from typing import Any

from s3_server import BUCKET

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.common.yaml_files import merge
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.recipe_files import recipe_from

Case = tuple[str, ...]  # names of features, at most one of each axis
Values = dict[str, Any]  # as in a recipe's YAML

STEPS = 6
BOUNDARY = 2  # the last step of the first of two stages
SEQ_LEN = 64  # room for two or three short conversations
VOCAB = 300
MODEL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
RECURRENT = {
    "num_hidden_layers": 4,
    "linear_num_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
SPEEDRUN: Values = {
    "num_hidden_layers": 4,
    "layer_pattern": ["attention", "none", "attention", "attention"],
    "hidden_act": "relu2",
    "gated_mlp": False,
    "norm_gain": False,
    "embedding_norm": True,
    "qk_norm": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "key_shift": True,
    "sliding_window": 6,
    "window_pattern": [1, 0.5, None],
    "value_embedding_pattern": [0, None, 1],
    "embedding_shortcut": True,
    "unet_shortcuts": True,
    "final_logit_softcapping": 2.0,
}
HYBRIDS = {
    mixer: {"model": RECURRENT | {"layer_pattern": [mixer, "attention"]}}
    for mixer in ("kda", "gdn", "gla")
}
# Both are only in Transformers, so they train through its classes.
STOCK = {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 6}
STOCK_WITH_EXPERTS = "olmoe"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
SIGMOID_EXPERTS = {"router": "sigmoid", "shared_expert_intermediate_size": 48}
REMOTE = f"s3://{BUCKET}"
# In the first of two stages; otherwise the MLPs.
FROZEN = {"retro": "base"} | dict.fromkeys(HYBRIDS, "attention")

# What each feature sets in the recipe. An axis's first one is the default, and a later axis
# overrides an earlier one.
EXTRAS: dict[str, dict[str, Values]] = {
    "offload": {
        "no-offload": {},
        "offload-optimizer": {"offload": "optimizer", "engine": "zero2"},
        "offload-all": {"offload": "all", "engine": "zero3"},
    },
    "fp8": {"no-fp8": {}, "fp8": {"fp8": True}},
    "softmax": {"full-softmax": {}, "sampled-softmax": {"sampled_softmax": 32}},
    "documents": {"joined": {}, "isolated": {"data": {"isolate_documents": True}}},
}
MAIN: dict[str, dict[str, Values]] = {
    "model": {
        "dense": {},
        "speedrun": {"model": SPEEDRUN},
        **HYBRIDS,
        "retro": {"retrieval": {"chunk_length": 8}},
        "stock": {"model": STOCK},
    },
    "mlp": {
        "one-mlp": {},
        "experts": {"model": EXPERTS},
        "sigmoid-experts": {"model": EXPERTS | SIGMOID_EXPERTS},
    },
    "engine": {
        "ddp": {"engine": "ddp"},
        "zero1": {"engine": "zero1"},
        "zero2": {"engine": "zero2"},
        "zero3": {"engine": "zero3"},
        "fsdp2": {"engine": "fsdp2"},
        "pipeline": {"engine": "ddp", "parallel": {"pipeline": 2}},
        "tensor": {"engine": "ddp", "parallel": {"tensor": 2}},
        "context": {"engine": "fsdp2", "parallel": {"context": 2}},
        "expert": {"engine": "fsdp2", "parallel": {"expert": 2}},
    },
    "optimizer": {name: {"optimizer": {"name": name}} for name in ("adamw", "muon")},
    # What freezes depends on the model, so `recipe_of` sets them.
    "stages": {"one-stage": {}, "two-stages": {}},
    "precision": {precision: {"precision": precision} for precision in ("fp32", "bf16", "fp16")},
    "recompute": {
        "kept": {},
        "selective": {"activation_checkpointing": "selective"},
        "recomputed": {"activation_checkpointing": True},
    },
    "transfer": {
        "untransferred": {},
        "transfer": {"transfer": {"hidden_size": 16, "num_hidden_layers": 1}},
    },
    # These two choose the data's path, so `recipe_of` sets them.
    "data": {"text": {}, "chat": {}},
    "storage": {"local": {}, "remote": {}},
    "compile": {"eager": {}, "compiled": {"compile": True}},
}
RESUME: dict[str, dict[str, Values]] = {"resume": {"resumed-alone": {}, "resumed-elsewhere": {}}}
AXES = EXTRAS | MAIN | RESUME
SETTINGS = {name: values for axis in AXES.values() for name, values in axis.items()}
AXIS_OF = {name: axis for axis, names in AXES.items() for name in names}
ATTEMPTS = 50


def ordered(*names: str) -> Case:
    return tuple(name for name in SETTINGS if name in names)


def without(case: Case, *axes: str) -> Case:
    return tuple(name for name in case if AXIS_OF[name] not in axes)


def with_needs(case: Case) -> Case:
    """Expert parallelism gets experts, unless the case names its kind of MLP."""
    if "expert" in case and without(case, "mlp") == case:
        return ordered(*case, "experts")
    return case


def recipe_of(case: Case, folder: Path = Path(), **changes: Any) -> Recipe:
    """`folder` holds the data."""
    root = REMOTE if "remote" in case else folder
    data = "chat" if "chat" in case else "text"
    values: Values = {
        "model": MODEL | {"vocab_size": 320},
        "data": {"seq_len": SEQ_LEN, "train": f"{root}/{data}", "split": "90,10"},
        "batch": {"global": 8, "micro": 2},
        "optimizer": {"lr": 3e-3, "clip": 0.5},
        "schedule": {"warmup_steps": 2},
        "budget": {"steps": STEPS},
        "validation": {"batches": 1},
        "log": {"every_steps": 1, "trackers": [], "peak_tflops": 1},
        "precision": "fp32",
        "compile": False,
    }
    values = reduce(merge, [*(SETTINGS[name] for name in ordered(*case)), changes], values)
    if "stock" in case and "num_experts" in values["model"]:
        own_fields = {key: value for key, value in values["model"].items() if key not in STOCK}
        values["model"] = own_fields | {"model_type": STOCK_WITH_EXPERTS}
    if "retro" in case:
        values["retrieval"] |= {"store": str(folder / "store"), "embedder": str(folder / "encoder")}
    if "two-stages" in case:
        frozen = next((FROZEN[name] for name in case if name in FROZEN), "mlp")
        first = {"budget": {"steps": BOUNDARY}, "freeze": frozen}
        values |= {
            "budget": {},
            "stages": [first, {"budget": {"steps": STEPS - BOUNDARY}, "fresh_optimizer": True}],
        }
    return recipe_from(values)


def pairs_of(axes: Sequence[Sequence[str]]) -> list[Case]:
    return [
        ordered(*pair) for first, second in combinations(axes, 2) for pair in product(first, second)
    ]


def cases_for(
    axes: Values, is_refused: Callable[[Case], bool], seed: int, compiled: bool = True
) -> list[Case]:
    """Eager cases that hold every valid pair, then a few compiled ones, then the refused pairs."""
    others = [list(names) for axis, names in axes.items() if axis != "compile"]
    chance = random.Random(seed)
    eager = pairs_of(others)
    with_compiler = pairs_of([["compiled"], [name for axis in others for name in axis]])
    pairs = eager + with_compiler if compiled else eager
    refused = [pair for pair in pairs if is_refused(pair)]
    cases = _cover(others, set(eager), set(refused), chance)
    if compiled:
        cases += _cover([*others, ["compiled"]], set(with_compiler), set(refused), chance)
    return cases + refused


def _cover(
    axes: list[list[str]], wanted: set[Case], refused: set[Case], chance: random.Random
) -> list[Case]:
    """Greedy: each case starts from a missing pair, and is the best of some random completions."""

    def gain(names: Sequence[str]) -> float:
        pairs = set(combinations(ordered(*names), 2))
        return -1 if pairs & refused else len(pairs & missing)

    def completed(names: Case) -> Case:
        for axis in chance.sample(axes, len(axes)):
            if not set(axis) & set(names):
                names = max(((*names, name) for name in chance.sample(axis, len(axis))), key=gain)
        return ordered(*names)

    cases = []
    missing = wanted - refused
    while missing:
        start = min(missing)
        best = max((completed(start) for _ in range(ATTEMPTS)), key=gain)
        cases.append(best)
        if gain(best) < 0:
            raise ValueError(
                f"{' with '.join(start)} is not refused, but every case that holds both is."
            )
        missing -= set(combinations(best, 2))
    return cases
