"""A recipe's data, stage by stage: its sources opened and checked, and its order planned."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tokenmill import InputError
from tokenmill.data.batches import SequenceFormat
from tokenmill.data.chat.rows import ConversationRows
from tokenmill.data.order import KnownSource, Order
from tokenmill.data.planner import Demand, plan_order
from tokenmill.data.sources import (
    Catalog,
    Scan,
    Source,
    file_identities,
    refuse_overlap,
    reweighted,
)
from tokenmill.data.spec import SourceSpec
from tokenmill.data.split import split
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.train.config.combinations import check_takes_conversations
from tokenmill.train.config.recipe import DataConfig, Recipe, Stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageData:
    stage: Stage
    train: list[Source]
    valid: list[Source]
    sequences: SequenceFormat

    @cached_property
    def scored(self) -> list[Source]:
        """The validation sources, as this stage reads them. All stages may share `valid`."""
        return [_in_rows(source, self.sequences.seq_len, is_needed=False) for source in self.valid]


def all_specs(recipe: Recipe) -> list[SourceSpec]:
    specs = [spec for stage in recipe.all_stages for spec in stage.data.train + stage.data.valid]
    return [spec for spec in specs if spec.weight != 0]


def scan_all(recipe: Recipe, as_in_format_1: bool = False) -> dict[tuple[str, str | None], Scan]:
    """The headers and digests of all its data, which one rank reads for the catalogs of all."""
    catalog = Catalog(as_in_format_1=as_in_format_1)
    for spec in all_specs(recipe):
        for part in catalog.scan(spec).parts:
            _ = part.contents  # computed now, it travels with the scan
    return catalog.scans


def open_stages(
    recipe: Recipe, catalog: Catalog, tokenizer: Tokenizer | None, vocab_size: int
) -> list[StageData]:
    separator = recipe.data.separator
    if separator is None and tokenizer:
        separator = tokenizer.id_of("eos_token")
    first_id = None
    if (
        tokenizer
        and tokenizer.prompt_start
        and tokenizer.first_id != separator
        and not catalog.as_in_format_1
    ):
        first_id = tokenizer.first_id

    opened = [
        (stage, *_train_and_valid(stage.data, catalog, separator)) for stage in recipe.all_stages
    ]
    held_out = (valid for stage, _, valid in opened if valid and not stage.data.valid)
    first_held_out = next(held_out, [])
    stages: list[StageData] = []
    for stage, train, valid in opened:
        # One validation set for the whole run.
        if not stage.data.valid and not catalog.as_in_format_1:
            valid = first_held_out
        sequences = _sequence_format(stage.data, train + valid, vocab_size, separator, first_id)
        if stage.fresh_data:
            refuse_overlap([source for earlier in stages for source in earlier.train], train)
        rows = [_in_rows(source, stage.data.seq_len) for source in train]
        stages.append(StageData(stage, rows, valid, sequences))
    _note_rows_of_several_lengths(stages)
    if any(data.sequences.has_conversations for data in stages):
        check_takes_conversations(recipe)
    return stages


def _in_rows(source: Source, seq_len: int, is_needed: bool = True) -> Source:
    """Conversations are packed into sequences. Plain text stays as it is."""
    if not source.stream.holds_conversations:
        return source
    rows = ConversationRows(source.stream, seq_len)
    if rows.too_long:
        kind = "conversations" if is_needed else "validation conversations"
        problem = (
            f"{rows.too_long:,} of the {rows.too_long + rows.kept:,} {kind} of {source.name} are "
            f"longer than data.seq_len ({seq_len:,}), and are left out. "
            f"The longest has {rows.longest:,} tokens."
        )
        if is_needed and not rows.kept:
            raise InputError(f"{problem} Raise data.seq_len.")
        log.warning(problem)
    return replace(source, stream=rows)


def _note_rows_of_several_lengths(stages: list[StageData]) -> None:
    lengths = defaultdict(set)
    for source in (source for data in stages for source in data.train):
        if isinstance(source.stream, ConversationRows):
            lengths[source.stream.opening, source.name].add(source.stream.seq_len)
    for (_, name), own in lengths.items():
        if len(own) > 1:
            log.warning(
                f"{name} is packed into rows anew for each data.seq_len, and its epochs are "
                "counted for each. So a later stage may repeat conversations of an earlier one."
            )


def _sequence_format(
    data: DataConfig,
    sources: list[Source],
    vocab_size: int,
    separator: int | None,
    first_id: int | None,
) -> SequenceFormat:
    needs_boundaries = data.isolate_documents or data.mask_borders
    without_first_id = set()
    for source in sources:
        sample = source.stream.sample(vocab_size)  # which refuses ids beyond the vocabulary
        if source.stream.holds_conversations:
            continue
        if first_id is not None and first_id not in sample:
            without_first_id.add(source.stream.fingerprint)
        if needs_boundaries and not source.stream.indexed and separator is None:
            raise InputError(
                f"{source.spec.path} stores no document boundaries. "
                "Set data.separator, or `tokenizer`."
            )
    return SequenceFormat(
        seq_len=data.seq_len,
        vocab_size=vocab_size,
        separator=separator,
        isolate_documents=data.isolate_documents,
        mask_borders=data.mask_borders,
        separator_first=data.separator_first,
        first_id=first_id,
        has_conversations=any(source.stream.holds_conversations for source in sources),
        without_first_id=frozenset(without_first_id),
    )


def _train_and_valid(
    data: DataConfig, catalog: Catalog, separator: int | None
) -> tuple[list[Source], list[Source]]:
    """A source with 0 in data.weights is still validated on, which shows what is forgotten."""
    train, valid = _all_sources(data, catalog, separator)
    return reweighted(train, data.weights) if data.weights else train, valid


def _all_sources(
    data: DataConfig, catalog: Catalog, separator: int | None
) -> tuple[list[Source], list[Source]]:
    train = catalog.open(data.train)
    if data.split:
        return _split(train, data.shares, separator)

    def has_held_out(spec: SourceSpec) -> bool:
        return spec.weight != 0 and any(part.held_out for part in catalog.scan(spec).parts)

    valid = catalog.open(data.valid or list(filter(has_held_out, data.train)), held_out=True)
    if valid:
        _warn_of_shared_files(train, valid)
    return train, valid


def _split(
    sources: list[Source], shares: list[float], separator: int | None
) -> tuple[list[Source], list[Source]]:
    train = []
    valid = []
    for source in sources:
        to_train, to_validate, _ = split(source.stream, shares, separator, source.name)
        train.append(replace(source, stream=to_train))
        if len(to_validate) > 1:
            valid.append(replace(source, stream=to_validate))
    return train, valid


def _warn_of_shared_files(train: list[Source], valid: list[Source]) -> None:
    trained = {file for source in train for file in file_identities(source)}
    for source in valid:
        if trained & file_identities(source).keys():
            log.warning(
                f"{source.spec.path} is both trained and validated on, "
                "so the validation loss will flatter."
            )


def demand_of(stage: Stage, sources: Sequence[Source] = ()) -> Demand:
    usual_epochs = stage.data.max_epochs or math.inf
    return Demand(
        batch_size=stage.batch.global_,
        seq_len=stage.data.seq_len,
        steps=stage.budget.steps,
        tokens=stage.budget.tokens,
        weights={source.key: source.weight for source in sources},
        max_epochs={
            source.key: float(source.spec.max_epochs or usual_epochs) for source in sources
        },
        ramp=stage.batch.ramp_phases,
    )


def resolve_order(recipe: Recipe, stages: list[StageData], earlier: Order, step: int) -> Order:
    """The first `step` steps stay those of `earlier`."""
    known = {
        source.key: KnownSource(
            source.name, source.spec.shown_path, len(source.stream), source.stream.opening
        )
        for data in stages
        for source in data.train
    }
    demands = [demand_of(data.stage, data.train) for data in stages]
    return plan_order(earlier, step, known, demands, recipe.data.skip_batches)
