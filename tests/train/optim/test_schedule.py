"""The rate against Transformers' schedules, and the deadline on a simulated clock."""

import itertools
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import metrics, progress, run, toy
from transformers import get_scheduler

from tokenmill.data.order import Order, Segment
from tokenmill.data.planner import ENDLESS
from tokenmill.train import trainer as launching
from tokenmill.train.distributed import launcher
from tokenmill.train.loop import Loop
from tokenmill.train.monitor.deadline import FORWARD_COST, Deadline
from tokenmill.train.optim.schedule import Schedule, ScheduleState
from tokenmill.train.recipe_files import recipe_from


def rates(steps, settings, deadline=None, duration=None, start_up=0.0):
    """The rate of each step, and the time at which the last one ended."""
    recipe = recipe_from(toy("unused", "unused", schedule=settings, optimizer={"lr": 1}))
    order = Order(0, "full", 16, {}, [Segment(0, 0, steps, 8, 16, {}, {})])
    schedule = Schedule(recipe, order, ScheduleState())
    deadline = deadline or Deadline(None, steps, 0, 0)
    now, found = start_up, []
    while (step := len(found) + 1) <= deadline.last_step:
        found.append(schedule.lr(step))
        now += duration(now) if duration else 0
        deadline.observe(step, now)
        schedule.advance(step, deadline.last_step)
    return found, now


@given(
    steps=st.integers(20, 300), warmup=st.integers(0, 10), name=st.sampled_from(["cosine", "linear", "constant", "wsd"])
)
def test_schedules_equal_those_of_transformers(steps, warmup, name):
    theirs, options, floor = {
        "cosine": ("cosine_with_min_lr", {"min_lr_rate": 0.1}, 0.1),
        "linear": ("linear", {}, 0),
        "constant": ("constant_with_warmup", {}, 0.1),
        "wsd": ("warmup_stable_decay", {"num_decay_steps": steps // 3, "decay_type": "linear"}, 0),
    }[name]
    reference = get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], lr=1), warmup, steps, options).lr_lambdas[0]
    settings = {"name": name, "warmup_steps": warmup, "min_lr_ratio": floor, "cooldown": steps // 3 / steps}
    assert rates(steps, settings)[0] == pytest.approx([reference(step) for step in range(steps)], abs=1e-9)


def test_fractional_steps_and_a_horizon_before_the_end():
    found, _ = rates(8, {"name": "linear", "warmup_steps": 2.5, "decay_steps": 4.5, "min_lr_ratio": 0.2})
    assert found == pytest.approx([0, 0.4, 0.8, 0.8, 0.4, 0.2, 0.2, 0.2])


@given(
    minutes=st.sampled_from([1, 2, 10]),
    pace=st.floats(0.05, 1.0),
    slowdown=st.sampled_from([0.5, 1, 2]),
    when=st.floats(0.2, 0.8),
    name=st.sampled_from(["cosine", "linear", "wsd"]),
    steps=st.sampled_from([10**6, ENDLESS]),
)
def test_a_deadline_is_met_with_the_rate_decayed(minutes, pace, slowdown, when, name, steps):
    def duration(now):
        return 8 if now == 6 else pace * (slowdown if now > when * minutes * 60 else 1)  # the first step compiles

    deadline = Deadline(minutes, steps, validation_batches=100, save_seconds=0.5)
    found, now = rates(steps, {"name": name, "warmup_steps": 2000}, deadline, duration, start_up=6)
    end = now + deadline.validation_batches * FORWARD_COST * duration(now) + 0.5
    assert 0.9 <= end / (minutes * 60) <= 1
    assert max(found) > 0.95
    assert found[-1] == pytest.approx(0.1)
    assert all(a >= b for a, b in itertools.pairwise(found[found.index(max(found)) :]))


def test_a_stall_does_not_start_the_cooldown_for_good():
    found, _ = rates(ENDLESS, {"name": "wsd"}, Deadline(10, ENDLESS, 0, 0), lambda now: 4 if 360 < now < 380 else 1)
    assert found[375] == found[430] > 0.85


def test_a_deadline_that_does_not_bind_changes_nothing():
    assert rates(50, {}, Deadline(10, 50, 100, 1), lambda now: 1.0)[0] == rates(50, {})[0]


@pytest.mark.parametrize(("age", "counted"), [(6, 6), (1800, 20)])  # a start-up, and a shell that packed before it
def test_what_a_shell_ran_before_the_trainer_is_no_start_up(monkeypatch, age, counted):
    process = SimpleNamespace(
        create_time=lambda: time.time() - age, cpu_times=lambda: SimpleNamespace(user=3, system=1)
    )
    monkeypatch.setattr(launcher, "_launcher", lambda: process)
    assert launcher.seconds_since_launch() == pytest.approx(counted, abs=1)


def test_minutes_are_counted_across_launches(tmp_path, shard, monkeypatch):
    class Clock:
        skew = 0.0

        @classmethod
        def monotonic(cls):
            return cls.skew

    def step(*arguments, take=Loop.step):
        Clock.skew += 2
        return take(*arguments)

    monkeypatch.setattr(Loop, "step", step)
    monkeypatch.setattr(launching, "time", Clock)
    monkeypatch.setattr("tokenmill.train.pretrain.time", Clock)
    values = toy(tmp_path / "run", shard, budget={"minutes": 2}, checkpoint={"pause_after_minutes": 0.75})
    assert [progress(run(values))["status"] for _ in range(3)] == ["paused", "paused", "finished"]
    folder = tmp_path / "run"
    assert 108 <= progress(folder)["seconds"] == Clock.skew <= 120
    assert metrics(folder, "lr")[-1] == pytest.approx(1e-3)

    steps = progress(folder)["step"]
    assert progress(run(values | {"log": {"every_steps": 2}}))["step"] == steps, "the time is used up"
    assert progress(run(values | {"budget": {"minutes": 2.5}}))["step"] > steps
