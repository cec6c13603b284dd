"""What a run remembers of its data: each source's content, its validation set, and what earlier runs have read."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from tokenmill import InputError
from tokenmill.data import order as stored_order
from tokenmill.data.files import digest_of
from tokenmill.data.order import Order, SeenSource, ValidationSet
from tokenmill.release.card import Training
from tokenmill.release.locate import model_folder, run_of
from tokenmill.train.checkpoint import STATE
from tokenmill.train.recipe import Recipe
from tokenmill.train.stage_data import StageData

log = logging.getLogger(__name__)

VALIDATION_TOKENS = 2**18
TRAINING, VALIDATION = "train", "valid"


def seen_in(stages: list[StageData]) -> dict[str, SeenSource]:
    return {
        f"{role}/{source.key}": SeenSource(source.name, source.spec.path, source.content)
        for stage in stages
        for role, sources in ((TRAINING, stage.train), (VALIDATION, stage.valid))
        for source in sources
    }


def with_contents(order: Order, step: int, stages: list[StageData], branching: bool) -> Order:
    """The order with the content of each source, which must be what the run has read or validated on."""
    now, read = seen_in(stages), {key for segment in order.up_to(step).segments for key in segment.weights}
    for name, earlier in order.seen.items():
        role, _, key = name.partition("/")
        if not (key in read if role == TRAINING else not branching):
            continue
        if source := now.get(name):
            _require_same(source, earlier, role)
        elif role == VALIDATION:
            for other, source in now.items():
                if other.startswith(VALIDATION) and (source.path, source.name) == (earlier.path, earlier.name):
                    _require_same(source, earlier, role)
    trained_earlier = {name: source for name, source in order.seen.items() if name.startswith(TRAINING)}
    return replace(order, seen=trained_earlier | now)


def _require_same(source: SeenSource, earlier: SeenSource, role: str) -> None:
    if role == TRAINING:
        use, fix = "has read", "Restore it, or start a new run with init_from."
    else:
        use, fix = "validates on", "Restore it, or name other data.valid under another path."
    if source.content.digest != earlier.content.digest:
        raise InputError(f"{source.path} has changed: it is not the data that the run {use}. {fix}")
    if source.content.was_written_since(earlier.content):
        raise InputError(
            f"{source.path}, which the run {use}, has been written to, and is too large to compare whole. {fix} "
            "If its content is the same, put a copy in its place."
        )


def with_one_validation(recipe: Recipe, stages: list[StageData], order: Order) -> tuple[list[StageData], Order]:
    """Whatever stages and resumes do to the blend and the batch, the validation loss stays that of the same tokens."""
    if order.begun_as == 1:
        return stages, order
    settings, first, earlier = recipe.validation, recipe.all_stages[0], order.validation
    request = digest_of(settings.tokens, settings.batches)
    if earlier and earlier.request == request:
        tokens = earlier.tokens
    elif settings.batches and not settings.tokens:
        tokens = settings.batches * first.batch.global_ * first.data.seq_len
    else:
        tokens = settings.tokens or VALIDATION_TOKENS

    implied = [data for data in stages if not data.stage.data.valid]
    sources = implied[0].valid if implied else []
    if earlier and earlier.weights and implied:
        at_hand = {source.key: source for source in sources}
        if earlier.weights.keys() <= at_hand.keys():
            sources = [replace(at_hand[key], weight=weight) for key, weight in earlier.weights.items()]
        else:
            log.warning("The run's held-out data has left the recipe, so valid_loss is now that of other tokens.")
    stages = [data if data.stage.data.valid else replace(data, valid=sources) for data in stages]
    validation = ValidationSet(request, tokens, {source.key: source.weight for source in sources})
    return stages, replace(order, validation=validation)


def first_order(recipe: Recipe, stages: list[StageData]) -> Order:
    """Empty. A run that starts from another's weights reads first what that one has not read."""
    order = Order(recipe.seed, recipe.data.shuffle, recipe.longest_seq_len)
    if (found := _order_of(recipe.init_from)) is None:
        return order
    earlier, step = found
    sources = {source.key: source for stage in stages for source in stage.train}
    readings = {key: reading for key, reading in earlier.readings_after(step).items() if key in sources}
    if not readings:
        return order
    order = replace(order, salt=f"+{digest_of(earlier.seed, earlier.salt, step)}")
    # A shuffle moves whole blocks, so it can go on only with the same blocks.
    takes_blocks = earlier.block % order.block == 0 and all(len(s.stream) >= earlier.block for s in sources.values())
    if order.shuffle != earlier.shuffle or not (takes_blocks or order.shuffle == "none"):
        for key, reading in readings.items():
            share = min(1.0, reading.tokens / len(sources[key].stream))
            log.warning(
                f"{recipe.init_from} has read {share:.0%} of {sources[key].name}. With another data.seq_len or "
                "data.shuffle that part cannot be left for last, so it repeats at random."
            )
        return order
    block = order.block if order.shuffle == "none" else earlier.block
    unfinished = {key: reading for key, reading in readings.items() if reading.tokens < earlier.epoch_tokens(key)}
    for key in readings.keys() - unfinished.keys():
        log.warning(f"{recipe.init_from} has read all of {sources[key].name}, so this run repeats it.")
    return replace(order, block=block, inherited=unfinished)


def note_repeats(recipe: Recipe, order: Order) -> None:
    """Of what the run that `init_from` names has read."""
    last = order.segments[-1]
    for key, tokens in last.cursors_after(last.steps).items():
        if reading := order.inherited.get(key):
            unread = max(0, order.epoch_tokens(key) - math.ceil(reading.tokens / order.block) * order.block)
            said = f"{order.sources[key].name} begins with the {unread:,} tokens that {recipe.init_from} has not read"
            if tokens > unread:
                log.warning(f"{said}, and then repeats what that has.")
            else:
                log.info(f"{said}.")


def _order_of(model: str | None) -> tuple[Order, int] | None:
    """The data order behind a run's weights, and their step."""
    if model is None or not Path(model).exists():
        return None
    folder = model_folder(model, weights=False)
    step = Training.of(folder, "").step
    for place in (folder / STATE, run_of(folder)):
        if step and place and (place / stored_order.NAME).is_file():
            return Order.load(place), step
    return None
