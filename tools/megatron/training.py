"""The flags for data, batch, optimizer, schedule, budget and logs."""

import math
import re
from itertools import pairwise
from typing import Any

from tokenmill import InputError
from tokenmill.common.schema import parse_number
from tokenmill.tools.megatron.translation import Translation
from tokenmill.train.config.recipe import Recipe

UNITS = ("iters", "samples", "tokens")
STYLES = ("cosine", "linear", "constant", "wsd")


def map_data(translation: Translation) -> None:
    translation.put_count("data.seq_len", "seq-length")
    if translation.words("data-path"):
        translation.put("data.train", _blend(translation.words("data-path")), "data-path")
        split = " ".join(translation.words("split")) or translation.text("split", "969,30,1")
        translation.put("data.split", ",".join(re.findall(r"[.0-9]+", split)) or split, "split")
        reason = "--data-path names the data too; keep one of the two"
        translation.refuse(reason, "train-data-path", "valid-data-path")
    else:
        for key, flag in (("data.train", "train-data-path"), ("data.valid", "valid-data-path")):
            translation.put(key, _blend(translation.words(flag)) or None, flag)
        translation.skip("Megatron ignores it without --data-path", "split")
    translation.skip("--set data.train names the data", "mock-data")
    # Megatron repeats each source as often as it takes. `put` would drop the None.
    translation.values["data"]["max_epochs"] = None
    translation.put_switch("data.mask_borders", "eod-mask-loss")
    _map_document_isolation(translation)


def _map_document_isolation(translation: Translation) -> None:
    mask = "reset-attention-mask"
    positions = "reset-position-ids"
    resets_mask = translation.switch(mask)
    if resets_mask:
        translation.put("data.isolate_documents", True, mask, positions)
        # In Megatron, a separator ends its document.
        translation.put("data.separator_first", False)
    translation.skip("only learned positions read it", positions)
    is_learned = translation.get("model.position_embedding_type") == "learned"
    if is_learned and resets_mask != translation.switch(positions):
        reason = (
            f"attention and learned positions restart together; give --{mask} and --{positions}"
        )
        translation.refuse(reason, mask, positions)


def _blend(words: list[str]) -> list[Any]:
    if len(words) == 1 and re.match(r"[\d.]+ ", words[0]):  # a whole blend in quotes
        words = words[0].split()
    weights = [parse_number(word) for word in words[::2]]
    if len(words) % 2 or None in weights:
        return [{"path": word} for word in words]
    pairs = zip(weights, words[1::2], strict=True)
    return [{"path": path, "weight": weight} for weight, path in pairs]


def map_batch(translation: Translation, replicas: int) -> None:
    translation.put_count("batch.global", "global-batch-size")
    translation.put_count("batch.micro", "micro-batch-size")
    if translation.words("step-batch-size-schedule"):
        _map_batch_steps(translation)
    if translation.get("batch.global") is None:
        translation.require("micro-batch-size")
        translation.put("batch.global", translation.get("batch.micro") * replicas)
        translation.notes.append(
            f"Without --global-batch-size, the batch is the micro-batch times the {replicas} "
            "replica(s) of this launch. Give the flag to fix it for any other."
        )
    words = translation.words("rampup-batch-size")
    if words:
        if not re.fullmatch(r"\d+(_\d+)*( \d+(_\d+)*){2}", " ".join(words)):
            raise InputError(
                f"--rampup-batch-size is {' '.join(words)!r}. Give the start, increment and "
                "samples."
            )
        start, increment, samples = map(int, words)
        if samples and start != translation.get("batch.global"):
            ramp = {
                "start": start,
                "increment": increment,
                "tokens": samples * translation.get("data.seq_len"),
            }
            translation.put("batch.ramp", ramp, "rampup-batch-size")
        translation.skip("the batch starts at its full size", "rampup-batch-size")


