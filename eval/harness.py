"""Running lm-eval on a loaded model."""

import inspect
import logging
import math
import statistics
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tokenmill import needs_extra
from tokenmill.data.files import digest_of
from tokenmill.data.progress import progress_bar
from tokenmill.eval.subject import Subject
from tokenmill.eval.task_loading import quiet

with needs_extra("eval", "A benchmark"):
    import lm_eval.evaluator
    from lm_eval.models.huggingface import HFLM

log = logging.getLogger(__name__)

TOKENS_PER_BATCH = {"cpu": 2**12, "cuda": 2**15}
LOGITS_PER_BATCH = {"cpu": 2**27, "cuda": 2**30}
USUAL_PROMPT = 256  # tokens
Requests = list[tuple[Any, list[int], list[int]]]  # a key, the context and the continuation


class Model(HFLM):
    """lm-eval's own, but it computes only the logits that it reads, and counts the prompts that it must cut."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject.model, tokenizer=subject.transformers_tokenizer, max_length=subject.context)
        self.subject = subject
        self.cut = 0
        self.first_scored: dict[tuple[int, ...], int] = {}  # by input

    def _loglikelihood_tokens(self, requests: Requests, *arguments: Any, **options: Any) -> list[tuple[float, bool]]:
        """lm-eval cuts a prompt to the context, but cannot cut an answer: one that is longer gets a longer context."""
        results: dict[int, tuple[float, bool]] = {}
        for is_long in (False, True):
            if chosen := {n: r for n, r in enumerate(requests) if (len(r[2]) > self.subject.context) == is_long}:
                self._max_length = max(self.subject.context, *(len(answer) for _, _, answer in chosen.values()))
                self.subject.require_length(self._max_length, "An answer")
                self.first_scored = {}
                for key, context, answer in chosen.values():
                    ids = tuple((context + answer)[-self._max_length - 1 : -1])
                    self.first_scored[ids] = min(self.first_scored.get(ids, len(ids)), len(ids) - len(answer))
                    self.cut += key is not None and len(ids) < len(context) + len(answer) - 1
                scored = super()._loglikelihood_tokens(list(chosen.values()), *arguments, **options)
                results |= dict(zip(chosen, scored, strict=True))
        self._max_length = self.subject.context
        return [results[number] for number in range(len(requests))]

    @torch.no_grad()
    def _model_call(self, inps: Tensor, **_: Any) -> Tensor:
        """lm-eval reads logits from the right, so the left ones may be absent."""
        if "logits_to_keep" not in inspect.signature(self.model.forward).parameters:
            return self.model(inps).logits
        first = width = inps.shape[1]
        for row in map(tuple, inps.tolist()):
            unpadded = next((n for n in range(width, 0, -1) if row[n - 1]), 0)  # it pads with 0, which is an id too
            first = min(first, *(self.first_scored.get(row[:n], width) for n in range(unpadded, width + 1)))
        return self.model(inps, logits_to_keep=width - first, use_cache=False).logits

    def generate_until(self, requests: list[Any], *arguments: Any, **options: Any) -> list[str]:
        """The prompt keeps at least half of the context, even if the answer must then run past its end."""
        new = max(request.args[1].get("max_gen_toks", self.max_gen_toks) for request in requests)
        self._max_length = max(self.subject.context, self.subject.context // 2 + new)
        self.subject.require_length(self._max_length, "A prompt with its answer")
        self.cut += sum(len(self.tok_encode(request.args[0])) > self._max_length - new for request in requests)
        return super().generate_until(requests, *arguments, **options)


class _Progress:
    """Stands in for lm-eval's cache, which is told of each answered request."""

    def __init__(self, task: Any, update: Callable[..., None]) -> None:
        self.task, self.update, self.done = task, update, 0

    def add_partial(self, *_: Any) -> None:
        self.done += 1
        self.update(completed=self.done, total=len(self.task.instances))


def score_task(
    subject: Subject, task: Any, limit: int | None, batch_size: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metrics, and what is worth recording about how they came about."""
    name = task.task_name
    # For a record that is not kept, it would run git and pip after every task.
    unrecorded = patch.multiple(lm_eval.evaluator, get_git_commit_hash=str, add_env_info=len)
    with quiet(), unrecorded, progress_bar(name) as update:
        model = Model(subject)
        model.set_cache_hook(_Progress(task, update))
        model.batch_size_per_gpu = batch_size or _batch_size(subject, task.get_config("output_type"))
        task.set_config("num_fewshot", 0)
        outcome = lm_eval.simple_evaluate(
            model,
            tasks=[task],
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            limit=limit,
            bootstrap_iters=1000,
        )
    found = {key.removesuffix(",none"): value for key, value in outcome["results"][name].items() if "," in key}
    samples = outcome["samples"][name]
    if found.get("contains_stderr") == "N/A" and len(samples) > 1:  # lm-eval does not see that these are means
        found["contains_stderr"] = statistics.stdev(s["contains"] for s in samples) / math.sqrt(len(samples))
    if model.cut:
        log.warning(
            f"{name}: {model.cut:,} prompts lost their start to the context of {subject.context:,}; see --context."
        )
    facts = {
        "examples": outcome["n-samples"][name]["effective"],
        "version": outcome["versions"][name],
        "prompts_cut": model.cut,
        "data": digest_of(outcome["versions"][name], [(each["prompt_hash"], each["target_hash"]) for each in samples]),
    }
    return {metric: float(value) for metric, value in found.items() if not isinstance(value, str)}, facts


def _batch_size(subject: Subject, output_type: str) -> int:
    device = subject.model.device.type
    if output_type == "loglikelihood_rolling":
        return max(1, LOGITS_PER_BATCH[device] // (subject.context * subject.vocab_size))
    length = subject.context if output_type == "generate_until" else min(subject.context, USUAL_PROMPT)
    return max(1, min(64, TOKENS_PER_BATCH[device] // length))
