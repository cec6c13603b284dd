"""Cluster files, the script that is printed, and submitting it."""

import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
from hypothesis import given
from hypothesis import strategies as st
from slurm_support import ODD, cluster_file, program
from support import ROOT, recipe_file, toy

from tokenmill.tools.slurm.cluster import Cluster, Container, load_cluster, shipped_clusters
from tokenmill.tools.slurm.script import quote
from tokenmill.train.checkpoint.run_folder import RunFolder


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return recipe_file(toy(tmp_path / "run", "absent", batch={"global": 1024, "micro": 1}))


def test_the_lumi_file_asks_for_what_viking_had(tmp_path, recipe, command):
    status, script, errors = command("slurm", recipe, "--cluster", "lumi", "cluster.exclude=nid[1-2]", "seed=7")
    assert (status, errors) == (0, "")
    assert script.startswith("#!/bin/bash\n")
    assert "\nseed: 7\n" in script
    asked = """--nodes=64 --cpus-per-task=7 --ntasks-per-node=8 --mem=0 --partition=standard-g --time=1-00:00:00
        --gpus-per-node=mi250:8 --exclusive=user --hint=nomultithread --exclude="nid[1-2]" """
    assert {f"#SBATCH {option}" for option in asked.split()} <= set(script.splitlines())
    masks = script.split("mask_cpu:")[1].split()[0].split(",")
    assert [int(mask, 16) for mask in masks] == [0xFE << 8 * group for group in (6, 7, 2, 3, 0, 1, 4, 5)]
    assert list(tmp_path.iterdir()) == [recipe]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_passes_the_shipped_clusters_and_odd_names(tmp_path, recipe, command):
    odd = cluster_file(tmp_path, env={"A": ODD}, name=ODD, container={"image": ODD, "binds": [ODD], "user_base": ODD})
    for number, cluster in enumerate([*shipped_clusters(), odd]):
        script = command("slurm", recipe, "--cluster", cluster, f"output={ODD}")[1]
        (tmp_path / f"{number}.sh").write_text(script)
    checked = subprocess.run(["shellcheck", *tmp_path.glob("*.sh")], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_printing_needs_no_torch(recipe):
    code = "import sys; sys.modules['torch'] = None; from tokenmill.cli import main; main()"
    assert b"srun" in subprocess.check_output([sys.executable, "-c", code, "slurm", recipe, "--cluster", "nvidia"])


@given(st.lists(st.text("ab \\\"'$`!#~*?&;|<>(){}[]%=é"), min_size=1, max_size=8))
def test_quoted_text_reaches_a_program_as_it_was(texts):
    line = "printf '%s\\n' " + " ".join(map(quote, texts))
    assert subprocess.check_output(["bash", "-c", line], text=True).splitlines() == texts


@pytest.mark.parametrize(
    ("time", "seconds", "warning"),
    [(30, 1800, 450), ("12:00:00", 43200, 600), ("2-12", 216000, 600), ("1-00:30", 88200, 600), ("0:08:04", 484, 121)],
)
def test_time_limits_are_read_as_slurm_reads_them(tmp_path, time, seconds, warning):
    (tmp_path / "c.yaml").write_text(f"time: {time}\n")
    cluster = load_cluster(tmp_path / "c.yaml")
    assert (cluster.seconds, cluster.warning_seconds) == (seconds, warning)


def test_a_file_extends_another_and_may_be_saved_on_windows(tmp_path):
    text = "\ufeffextends: lumi\nnodes: 2 \nexclude: a1,a2\nsetup: |\n  one\n  two\ncontainer: {image: x.sif}\n"
    (tmp_path / "c.yaml").write_text(text, newline="\r\n")
    cluster = load_cluster(tmp_path / "c.yaml", ["cluster.account=007"])
    assert (cluster.tasks, cluster.exclude, cluster.setup, cluster.account) == (16, ["a1,a2"], ["one\ntwo"], "007")
    assert cluster.container.image == "x.sif"
    assert "/scratch" in cluster.container.binds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.node=2"], "Did you mean cluster.nodes?"),
        (["cluster.nodes=0"], "cluster.nodes must be a whole number that is at least 1"),
        (["cluster.time=24:00"], "HH:MM:SS"),
        (["cluster.time=5", "cluster.warning_minutes=5"], "lower warning_minutes"),
        (["cluster.tasks_per_node=1"], "one of the node's 8 GPUs"),
        (["cluster.cpu_masks=0xfe,0xfe00"], "2 masks for a node's 8 tasks"),
        (["cluster.sbatch=[--mem=0 -N 3]"], "Set nodes."),
        (["cluster.sbatch=[--no-requeue]"], "requeues itself"),
        (["cluster.sbatch=[mem=0]"], "an option such as"),
        (["cluster.srun=[--mpi pmi2]"], "one argument"),
        (['cluster.account="a\\nb"'], "one line"),
        (['cluster.env={"A;b": c}'], "a variable's name"),
        (["cluster.container.binds=/data"], "cluster.container.image is missing"),
        (["cluster.container.image=x", "output=/a,b/run"], "cannot be bound"),
        (["cluster.logs=run/logs"], "may hold logs"),
        (["cluster.logs=a\\b"], "backslash"),
        (['output="a\\nb"'], "line break"),
        (["output=."], "already holds something else"),
        (["output=null"], "`output` is missing"),
        (["optimizer.lrr=1"], "Did you mean optimizer.lr?"),
        (["cluster.nodes=3"], "batch.global=1032"),
        (["cluster.nodes=3", "parallel.pipeline=2"], "batch.global=1032"),
        (["offload=all"], "needs engine=zero3"),
        (["parallel.tensor=3"], "parallel.tensor"),
        (["budget=null", "stages=[{budget: {steps: 1}}, {budget: {steps: 1}, batch: {global: 8}}]"], "batch.global=16"),
        (["--cluster", "lumy"], "one of lumi, nvidia"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, recipe, command, overrides, message):
    cluster = [] if "--cluster" in overrides else ["--cluster", "nvidia"]
    status, printed, errors = command("slurm", recipe, *cluster, "--submit", *overrides)
    assert (status, printed) == (2, "")
    assert message in errors
    assert list(tmp_path.iterdir()) == [recipe]


def test_a_batch_need_only_divide_over_the_replicas(recipe, command):
    assert command("slurm", recipe, "--cluster", "nvidia", "batch.global=8")[0] == 2
    assert command("slurm", recipe, "--cluster", "nvidia", "batch.global=8", "parallel.tensor=2")[0] == 0


def test_submitting_keeps_the_script_and_passes_on_a_refusal(tmp_path, recipe, command, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    submit = ["slurm", recipe, "--cluster", "nvidia", "--submit"]
    assert "There is no sbatch" in command(*submit)[2]
    program(tmp_path / "sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    assert command(*submit)[0] == 2
    assert "invalid partition" in command(*submit)[2]
    assert "There is no image" in command(*submit, "cluster.container.image=x.sif")[2]

    program(tmp_path / "sbatch", 'echo "$(<"$2")" >received; echo "41;other"')
    status, printed, errors = command(*submit)
    assert status == 0
    assert "Submitted job 41." in printed
    assert "absent is not to be seen" in errors
    script = (tmp_path / "received").read_text()
    assert script == (tmp_path / "run" / "slurm" / "job-41" / "job.sh").read_text()
    assert (tmp_path / "run" / "slurm" / "job-41" / "job.sh").stat().st_mode & 0o077 == 0, "it may hold a password"
    assert f"#SBATCH --output={tmp_path}/run/slurm/slurm-%j.out\n" in script

    (folder := RunFolder(tmp_path / "run")).write_progress({"status": "finished"})
    folder.final.mkdir()
    shutil.copy(recipe, folder.path / "recipe.yaml")
    assert "nothing was submitted" in command(*submit)[1]
    assert "Submitted" in command(*submit, "budget.steps=20")[1]


def test_every_key_is_documented():
    page = (ROOT / "docs" / "slurm.md").read_text()
    keys = [field.name for field in fields(Cluster)] + [f"container.{field.name}" for field in fields(Container)]
    assert [key for key in keys if f"`{key}`" not in page] == []
