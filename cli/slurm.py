"""`slurm`."""

import sys
from typing import Annotated

import typer

from tokenmill.cli.training import RecipeName
from tokenmill.common.terminal import stdout


def slurm(
    recipe: RecipeName,
    cluster: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="The cluster's settings: a YAML file, or the shipped lumi or nvidia.",
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Overrides, as in optimizer.lr=3e-4 or cluster.nodes=4."
        ),
    ] = None,
    submit: Annotated[
        bool, typer.Option("--submit", help="Hand the script to sbatch instead of printing it.")
    ] = False,
) -> None:
    """Print or submit a Slurm job that trains a recipe and requeues itself until it is finished."""
    from tokenmill.tools.slurm import script
    from tokenmill.tools.slurm import submit as submitting
    from tokenmill.tools.slurm.cluster import load_cluster
    from tokenmill.train.checkpoint.run_folder import RunFolder
    from tokenmill.train.recipe_files import load_recipe

    for_cluster = [override for override in overrides or () if override.startswith("cluster.")]
    for_recipe = [override for override in overrides or () if override not in for_cluster]
    loaded = load_recipe(recipe, for_recipe)
    machines = load_cluster(cluster, for_cluster)
    if not submit:
        sys.stdout.buffer.write(script.batch_script(loaded, machines).encode())
        return
    folder = RunFolder.of(loaded)
    if folder.has_finished(loaded):
        stdout.print(f"This run is finished, so nothing was submitted. The model: {folder.final}")
        return
    job = submitting.submit(loaded, machines)
    log_file = script.log_folder(loaded, machines) / "latest.out"
    stdout.print(f"Submitted job {job}. Its log will be {log_file}")
