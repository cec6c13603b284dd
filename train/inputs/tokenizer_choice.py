"""Which tokenizer a run has, and that its data and its starting model agree with it."""

import logging
from collections.abc import Iterable
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.sources import Catalog, Scan
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer
from tokenmill.release.load import tokenizer_of
from tokenmill.release.locate import model_folder
from tokenmill.release.megatron import checkpoint_in
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.inputs.stage_data import all_specs

log = logging.getLogger(__name__)


def base_model(recipe: Recipe, checkpoint: Path | None) -> str | Path | None:
    """The model whose tokenizer a run takes: the `checkpoint` that it resumes, or `init_from`."""
    if checkpoint:
        return checkpoint
    if checkpoint_in(recipe.init_from):  # Megatron's checkpoints have no tokenizer
        return None
    return recipe.init_from


def resolve_tokenizer(
    recipe: Recipe, catalog: Catalog, base: str | Path | None
) -> Tokenizer | None:
    """The recipe's, else that of the model `base`, else the packed data's.

    A packed tokenizer that extends the model's takes its place.
    """
    scans = {spec.path: catalog.scan(spec) for spec in all_specs(recipe)}
    packed = {path: scan for path, scan in scans.items() if scan.manifest}
    of_base = tokenizer_of(model_folder(base, weights=False)) if base else None

    if of_base and recipe.tokenizer:
        tokenizer = _on_top_of(of_base, load_tokenizer(recipe.tokenizer), recipe, base)
        if catalog.as_in_format_1:  # as the run stored it
            tokenizer = of_base
    elif of_base:
        tokenizer = _largest(of_base, packed.values())
    else:
        where = recipe.tokenizer or next((scan.tokenizer for scan in packed.values()), None)
        if where is None:
            return None
        tokenizer = load_tokenizer(where)
        if not recipe.tokenizer:
            tokenizer = _largest(tokenizer, packed.values())

    for path, scan in packed.items():
        if not scan.is_made_with(tokenizer):
            default_origin = base if of_base else next(iter(packed.values())).tokenizer
            origin = recipe.tokenizer or default_origin
            raise InputError(
                f"{path} was packed with another tokenizer than {origin}. "
                f"Pack the text again with that one, or train with {scan.tokenizer}."
            )

    _take_chat_template(tokenizer, packed)
    separator = _separator_id(recipe, packed.values(), tokenizer)
    if separator is not None:
        # A model from elsewhere knows its own first token, and so does one whose tokenizer starts
        # every text with it. Any other only ever sees the separator before a document.
        starts_prompts = bool(tokenizer.prompt_start) and not catalog.as_in_format_1
        has_own_start = bool(recipe.init_from) or starts_prompts
        began_otherwise = of_base is not None and of_base.first_id != separator
        tokenizer.separate_with(separator, also_first=not (has_own_start or began_otherwise))
    return tokenizer


def _separator_id(recipe: Recipe, packed: Iterable[Scan], tokenizer: Tokenizer) -> int | None:
    """The recipe's, else the packed data's, if the tokenizer has that id."""
    candidates = [recipe.data.separator]
    candidates += [scan.manifest.separator for scan in packed if scan.manifest]
    return next((id_ for id_ in candidates if id_ is not None and id_ < tokenizer.size), None)


def _largest(tokenizer: Tokenizer, scans: Iterable[Scan]) -> Tokenizer:
    for scan in scans:
        assert scan.tokenizer is not None
        if not scan.is_made_with(tokenizer):
            larger = load_tokenizer(scan.tokenizer)
            if tokenizer.vocabulary.items() <= larger.vocabulary.items():
                larger.settings = tokenizer.settings | larger.settings
                tokenizer = larger
    return tokenizer


def _take_chat_template(tokenizer: Tokenizer, packed: dict[str, Scan]) -> None:
    """The model must be prompted with the template that its conversations were packed with."""
    templates = {
        path: load_tokenizer(scan.tokenizer).settings.get("chat_template")
        for path, scan in packed.items()
        if scan.tokenizer and scan.holds_conversations
    }
    if not templates:
        return
    (first, template), *others = templates.items()
    for path, other in others:
        if other != template:
            raise InputError(
                f"{first} and {path} were packed with different chat templates. Pack one again."
            )
    if tokenizer.settings.get("chat_template") not in (None, template):
        log.warning(f"The model's chat template gives way to the one that {first} was packed with.")
    tokenizer.settings["chat_template"] = template


def _on_top_of(
    of_base: Tokenizer, named: Tokenizer, recipe: Recipe, base: str | Path | None
) -> Tokenizer:
    if not of_base.vocabulary.items() <= named.vocabulary.items():
        raise InputError(
            f"The tokenizer {recipe.tokenizer} is not the one of {base}, and does not extend it. "
            "Leave `tokenizer` out of the recipe, or use `tokenmill tokenizer --extend`."
        )
    # Such as a chat template that only the model's folder has.
    named.settings = of_base.settings | named.settings
    return named
