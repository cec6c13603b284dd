"""What a given step of a run trained on, read again from the data."""

from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.data.sources import Catalog
from tokenmill.data.summary import passages
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.search import likely_origin
from tokenmill.train.inputs.history import with_contents
from tokenmill.train.inputs.stage_data import open_stages
from tokenmill.train.inputs.tokenizer_choice import base_model, resolve_tokenizer


def replay(run: Path, step: int) -> dict[str, Any]:
    recipe = RunFolder(run).recipe()
    if recipe is None:
        raise InputError(
            f"{run} is no run's folder, and --step needs one. Give the `output` of a recipe."
        )
    order = Order.load(run)
    catalog = Catalog(as_in_format_1=order.begun_as == 1)
    if not 1 <= step <= order.steps:
        raise InputError(f"{run} has the steps 1 to {order.steps:,}. Give --step one of those.")
    origin = likely_origin(recipe)
    base = base_model(recipe, origin.path if origin else None)
    tokenizer = resolve_tokenizer(recipe, catalog, base)
    stages = open_stages(recipe, catalog, tokenizer, recipe.model["vocab_size"])
    # Refuses data that is no longer what the step read.
    with_contents(order, step, stages, branching=True)
    streams = {source.key: source.stream for stage in stages for source in stage.train}
    sources: dict[str, list[dict[str, Any]]] = {}
    for index, (key, start) in enumerate(order.windows(step)):
        if key not in streams:
            raise InputError(
                f"{order.sources[key].path} has changed or left the recipe since step {step}. "
                "Restore it."
            )
        shard, offset, _ = next(streams[key].pieces(start, 1))
        tokens = streams[key].read(start, order.segment_of(step).seq_len + 1)
        sample = {
            "row": index,
            "file": str(shard.tokens.path),
            "offset": offset,
            "tokens": tokens.tolist(),
        }
        if streams[key].is_masked:
            is_target = streams[key].is_target(start, len(tokens))
            sample["is_target"] = is_target.tolist()
            if tokenizer:
                sample["passages"] = passages(tokenizer, tokens, is_target)
        if tokenizer:
            sample["text"] = tokenizer.decode(tokens)
        sources.setdefault(order.sources[key].name, []).append(sample)
    return {"step": step, "sources": sources}
