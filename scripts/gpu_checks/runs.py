"""What the checks share: short runs, and how far two results lie apart."""

import contextlib
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.common.patching import environment
from tokenmill.common.run_layout import METRICS, read_metrics
from tokenmill.common.yaml_files import setting
from tokenmill.scripts.measure import throughput
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.monitor.metrics import Metrics
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import load_recipe, recipe_from

ON_GPU = torch.cuda.is_available()
HALF_TOLERANCE = 2e-2

# What was checked, the error (None if it could not run), and the largest error allowed.
Finding = tuple[str, float | None, float]


def relative(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


class Runs:
    """Short runs on real text: of one small recipe, or of a shipped one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokens = throughput.write_tokens(None, folder / "tokens.bin")

    def __call__(
        self, name: str, isolate: bool = False, /, model: Any = None, **settings: Any
    ) -> Tensor:
        """Each step's loss and gradient norm, as two rows."""
        shape = {
            "hidden_size": 256 if ON_GPU else 32,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 8192,
            "num_hidden_layers": 2,
            "qk_norm": True,
            "initializer_range": 0.05,
        }
        data = {"seq_len": 1024 if ON_GPU else 32, "train": str(self.tokens), "max_epochs": None}
        values = {
            "output": str(self.folder / name),
            "model": shape | (model or {}),
            # A line break, for many short documents.
            "data": data | {"isolate_documents": isolate, "separator": 199},
            "batch": {"global": 4, "micro": 2},
            "budget": {"steps": 6},
            "log": {"every_steps": 1, "trackers": []},
            "precision": "fp32",
            "tf32": False,
            "attention": "sdpa",
            "compile": False,
        }
        records = _train_quietly(recipe_from(values | settings))
        losses = [record["loss"] or math.nan for record in records]
        grad_norms = [record["grad_norm"] or math.nan for record in records]
        return torch.tensor([losses, grad_norms])

    def shipped(self, name: str, overrides: Sequence[str]) -> list[Metrics]:
        """Train or resume a shipped recipe on this text, and give each step's metrics so far."""
        own = [
            setting("output", self.folder / name),
            setting("data.train", self.tokens),
            "data.max_epochs=null",
            "log.every_steps=1",
        ]
        return _train_quietly(load_recipe(name, [*own, *overrides]))


def _train_quietly(recipe: Recipe) -> list[Metrics]:
    with contextlib.redirect_stdout(io.StringIO()), environment():
        train(recipe)
    return read_metrics(Path(str(recipe.output), METRICS))


def worst(actual: Tensor, expected: Tensor) -> float:
    return (actual / expected - 1).abs().max().item()
