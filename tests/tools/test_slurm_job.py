"""The batch script at work, among stand-ins for Slurm's programs and the container's."""

import json
import os
import signal
import subprocess

import pytest
from slurm_support import ODD, cluster_file, comes_true, program, real_trainer, text_of
from support import LOOPBACK, free_port, metrics, progress, recipe_file, toy

from tokenmill.train.distributed.interrupts import catch_interrupts
from tokenmill.train.recipe_files import load_recipe

# One task on each node. As srun does, it labels their lines and exits with their worst status.
SRUN = """
while [[ $1 == -* ]]; do shift; done
set -o pipefail
for ((n = 0; n < NODES; n++)); do
    SLURM_STEP_NUM_TASKS=$NODES SLURM_STEP_NUM_NODES=$NODES SLURM_NODEID=$n SLURM_PROCID=$n SLURM_LOCALID=0 \\
        "$@" 2>&1 | sed -u "s/^/ $n: /" &
    tasks+=($!)
done
for task in "${tasks[@]}"; do wait "$task" || worst=$?; done
exit "${worst:-0}"
"""
SCONTROL = """
if [[ $1 == show ]]; then printf '%s\\n' localhost second; else echo "$*" >>asked; exit "${REFUSE:-0}"; fi
"""
SINGULARITY = """
printf '%s\\n' "$@" >container-arguments
while [[ $1 != *.sif ]]; do shift; done
A="the image's own" exec "${@:2}"
"""
# The words in which a test says what its trainer does.
TRAINER = """
warn() { kill -USR1 "$BATCH_SHELL"; }
until_told() { until [[ -e $TOKENMILL_PAUSE_FILE ]]; do sleep 0.05; done; }
save() { mkdir -p "$RUN/checkpoints/step-$(printf %08d "$1")"; }
say() { printf '{\\n  "status": "%s",\\n  "step": 1\\n}\\n' "$1" >"$RUN/progress.json"; }
"""


