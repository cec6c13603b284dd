"""Starting the ranks, and recognising the launcher that started this one."""

import os
import re
import shutil
import signal
import socket
import sys
import time
from itertools import pairwise
from pathlib import Path

import psutil
import yaml

from tokenmill import InputError
from tokenmill.train.distributed.accelerate_settings import take_accelerate_settings

LEAST_CPU_SHARE = 0.2  # the least of a core that a process is taken to get while it starts up
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
ROCM_DRIVER = Path("/dev/kfd")
LAUNCHERS = re.compile(r"accelerate(.commands)?.launch|torchrun|torch\.distributed\.run")
SLURM_VARIABLES = {
    "RANK": "SLURM_PROCID",
    "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    "LOCAL_RANK": "SLURM_LOCALID",
    "LOCAL_WORLD_SIZE": "SLURM_NTASKS_PER_NODE",
}


def is_launched() -> bool:
    """Whether something else has started this process as one of a group."""
    return "WORLD_SIZE" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def adopt_slurm_ranks() -> None:
    """Give the tasks of `srun` the variables that torchrun would."""
    if not is_launched() or "RANK" in os.environ or "SLURM_PROCID" not in os.environ:
        return
    for ours, slurms in SLURM_VARIABLES.items():
        if slurms in os.environ:
            os.environ[ours] = os.environ[slurms]
    sees_one_gpu = any(
        os.environ.get(f"{kind}_VISIBLE_DEVICES", "").isdigit() for kind in ("CUDA", "ROCR")
    )
    if sees_one_gpu:  # as under --gpus-per-task=1
        os.environ["LOCAL_RANK"] = "0"
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    if "MASTER_ADDR" not in os.environ:
        raise InputError(
            "The tasks do not know where to meet. Export MASTER_ADDR, the first node's name."
        )
    os.environ.setdefault("MASTER_PORT", "29500")


def seconds_since_launch() -> float:
    """A deadline includes the launcher's own start-up.

    A process keeps its age through `exec`, as at the end of `bash -c "pack && train"`. The shell's
    wait took no CPU time, which tells it from start-up.
    """
    process = _launcher() or psutil.Process()
    age = time.time() - process.create_time()
    spent = process.cpu_times()
    return max(0.0, min(age, (spent.user + spent.system) / LEAST_CPU_SHARE))


def choose_allocator() -> None:
    """Call before CUDA starts.

    Segments that can grow keep its memory from fragmenting. ROCm may lack them.
    """
    is_chosen = any(variable in os.environ for variable in ALLOCATOR_VARIABLES)
    if not is_chosen and not ROCM_DRIVER.exists():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def withheld_threads() -> int | None:
    """This rank's share of the cores, if the launcher and not the user set OMP_NUM_THREADS=1."""
    launcher = _launcher()
    if launcher is None or os.environ.get("OMP_NUM_THREADS") != "1":
        return None
    if "OMP_NUM_THREADS" in launcher.environ():  # as it was when the launcher started
        return None
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def spread_over_gpus(arguments: list[str]) -> None:
    """With several GPUs and no launcher yet, become one that runs `python ARGUMENTS` on each.

    Otherwise return.
    """
    if is_launched() or not any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi"))):
        return
    import torch

    gpus = torch.cuda.device_count()
    if gpus > 1:
        # After a signal, torchrun would give the ranks only 30 seconds to save.
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"} | dict(os.environ)
        os.execve(sys.executable, torchrun_command(gpus) + arguments, environment)


def join(arguments: list[str]) -> None:
    """Become one of the ranks that run `tokenmill ARGUMENTS`, for commands that do not train."""
    spread_over_gpus(["-m", "tokenmill.cli", *arguments])
    adopt_slurm_ranks()
    check_process_count()
    take_accelerate_settings()


def leave() -> None:
    # A command that was refused has not loaded torch.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        from tokenmill.train.distributed import groups

        groups.destroy_all()


def torchrun_command(processes: int, port: int | None = None) -> list[str]:
    """What `accelerate launch` runs on one node, but passing on SIGUSR1, which would kill that."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    signals = "SIGTERM,SIGINT,SIGUSR1"
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signals += ",SIGHUP"
    return [
        *(sys.executable, "-m", "torch.distributed.run"),
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        f"--signals-to-handle={signals}",
    ]


def _launcher() -> psutil.Process | None:
    """This process's parent, if that is `accelerate launch` or torchrun."""
    try:
        parent = psutil.Process().parent()
        if parent is None or "python" not in Path(parent.exe()).name.lower():
            return None
        command = " ".join(parent.cmdline()[:4])
    except psutil.Error:  # another user's process is no launcher of ours
        return None
    return parent if LAUNCHERS.search(command) else None


def check_process_count() -> None:
    """With --cpu, or MULTI_CPU without MPI, `accelerate launch` only ever starts one process."""
    under_mpi = {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys()
    if is_launched() or under_mpi:
        return
    launcher = _launcher()
    if launcher is None:
        return
    words = [part for word in launcher.cmdline() for part in word.split("=", 1)]
    flags = {flag.replace("-", "_"): value for flag, value in pairwise(words)}
    asked = flags.get("__num_processes")
    if asked is None and "__config_file" in flags:
        asked = yaml.safe_load(Path(flags["__config_file"]).read_bytes()).get("num_processes")
    if int(asked or 1) > 1:
        raise InputError(
            f"{asked} processes were asked for, but Accelerate started one. Launch with "
            "--config_file accelerate_configs/cpu-ddp.yaml on CPUs, or with --multi_gpu on GPUs."
        )
