"""Pausing, resuming, extending and branching, and the checkpoints that carry them."""

import errno
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import yaml
from support import (
    TINY,
    checkpoint_at,
    contents,
    metrics,
    progress,
    run,
    same_weights,
    saved_steps,
    tensors,
    toy,
    write_llmc,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenmill import InputError, RunFailed
from tokenmill.common import ownership
from tokenmill.data.batches import SequenceFormat
from tokenmill.data.sources import Catalog
from tokenmill.release import weights
from tokenmill.tools.plan import plan
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.checkpoint.stored import Checkpoint
from tokenmill.train.distributed import hardware
from tokenmill.train.loop import Loop
from tokenmill.train.recipe_files import recipe_from
from tokenmill.train.setup.job import prepare_job


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, shard):
    return run(toy(tmp_path_factory.mktemp("resume") / "run", shard))


@pytest.fixture
def paused(tmp_path, shard):
    return run(toy(tmp_path / "run", shard, checkpoint={"every_steps": 3, "pause_at_step": 6}))


def test_a_checkpoint_from_before_a_model_field_existed_resumes(tmp_path, shard):
    folder = run(toy(tmp_path / "run", shard, checkpoint__pause_at_step=4))
    older = checkpoint_at(folder, 4)
    recipe = yaml.safe_load((older / "state" / "recipe.yaml").read_text())
    for name in ("window_pattern", "key_shift", "norm_gain"):
        del recipe["model"][name]
    (older / "state" / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    ownership.claim(older, "state/recipe.yaml")
    assert same_weights(run(toy(folder, shard)), run(toy(tmp_path / "unbroken", shard)))
    assert (folder / "train.log").read_text().count("Resuming at step 4") == 1


def test_a_read_error_of_the_disk_costs_no_checkpoint(paused, shard, monkeypatch):
    def read_bytes(path, read=Path.read_bytes):
        if path.name == "checksums.json":
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(OSError, match="Stale"):
        run(toy(paused, shard))
    assert saved_steps(paused) == [3, 6]
    assert len(metrics(paused)) == 6


def test_a_run_resumes_after_its_starting_model_is_deleted(tmp_path, shard, unbroken, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken / "final", "base")
    values = toy(tmp_path / "run", shard, model={}, init_from="base")
    run(values | {"checkpoint": {"pause_at_step": 4}})
    shutil.rmtree("base")
    assert progress(run(values))["status"] == "finished"


def test_the_old_final_of_an_extended_run_comes_with_a_note(tmp_path, shard, command):
    folder = run(toy(tmp_path / "run", shard))
    scoring = ("eval", folder, "--tokens", shard, "--limit", 1)
    assert "has not finished" not in command(*scoring)[2]
    run(toy(folder, shard, budget__steps=20, checkpoint__pause_at_step=12))
    assert f"Its newest weights are {checkpoint_at(folder, 12)}" in command(*scoring)[2]


def test_a_resume_in_a_later_epoch_is_exact_and_reads_nothing_again(tmp_path, monkeypatch):
    ten_samples = write_llmc(tmp_path / "ten.bin", np.arange(161) % 61)
    shared = {"batch": {"global": 1}, "budget__steps": 25, "data__max_epochs": None, "model__hidden_dropout": 0.2}
    whole = run(toy(tmp_path / "whole", ten_samples, **shared))
    values = toy(tmp_path / "run", ten_samples, **shared, checkpoint__pause_at_step=13)
    assert progress(run(values))["status"] == "paused"
    reads, read = [], SequenceFormat.read
    monkeypatch.setattr(SequenceFormat, "read", lambda *arguments: reads.append(1) or read(*arguments))
    folder = run(values)
    assert len(reads) == 12
    assert all(metrics(folder, key) == metrics(whole, key) for key in ("step", "loss", "lr", "grad_norm"))
    assert same_weights(folder, whole)


def test_a_checkpoint_is_a_model_folder_of_safetensors_and_text(tmp_path, packed):
    checkpoint = checkpoint_at(run(toy(tmp_path / "run", packed, model=TINY)), 10)
    assert {path.suffix for path in contents(checkpoint)} == {".safetensors", ".json", ".yaml", ".py"}
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    assert (model.config.vocab_size, model.config.unpadded_vocab_size) == (512, 500)
    assert len(AutoTokenizer.from_pretrained(checkpoint)) == 500
    assert tensors(checkpoint, "state/exp_avg.*").keys() == dict(model.named_parameters()).keys()
    assert progress(checkpoint)["tokens"] == 1280


def test_a_large_model_is_sharded(tmp_path, shard, unbroken, monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_FILE", 30_000)
    run(toy(tmp_path / "run", shard, checkpoint__pause_at_step=5))
    folder = run(toy(tmp_path / "run", shard))
    assert len(list((folder / "final").glob("model-*.safetensors"))) == 3
    loaded = AutoModelForCausalLM.from_pretrained(folder / "final")
    assert all(loaded.get_parameter(name).equal(tensor) for name, tensor in tensors(unbroken / "final").items())


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, shard, unbroken, monkeypatch):
    went_on, write, step = threading.Event(), weights.write_file, Loop.step

    def write_late(*arguments):
        assert went_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(weights, "write_file", write_late)
    monkeypatch.setattr(Loop, "step", lambda loop, x: (loop.state.step == 8 and went_on.set()) or step(loop, x))
    folder = run(toy(tmp_path / "run", shard, checkpoint__every_steps=6))
    branch = run(toy(tmp_path / "branch", shard, resume_from=checkpoint_at(folder, 6)))
    assert same_weights(branch, unbroken), "the checkpoint holds step 6, not the weights of a later moment"


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"every_steps": 1, "keep": 2, "keep_every_steps": 4}, [4, 8, 9, 10]),
        ({"every_steps": None, "every_minutes": 1e-9, "keep": 3}, [8, 9, 10]),
        ({"every_steps": 3, "keep": None}, [3, 6, 9, 10]),
    ],
)
def test_which_checkpoints_are_kept(tmp_path, shard, settings, kept):
    assert saved_steps(run(toy(tmp_path / "run", shard, checkpoint=settings))) == kept


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("model.safetensors", flip_a_byte),
        ("state/exp_avg_sq.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        ("state/state.json", flip_a_byte),
        ("config.json", lambda path: path.unlink()),
        ("checksums.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_is_set_aside(paused, shard, unbroken, capsys, file, harm):
    harm(checkpoint_at(paused, 6) / file)
    run(toy(paused, shard, checkpoint__every_steps=3))
    printed = capsys.readouterr().out
    assert f"is damaged: {file}" in printed
    assert "Resuming at step 3" in printed
    assert (paused / "checkpoints" / "damaged-step-00000006" / "progress.json").exists()
    assert metrics(paused, "loss") == metrics(unbroken, "loss")
    assert saved_steps(paused) == [6, 9, 10]


def test_a_checkpoint_from_a_later_release_is_left_alone(paused, shard):
    file = checkpoint_at(paused, 6) / "checksums.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="Upgrade tokenmill"):
        run(toy(paused, shard))
    assert saved_steps(paused) == [3, 6]


def test_a_save_that_was_cut_off_does_not_count(paused, shard, unbroken, capsys):
    checkpoint_at(paused, 6).rename(paused / "checkpoints" / ".step-00000006.partial")
    with (paused / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    run(toy(paused, shard, checkpoint__every_steps=3))
    assert "ended while saving step-00000006" in capsys.readouterr().out
    assert metrics(paused, "step") == list(range(1, 11))
    assert same_weights(paused, unbroken)
    assert 6 in saved_steps(paused)


def test_a_launch_that_ended_before_final_is_completed(tmp_path, shard, unbroken):
    folder = run(toy(tmp_path / "run", shard))
    shutil.rmtree(folder / "final")
    assert same_weights(run(toy(folder, shard)), unbroken)


def test_a_full_disk_keeps_the_last_good_checkpoint(paused, shard, unbroken, monkeypatch, capsys):
    def fill_the_disk(path, *_):
        path.write_bytes(b"part of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    values = toy(paused, shard, checkpoint={"every_steps": 1, "keep": 1})
    with monkeypatch.context() as patch:
        patch.setattr(weights, "write_file", fill_the_disk)
        patch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
        with pytest.raises(RunFailed, match="No space left"):
            run(values)
    printed = capsys.readouterr().out
    assert printed.index("lower checkpoint.keep") < printed.index("step  7/10")
    assert progress(paused)["status"] == "failed"
    assert sorted(path.name for path in (paused / "checkpoints").iterdir()) == ["step-00000003", "step-00000006"]
    assert same_weights(run(values), unbroken)


def test_a_second_trainer_is_refused(paused, shard):
    with RunFolder(paused).locked(), pytest.raises(InputError, match="Another trainer"):
        run(toy(paused, shard))


def test_a_finished_run_is_left_alone(tmp_path, shard, capsys):
    copy = shutil.copy(shard, tmp_path)
    folder = run(toy(tmp_path / "run", copy))
    before = contents(folder)
    run(toy(folder, copy, optimizer__lr=1))
    (tmp_path / shard.name).unlink()
    run(toy(folder, copy))
    assert contents(folder) == before
    assert str(folder / "final") in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("key", "value"),
    [("seed", 1), ("model__hidden_size", 64), ("model__rope_theta", 5), ("data__seq_len", 8), ("data__split", "9,1")],
)
def test_a_change_that_would_spoil_the_run_is_refused(paused, shard, key, value):
    before = contents(paused)
    with pytest.raises(InputError, match=key.partition("__")[2] or key):
        run(toy(paused, shard, **{key: value}))
    assert contents(paused) == before


def test_a_dropped_model_field_is_a_change_too(paused, shard):
    with pytest.raises(InputError, match="num_key_value_heads was 2 and is now 4"):
        run(toy(paused, shard, model=TINY | {"vocab_size": 61}))


def test_other_changes_are_reported(paused, shard, capsys):
    run(toy(paused, shard, optimizer__lr=0.02, batch__global=4))
    printed = capsys.readouterr().out
    assert "optimizer.lr: 0.01 -> 0.02" in printed
    assert "batch.global: 8 -> 4" in printed
    assert progress(paused)["tokens"] == 6 * 128 + 4 * 64


def on_a_cpu(monkeypatch, *, has_bf16):
    device = replace(hardware.find_device(), has_bf16=has_bf16)
    monkeypatch.setattr(hardware, "find_device", lambda: device)


def test_a_run_in_fp32_and_its_branch_stay_in_fp32_on_a_cpu_with_bf16(tmp_path, paused, shard, unbroken, monkeypatch):
    on_a_cpu(monkeypatch, has_bf16=True)
    own, branch = toy(paused, shard), toy(tmp_path / "branch", shard, resume_from=checkpoint_at(paused, 6))
    new = toy(tmp_path / "new", shard)
    assert [plan(recipe_from(values))["precision"] for values in (own, branch, new)] == ["fp32", "fp32", "bf16"]
    assert same_weights(run(branch), unbroken)
    assert same_weights(run(own), unbroken)


def test_a_run_in_bf16_stays_so_until_another_precision_is_asked_for(tmp_path, shard, monkeypatch, capsys):
    def launch(**changes):
        capsys.readouterr()
        run(toy(tmp_path / "run", shard, budget__steps=4, **changes))
        return " ".join(capsys.readouterr().out.split())

    on_a_cpu(monkeypatch, has_bf16=True)
    assert "parameters, bf16" in launch(checkpoint__pause_at_step=1)
    on_a_cpu(monkeypatch, has_bf16=False)
    said = launch(checkpoint__pause_at_step=2)
    assert "parameters, bf16" in said
    assert "which is slow on" in said
    assert "precision=fp32 would change it" in said
    assert "It goes on in fp32, as asked" in launch(checkpoint__pause_at_step=3, precision="fp32")
    on_a_cpu(monkeypatch, has_bf16=True)
    launch()
    assert tensors(tmp_path / "run" / "final")["lm_head.weight"].dtype == torch.float32


def test_a_gpu_without_bf16_refuses_a_run_in_bf16_unless_it_is_finished(tmp_path, shard):
    folder = run(toy(tmp_path / "run", shard, precision="bf16", budget__steps=2))
    old_gpu = replace(hardware.known_device("A100"), name="V100", has_bf16=False)

    def prepare(**changes):
        recipe = recipe_from(toy(folder, shard, **changes))
        return prepare_job(recipe, Catalog(), old_gpu, 1, Checkpoint(checkpoint_at(folder, 2)))[0]

    with pytest.raises(InputError, match=r"trained in bf16, but V100 has no bf16 units.*precision=fp16"):
        prepare(budget__steps=4)
    assert prepare(budget__steps=4, precision="fp16").runtime.precision == "fp16"
    assert prepare(budget__steps=2).runtime.precision == "bf16"


def test_the_saved_recipe_resumes_the_run(paused, unbroken, command, monkeypatch):
    monkeypatch.chdir("/")
    status, printed, _ = command("train", paused / "recipe.yaml")
    assert status == 0
    assert "Changed" not in printed
    assert same_weights(paused, unbroken)


def test_a_larger_budget_never_makes_the_rate_jump_unasked(paused, shard, capsys):
    rates = metrics(run(toy(paused, shard, budget__steps=20)), "lr")
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert rates[7] > 0.8 * rates[6]
    assert metrics(run(toy(paused, shard, budget__steps=24)), "lr")[20:] == pytest.approx([1e-3] * 4)
    assert "schedule.restart_after_step=20" in capsys.readouterr().out
    again = metrics(run(toy(paused, shard, budget__steps=44, schedule__restart_after_step=24)), "lr")[24:]
    assert again[:3] == pytest.approx([0, 5e-3, 1e-2])
    assert again[-1] < 1.1e-3
    assert tensors(paused / "final")["lm_head.weight"].equal(tensors(checkpoint_at(paused, 44))["lm_head.weight"])


@pytest.mark.parametrize("horizons", [(None, None), (10, 20)])  # Megatron's arguments always give one
def test_an_extension_at_the_rate_zero_is_refused(tmp_path, shard, horizons):
    first, second = ({"min_lr_ratio": 0, "decay_steps": steps} for steps in horizons)
    run(toy(tmp_path / "run", shard, schedule=first))
    with pytest.raises(InputError, match="restart_after_step=10"):
        run(toy(tmp_path / "run", shard, schedule=second, budget__steps=20))


@pytest.mark.parametrize(("horizon", "is_noted"), [(10.5, False), (20, True)])
def test_an_end_before_the_decay_is_over_is_noted(tmp_path, shard, horizon, is_noted):
    folder = run(toy(tmp_path / "run", shard, schedule__decay_steps=horizon))
    assert ("before its learning rate has decayed" in (folder / "train.log").read_text()) == is_noted


def test_a_staged_runs_own_recipe_takes_further_skips_and_notes_an_idle_change(tmp_path, shard, command):
    stages = [{"budget": {"steps": 2}}, {"budget": {"steps": 4}}]
    values = toy(tmp_path / "run", shard, budget={}, stages=stages, data__skip_batches={4: 1})
    folder = run(values | {"checkpoint": {"pause_at_step": 3}})
    status, printed, _ = command("train", folder / "recipe.yaml", "data.skip_batches.4=2", "batch.micro=4")
    assert status == 0
    assert progress(folder)["status"] == "finished"
    assert "batch.micro reaches no stage" in printed
    assert "skip_batches.4 reaches" not in printed


def test_a_branch_cools_down_early_and_leaves_its_parent_alone(tmp_path, shard):
    wsd = {"schedule": {"name": "wsd", "warmup_steps": 2, "cooldown": 0.4}}
    parent = run(
        toy(tmp_path / "parent", shard, **wsd, budget__steps=100, checkpoint={"every_steps": 6, "pause_at_step": 8})
    )
    before = contents(parent)
    values = toy(tmp_path / "branch", shard, **wsd, resume_from=checkpoint_at(parent, 6), checkpoint__pause_at_step=8)
    run(values)
    assert same_weights(run(values), run(toy(tmp_path / "short", shard, **wsd)))
    assert contents(parent) == before
    flip_a_byte(checkpoint_at(parent, 6) / "model.safetensors")
    with pytest.raises(InputError, match="damaged"):
        run(values | {"output": str(tmp_path / "another")})


def test_a_moved_source_is_accepted_and_a_changed_one_refused(tmp_path, shard, unbroken):
    (tmp_path / "here").mkdir()
    shutil.copy(shard, tmp_path / "here" / "1.bin")
    run(toy(tmp_path / "run", tmp_path / "here" / "*.bin", checkpoint__pause_at_step=5))
    extra = write_llmc(tmp_path / "here" / "2.bin", [1] * 99)
    with pytest.raises(InputError, match="not the data that the run has read"):
        run(toy(tmp_path / "run", tmp_path / "here" / "*.bin"))
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(InputError, match="not the data that the run has read"):
        run(toy(tmp_path / "run", tmp_path / "there"))
    (tmp_path / "there" / extra.name).unlink()
    assert same_weights(run(toy(tmp_path / "run", tmp_path / "there")), unbroken)


def test_a_branch_takes_new_data_but_not_a_longer_cut_of_the_old(tmp_path, paused, shard):
    tokens = np.fromfile(shard, "<u2", offset=1024)
    with pytest.raises(InputError, match="could come twice"):
        run(toy(tmp_path / "branch", write_llmc(tmp_path / "longer.bin", [*tokens, 1, 2]), resume_from=paused))
    branch = run(toy(tmp_path / "branch", write_llmc(tmp_path / "new.bin", tokens[::-1]), resume_from=paused))
    assert metrics(branch, "step") == [7, 8, 9, 10]


def test_final_is_rescued_when_the_last_checkpoint_does_not_fit(tmp_path, shard, unbroken, monkeypatch):
    def write_only_final(path, *arguments, write=weights.write_file):
        if "checkpoints" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments)

    monkeypatch.setattr(weights, "write_file", write_only_final)
    with pytest.raises(RunFailed, match="The model is whole"):
        run(toy(tmp_path / "run", shard))
    assert same_weights(tmp_path / "run", unbroken)


def test_a_new_output_resumes_from_a_mirror_unless_it_is_another_experiment(tmp_path, shard, unbroken):
    mirrored = {"checkpoint__mirror": tmp_path / "mirror"}
    run(toy(tmp_path / "first", shard, **mirrored, checkpoint__pause_at_step=6))
    for key, value in {
        "optimizer__lr": 0.5,
        "freeze": ["mlp"],
        "precision": "bf16",
        "budget__steps": 5,
        "data__mask_borders": True,
    }.items():
        with pytest.raises(InputError, match=f"differs in {key.replace('__', '.')}"):
            run(toy(tmp_path / "variant", shard, **mirrored, **{key: value}))
        assert not (tmp_path / "variant").exists()
    shutil.rmtree(tmp_path / "first")
    (tmp_path / "second" / "checkpoints" / ".step-00000006.fetching").mkdir(parents=True)  # a download was cut off
    moved = shutil.copy(shard, tmp_path / "moved.bin")
    assert same_weights(run(toy(tmp_path / "second", moved, **mirrored, engine="ddp", guard__max_skips=3)), unbroken)
    assert "Resuming at step 6" in (tmp_path / "second" / "train.log").read_text()


def test_a_variant_of_one_stage_does_not_take_over_a_mirror(tmp_path, shard):
    def staged(output, lr):
        stages = [{"budget": {"steps": 2}}, {"budget": {"steps": 2}, "optimizer": {"lr": lr}}]
        return toy(tmp_path / output, shard, budget={}, stages=stages, checkpoint__mirror=tmp_path / "mirror")

    run(staged("first", 0.1))
    with pytest.raises(InputError, match=r"differs in stages\.1\.optimizer\.lr"):
        run(staged("variant", 0.2))


@pytest.fixture(params=["folder", "url"])
def mirror(request, tmp_path):
    return str(tmp_path / "mirror") if request.param == "folder" else f"memory://{tmp_path.name}/mirror"


def test_a_fresh_machine_resumes_from_the_mirror(tmp_path, shard, unbroken, mirror):
    values = toy(
        tmp_path / "run", shard, checkpoint={"every_steps": 2, "keep": 2, "pause_at_step": 6, "mirror": mirror}
    )
    shutil.rmtree(run(values))
    folder = run(values)
    assert "Resuming at step 6" in (folder / "train.log").read_text()
    assert metrics(folder, "loss") == metrics(unbroken, "loss")
    fs, root = fsspec.url_to_fs(mirror)
    assert [name[-2:] for name in sorted(fs.ls(f"{root}/checkpoints", detail=False))] == ["08", "10"]
    assert fs.cat_file(f"{root}/final/model.safetensors") == (unbroken / "final" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "harm", [lambda c: (c / "checksums.json").unlink(), lambda c: flip_a_byte(c / "model.safetensors")]
)
def test_a_bad_copy_in_the_mirror_is_passed_over(tmp_path, shard, unbroken, harm):
    settings = {"every_steps": 3, "mirror": tmp_path / "mirror"}
    shutil.rmtree(run(toy(tmp_path / "run", shard, checkpoint=settings | {"pause_at_step": 6})))
    harm(checkpoint_at(tmp_path / "mirror", 6))
    folder = run(toy(tmp_path / "run", shard, checkpoint=settings))
    assert "Resuming at step 3" in (folder / "train.log").read_text()
    assert same_weights(folder, unbroken)


def test_a_failed_copy_warns_and_the_run_goes_on(tmp_path, shard, capsys):
    (tmp_path / "file").touch()
    assert (
        progress(run(toy(tmp_path / "run", shard, checkpoint__mirror=tmp_path / "file" / "x")))["status"] == "finished"
    )
    printed = capsys.readouterr().out
    assert "was not copied to the mirror" in printed
    assert "final" in printed.splitlines()[-1]


def test_the_mirror_of_another_run_is_refused(tmp_path, paused, shard):
    run(toy(tmp_path / "other", shard, checkpoint__mirror=tmp_path / "mirror"))
    with pytest.raises(InputError, match="mirror of another run"):
        run(toy(paused, shard, checkpoint__mirror=tmp_path / "mirror"))


def test_a_mirror_from_a_later_release_is_left_alone(tmp_path, paused, shard):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror" / "mirror.json").write_text(json.dumps({"version": 2, "run_id": "any"}))
    before = contents(tmp_path / "mirror")
    with pytest.raises(InputError, match="Upgrade tokenmill"):
        run(toy(paused, shard, checkpoint__mirror=tmp_path / "mirror"))
    assert contents(tmp_path / "mirror") == before


def test_no_thread_outlives_its_save(tmp_path, shard, monkeypatch):
    """One that lived on would keep its OpenMP workers, and slow every later step."""
    writers = []
    seal = ownership.seal

    def recording_seal(folder, *arguments):
        if folder.name.startswith(".step-"):
            writers.append(threading.current_thread())
        seal(folder, *arguments)

    monkeypatch.setattr(ownership, "seal", recording_seal)
    run(toy(tmp_path / "run", shard, checkpoint={"every_steps": 2, "pause_at_step": 6}))

    assert len(set(writers)) == len(writers) == 3
    for writer in writers:
        writer.join(timeout=60)
        assert not writer.is_alive()