def _map_batch_steps(translation: Translation) -> None:
    flag = "step-batch-size-schedule"
    thresholds = []  # in tokens
    sizes = []
    for pair in " ".join(translation.words(flag)).replace(",", " ").split():
        tokens, _, size = pair.partition(":")
        thresholds.append(parse_number(tokens) or 0)
        sizes.append(parse_number(size) or 0)

    intervals = {after - before for before, after in pairwise(thresholds)}
    increments = {after - before for before, after in pairwise(sizes)}
    is_even = len(intervals) == 1 and len(increments) == 1
    if (
        not is_even
        or thresholds[0] != 0
        or translation.get("batch.global") not in (None, sizes[-1])
    ):
        reason = (
            "batch.ramp grows from token 0 to the full batch in equal steps; stages do the rest"
        )
        translation.refuse(reason, flag)
        return
    translation.put("batch.global", sizes[-1])
    ramp = {"start": sizes[0], "increment": increments.pop(), "tokens": thresholds[-1]}
    translation.put("batch.ramp", ramp, flag)


def map_optimizer(translation: Translation) -> None:
    translation.put_number("optimizer.lr", "lr")
    betas = [translation.number("adam-beta1", 0.9), translation.number("adam-beta2", 0.999)]
    translation.put("optimizer.betas", betas, "adam-beta1", "adam-beta2")
    translation.put_number("optimizer.eps", "adam-eps", default=1e-8)
    translation.put_number("optimizer.weight_decay", "weight-decay", default=0.01)
    translation.put_number("optimizer.clip", "clip-grad", default=1.0)
    peak = translation.number("lr")
    floor = translation.number("min-lr", 0)
    if floor > peak:
        raise InputError(f"--min-lr ({floor}) is above --lr ({peak}). Lower it.")
    translation.put("schedule.min_lr_ratio", floor / peak if peak else 0, "min-lr")
    if peak:
        _map_decoupled_lr(translation, peak=peak, floor=floor)
    translation.skip("Megatron ignores it without --decoupled-lr", "decoupled-min-lr")


def _map_decoupled_lr(translation: Translation, peak: float, floor: float) -> None:
    """The separate learning rate of the embeddings and the head."""
    own_peak = translation.number("decoupled-lr")
    if own_peak is None:
        return
    scale = own_peak / peak
    translation.put("optimizer.lr_scale.embeddings", scale, "decoupled-lr", "decoupled-min-lr")
    if not translation.get("model.tie_word_embeddings"):
        translation.put("optimizer.lr_scale.head", scale)

    own_floor = translation.number("decoupled-min-lr", floor)
    scaled_floor = own_peak * floor / peak
    if not math.isclose(own_floor, scaled_floor, rel_tol=1e-3):
        reason = (
            "all learning rates fall to the same share of their peak; "
            f"--decoupled-min-lr {scaled_floor:.4g} is that share"
        )
        flag = "decoupled-min-lr" if "decoupled-min-lr" in translation.given else "decoupled-lr"
        translation.refuse(reason, flag)


def _in_all_units(stem: str) -> list[str]:
    return [f"{stem}-{unit}" for unit in UNITS]


def map_schedule(translation: Translation) -> None:
    """Megatron's scheduler counts samples, so an iteration is a full batch even within a ramp."""
    batch_size = translation.get("batch.global")
    seq_len = translation.get("data.seq_len")
    per_step = {"iters": 1, "samples": batch_size, "tokens": batch_size * seq_len}
    iters = translation.count("train-iters")
    samples = translation.count("train-samples")
    tokens = translation.count("train-tokens")
    if not (iters or samples or tokens) or (iters and samples):
        raise InputError(
            "The flags must give the run's length. Give one of --train-iters and --train-samples."
        )
    translation.put("budget.steps", iters, "train-iters")
    sample_tokens = samples * seq_len if samples else None
    limits = [limit for limit in (sample_tokens, tokens) if limit]
    translation.put("budget.tokens", min(limits, default=None), "train-samples", "train-tokens")

    # Tokens beat the other units. Of those, Megatron reads the one that the run's length is in.
    if iters:
        units = ["tokens", "iters"]
        run_steps = iters
    elif samples:
        units = ["tokens", "samples"]
        run_steps = samples / batch_size
    else:
        units = ["tokens", "iters", "samples"]
        run_steps = tokens / per_step["tokens"]
    readable = {unit: per_step[unit] for unit in units}

    horizon = _steps(translation, "lr-decay", readable) or run_steps
    warmup = _warmup_steps(translation, horizon, readable)
    style = translation.text("lr-decay-style", "linear").lower()
    if style not in STYLES:
        translation.refuse(f"the styles are {', '.join(STYLES)}", "lr-decay-style")
    translation.put("schedule.name", style, "lr-decay-style")
    translation.put(
        "schedule.warmup_steps", warmup, "lr-warmup-fraction", *_in_all_units("lr-warmup")
    )
    translation.put("schedule.decay_steps", horizon, *_in_all_units("lr-decay"))

    cooldown_flags = ["lr-wsd-decay-style", *_in_all_units("lr-wsd-decay")]
    if style == "wsd":
        cooldown = _steps(translation, "lr-wsd-decay", readable) or 0
        translation.put("schedule.cooldown", cooldown / horizon, *cooldown_flags)
        is_linear = translation.text("lr-wsd-decay-style", "exponential") == "linear"
        if not (is_linear and 0 < cooldown <= horizon - warmup):
            reason = (
                "WSD needs --lr-wsd-decay-style linear, and a cooldown that starts after the "
                "warm-up"
            )
            translation.refuse(reason, "lr-decay-style")
    translation.skip("Megatron ignores it without --lr-decay-style WSD", *cooldown_flags)
    _map_cyclic_budget(translation, horizon)


