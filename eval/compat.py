"""The private names of lm-eval that evaluation uses.

tests/eval/test_harness_compat.py holds each to its contract.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill import needs_extra
from tokenmill.common.patching import replaced
from tokenmill.eval.subject import Subject

with needs_extra("eval", "A benchmark"):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import _yaml_loader

Requests = list[tuple[Any, list[int], list[int]]]  # a key, the context and the continuation


def task_config(path: Path) -> dict[str, Any]:
    """A task's YAML with what it includes, and with none of its functions imported."""
    return _yaml_loader.load_yaml(path, resolve_func=False)


class HarnessModel(HFLM):
    """lm-eval's model, which computes only the logits that are read and counts cut prompts."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(
            subject.model, tokenizer=subject.transformers_tokenizer, max_length=subject.context
        )
        self.subject = subject
        self.cut = 0
        self.first_scored: dict[tuple[int, ...], int] = {}  # by input

    def _loglikelihood_tokens(
        self, requests: Requests, *arguments: Any, **options: Any
    ) -> list[tuple[float, bool]]:
        """lm-eval cuts a prompt to the context but not an answer, so a long answer gets more."""
        context = self.subject.context
        usual = [number for number, (_, _, answer) in enumerate(requests) if len(answer) <= context]
        longer = [number for number, (_, _, answer) in enumerate(requests) if len(answer) > context]
        results: dict[int, tuple[float, bool]] = {}
        for numbers in filter(None, (usual, longer)):
            chosen = [requests[number] for number in numbers]
            self._prepare_for(chosen)
            scored = super()._loglikelihood_tokens(chosen, *arguments, **options)
            results |= dict(zip(numbers, scored, strict=True))
        self._max_length = context
        return [results[number] for number in range(len(requests))]

    def _prepare_for(self, requests: Requests) -> None:
        self._max_length = max(self.subject.context, *(len(answer) for _, _, answer in requests))
        self.subject.require_length(self._max_length, "An answer")
        self.first_scored = {}
        for key, context, answer in requests:
            ids = tuple((context + answer)[-self._max_length - 1 : -1])
            first = len(ids) - len(answer)
            self.first_scored[ids] = min(first, self.first_scored.get(ids, first))
            is_prompt = key is not None  # the windows of a rolling perplexity have none
            if is_prompt and len(ids) < len(context) + len(answer) - 1:
                self.cut += 1

    @torch.no_grad()
    def _model_call(self, inps: Tensor, **_: Any) -> Tensor:
        """lm-eval reads logits from the right, so the left ones may be absent."""
        if "logits_to_keep" not in inspect.signature(self.model.forward).parameters:
            return self.model(inps).logits
        width = inps.shape[1]
        first = width
        for ids in map(tuple, inps.tolist()):
            # It pads with 0, which is an id too.
            shortest = next((n for n in range(width, 0, -1) if ids[n - 1]), 0)
            for length in range(shortest, width + 1):
                first = min(first, self.first_scored.get(ids[:length], width))
        return self.model(inps, logits_to_keep=width - first, use_cache=False).logits

    def loglikelihood_rolling(self, *arguments: Any, **options: Any) -> list[float]:
        """lm-eval puts a first token before the text itself, and would score a second BOS."""
        with replaced(self, add_bos_token=False):
            return super().loglikelihood_rolling(*arguments, **options)

    def generate_until(self, requests: list[Any], *arguments: Any, **options: Any) -> list[str]:
        """The prompt keeps at least half of the context, even if the answer then runs past it."""
        new = max(request.args[1].get("max_gen_toks", self.max_gen_toks) for request in requests)
        self._max_length = max(self.subject.context, self.subject.context // 2 + new)
        self.subject.require_length(self._max_length, "A prompt with its answer")
        self.cut += sum(
            len(self.tok_encode(request.args[0])) > self._max_length - new for request in requests
        )
        return super().generate_until(requests, *arguments, **options)
