"""Sweeps: their trials against separate runs, and what they say and keep."""

import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from support import contents, metrics, progress, recipe_file, run, same_weights, toy

from tokenmill import RunFailed, api
from tokenmill.eval import figures
from tokenmill.eval.runs import ranked, read_runs
from tokenmill.tools.sweep import ranking, worker, workers
from tokenmill.tools.sweep.grid import Grid, split_values

pytestmark = pytest.mark.xdist_group("sweep")

SETTINGS = {"data__split": "98,2", "data__separator": 0, "schedule__name": "wsd", "validation__tokens": 256}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, shard):
    root = tmp_path_factory.mktemp("sweep")
    recipe = recipe_file(toy(root / "base", shard, **SETTINGS))
    result = api.sweep(recipe, {"optimizer.lr": [1e-3, 1e-2, 1e30], "budget.steps": [20, 10]}, root / "grid")
    return recipe, root / "grid", result


def test_branches_have_the_losses_of_separate_runs_and_divergence_stops_nothing(swept, shard, tmp_path):
    _, folder, result = swept
    assert result == json.loads((folder / "sweep.json").read_text())
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 4 + ["diverged"] * 2
    losses = [trial["valid_loss"] for trial in result["trials"][:4]]
    assert losses == sorted(losses)
    best = result["trials"][0]
    assert (best["overrides"], best["tokens"]) == ({"optimizer.lr": 0.01, "budget.steps": 20}, 20 * 128)
    assert metrics(best["output"], "step")[0] == 9, "the shorter one cools down over its last 2 steps of 10"

    separate = run(toy(tmp_path / "separate", shard, **SETTINGS, budget__steps=20))
    assert metrics(separate, "loss")[8:] == metrics(best["output"], "loss")
    assert metrics(separate, "valid_loss") == [best["valid_loss"]]
    api.train(api.load_recipe(folder / "best.yaml", [f"output={tmp_path / 'winner'}"]))
    assert same_weights(tmp_path / "winner", separate)


def test_a_larger_grid_trains_only_what_is_new(swept, command):
    recipe, folder, result = swept
    done = {trial["output"]: contents(trial["output"]) for trial in result["trials"]}
    kept = (folder / "sweep.json").read_bytes()
    grid = ["--vary", "optimizer.lr=0.001,1e-2", "--vary", "seed=42,1", "batch.micro=2"]
    status, printed, errors = command("sweep", recipe, *grid, "--output", folder)
    (folder / "sweep.json").write_bytes(kept)
    assert status == 0
    assert "4 trials, of which 2 are done. To train: " in errors
    assert {output: contents(output) for output in done} == done
    said = " ".join(printed.split())
    assert "The best optimizer.lr, 0.01, lies at the edge of the grid. Add higher ones." in said
    assert "the seeds' noise" in said


def test_the_report_ranks_the_trials_and_joins_the_branches(swept, tmp_path):
    _, folder, result = swept
    runs = ranked(read_runs([shutil.copytree(folder, tmp_path / "moved")]))
    assert [run.name for run in runs[:1]] == ["lr=0.01 steps=20"]
    drawn = dict(figures.figures(runs))
    by_rate = drawn["Validation loss by optimizer.lr"].axes[0].lines[0]
    assert by_rate.get_xydata()[-1].tolist() == [0.01, result["trials"][0]["valid_loss"]]
    branch = drawn["Loss by tokens"].axes[0].lines[0]
    assert branch.get_xdata()[0] == 8 * 128
    assert "restart" not in [text.get_text()[1:] for text in drawn["Loss by tokens"].legends[0].texts]
    assert drawn["Loss by tokens: the tail"].axes[0].get_xlim()[0] > 0
    many = dict(figures.figures(runs[:3] * 10))["Learning rate"]
    assert len(many.legends[0].texts) <= 9


