"""A recipe's data, stage by stage: its tokenizer, its sources opened and checked, and its order planned."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill import InputError
from tokenmill.data.batches import RowFormat
from tokenmill.data.order import KnownSource, Order
from tokenmill.data.planner import Demand, plan_order
from tokenmill.data.sources import Catalog, Scan, Source, file_identities, refuse_overlap
from tokenmill.data.spec import SourceSpec
from tokenmill.data.split import split
from tokenmill.data.tokenizer import Tokenizer, load_tokenizer
from tokenmill.release.load import tokenizer_of
from tokenmill.release.locate import model_folder
from tokenmill.train.recipe import Data, Recipe, Stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageData:
    stage: Stage
    train: list[Source]
    valid: list[Source]
    rows: RowFormat


def all_specs(recipe: Recipe) -> list[SourceSpec]:
    return [spec for stage in recipe.all_stages for spec in stage.data.train + stage.data.valid if spec.weight != 0]


def scan_all(recipe: Recipe, as_in_format_1: bool = False) -> dict[tuple[str, str | None], Scan]:
    """The headers and digests of all its data, which one rank reads for the catalogs of all."""
    catalog = Catalog(as_in_format_1=as_in_format_1)
    for spec in all_specs(recipe):
        for part in catalog.scan(spec).parts:
            _ = part.contents
    return catalog.scans


def resolve_tokenizer(recipe: Recipe, catalog: Catalog, base: str | Path | None) -> Tokenizer | None:
    """The recipe's, else that of the model it starts from, else the packed data's. All of them must agree."""
    packed = {spec.path: scan for spec in all_specs(recipe) if (scan := catalog.scan(spec)).manifest}
    own = tokenizer_of(model_folder(base, weights=False)) if base else None
    where = recipe.tokenizer or (None if own else next((scan.tokenizer for scan in packed.values()), None))
    tokenizer = load_tokenizer(where) if where else own
    if tokenizer is None:
        return None
    if own and not own.vocabulary.items() <= tokenizer.vocabulary.items():
        raise InputError(f"The tokenizer {where} is not the one of {base}. Leave `tokenizer` out of the recipe.")
    if own and catalog.as_in_format_1:  # as the run stored it
        tokenizer = own
    elif own and tokenizer is not own:  # such as a chat template that only the model's folder has
        tokenizer.settings = own.settings | tokenizer.settings
    for path, scan in packed.items():
        if not _made_with(scan, tokenizer):
            raise InputError(
                f"{path} was packed with another tokenizer than {where or base}. "
                f"Pack the text again with that one, or train with {scan.tokenizer}."
            )
    separators = [recipe.data.separator, *(scan.manifest.separator for scan in packed.values() if scan.manifest)]
    if (separator := next((id_ for id_ in separators if id_ is not None and id_ < tokenizer.size), None)) is not None:
        # A model from elsewhere knows its own first token, and so does one whose tokenizer starts every text with it.
        # Any other only ever sees the separator before a document.
        has_own_start = bool(recipe.init_from) or (bool(tokenizer.prompt_start) and not catalog.as_in_format_1)
        tokenizer.separate_with(separator, also_first=not has_own_start and (own is None or own.first_id == separator))
    return tokenizer


def _made_with(scan: Scan, tokenizer: Tokenizer) -> bool:
    """Special tokens that were added since do not change what the data means."""
    assert scan.manifest is not None and scan.tokenizer is not None
    if scan.manifest.tokenizer_fingerprint == tokenizer.fingerprint:
        return True
    packed = load_tokenizer(scan.tokenizer).vocabulary
    is_part = packed.items() <= tokenizer.vocabulary.items()
    return is_part and tokenizer.vocabulary.keys() - packed.keys() <= tokenizer.special_tokens.keys()


def open_stages(recipe: Recipe, catalog: Catalog, tokenizer: Tokenizer | None, vocab_size: int) -> list[StageData]:
    separator, first_id = recipe.data.separator, None
    if separator is None and tokenizer:
        separator = tokenizer.id_of("eos_token")
    if tokenizer and tokenizer.prompt_start and tokenizer.first_id != separator and not catalog.as_in_format_1:
        first_id = tokenizer.first_id
    opened = [_train_and_valid(stage.data, catalog, separator) for stage in recipe.all_stages]
    implied = [valid for stage, (_, valid) in zip(recipe.all_stages, opened, strict=True) if not stage.data.valid]
    stages: list[StageData] = []
    for stage, (train, valid) in zip(recipe.all_stages, opened, strict=True):
        data, without_first_id = stage.data, set()
        if not data.valid and not catalog.as_in_format_1:  # one validation set for the whole run
            valid = next(filter(None, implied), [])
        for source in train + valid:
            if first_id not in source.stream.sample(vocab_size) and first_id is not None:
                without_first_id.add(source.stream.fingerprint)
            if (data.isolate_documents or data.mask_borders) and not source.stream.indexed and separator is None:
                raise InputError(f"{source.spec.path} stores no document borders. Set data.separator, or `tokenizer`.")
        rows = RowFormat(
            data.seq_len,
            vocab_size,
            separator,
            isolate_documents=data.isolate_documents,
            mask_borders=data.mask_borders,
            separator_first=data.separator_first,
            first_id=first_id,
            without_first_id=frozenset(without_first_id),
        )
        if stage.fresh_data:
            refuse_overlap([source for earlier in stages for source in earlier.train], train)
        stages.append(StageData(stage, train, valid, rows))
    return stages


def _train_and_valid(data: Data, catalog: Catalog, separator: int | None) -> tuple[list[Source], list[Source]]:
    train = catalog.open(data.train)
    if data.split:
        parts = [(source, split(source.stream, data.shares, separator, source.name)) for source in train]
        valid = [replace(source, stream=streams[1]) for source, streams in parts if len(streams[1]) > 1]
        return [replace(source, stream=streams[0]) for source, streams in parts], valid
    with_held_out = [s for s in data.train if s.weight != 0 and any(part.held_out for part in catalog.scan(s).parts)]
    valid = catalog.open(data.valid or with_held_out, held_out=True)
    trained = {file for source in train for file in file_identities(source)} if valid else set()
    for source in valid:
        if trained & file_identities(source).keys():
            log.warning(f"{source.spec.path} is both trained and validated on, so the validation loss will flatter.")
    return train, valid


def demand_of(stage: Stage, weights: dict[str, float], max_epochs: dict[str, float]) -> Demand:
    batch, budget = stage.batch, stage.budget
    return Demand(
        batch.global_, stage.data.seq_len, budget.steps, budget.tokens, weights, max_epochs, batch.ramp_phases
    )


def resolve_order(recipe: Recipe, stages: list[StageData], earlier: Order, step: int) -> Order:
    demands, known = [], dict[str, KnownSource]()
    for data in stages:
        stage, default_epochs = data.stage, data.stage.data.max_epochs or math.inf
        known |= {s.key: KnownSource(s.name, s.spec.path, len(s.stream), s.stream.opening) for s in data.train}
        weights = {source.key: source.weight for source in data.train}
        epochs = {source.key: float(source.spec.max_epochs or default_epochs) for source in data.train}
        demands.append(demand_of(stage, weights, epochs))
    return plan_order(earlier, step, known, demands, recipe.data.skip_batches)
