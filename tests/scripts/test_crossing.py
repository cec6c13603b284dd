"""A sample of scripts/checks/cross_features.py, and the table that goes with it."""

import subprocess
import sys
from itertools import combinations, product

import pytest
from support import ROOT


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "checks")


def test_the_table_is_what_the_code_refuses():
    pytest.importorskip("torchao")
    import cross_table

    assert cross_table.PAGE.read_text("utf-8") == cross_table.page(), "Run scripts/checks/cross_table.py."


def test_the_cases_hold_every_pair():
    from cross_cases import MAIN, cases_for

    cases = cases_for(MAIN, lambda case: {"tensor", "muon"} <= set(case), seed=0)
    pairs = [pair for axes in combinations(MAIN.values(), 2) for pair in product(*axes) if "eager" not in pair]
    assert all(any(set(pair) <= set(case) for case in cases) for pair in pairs)
    assert [case for case in cases if {"tensor", "muon"} <= set(case)] == [("tensor", "muon")]


@pytest.mark.slow
def test_a_sample_of_the_pairs_trains_resumes_exports_and_quantizes():
    for package in ("deepspeed", "faiss", "gguf", "compressed_tensors"):
        pytest.importorskip(package)
    cases = ["gla,zero3,muon,two-stages,bf16,resumed-elsewhere", "retro,fsdp2,muon,fp16", "speedrun,pipeline"]
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/checks/cross_features.py", *cases], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("finished on") == 2, done.stdout + done.stderr
    assert "refused: parallel.pipeline does not combine" in done.stdout
