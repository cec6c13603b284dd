"""The trainer's one view of a model: `adapter.py`.

No other folder of the trainer names a model class.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import stock as native_forms
from tokenmill.release.compatibility import ONLY_FOR_TRAINING
from tokenmill.release.load import is_multimodal, stored_config, tokenizer_of, whole_config
from tokenmill.release.locate import model_folder
from tokenmill.release.megatron import checkpoint_in
from tokenmill.release.megatron.model import MegatronModel
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.config.spellings import (
    CONTEXT_FIELDS,
    MODEL_TYPE,
    NATIVE,
    is_stock,
    native_kinds,
)
from tokenmill.train.models import native_config, stock_config
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.models.field_changes import SCALED_FROM_TRAINED_LENGTH
from tokenmill.train.models.native import NativeAdapter
from tokenmill.train.models.stock import StockAdapter
from tokenmill.train.models.vocabulary import Growth, require_room

LENGTH = "max_position_embeddings"
TRAINED_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class SavedModel:
    """The model in the checkpoint that a run resumes from."""

    folder: Path
    recipe: Recipe
    is_own: bool  # the checkpoint is this run's, and not another's that it branches off


def adapters_by_stage(recipe: Recipe, model: ModelAdapter) -> list[ModelAdapter]:
    """The same parameters, under each stage's RoPE, windows and length."""
    adapters = []
    trained = recipe.all_stages[0].data.seq_len
    for number, stage in enumerate(recipe.all_stages):
        rope = stage.model.get("rope_parameters", {})
        is_scaled = rope.get("rope_type") in SCALED_FROM_TRAINED_LENGTH
        if is_scaled and recipe.init_from and TRAINED_LENGTH not in rope:
            raise InputError(
                f"{rope['rope_type']} scales from the length that {recipe.init_from} was trained "
                f"on. Give that as stages.{number}.model.rope_parameters.{TRAINED_LENGTH}."
            )
        if stage.model or stage.data.seq_len > trained:
            model = model.with_context(stage.model, trained, stage.data.seq_len)
        trained = max(trained, stage.data.seq_len)
        adapters.append(model)
    return adapters


def adapter_for(
    recipe: Recipe, tokenizer: Tokenizer | None, saved: SavedModel | None = None
) -> ModelAdapter:
    """The native model is faster, so it also trains the stock models that it can compute."""
    if saved:
        return _resumed(recipe, tokenizer, saved)
    base = recipe.init_from
    if base is None:
        if is_stock(recipe.model):
            return StockAdapter(stock_config.new_config(recipe, tokenizer), recipe.model)
        return _native(recipe, tokenizer, base=None)
    megatrons = checkpoint_in(base)
    if megatrons:
        fields = native_config.with_stored(recipe, MegatronModel(megatrons).fields())
        return _native(replace(recipe, model=fields), tokenizer, base=None)
    growth = Growth.between(tokenizer_of(model_folder(base, weights=False)), tokenizer)
    if _needs_stock_adapter(recipe, base):
        return _stock_on_top_of(base, recipe.model, recipe, tokenizer, growth)
    return _native(recipe, tokenizer, base, growth)


def _resumed(recipe: Recipe, tokenizer: Tokenizer | None, saved: SavedModel) -> ModelAdapter:
    """A resumed run stays on the kind of adapter, native or stock, that it began with."""
    growth = Growth.between(tokenizer_of(saved.folder), tokenizer)
    if growth:
        raise InputError(
            f"The tokenizer has {len(growth.pieces):,} tokens more than that of {saved.folder}, "
            "and a run's vocabulary is fixed. Start a new run, with that in init_from."
        )
    earlier = saved.recipe.model
    if is_stock(earlier):
        changes = {
            name: value for name, value in recipe.model.items() if earlier.get(name) != value
        }
        recipe = replace(recipe, model=earlier | recipe.model)
        return _stock_on_top_of(saved.folder, changes, recipe, tokenizer)
    if saved.is_own:  # a stage that is added may be longer, and states that length itself
        recipe = replace(recipe, model={LENGTH: earlier[LENGTH]} | recipe.model)
    # A run from scratch takes its fields from the recipe alone, so a dropped one shows as a change.
    if not (recipe.init_from or recipe.resume_from or saved.recipe.init_from):
        return _native(recipe, tokenizer, base=None)
    # These come from the earlier recipe, not from config.json: a stock one has no place for
    # ONLY_FOR_TRAINING, and a stage may have changed the context and the length.
    kept = [*ONLY_FOR_TRAINING, *((*CONTEXT_FIELDS, LENGTH) if saved.is_own else ())]
    fields = {name: earlier[name] for name in kept if name in earlier}
    return _native(recipe, tokenizer, saved.folder, earlier=fields)


def _needs_stock_adapter(recipe: Recipe, base: str) -> bool:
    if MODEL_TYPE in recipe.model:
        return is_stock(recipe.model)
    config = stored_config(base)
    if config.model_type == NATIVE:
        return False
    # Published GLM models have tensors for predicting further tokens, which ours has no place for.
    if is_multimodal(whole_config(base)) or config.model_type == "glm4_moe":
        return True
    try:
        native_forms.fields_from(config)
    except ValueError:
        return True
    others = recipe.model.keys() - native_kinds().keys()
    return any(hasattr(config, name) for name in others)


def _native(
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    base: str | Path | None,
    growth: Growth | None = None,
    earlier: dict[str, Any] | None = None,
) -> NativeAdapter:
    config, as_it_came = native_config.resolve(recipe, tokenizer, base, growth, earlier)
    neighbors = recipe.retrieval.neighbors if recipe.retrieval else 0
    return NativeAdapter(config, neighbors, as_it_came, growth, recipe.transfer)


def _stock_on_top_of(
    base: str | Path,
    changes: dict[str, Any],
    recipe: Recipe,
    tokenizer: Tokenizer | None,
    growth: Growth | None = None,
) -> StockAdapter:
    least = tokenizer.size if tokenizer and growth else None
    config = stock_config.config_on_top_of(base, changes, recipe, least)
    require_room(config.vocab_size, tokenizer, is_trained=True)
    adapter = StockAdapter(config, recipe.model, growth)
    adapter.require_shapes_of(base)
    return adapter
