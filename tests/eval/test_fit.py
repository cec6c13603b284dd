"""Scaling laws, on made-up runs whose law is known and on published ones."""

import csv
import gzip
import json

import numpy as np
import pytest
from support import SHARED

from tokenmill import api

SIZES, RATIOS = (1e7, 3e7, 1e8, 3e8), (5, 20, 80)


def law(parameters, tokens, beta=0.3):
    return 1.7 + 200 / parameters**0.3 + 400 * 1e9 ** (beta - 0.3) / tokens**beta


def write(path, rows, header="parameters,tokens,loss"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def ladder(noise=0.0, seed=0, **constants):
    random = np.random.default_rng(seed)
    return [(n, n * r, law(n, n * r, **constants) * (1 + noise * random.normal())) for n in SIZES for r in RATIOS]


@pytest.mark.parametrize("beta", [0.3, 0.45])
def test_an_exact_law_is_found_again(tmp_path, beta):
    found = api.fit(write(tmp_path / "a.csv", ladder(beta=beta)), predict=(3e9, 6e10), flops=1e21)
    assert [found["law"][name] for name in ("E", "alpha", "beta")] == pytest.approx([1.7, 0.3, beta], rel=1e-3)
    assert found["prediction"]["loss"] == pytest.approx(law(3e9, 6e10, beta), rel=1e-4)
    assert abs(found["held_out"]["error"]) < 1e-3
    sizes = np.geomspace(1e8, 1e11, 5000)
    assert found["optimum"]["parameters"] == pytest.approx(sizes[law(sizes, 1e21 / 6 / sizes, beta).argmin()], rel=0.01)


def test_the_interval_holds_the_truth_about_as_often_as_it_says(tmp_path):
    forecasts = [
        api.fit(write(tmp_path / "a.csv", ladder(0.004, seed)), (3e9, 6e10))["prediction"] for seed in range(10)
    ]
    assert sum(each["low"] < law(3e9, 6e10) < each["high"] for each in forecasts) >= 8
    assert np.median([each["high"] / each["low"] for each in forecasts]) < 1.08


def test_redpajamas_runs_under_1b_name_the_loss_of_the_largest(tmp_path, command):
    published = SHARED / "data" / "scaling" / "overtraining.csv"
    if not published.exists():
        pytest.skip("the published runs are not beside this checkout")
    with published.open() as file:
        own = [row for row in csv.DictReader(file) if row["train_set"] == "redpajama"]
    rows = sorted([float(row[key]) for key in ("params", "tokens", "c4_val_loss")] for row in own)
    parameters, tokens, loss = rows[-1]
    small = write(tmp_path / "small.csv", [row for row in rows if row[0] < 1e9])
    forecast = json.loads(command("fit", small, "--predict", f"{parameters},{tokens}", "--json")[1])["prediction"]
    print(forecast, loss)
    assert forecast["loss"] == pytest.approx(loss, rel=0.01)
    assert forecast["low"] < loss < forecast["high"]


def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path):
    rows = [(int(n), int(d), round(loss, 3)) for n, d, loss in ladder()]
    lines = [f"{n:,}".replace(",", ".") + f";{d:.2E};{loss};x".replace(".", ",") for n, d, loss in rows]
    (tmp_path / "saved.csv").write_text("\r\n".join(["Parameters;Tokens;Loss;note", *lines, ";;;"]), "utf-16")
    assert api.fit(tmp_path / "saved.csv") == api.fit(write(tmp_path / "clean.csv", rows))


def test_a_row_without_a_loss_is_left_out_with_a_note(tmp_path, command):
    clean = command("fit", write(tmp_path / "a.csv", ladder()), "--json")[1]
    _, output, errors = command(
        "fit", write(tmp_path / "b.csv", [(1e9, 1e9, "NaN"), *ladder(), (2e9, 1e9, "")]), "--json"
    )
    assert output == clean
    assert errors.count("is left out") == 2


def test_a_file_that_is_cut_short_is_named(tmp_path, command):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(write(tmp_path / "a.csv", ladder()).read_bytes())[:-20])
    status, _, errors = command("fit", tmp_path / "a.csv.gz")
    assert (status, "a.csv.gz cannot be read" in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (ladder()[:6], "3 sizes"),
        ([row for row in ladder() if row[1] == 20 * row[0]] * 2, "one ratio"),
        (ladder()[::2][:5], "6 pairs"),
        ([(n, d, 6 - loss) for n, d, loss in ladder()[3:]], "does not fall"),
        ([*ladder(), (1e9, 1e9, "#DIV/0!")], "line 14: loss is '#DIV/0!'"),
        ([(124.439, 2e9, 3.3)], "parameters is '124.439'. Write the whole count"),
        ([(7e10, '"1,400B"', 1.9)], "tokens is '1,400B'"),
        ([], "only its header"),
    ],
)
def test_what_cannot_support_a_fit_is_refused(tmp_path, command, rows, words):
    status, _, errors = command("fit", write(tmp_path / "a.csv", rows))
    assert (status, words in " ".join(errors.split())) == (2, True), errors
