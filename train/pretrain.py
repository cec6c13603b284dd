"""Train a recipe, or resume it: accelerate launch train/pretrain.py RECIPE [KEY=VALUE]..."""

import atexit
import gc
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tokenmill.common.exits import exit_on_errors
from tokenmill.common.logs import messages_to
from tokenmill.common.run_layout import Status
from tokenmill.common.terminal import stdout
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.config.combinations import check_combinations
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed import launcher
from tokenmill.train.distributed.accelerate_settings import with_launcher_choices
from tokenmill.train.distributed.interrupts import catch_interrupts
from tokenmill.train.recipe_files import load_recipe


def train(recipe: Recipe, seconds_spent: float = 0.0) -> Status:
    """Train in this process, as one rank if a launcher started it. Returns "finished" or "paused".

    `seconds_spent` is start-up that has passed already and counts against `budget.minutes`.
    """
    began = time.monotonic() - seconds_spent
    folder = RunFolder.of(recipe)
    with catch_interrupts() as interrupts, messages_to(stdout) as messages:
        launcher.adopt_slurm_ranks()
        launcher.check_process_count()
        recipe = with_launcher_choices(recipe)
        if folder.has_finished(recipe):
            stdout.print(
                f"This run is finished; a larger budget would extend it. The model: {folder.final}"
            )
            return Status.FINISHED
        check_combinations(recipe)
        launcher.choose_allocator()
        # torch takes seconds to import, so it comes after the quick checks.
        with _without_collections():
            from tokenmill.train.trainer import Trainer

        return Trainer(recipe, messages, interrupts, began).run()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Keep the garbage collector off the libraries' million objects, during import and after."""
    was_enabled = gc.isenabled()
    is_first_import = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first_import:
            gc.freeze()
        if was_enabled:
            gc.enable()


def check(arguments: Sequence[str]) -> None:
    """Raise the obvious errors now, before a launcher can rewrite the exit status."""
    recipe = load_recipe(arguments[0], arguments[1:])
    RunFolder.of(recipe)
    if not launcher.is_launched():  # or the engine may be the launcher's to choose
        check_combinations(recipe)


def main(arguments: Sequence[str]) -> None:
    if not arguments or {"-h", "--help"} & set(arguments):
        stdout.print(__doc__)
        sys.exit(0 if arguments else 2)
    # Or Python spends a second of the deadline collecting torch's objects as it exits.
    atexit.register(gc.freeze)
    with exit_on_errors():
        train(load_recipe(arguments[0], arguments[1:]), launcher.seconds_since_launch())
    launcher.leave()


if __name__ == "__main__":
    # A script's folder comes first on the path, where its files could shadow other packages.
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    main(sys.argv[1:])
