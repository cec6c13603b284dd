"""Sharing a sweep's trials out over this machine's devices."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress

from tokenmill import InputError
from tokenmill.common.run_layout import Status
from tokenmill.tools.sweep.grid import Trial
from tokenmill.tools.sweep.ranking import valid_loss_of
from tokenmill.train.config.changes import values_of
from tokenmill.train.distributed.interrupts import catch_interrupts

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class Worker:
    """It has some of the devices to itself. If its process dies, the next trial gets a new one."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process: subprocess.Popen[str] | None = None

    def train(self, trial: Trial) -> str | None:
        """Gives the error, if there was one."""
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tokenmill.tools.sweep.worker"],
                env=os.environ | self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        assert self.process.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps(values_of(trial.recipe())), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        return json.loads(answer) if answer else f"Its process ended with {self.process.wait()}."

    def pause(self) -> None:
        if self.process:
            self.process.terminate()

    def close(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.communicate()


def train_all(trials: list[Trial], jobs: int | None, after_each: Callable[[], object]) -> None:
    """One that fails does not stop the others. A signal pauses those under way."""
    waiting = [trial for trial in trials if not trial.is_done]
    if not waiting:
        return
    total = len(waiting)
    per_trial = max(trial.point.recipe.parallel.fewest_processes for trial in waiting)
    idle = [Worker(environment) for environment in shares_of_the_machine(per_trial, jobs)]
    running: dict[Future[str | None], tuple[Trial, Worker]] = {}

    def is_ready(trial: Trial) -> bool:
        unfinished = [*waiting, *(other for other, _ in running.values())]
        return not any(other is each for other in trial.shorter for each in unfinished)

    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(idle)))
        for worker in idle:
            stack.enter_context(closing(worker))
        interrupts = stack.enter_context(catch_interrupts())
        is_pausing = False
        while running or (waiting and not is_pausing):
            ready = [] if is_pausing else list(filter(is_ready, waiting))
            for trial in ready[: len(idle)]:
                waiting = [other for other in waiting if other is not trial]
                worker = idle.pop()
                log.info(f"[{total - len(waiting)}/{total}] {trial.point.name}")
                running[threads.submit(worker.train, trial)] = (trial, worker)
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                trial, worker = running.pop(future)
                idle.append(worker)
                _say_how_it_ended(trial, None if is_pausing else future.result())
                after_each()
            if interrupts.received and not is_pausing:
                is_pausing = True
                log.info("Pausing. The same command goes on from here.")
                for _, worker in running.values():
                    worker.pause()


def shares_of_the_machine(per_trial: int, jobs: int | None) -> list[dict[str, str]]:
    """The variables for each worker. By default GPUs are shared out, and a CPU's cores are not."""
    import torch

    gpus = torch.cuda.device_count()
    if not gpus:
        threads = max(1, torch.get_num_threads() // ((jobs or 1) * per_trial))
        return [{"OMP_NUM_THREADS": str(threads)}] * (jobs or 1)
    most = gpus // per_trial
    if (jobs or 1) > most:
        raise InputError(
            f"{jobs or 1} trials at a time need {(jobs or 1) * per_trial} GPUs, and {gpus} are "
            "visible. Lower --jobs or `parallel`, or use --cluster."
        )
    variable = (
        "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    names = os.environ.get(variable, ",".join(map(str, range(gpus)))).split(",")
    starts = range(0, (jobs or most) * per_trial, per_trial)
    return [{variable: ",".join(names[start : start + per_trial])} for start in starts]


def _say_how_it_ended(trial: Trial, error: str | None) -> None:
    name = trial.point.name
    if trial.status == Status.FINISHED:
        log.info(f"  {name}: validation loss {valid_loss_of(trial):.4f}")
    elif error and not trial.is_done:
        log.warning(f"{name} has failed: {error}")
    else:
        log.info(f"  {name}: {trial.status}")
