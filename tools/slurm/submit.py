"""Handing the script to sbatch, after checks that would otherwise wait for the queue."""

import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.files import atomic_write, write_text
from tokenmill.common.paths import absolute, expand, is_glob
from tokenmill.tools.slurm.cluster import Cluster
from tokenmill.tools.slurm.script import batch_script, log_folder
from tokenmill.train.config.recipe import Recipe

log = logging.getLogger(__name__)


def submit(recipe: Recipe, cluster: Cluster) -> str:
    """Submit the job, and return its id."""
    check_submission(recipe, cluster)
    logs = log_folder(recipe, cluster)
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{logs} cannot be made: {error}. Change output or cluster.logs."
        ) from error
    # Again, since the script sends the job's log to that folder only if it exists.
    script = batch_script(recipe, cluster)
    job = sbatch(script)
    (logs / f"job-{job}").mkdir(exist_ok=True)
    write_script(logs / f"job-{job}" / "job.sh", script)
    return job


def write_script(path: Path, script: str) -> None:
    """Readable by its owner alone, since the recipe in it may hold a URL's password."""
    with atomic_write(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(script.encode())


def check_submission(recipe: Recipe, cluster: Cluster) -> None:
    batch_script(recipe, cluster)  # its refusals come before anything is written
    if not shutil.which("sbatch"):
        raise InputError(
            "There is no sbatch here. Submit on a login node, or leave out --submit to print the "
            "script."
        )
    if cluster.container:
        image = absolute(cluster.container.image)
        if "://" not in image and not os.path.exists(image):
            raise InputError(
                f"There is no image {image}. Set cluster.container.image, or "
                "cluster.container=null."
            )
    _warn_of_missing_data(recipe)


def sbatch(script: str) -> str:
    """Gives the job's id."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "job.sh"
        write_text(file, script)
        answer = subprocess.run(
            ["sbatch", "--parsable", file], capture_output=True, text=True, errors="replace"
        )
    if answer.returncode or not answer.stdout.strip():
        raise InputError(
            f"Slurm refused the job. Change the cluster file to suit this:\n{answer.stderr.strip()}"
        )
    if answer.stderr.strip():
        log.warning(answer.stderr.strip())
    # On several clusters, the cluster's name follows.
    return answer.stdout.split()[-1].partition(";")[0]


def _warn_of_missing_data(recipe: Recipe) -> None:
    """No refusal: the nodes or the container may see disks that this machine does not."""
    specs = [spec for stage in recipe.all_stages for spec in stage.data.train + stage.data.valid]
    for path in sorted({spec.path for spec in specs}):
        is_there = (
            os.path.exists(path)
            or os.path.exists(f"{path}.idx")
            or (is_glob(path) and any(expand(path)))
        )
        if not ("://" in path or is_there):
            log.warning(
                f"{path} is not to be seen from here. The job will fail unless its nodes see it."
            )
