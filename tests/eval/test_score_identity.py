"""A score belongs to one model's weights, to its data and to its settings."""

import json
import re
import shutil

import pytest
from support import TINY, run, toy, write_jsonl

from tokenmill import api
from tokenmill.eval.sample import Sampling, generate
from tokenmill.eval.subject import Subject


@pytest.fixture
def texts(tmp_path):
    contents = {"python": "def main(self): return self", "translations": "Der Kern verwaltet den Speicher"}
    return [write_jsonl(tmp_path / name / "valid.jsonl", [{"text": text}]) for name, text in contents.items()]


def card_of(command, model, output, *options):
    status, _, errors = command("export", model, "--to", "hub", "--output", output, *options)
    assert status == 0, errors
    return (output / "README.md").read_text()


def test_a_card_shows_only_the_scores_of_its_weights(tmp_path, packed, texts, command):
    a, b = (run(toy(tmp_path / str(seed), packed, model=TINY, seed=seed)) for seed in (1, 2))
    assert command("eval", a, "--text", texts[0], "--output", tmp_path / "a.json")[0] == 0
    loss = f"{json.loads((tmp_path / 'a.json').read_text())['results']['perplexity']['loss']:.4f}"
    assert loss in card_of(command, a, tmp_path / "own")
    assert loss in card_of(command, tmp_path / "own", tmp_path / "again", "--scores", tmp_path / "a.json")
    status, _, errors = command(
        "export", b, "--to", "hub", "--output", tmp_path / "out", "--scores", tmp_path / "a.json"
    )
    assert status == 2
    assert "whose weights are not" in errors
    shutil.copytree(a / "evaluations", b / "evaluations")
    assert loss not in card_of(command, b, tmp_path / "other")

    for name in ("final", "checkpoints"):
        shutil.rmtree(a / name)
    run(toy(a, packed, model=TINY, seed=3))
    assert loss not in card_of(command, a, tmp_path / "retrained")
    assert command("report", a, "--output", tmp_path / "report.html")[0] == 0
    assert loss not in (tmp_path / "report.html").read_text()
    assert len(list((a / "evaluations" / "superseded").iterdir())) == 1


def test_a_report_has_a_row_for_each_data_and_setting(tmp_path, trained, texts, command):
    a, b = (shutil.copytree(trained, tmp_path / name) for name in "ab")
    shutil.rmtree(a / "evaluations", ignore_errors=True), shutil.rmtree(b / "evaluations", ignore_errors=True)

    def loss(model, text, **settings):
        return f"{api.evaluate(model, text=str(text), **settings)['results']['perplexity']['loss']:.4f}"

    expected = [[loss(a, texts[0]), loss(b, texts[0])], [loss(a, texts[1]), ""], ["", loss(b, texts[0], context=2)]]
    write_jsonl(texts[0], [{"text": "import sys"}])
    expected.append([loss(a, texts[0]), ""])
    assert command("report", a, b, "--output", tmp_path / "report.html")[0] == 0
    pattern = r"<tr><td>(perplexity on [^<]*)</td><td>loss</td><td>([\d.]*)[^<]*</td><td>([\d.]*)"
    rows = re.findall(pattern, (tmp_path / "report.html").read_text())
    assert sorted(list(row[1:]) for row in rows) == sorted(expected)
    assert any("folder translations" in row[0] for row in rows)


def test_no_repeated_option_is_dropped(own_run, texts, packed, command, tmp_path):
    options = [
        "--text",
        texts[0],
        "--text",
        texts[1],
        "--tokens",
        packed,
        "--tasks",
        "passkey",
        "--tasks",
        "perplexity",
    ]
    assert command("eval", own_run, *options, "--limit", 1, "--output", tmp_path / "scores.json")[0] == 0
    results = json.loads((tmp_path / "scores.json").read_text())["results"]
    assert len(results) == 4
    for text in texts:
        alone = api.evaluate(own_run, text=str(text), limit=1)["results"]["perplexity"]
        assert results[f"perplexity on {text.parent.name}/valid.jsonl"] == alone
    for twice in (
        ["eval", own_run, "--suite", "csr", "--suite=recall"],
        ["data", "inspect", packed, "--step", 1, "--step", 2],
        ["retro", "inspect", "retro-cpu", "--sample", 1, "--sample", 2],
    ):
        status, _, errors = command(*twice)
        assert (status, "given 2 times" in errors) == (2, True)


def test_a_folders_sampling_settings_do_not_change_greedy_text(own_run):
    def greedy():
        return generate(Subject.of(own_run), "def def def", Sampling(30, temperature=0))

    expected, file = greedy(), own_run / "final" / "generation_config.json"
    settings = {"repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "num_beams": 2, "min_new_tokens": 30}
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    assert greedy() == expected
    assert Subject.of(own_run).model.generation_config.repetition_penalty in (None, 1)


def test_wandb_gets_one_run_in_the_users_project_with_the_recipe(tmp_path, shard, monkeypatch):
    wandb = pytest.importorskip("wandb")
    variables = {"MODE": "offline", "PROJECT": "mine", "SILENT": "true", "ERROR_REPORTING": "false"}
    variables |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    seen, finish = [], wandb.Run.finish

    def noting(tracked, *arguments):
        seen.append((tracked.project, tracked.name, tracked.id, tracked.config["optimizer.lr"]))
        return finish(tracked, *arguments)

    monkeypatch.setattr(wandb.Run, "finish", noting)
    for folder, pause in (("a", 2), ("a", None), ("b", 2)):
        run(toy(tmp_path / folder, shard, log__trackers=["wandb"], checkpoint__pause_at_step=pause))
    wandb.teardown()
    assert seen[0] == seen[1] == ("mine", "a", seen[0][2], 0.01)
    assert seen[2][:2] == ("mine", "b")
    assert seen[2][2] != seen[0][2]