@pytest.mark.slow
def test_a_kill_loses_nothing(tmp_path, shard):
    values = toy(tmp_path / "base", shard, **SETTINGS, budget__steps=150, data__max_epochs=None)
    arguments = ["sweep", recipe_file(values), "--vary", "seed=42", "--output", tmp_path / "grid"]
    with subprocess.Popen([sys.executable, "-m", "tokenmill.cli", *arguments]) as sweep:
        while not list(tmp_path.glob("grid/*/metrics.jsonl")):
            assert sweep.poll() is None
            time.sleep(0.02)
        sweep.kill()
    (trial,) = (file.parent for file in tmp_path.glob("grid/*/metrics.jsonl"))
    for _ in range(600):
        if progress(trial)["status"] != "running":
            break
        time.sleep(0.05)
    assert progress(trial)["status"] == "paused"
    time.sleep(0.5)  # until it has let go of its folder
    api.sweep(arguments[1], {"seed": [42]}, tmp_path / "grid")
    assert "Resuming at step" in (trial / "train.log").read_text()
    assert same_weights(trial, run(values))


def test_other_lengths_and_batches_score_the_same_tokens(tmp_path, shard):
    settings = SETTINGS | {"validation": {"batches": 1}, "budget__steps": 1, "data__split": "90,10"}
    recipe = recipe_file(toy(tmp_path / "base", shard, **settings))
    grid = Grid.of(recipe, {"data.seq_len": ["8", "12"], "batch.global": ["2", "4"]}, [], tmp_path / "grid")
    for point in grid.points:
        api.train(point.recipe)
    runs = read_runs([point.folder.path for point in grid.points])
    assert len({(run.validation_set, run.records[-1]["valid_tokens"]) for run in runs}) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--vary", "optimizer.lr=1e-3,-1"], "In the trial lr=-1: optimizer.lr must be"),
        (["--vary", "model.vocab_size=61,20"], "In the trial vocab_size=20: "),
        (["--vary", "optimizer.lr=1e-3,0.001"], "are the same recipe"),
        (["--vary", "optimizer.lr=1e-3,"], "an empty value"),
        (["--vary", "seed=1,2", "seed=3"], "both varied and set"),
        (["--vary", "seed=1,2", "data.split=null"], "no validation data"),
        (["--vary", 'data.split="98,2","90,10"'], "scored on different tokens"),
        ([], "nothing to sweep"),
    ],
)
def test_every_trial_is_checked_before_the_first(tmp_path, shard, command, arguments, words):
    recipe = recipe_file(toy(tmp_path / "base", shard, **SETTINGS))
    status, _, errors = command("sweep", recipe, *arguments, "--output", tmp_path / "grid")
    assert (status, words in " ".join(errors.split())) == (2, True), errors
    assert not (tmp_path / "grid").exists()


def test_values_may_hold_commas():
    assert split_values('[0.9,0.95], {a: 1, b: [2,3]},"x,y",z') == ["[0.9,0.95]", "{a: 1, b: [2,3]}", '"x,y"', "z"]


def test_a_lead_is_weighed_against_the_seeds():
    def verdict(gap):
        groups = [[{"overrides": {"a": a}, "valid_loss": a * gap + luck} for luck in (1, 1.01, 1.02)] for a in (0, 1)]
        return ranking._noise(groups)[0]

    assert "within" in verdict(0.01)
    assert "beyond" in verdict(0.03)


def test_trials_share_out_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    shares = workers.shares_of_the_machine(per_trial=2, jobs=None)
    assert shares == [{"CUDA_VISIBLE_DEVICES": "3,4"}, {"CUDA_VISIBLE_DEVICES": "5,6"}]


def test_a_trial_of_several_processes_reports_their_failure(tmp_path, shard, monkeypatch):
    monkeypatch.setattr(worker, "torchrun_command", lambda processes: ["sh", "-c", "exit 3"])
    with pytest.raises(RunFailed, match="2 processes ended with status 3"):
        worker.train_trial(toy(tmp_path / "run", shard, parallel__tensor=2))