class Job:
    def __init__(self, folder, command):
        self.folder, self.command, self.run = folder, command, folder / ODD
        self.logs = self.run / "slurm"
        for name, body in {"srun": SRUN, "scontrol": SCONTROL, "singularity": SINGULARITY}.items():
            program(folder / name, body)

    def write(self, trainer, *overrides, data="absent", **cluster):
        python = program(self.folder / "trainer", TRAINER + trainer)
        cluster = {"python": python, "setup": ["export BATCH_SHELL=$$"]} | cluster
        self.recipe, self.nodes = recipe_file(toy(self.run, data)), cluster.get("nodes", 1)
        script = self.command("slurm", self.recipe, "--cluster", cluster_file(self.folder, **cluster), *overrides)[1]
        (self.folder / "job.sh").write_text(script)

    def start(self, restarts=0, **variables):
        variables |= {"PATH": f"{self.folder}:{os.environ['PATH']}", "RUN": str(self.run), "NODES": str(self.nodes)}
        variables |= {"SLURM_JOB_ID": "41", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_RESTART_COUNT": str(restarts)}
        with (self.folder / "slurm-41.out").open("a") as log:
            return subprocess.Popen(["bash", "job.sh"], env=os.environ | variables, stdout=log, stderr=log)

    @property
    def requeues(self):
        return text_of(self.folder / "asked").count("requeue 41\n")

    @property
    def ending(self):
        return text_of(self.logs / "starts.log").splitlines()[-1]


@pytest.fixture
def job(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Job(tmp_path, command)


WARNED = "warn; until_told; "


@pytest.mark.parametrize(
    ("trainer", "override", "status", "requeues", "ending"),
    [
        (WARNED + "save 8; save 90; say paused", "seed=1", 0, 1, "step 90: time is up"),
        ("kill -USR1 $$; " + WARNED + "save 5; say paused", "seed=1", 0, 1, "time is up"),
        ("save 5; say paused", "checkpoint.pause_after_minutes=0.01", 0, 1, "time is up"),
        ("save 5; say paused", "checkpoint.pause_after_minutes=60", 0, 0, "paused on request"),
        (WARNED + "save 10; say finished", "seed=1", 0, 0, "the run is finished"),
        (WARNED + "save 5; say paused", "checkpoint.pause_at_step=5", 0, 0, "pause_at_step"),
        ('touch "$RUN/STOP"; ' + WARNED + 'save 5; rm "$RUN/STOP"; say paused', "seed=1", 0, 0, "STOP"),
        (WARNED + 'save 5; say paused; kill "$BATCH_SHELL"', "seed=1", 0, 0, "scancel"),
        (WARNED + "say paused", "seed=1", 1, 0, "nothing new saved"),
        (WARNED + "save 5; say failed", "seed=1", 1, 0, "neither finished nor paused"),
        (WARNED + "save 5; say paused; kill -KILL $$", "seed=1", 0, 1, "step 5: time is up"),
        (WARNED + "say paused; kill -KILL $$", "seed=1", 137, 0, "status 137"),
        (WARNED + "save 5; say running; kill -KILL $$", "seed=1", 137, 0, "status 137"),
        ("say finished; exit 2", "seed=1", 2, 0, "status 2"),
        ("say finished", "cluster.setup=[cd /absent]", 1, 0, "set-up failed at: cd /absent"),
        ("until_told; save 1; say paused", "cluster.setup=[kill -USR1 $$]", 0, 1, "time is up"),
    ],
)
def test_only_a_saved_pause_for_want_of_time_requeues(job, trainer, override, status, requeues, ending):
    job.write(trainer, override)
    assert (job.start().wait(120), job.requeues) == (status, requeues)
    assert ending in job.ending


def test_starts_that_save_nothing_come_to_an_end(job):
    """As when a node fails each time, and Slurm itself requeues the job."""
    job.write("echo tried; ((SLURM_RESTART_COUNT == 1)) && save 3; exit 9", max_starts_without_progress=2)
    assert [job.start(restarts).wait(120) for restarts in range(5)] == [9, 9, 9, 9, 1]
    assert text_of(job.logs / "latest" / "rank-0.log") == "tried\n" * 4
    assert "gives up" in job.ending


def test_a_stop_file_holds_a_requeued_job_but_not_a_new_one(job):
    job.write('save "$((SLURM_RESTART_COUNT + 1))"; touch "$TOKENMILL_PAUSE_FILE"; say paused')
    job.run.mkdir()
    (job.run / "STOP").touch()
    assert job.start(REFUSE="1").wait(120) == 1
    assert job.requeues == 1
    assert "submit it again" in job.ending
    (job.run / "STOP").touch()
    assert job.start(1).wait(120) == 0
    assert "step 1: paused by the STOP file" in job.ending


def test_a_task_that_gets_the_warning_tells_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_PAUSE_FILE", str(tmp_path / "pause"))
    for number, tells in ((signal.SIGTERM, False), (signal.SIGUSR1, True)):
        with catch_interrupts():
            signal.raise_signal(number)
        assert (tmp_path / "pause").exists() == tells


def test_text_stays_text_all_the_way_into_the_container(job, tmp_path):
    container = {"image": f"{ODD}.sif", "binds": [f"/{ODD}:/data:ro"], "options": ["--nv"]}
    trainer = 'printf "%s\\n" "$A" "$B" "$PYTHONUSERBASE" "$MASTER_ADDR:$MASTER_PORT" "$4"; say finished'
    data = f"tokenizer={json.dumps(ODD + chr(10) + 'END_OF_RECIPE' + chr(10) + '@TASK@')}"
    job.write(trainer, data, nodes=2, container=container, env={"A": ODD}, task_setup="export B=$SLURM_PROCID")
    assert job.start().wait(120) == 0
    binds = ["--bind", f"/{ODD}:/data:ro", "--bind", str(tmp_path)]
    assert text_of(tmp_path / "container-arguments").splitlines()[:7] == ["exec", "--nv", *binds, f"{job.run}.sif"]
    folder = job.logs / "job-41"
    for rank in range(2):
        seen = [ODD, str(rank), f"{folder}/python-user-base", "localhost:20041", f"{folder}/recipe.yaml"]
        assert text_of(folder / f"rank-{rank}.log").splitlines() == seen
    assert load_recipe(folder / "recipe.yaml") == load_recipe(job.recipe, [data])
    assert (folder / "recipe.yaml").stat().st_mode & 0o077 == 0, "it may hold a password"
    assert list((folder / "python-user-base").iterdir()) == []


def test_two_nodes_meet_and_obey_a_warning_that_came_before_python(job, tmp_path, shard):
    job.write("", data=shard, nodes=2, python=real_trainer(tmp_path), port=free_port(), env=LOOPBACK)
    with job.start(RANK="5", WORLD_SIZE="9") as process:
        assert comes_true((job.logs / "latest" / "task.sh").exists)
        process.send_signal(signal.SIGUSR1)
    assert (process.returncode, job.requeues) == (0, 1), text_of(job.logs / "latest.out")
    assert progress(job.run).items() >= {"status": "paused", "step": 1, "world_size": 2}.items()
    assert metrics(job.run, "tokens") == [8 * 16]
