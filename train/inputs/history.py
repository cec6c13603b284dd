"""What a run remembers of its data: contents, the validation set, and what earlier runs read."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.files import digest_of
from tokenmill.common.run_layout import STATE, run_of
from tokenmill.data import order as stored_order
from tokenmill.data.chat.rows import IN_ROWS_OF
from tokenmill.data.order import Order, SeenSource, ValidationSet
from tokenmill.release.card import Training
from tokenmill.release.locate import model_folder
from tokenmill.release.megatron import checkpoint_in
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.inputs.stage_data import StageData

log = logging.getLogger(__name__)

VALIDATION_TOKENS = 2**18
TRAINING, VALIDATION = "train", "valid"


def seen_in(stages: list[StageData]) -> dict[str, SeenSource]:
    return {
        f"{role}/{source.key}": SeenSource(source.name, source.spec.shown_path, source.content)
        for stage in stages
        for role, sources in ((TRAINING, stage.train), (VALIDATION, stage.valid))
        for source in sources
    }


def with_contents(order: Order, step: int, stages: list[StageData], branching: bool) -> Order:
    """The order with each source's content, which must be what the run has read or validated on."""
    now = seen_in(stages)
    for key in _read_so_far(order, step):
        name = f"{TRAINING}/{key}"
        if name in order.seen and name in now:
            _require_same(now[name], order.seen[name], TRAINING)
    if not branching:
        _require_same_validation(_of_role(now, VALIDATION), _of_role(order.seen, VALIDATION))
    return replace(order, seen=_of_role(order.seen, TRAINING) | now)


def _read_so_far(order: Order, step: int) -> set[str]:
    return {key for segment in order.up_to(step).segments for key in segment.weights}


def _of_role(seen: dict[str, SeenSource], role: str) -> dict[str, SeenSource]:
    return {name: source for name, source in seen.items() if name.startswith(role)}


def _require_same_validation(now: dict[str, SeenSource], before: dict[str, SeenSource]) -> None:
    for name, earlier in before.items():
        if name in now:
            _require_same(now[name], earlier, VALIDATION)
            continue
        for source in now.values():  # a change may have given it another key
            if (source.path, source.name) == (earlier.path, earlier.name):
                _require_same(source, earlier, VALIDATION)


def _require_same(source: SeenSource, earlier: SeenSource, role: str) -> None:
    if role == TRAINING:
        use = "has read"
        fix = "Restore it, or start a new run with init_from."
    else:
        use = "validates on"
        fix = "Restore it, or name other data.valid under another path."
    if source.content.digest != earlier.content.digest:
        raise InputError(f"{source.path} has changed: it is not the data that the run {use}. {fix}")
    if source.content.was_written_since(earlier.content):
        raise InputError(
            f"{source.path}, which the run {use}, has been written to, and is too large to "
            f"compare whole. {fix} If its content is the same, put a copy in its place."
        )


def check_sources(order: Order, step: int, stages: list[StageData], branching: bool) -> None:
    """A source may move, come or go.

    One whose content changed would be read from its start again, so it is refused.
    """
    now = {source.key: source for stage in stages for source in stage.train}
    named = {spec.shown_path for stage in stages for spec in stage.stage.data.train}
    read = {key: order.sources[key] for key in _read_so_far(order, step)}
    gone = [old for key, old in read.items() if key not in now]
    gone_while_in_use = [
        order.sources[key] for key in order.segment_of(step).weights if key not in now
    ]

    for key, source in now.items():
        path = source.spec.shown_path
        if key in order.sources:
            if order.sources[key].path != path:
                log.info(f"{source.name} has moved from {order.sources[key].path} to {path}.")
            continue
        # The sources that this one may be a changed form of.
        suspects = [old for old in gone if old.path == path]
        suspects += [old for old in read.values() if old.opening == source.stream.opening]
        if not branching:
            suspects += [old for old in gone_while_in_use if old.path not in named]
        # The same conversations, in rows of another length.
        conversations = key.partition(IN_ROWS_OF)[0]
        if any(old.partition(IN_ROWS_OF)[0] == conversations for old in read):
            log.warning(f"{source.name} is packed into new rows, so conversations may repeat.")
            continue
        if suspects:
            raise InputError(
                f"{path} ({len(source.stream):,} tokens) is not the data that the run has read "
                f"from {suspects[0].path} ({suspects[0].tokens:,} tokens), so tokens could come "
                "twice. Restore those files. "
                "To add data, list it as a further source; to drop a source, give it the weight 0."
            )
        log.info(f"{source.name} is a new source, and is read from its start.")


