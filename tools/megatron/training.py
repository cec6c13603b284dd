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


def map_data(t: Translation) -> None:
    t.put("data.seq_len", t.count("seq-length"), "seq-length")
    if t.words("data-path"):
        t.put("data.train", _blend(t.words("data-path")), "data-path")
        split = " ".join(t.words("split")) or t.text("split", "969,30,1")
        t.put("data.split", ",".join(re.findall(r"[.0-9]+", split)) or split, "split")
        t.refuse(
            "--data-path names the data too; keep one of the two",
            "train-data-path",
            "valid-data-path",
        )
    else:
        t.put("data.train", _blend(t.words("train-data-path")) or None, "train-data-path")
        t.put("data.valid", _blend(t.words("valid-data-path")) or None, "valid-data-path")
        t.skip("Megatron ignores it without --data-path", "split")
    t.skip("--set data.train names the data", "mock-data")
    t.values["data"]["max_epochs"] = None  # Megatron repeats each source as often as it takes
    t.put("data.mask_borders", t.switch("eod-mask-loss") or None, "eod-mask-loss")
    resets = mask, positions = "reset-attention-mask", "reset-position-ids"
    t.put("data.isolate_documents", t.switch(mask) or None, *resets)
    # In Megatron, a separator ends its document.
    t.put("data.separator_first", False if t.switch(mask) else None)
    t.skip("only learned positions read it", positions)
    if t.get("model.position_embedding_type") == "learned" and t.switch(mask) != t.switch(
        positions
    ):
        t.refuse(
            f"attention and learned positions restart together; give --{mask} and --{positions}",
            *resets,
        )


def _blend(words: list[str]) -> list[Any]:
    if len(words) == 1 and re.match(r"[\d.]+ ", words[0]):  # a whole blend in quotes
        words = words[0].split()
    weights = [parse_number(word) for word in words[::2]]
    if len(words) % 2 or None in weights:
        return [{"path": word} for word in words]
    return [
        {"path": path, "weight": weight} for weight, path in zip(weights, words[1::2], strict=True)
    ]


def map_batch(t: Translation, replicas: int) -> None:
    t.put("batch.global", t.count("global-batch-size"), "global-batch-size")
    t.put("batch.micro", t.count("micro-batch-size"), "micro-batch-size")
    if t.words("step-batch-size-schedule"):
        _map_batch_steps(t)
    if t.get("batch.global") is None:
        t.require("micro-batch-size")
        t.put("batch.global", t.get("batch.micro") * replicas)
        t.notes.append(
            f"Without --global-batch-size, the batch is the micro-batch times the {replicas} "
            "replica(s) of this launch. Give the flag to fix it for any other."
        )
    if words := t.words("rampup-batch-size"):
        if not re.fullmatch(r"\d+(_\d+)*( \d+(_\d+)*){2}", " ".join(words)):
            raise InputError(
                f"--rampup-batch-size is {' '.join(words)!r}. Give the start, increment and "
                "samples."
            )
        start, increment, samples = map(int, words)
        if samples and start != t.get("batch.global"):
            ramp = {
                "start": start,
                "increment": increment,
                "tokens": samples * t.get("data.seq_len"),
            }
            t.put("batch.ramp", ramp, "rampup-batch-size")
        t.skip("the batch starts at its full size", "rampup-batch-size")


