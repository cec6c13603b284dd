"""What eval/compat.py relies on in lm-eval. test_benchmarks.py holds the scores against lm-eval's own class."""

import pytest
import torch

pytest.importorskip("lm_eval")

from tokenmill.eval import compat
from tokenmill.eval.subject import Subject
from tokenmill.eval.task_loading import THEIR_TASKS


def test_a_task_is_read_with_what_it_includes_and_without_its_functions():
    config = compat.task_config(THEIR_TASKS / "ruler" / "vt.yaml")
    assert config["output_type"] == "generate_until", "which it takes from another file"
    assert not callable(config["custom_dataset"])


def test_lm_eval_scores_through_our_two_methods_and_our_length(trained, monkeypatch):
    from lm_eval.api.instance import Instance

    subject = Subject.of(trained, 8)
    model = compat.HarnessModel(subject)
    shapes, call = [], model._model_call
    monkeypatch.setattr(model, "_model_call", lambda ids: shapes.append(ids.shape) or call(ids))
    prompt, answer = "def read(self, size): return self.file.read(size) or", " None"
    ((score, _),) = model.loglikelihood([Instance("loglikelihood", {}, (prompt, answer), 0)], disable_tqdm=True)
    assert shapes == [(1, 8)]
    assert model.cut == 1

    ids = torch.tensor(model.tok_encode(prompt + answer)[-9:])
    scored = len(model.tok_encode(prompt + answer)) - len(model.tok_encode(prompt))
    losses = torch.nn.functional.cross_entropy(subject.model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    assert score == pytest.approx(-losses[-scored:].sum().item(), rel=1e-4)
