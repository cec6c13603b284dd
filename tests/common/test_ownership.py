"""Every writer replaces or deletes only what tokenmill wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import checkpoint_at, contents, metrics, progress, recipe_file, run, saved_steps, toy

from tokenmill import InputError
from tokenmill.common import ownership
from tokenmill.train.recipe_files import load_recipe


@pytest.mark.parametrize("how", ["copy", "move"])
@pytest.mark.parametrize("recipe", ["recipe.yaml", "checkpoints/step-00000010/state/recipe.yaml"])
def test_a_runs_own_recipe_means_the_folder_that_it_lies_in(tmp_path, shard, command, how, recipe):
    a, b = run(toy(tmp_path / "a", shard)), tmp_path / "b"
    before = contents(a)
    (shutil.copytree if how == "copy" else shutil.move)(a, b)
    assert command("train", b / recipe, "budget.steps=12")[0] == 0
    assert progress(b)["step"] == 12
    assert contents(a) == (before if how == "copy" else {})


def test_a_mirror_must_be_vacant(tmp_path, shard):
    (thesis := tmp_path / "backup" / "final" / "thesis.txt").parent.mkdir(parents=True)
    thesis.write_text("years of work")
    with pytest.raises(InputError, match="already holds something else"):
        run(toy(tmp_path / "run", shard, checkpoint__mirror=tmp_path / "backup"))
    assert contents(tmp_path / "backup") == {thesis: b"years of work"}


@pytest.mark.parametrize("has_checksums", [True, False], ids=["format 2", "format 1"])
def test_what_others_put_into_final_or_changed_there_survives_it(tmp_path, shard, has_checksums):
    values = toy(tmp_path / "run", shard, checkpoint__mirror=tmp_path / "mirror[1]")
    finals = [run(values) / "final", tmp_path / "mirror[1]" / "final"]
    others = {"model.gguf": "weights", "notes/a.txt": "notes", "train.py": "print()", ".git/HEAD": "main"}
    for final in finals:
        for name, text in (others | {"README.md": "my card"}).items():
            (final / name).parent.mkdir(exist_ok=True)
            (final / name).write_text(text)
        if not has_checksums:
            (final / "checksums.json").unlink()
    run(values | {"budget": {"steps": 12}})
    for final in finals:
        assert {name: (final / name).read_text() for name in others} == others
        assert [file.read_text() for file in final.glob("*.kept*")] == ["my card"]
        assert "in 12 steps" in (final / "README.md").read_text()


def test_a_kill_while_final_is_replaced_loses_nothing_of_the_users(tmp_path, monkeypatch):
    def write(text):
        with ownership.replacing(tmp_path / "final") as partial:
            (partial / "config.json").write_text(text)
            ownership.seal(partial)

    write("1")
    (tmp_path / "final" / "notes").write_text("mine")
    rename, renames = Path.rename, []
    for last in range(3):

        def dying(path, target, last=last):
            if len(renames) == last:
                raise KeyboardInterrupt
            renames.append(target)
            return rename(path, target)

        renames.clear()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "rename", dying)
            write("2")
        write("3")
        assert sorted(os.listdir(tmp_path)) == ["final"]
        assert [(tmp_path / "final" / name).read_text() for name in ("config.json", "notes")] == ["3", "mine"]


def test_a_list_of_files_does_not_reach_out_of_its_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "mine").write_text("")
    digests = {"../mine": ownership.sha256_of(tmp_path / "mine")}
    (tmp_path / "model" / "checksums.json").write_text(json.dumps({"version": 1, "sha256": digests}))
    assert ownership.delete(tmp_path / "model")
    assert (tmp_path / "mine").exists()


def test_an_expired_checkpoint_leaves_the_users_files(tmp_path, shard):
    values = toy(tmp_path / "run", shard, checkpoint={"every_steps": 2, "keep": 1})
    folder = run(values | {"checkpoint": {"pause_at_step": 2}})
    (checkpoint_at(folder, 2) / "early.gguf").write_text("weights")
    run(values)
    assert saved_steps(folder) == [10]
    assert list(contents(folder / "checkpoints" / "left-in-step-00000002").values()) == [b"weights"]


@pytest.mark.parametrize(
    ("kept", "expected"),
    [({"keep": None}, [1, 2, 3, 4]), ({"keep_every_steps": 2}, [2, 4]), ({"keep_at_steps": [3]}, [3])],
)
def test_what_was_saved_to_be_kept_stays_under_later_settings(tmp_path, shard, kept, expected):
    def launch(**settings):
        run(toy(tmp_path / "run", shard, checkpoint={"every_steps": 1, "mirror": tmp_path / "mirror"} | settings))

    launch(**kept, pause_at_step=4)
    launch(keep=1, pause_at_step=7)
    launch(keep=2)
    assert saved_steps(tmp_path / "run") == saved_steps(tmp_path / "mirror") == [*expected, 9, 10]


def test_a_copy_that_trains_on_is_refused_the_mirror(tmp_path, shard):
    a, b, mirror = (tmp_path / name for name in ("a", "b", "mirror"))
    run(toy(a, shard, checkpoint={"mirror": mirror, "pause_at_step": 4}))
    shutil.copytree(a, b)
    with pytest.raises(InputError, match="mirror of another run"):
        run(toy(b, shard, checkpoint__mirror=mirror, optimizer__lr=0.5))
    run(toy(a, shard, checkpoint__mirror=mirror))
    assert metrics(a, "loss") == metrics(run(toy(tmp_path / "unbroken", shard)), "loss")


def test_a_run_does_not_take_over_what_its_copy_on_another_machine_has_mirrored(tmp_path, shard):
    a, b, mirror = (tmp_path / name for name in ("a", "b", "mirror"))
    run(toy(a, shard, checkpoint={"mirror": mirror, "pause_at_step": 4}))
    shutil.copytree(a, b)
    a.rename(tmp_path / "out of sight")
    run(toy(b, shard, checkpoint={"mirror": mirror, "pause_at_step": 8}, optimizer__lr=0.5))
    (tmp_path / "out of sight").rename(a)
    with pytest.raises(InputError, match=r"differs in optimizer\.lr"):
        run(toy(a, shard, checkpoint__mirror=mirror))
    assert saved_steps(a) == [4]


def test_only_a_file_of_the_same_kind_is_replaced(own_run, tmp_path, command):
    (text := tmp_path / "mine.json").write_text('{"text": "import sys"}')
    (page := tmp_path / "index.html").write_text("<!doctype html><p>mine")
    (picture := tmp_path / "png" / "01-loss-by-tokens.png").parent.mkdir()
    picture.write_text("a photo")
    before = contents(tmp_path)
    for output in (text, own_run / "final" / "config.json", own_run / "progress.json"):
        assert command("eval", own_run, "--text", text, "--output", output)[0] == 2
    assert command("report", own_run, "--output", page)[0] == 2
    assert contents(tmp_path) == before
    for _ in range(2):
        assert command("eval", own_run, "--text", text, "--output", tmp_path / "scores")[0] == 0
        assert command("report", own_run, "--output", tmp_path / "report", "--png", picture.parent)[0] == 0
    assert picture.read_text() == "a photo"
    assert len(list(picture.parent.glob("01-*"))) == 2


def test_pack_leaves_a_tokenizer_that_lies_in_its_output(tmp_path, tokenizer_folder, text_file, command):
    own = Path(shutil.copytree(tokenizer_folder, tmp_path / "packed" / "tokenizer"))
    config = json.loads((own / "tokenizer_config.json").read_text())
    (own / "tokenizer_config.json").write_text(json.dumps(config | {"note": "mine"}))
    before = contents(own)
    assert command("pack", text_file, "--tokenizer", own, "--output", own.parent)[0] == 0
    assert contents(own) == before


@pytest.mark.parametrize("name", ["0.10", "1_000", "1e3", "1.0e-3", "010", "no", "True", "2024-06-01", "1:30", ".inf"])
def test_a_path_is_the_text_that_was_typed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text(f"output: {name}\ndata: {{train: [{name}]}}\nbudget: {{steps: 1_0}}\ncompile: no\n")
    recipe = load_recipe("a.yaml", [f"checkpoint.mirror={name}", "optimizer.lr=0.10"])
    assert {recipe.output, recipe.data.train[0].path, recipe.checkpoint.mirror} == {str(tmp_path / name)}
    assert (recipe.budget.steps, recipe.compile, recipe.optimizer.lr) == (10, False, 0.1)


def test_no_folder_is_read_as_a_pattern(tmp_path, shard, command, monkeypatch):
    (folder := tmp_path / "data[1]").mkdir()
    (tmp_path / "data1").mkdir()
    (tmp_path / "data1" / "other.bin").write_text("not these")
    shutil.copy(shard, folder)
    monkeypatch.chdir(folder)
    assert command("train", recipe_file(toy(folder / "run*", "*.bin")))[0] == 0
    assert json.loads(command("data", "inspect", folder / "*.bin", "--json")[1])["tokens"] == 40_000
