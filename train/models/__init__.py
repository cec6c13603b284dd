"""The trainer's one view of a model: `adapter.py`.

No other folder of the trainer names a model class.
"""

from pathlib import Path

from tokenmill.data.tokenizer import Tokenizer
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.models.native import NativeAdapter
from tokenmill.train.models.native_config import resolve_config


def adapter_for(
    recipe: Recipe, tokenizer: Tokenizer | None, base: str | Path | None
) -> ModelAdapter:
    """`base` is the model that supplies what the recipe leaves out."""
    neighbors = recipe.retrieval.neighbors if recipe.retrieval else 0
    return NativeAdapter(resolve_config(recipe, tokenizer, base), neighbors)
