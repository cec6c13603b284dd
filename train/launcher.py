"""What the launcher asked for: processes, engine and offload. Several wrong launches look right, so this checks."""

import logging
import os
import re
import shutil
import signal
import socket
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import yaml

from tokenmill import InputError
from tokenmill.train.recipe import Recipe

log = logging.getLogger(__name__)

LEAST_CPU_SHARE = 0.2  # of a core, that a process gets while it starts up
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
ROCM_DRIVER = Path("/dev/kfd")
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
    if is_launched() and "RANK" not in os.environ and "SLURM_PROCID" in os.environ:
        os.environ.update({ours: os.environ[slurm] for ours, slurm in SLURM_VARIABLES.items() if slurm in os.environ})
        if any(os.environ.get(f"{kind}_VISIBLE_DEVICES", "").isdigit() for kind in ("CUDA", "ROCR")):
            os.environ["LOCAL_RANK"] = "0"  # with --gpus-per-task=1, each sees only its own
        if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        if "MASTER_ADDR" not in os.environ:
            raise InputError("The tasks do not know where to meet. Export MASTER_ADDR, the first node's name.")
        os.environ.setdefault("MASTER_PORT", "29500")


def seconds_since_launch() -> float:
    """A deadline includes the launcher's own start-up.

    A process keeps its age through `exec`, as at the end of `bash -c "pack && train"`. The shell's wait took no CPU
    time, which tells it from start-up.
    """
    process = _launcher() or psutil.Process()
    age, spent = time.time() - process.create_time(), process.cpu_times()
    return max(0.0, min(age, (spent.user + spent.system) / LEAST_CPU_SHARE))


def choose_allocator() -> None:
    """Call before CUDA starts. Segments that can grow keep its memory from fragmenting. ROCm may lack them."""
    if not ROCM_DRIVER.exists() and not any(variable in os.environ for variable in ALLOCATOR_VARIABLES):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def withheld_threads() -> int | None:
    """This rank's share of the cores, if it was the launcher and not the user that set OMP_NUM_THREADS=1."""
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
    """With several GPUs and no launcher yet, become one that runs `python ARGUMENTS` on each. Otherwise return."""
    if is_launched() or not any(map(shutil.which, ("nvidia-smi", "rocm-smi", "amd-smi"))):
        return
    import torch

    if (gpus := torch.cuda.device_count()) > 1:
        os.execve(
            sys.executable,
            torchrun_command(gpus) + arguments,
            {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"} | dict(os.environ),
        )


def join(arguments: list[str]) -> None:
    """For commands that share work out but train nothing: become one of the ranks that run `tokenmill ARGUMENTS`."""
    spread_over_gpus(["-m", "tokenmill.cli", *arguments])
    adopt_slurm_ranks()
    take_accelerate_settings()


def leave() -> None:
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def torchrun_command(processes: int, port: int | None = None) -> list[str]:
    """What `accelerate launch` runs on one node, but passing on SIGUSR1, which would kill that."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = port or probe.getsockname()[1]
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *(
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ),
        "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1" + ("" if under_nohup else ",SIGHUP"),
    ]


def take_accelerate_settings() -> dict[str, str]:
    """The variables are consumed, or Accelerate would set up an engine of its own."""
    _check_process_count()
    return {
        name: os.environ.pop(name).lower()
        for name in list(os.environ)
        if re.match("ACCELERATE_(USE_DEEPSPEED|USE_FSDP|DEEPSPEED_|MIXED_PRECISION|GRADIENT_|DYNAMO_)", name)
    }


def with_launcher_choices(recipe: Recipe) -> Recipe:
    """Settle `engine` and `offload`."""
    taken = take_accelerate_settings()
    asked: Any = "fsdp2" if taken.get("ACCELERATE_USE_FSDP") == "true" else None
    offload = recipe.offload
    if taken.get("ACCELERATE_USE_DEEPSPEED") == "true":
        asked = f"zero{taken.get('ACCELERATE_DEEPSPEED_ZERO_STAGE', 2)}"
        if asked not in ("zero1", "zero2", "zero3") or taken.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") != "none":
            raise InputError(
                "Of DeepSpeed's settings, a launcher may give only zero_stage (1, 2 or 3) and CPU offload."
            )
        for part, choice in (("OPTIMIZER", "optimizer"), ("PARAM", "all")):
            if (device := taken.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE", "none")) not in ("none", "cpu"):
                raise InputError(f"The launcher asks for offload to {device}. Only cpu is supported.")
            offload = choice if device == "cpu" else offload  # type: ignore[assignment]
    if asked and recipe.engine not in ("auto", asked):
        raise InputError(
            f"The launcher asks for {asked}, the recipe for {recipe.engine}. Set engine=auto, or match it."
        )
    for name, key in (
        ("MIXED_PRECISION", "precision"),
        ("GRADIENT_ACCUMULATION_STEPS", "batch"),
        ("GRADIENT_CLIPPING", "optimizer.clip"),
        ("DYNAMO_BACKEND", "compile"),
    ):
        if (value := taken.get(f"ACCELERATE_{name}", "no")) not in ("no", "none", "auto", "1", recipe.precision):
            log.warning(f"The launcher's {name.lower()} ({value}) is ignored: the recipe's {key} decides.")
    return replace(recipe, engine=asked or recipe.engine, offload=offload)


def _launcher() -> psutil.Process | None:
    try:
        parent = psutil.Process().parent()
        command = " ".join(parent.cmdline()[:4]) if parent and "python" in Path(parent.exe()).name.lower() else ""
    except psutil.Error:  # another user's process is no launcher of ours
        return None
    return parent if re.search(r"accelerate(.commands)?.launch|torchrun|torch\.distributed\.run", command) else None


def _check_process_count() -> None:
    """With --cpu, or MULTI_CPU without MPI, `accelerate launch` starts one process whatever it was asked."""
    if is_launched() or (launcher := _launcher()) is None:
        return
    words = [part for word in launcher.cmdline() for part in word.split("=", 1)]
    flags = {flag.replace("-", "_"): value for flag, value in pairwise(words)}
    asked = flags.get("__num_processes")
    if asked is None and "__config_file" in flags:
        asked = yaml.safe_load(Path(flags["__config_file"]).read_bytes()).get("num_processes")
    if int(asked or 1) > 1 and not {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
        raise InputError(
            f"{asked} processes were asked for, but Accelerate started one. "
            "Launch with --config_file accelerate_configs/cpu-ddp.yaml on CPUs, or with --multi_gpu on GPUs."
        )