def _steps(translation: Translation, stem: str, per_step: dict[str, int]) -> Any:
    """The length in steps that a flag --STEM-UNIT gives, or None.

    `per_step` holds the units that Megatron reads, in order of precedence.
    """
    units = list(per_step)
    given = [unit for unit in units if translation.number(f"{stem}-{unit}") is not None]
    for unit in UNITS:
        flag = f"{stem}-{unit}"
        if unit not in units and translation.number(flag):
            translation.refuse(f"Megatron does not mix units; give --{stem}-{units[1]}", flag)
    if not given:
        return None
    return translation.number(f"{stem}-{given[0]}") / per_step[given[0]]


def _warmup_steps(translation: Translation, horizon: float, per_step: dict[str, int]) -> float:
    fraction = translation.number("lr-warmup-fraction")
    warmup: float = _steps(translation, "lr-warmup", per_step) or 0
    if not warmup:
        warmup = (fraction or 0) * horizon
    elif fraction is not None:
        translation.refuse(
            "another flag gives the warm-up too; keep one of the two", "lr-warmup-fraction"
        )
    if warmup >= horizon:
        raise InputError(
            f"The warm-up ({warmup:g} steps) must end before the decay does ({horizon:g}). "
            "Shorten it."
        )
    return warmup


def _map_cyclic_budget(translation: Translation, horizon: float) -> None:
    cyclic = "retro-cyclic-train-iters"
    if (
        translation.switch("retro-add-retriever")
        and translation.text("dataloader-type") == "cyclic"
    ):
        translation.require(cyclic)
        translation.values["budget"] = {}
        translation.put("budget.steps", translation.count(cyclic), cyclic, "dataloader-type")
        translation.put("schedule.decay_steps", horizon, "train-iters", "train-samples")
    translation.skip("Megatron ignores it without a retriever and --dataloader-type cyclic", cyclic)


def describe_cycles(translation: Translation, recipe: Recipe) -> None:
    """Note that a cyclic count sets the run's length, but not its samples or its schedule."""
    steps = recipe.budget.steps
    horizon = recipe.schedule.decay_steps
    if not (steps and horizon and steps == translation.count("retro-cyclic-train-iters")):
        return
    batch_size = recipe.batch.global_
    samples = (
        translation.count("train-samples") or translation.count("train-iters", steps) * batch_size
    )
    idle = 0 if recipe.schedule.name == "constant" else max(0, steps - math.ceil(horizon))
    translation.notes.append(
        f"The budget is {steps:,} steps: {steps * batch_size / samples:.1f} epochs of the "
        f"{samples:,} samples that Megatron cycles through. {idle:,} of the steps "
        f"({idle / steps:.1%}) run at the minimum learning rate. --set "
        f"budget.steps={samples // batch_size} is one epoch."
    )


def map_logs(translation: Translation) -> None:
    translation.put_count("log.every_steps", "log-interval", default=100)
    translation.put_switch("log.param_norm", "log-params-norm")
    translation.put_switch("log.zero_grads", "log-num-zeros-in-grad")
    every = translation.number("eval-interval", 1000)
    batches = translation.number("eval-iters", 100)
    is_on = every and batches
    validation = {"every_steps": every if is_on else None, "batches": batches or 1}
    translation.put("validation", validation, "eval-interval", "eval-iters")