def with_one_validation(
    recipe: Recipe, stages: list[StageData], order: Order
) -> tuple[list[StageData], Order]:
    """Keep the validation tokens the same, whatever stages and resumes do to blend and batch."""
    if order.begun_as == 1:
        return stages, order
    earlier = order.validation
    request = digest_of(recipe.validation.tokens, recipe.validation.batches)
    tokens = earlier.tokens if earlier and earlier.request == request else _tokens_asked_for(recipe)

    without_own = [data for data in stages if not data.stage.data.valid]
    sources = without_own[0].valid if without_own else []
    if earlier and earlier.weights and without_own:
        at_hand = {source.key: source for source in sources}
        if earlier.weights.keys() <= at_hand.keys():
            sources = [
                replace(at_hand[key], weight=weight) for key, weight in earlier.weights.items()
            ]
        else:
            log.warning(
                "The run's held-out data has left the recipe, "
                "so valid_loss is now that of other tokens."
            )

    stages = [data if data.stage.data.valid else replace(data, valid=sources) for data in stages]
    validation = ValidationSet(request, tokens, {source.key: source.weight for source in sources})
    return stages, replace(order, validation=validation)


def _tokens_asked_for(recipe: Recipe) -> int:
    settings = recipe.validation
    if settings.tokens:
        return settings.tokens
    if settings.batches:
        first = recipe.all_stages[0]
        return settings.batches * first.batch.global_ * first.data.seq_len
    return VALIDATION_TOKENS


def validation_tokens(recipe: Recipe, order: Order) -> list[int]:
    """By stage."""
    if order.validation:
        return [order.validation.tokens for _ in recipe.all_stages]
    # A run of format 1 counts in the batches of each stage.
    batches = recipe.validation.batches or 1
    return [
        recipe.validation.tokens or batches * stage.batch.global_ * stage.data.seq_len
        for stage in recipe.all_stages
    ]


def first_order(recipe: Recipe, stages: list[StageData]) -> Order:
    """A new run's order, with no steps yet.

    A run that starts from another's weights first reads what that one has not read.
    """
    order = Order(recipe.seed, recipe.data.shuffle, recipe.longest_seq_len)
    found = _order_of(recipe.init_from)
    if found is None:
        return order
    earlier, step = found
    sources = {source.key: source for stage in stages for source in stage.train}
    readings = {
        key: reading for key, reading in earlier.readings_after(step).items() if key in sources
    }
    if not readings:
        return order
    order = replace(order, salt=f"+{digest_of(earlier.seed, earlier.salt, step)}")

    # A shuffle moves whole blocks, so it can go on only with the same blocks.
    is_shuffled = order.shuffle != "none"
    fills_a_block = all(len(source.stream) >= earlier.block for source in sources.values())
    has_one_shuffle = not any(each.longer_block for each in earlier.up_to(step).segments)
    takes_blocks = earlier.block % order.block == 0 and fills_a_block and has_one_shuffle
    if order.shuffle != earlier.shuffle or (is_shuffled and not takes_blocks):
        for key, reading in readings.items():
            share = min(1.0, reading.tokens / len(sources[key].stream))
            log.warning(
                f"{recipe.init_from} has read {share:.0%} of {sources[key].name}. With another "
                "data.seq_len or data.shuffle that part cannot be left for last, "
                "so it repeats at random."
            )
        return order

    unfinished = {
        key: reading
        for key, reading in readings.items()
        if reading.tokens < earlier.epoch_tokens(key)
    }
    for key in readings.keys() - unfinished.keys():
        log.warning(
            f"{recipe.init_from} has read all of {sources[key].name}, so this run repeats it."
        )
    return replace(order, block=earlier.block if is_shuffled else order.block, inherited=unfinished)


def note_repeats(recipe: Recipe, order: Order) -> None:
    """Say whether this run repeats what the run behind `init_from` has read."""
    for key, tokens in order.tokens_by_source(order.steps).items():
        if key not in order.inherited:
            continue
        passed = math.ceil(order.inherited[key].tokens / order.block) * order.block
        unread = max(0, order.epoch_tokens(key) - passed)
        said = (
            f"{order.sources[key].name} begins with the {unread:,} tokens that {recipe.init_from} "
            "has not read"
        )
        if tokens > unread:
            log.warning(f"{said}, and then repeats data which that run has seen.")
        else:
            log.info(f"{said}.")


def _order_of(model: str | None) -> tuple[Order, int] | None:
    """The data order behind a run's weights, and their step."""
    if model is None or not Path(model).exists() or checkpoint_in(model):
        return None
    folder = model_folder(model, weights=False)
    step = Training.of(folder, "").step
    for place in (folder / STATE, run_of(folder)):
        if step and place and (place / stored_order.NAME).is_file():
            return Order.load(place), step
    return None
