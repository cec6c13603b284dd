"""A sweep as Slurm arrays: one for fresh trials, and one for each round of branches.

Each element runs its trial's usual job script, so it saves and requeues by itself.
"""

import logging
from collections import defaultdict
from pathlib import Path

from tokenmill.common.display import counted
from tokenmill.common.run_layout import SLURM
from tokenmill.tools.slurm import script
from tokenmill.tools.slurm.cluster import Cluster
from tokenmill.tools.slurm.submit import check_submission, sbatch, write_script
from tokenmill.tools.sweep.grid import Trial

log = logging.getLogger(__name__)


def submit_arrays(trials: list[Trial], cluster: Cluster, sweep: Path) -> None:
    rounds = defaultdict(list)
    for trial in trials:
        if not trial.is_done:
            before = sum(not other.is_done for other in trial.shorter)
            rounds[before].append(trial.recipe(counts_on_shorter=True))
    for recipe in (recipe for recipes in rounds.values() for recipe in recipes):
        check_submission(recipe, cluster)

    logs = sweep / SLURM
    earlier = None
    for _, recipes in sorted(rounds.items()):
        logs.mkdir(exist_ok=True)
        jobs = [logs / f"{Path(str(recipe.output)).name}.sh" for recipe in recipes]
        for job, recipe in zip(jobs, recipes, strict=True):
            write_script(job, script.batch_script(recipe, cluster, job_logs=logs))
        earlier = sbatch(script.array_script(jobs, cluster, sweep.name, logs, after=earlier))
        log.info(f"Submitted array {earlier}, of {counted(len(jobs), 'trial')}.")
    if rounds:
        log.info(
            f"The logs are in {logs}. Once the jobs have ended, this command ranks the trials."
        )
