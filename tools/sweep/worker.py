"""A process that trains one trial after another, since starting one may cost more than a trial.

Each line of its input is a recipe as JSON, and it answers each with a line: the error, or null.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from tokenmill import InputError, RunFailed
from tokenmill.common.display import first_line
from tokenmill.common.logs import quieten_libraries
from tokenmill.train.distributed.launcher import torchrun_command
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import recipe_from


def train_trial(values: dict[str, Any]) -> None:
    recipe = recipe_from(values)
    processes = recipe.parallel.fewest_processes
    if processes == 1:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):  # train.log has it all
            train(recipe)
        return
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "recipe.yaml")
        file.write_text(json.dumps(values))
        command = [*torchrun_command(processes), "-m", "tokenmill.train.pretrain", str(file)]
        launcher = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        earlier_handler = signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())
        status = launcher.wait()
        signal.signal(signal.SIGTERM, earlier_handler)
    if status:
        raise RunFailed(f"Its {processes} processes ended with status {status}.")


def stop_with_the_sweep() -> None:
    """If the sweep is killed, pause the trial, so that the next sweep finds its folder free."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that what a library prints is not taken for an answer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep passes it on
    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    for line in sys.stdin:
        problem = None
        try:
            train_trial(json.loads(line))
        except (InputError, RunFailed, OSError) as error:
            problem = first_line(error)
        except Exception as error:  # a plug-in's, or a fault of ours
            traceback.print_exc()
            problem = first_line(error)
        try:
            print(json.dumps(problem), file=answers, flush=True)
        except BrokenPipeError:
            os._exit(1)
        torch.compiler.reset()  # or all trials would share one limit on recompilations
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    quieten_libraries()
    main()
