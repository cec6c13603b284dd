"""Validation under `budget.minutes`."""

import pytest
from support import metrics, run, toy

from tokenmill.train.monitor.deadline import Deadline


@pytest.mark.parametrize(("minutes", "tokens"), [(None, 512), (60, 128)])
def test_a_deadline_cuts_the_first_and_the_last_validation(tmp_path, shard, monkeypatch, minutes, tokens):
    base = run(toy(tmp_path / "base", shard, budget__steps=1))
    monkeypatch.setattr(Deadline, "batches_to_validate", lambda *_: 1)
    settings = {"data__split": "90,10", "data__separator": 0, "validation__tokens": 512}
    folder = run(toy(tmp_path / "run", shard, **settings, init_from=base, budget={"steps": 4, "minutes": minutes}))
    assert metrics(folder, "valid_tokens") == [tokens, tokens]