def _map_batch_steps(t: Translation) -> None:
    flag = "step-batch-size-schedule"
    pairs = [pair.partition(":")[::2] for pair in " ".join(t.words(flag)).replace(",", " ").split()]
    points = [
        (parse_number(tokens) or 0, parse_number(batch_size) or 0) for tokens, batch_size in pairs
    ]
    rises = {(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(points)}
    if len(rises) != 1 or points[0][0] or t.get("batch.global") not in (None, points[-1][1]):
        return t.refuse(
            "batch.ramp grows from token 0 to the full batch in equal steps; stages do the rest",
            flag,
        )
    t.put("batch.global", points[-1][1])
    t.put(
        "batch.ramp",
        {"start": points[0][1], "increment": rises.pop()[1], "tokens": points[-1][0]},
        flag,
    )


def map_optimizer(t: Translation) -> None:
    t.put("optimizer.lr", t.number("lr"), "lr")
    t.put(
        "optimizer.betas",
        [t.number("adam-beta1", 0.9), t.number("adam-beta2", 0.999)],
        "adam-beta1",
        "adam-beta2",
    )
    t.put("optimizer.eps", t.number("adam-eps", 1e-8), "adam-eps")
    t.put("optimizer.weight_decay", t.number("weight-decay", 0.01), "weight-decay")
    t.put("optimizer.clip", t.number("clip-grad", 1.0), "clip-grad")
    peak, floor = t.number("lr"), t.number("min-lr", 0)
    if floor > peak:
        raise InputError(f"--min-lr ({floor}) is above --lr ({peak}). Lower it.")
    t.put("schedule.min_lr_ratio", floor / peak if peak else 0, "min-lr")
    if peak and (own_peak := t.number("decoupled-lr")) is not None:
        t.put("optimizer.lr_scale.embeddings", own_peak / peak, "decoupled-lr", "decoupled-min-lr")
        t.put(
            "optimizer.lr_scale.head",
            None if t.get("model.tie_word_embeddings") else own_peak / peak,
        )
        if not math.isclose(
            t.number("decoupled-min-lr", floor), shared := own_peak * floor / peak, rel_tol=1e-3
        ):
            reason = (
                f"all rates fall to the same share of their peak; --decoupled-min-lr {shared:.4g} "
                "is that share"
            )
            t.refuse(
                reason, "decoupled-min-lr" if "decoupled-min-lr" in t.given else "decoupled-lr"
            )
    t.skip("Megatron ignores it without --decoupled-lr", "decoupled-min-lr")


def map_schedule(t: Translation) -> None:
    """Megatron's scheduler counts samples, and so takes an iteration for a full batch even within a
    ramp.
    """
    batch_size, seq_len = t.get("batch.global"), t.get("data.seq_len")
    per_step = dict(zip(UNITS, (1, batch_size, batch_size * seq_len), strict=True))
    iters, samples, tokens = (t.count(f"train-{unit}") for unit in UNITS)
    if not (iters or samples or tokens) or (iters and samples):
        raise InputError(
            "The flags must give the run's length. Give one of --train-iters and --train-samples."
        )
    t.put("budget.steps", iters, "train-iters")
    limits = [limit for limit in (samples and samples * seq_len, tokens) if limit]
    t.put("budget.tokens", min(limits, default=None), "train-samples", "train-tokens")

    def steps(stem: str) -> Any:
        """Tokens beat the other units.

        Of those, Megatron reads the one that the run's length is in.
        """
        units = ["tokens", *(["iters"] if iters else ["samples"] if samples else UNITS[:2])]
        given = [unit for unit in units if t.number(f"{stem}-{unit}") is not None]
        for unit in set(UNITS) - set(units):
            if t.number(f"{stem}-{unit}"):
                t.refuse(f"Megatron does not mix units; give --{stem}-{units[1]}", f"{stem}-{unit}")
        return t.number(f"{stem}-{given[0]}") / per_step[given[0]] if given else None

    def flags(stem: str) -> list[str]:
        return [f"{stem}-{unit}" for unit in UNITS]

    horizon = (
        steps("lr-decay")
        or iters
        or (samples / batch_size if samples else tokens / per_step["tokens"])
    )
    share = t.number("lr-warmup-fraction")
    warmup = steps("lr-warmup") or 0
    if share is not None and warmup:
        t.refuse("another flag gives the warm-up too; keep one of the two", "lr-warmup-fraction")
    if (warmup := warmup or (share or 0) * horizon) >= horizon:
        raise InputError(
            f"The warm-up ({warmup:g} steps) must end before the decay does ({horizon:g}). "
            "Shorten it."
        )
    if (style := t.text("lr-decay-style", "linear").lower()) not in STYLES:
        t.refuse(f"the styles are {', '.join(STYLES)}", "lr-decay-style")
    t.put("schedule.name", style, "lr-decay-style")
    t.put("schedule.warmup_steps", warmup, "lr-warmup-fraction", *flags("lr-warmup"))
    t.put("schedule.decay_steps", horizon, *flags("lr-decay"))
    cooling = ["lr-wsd-decay-style", *flags("lr-wsd-decay")]
    if style == "wsd":
        t.put("schedule.cooldown", (cooldown := steps("lr-wsd-decay") or 0) / horizon, *cooling)
        if (
            t.text("lr-wsd-decay-style", "exponential") != "linear"
            or not 0 < cooldown <= horizon - warmup
        ):
            reason = (
                "WSD needs --lr-wsd-decay-style linear, and a cooldown that starts after the "
                "warm-up"
            )
            t.refuse(reason, "lr-decay-style")
    t.skip("Megatron ignores it without --lr-decay-style WSD", *cooling)

    cyclic = "retro-cyclic-train-iters"
    if t.switch("retro-add-retriever") and t.text("dataloader-type") == "cyclic":
        t.require(cyclic)
        t.values["budget"] = {}
        t.put("budget.steps", t.count(cyclic), cyclic, "dataloader-type")
        t.put("schedule.decay_steps", horizon, "train-iters", "train-samples")
    t.skip("Megatron ignores it without a retriever and --dataloader-type cyclic", cyclic)


def describe_cycles(t: Translation, recipe: Recipe) -> None:
    """A cyclic count replaces the run's length, but Megatron leaves the samples and the schedule as
    they were.
    """
    steps, horizon = recipe.budget.steps, recipe.schedule.decay_steps
    if not (steps and horizon and steps == t.count("retro-cyclic-train-iters")):
        return
    batch_size = recipe.batch.global_
    samples = t.count("train-samples") or t.count("train-iters", steps) * batch_size
    idle = 0 if recipe.schedule.name == "constant" else max(0, steps - math.ceil(horizon))
    t.notes.append(
        f"The budget is {steps:,} steps: {steps * batch_size / samples:.1f} epochs of the "
        f"{samples:,} samples that Megatron cycles through. {idle:,} of the steps "
        f"({idle / steps:.1%}) run at the minimum learning rate. --set "
        f"budget.steps={samples // batch_size} is one epoch."
    )


def map_logs(t: Translation) -> None:
    t.put("log.every_steps", t.count("log-interval", 100), "log-interval")
    t.put("log.param_norm", t.switch("log-params-norm") or None, "log-params-norm")
    t.put("log.zero_grads", t.switch("log-num-zeros-in-grad") or None, "log-num-zeros-in-grad")
    every, batches = t.number("eval-interval", 1000), t.number("eval-iters", 100)
    validation = {"every_steps": every if every and batches else None, "batches": batches or 1}
    t.put("validation", validation, "eval-interval", "eval-iters")
