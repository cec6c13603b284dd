"""Where an imported run saves, and what it starts from."""

import glob
import os
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.run_layout import PROGRESS
from tokenmill.tools.megatron.translation import Translation

# What Megatron and DeepSpeed leave in --save, and in the folder of one step.
MEGATRON_ENTRIES = (
    *("latest_checkpointed_iteration.txt", "iter_[0-9]*", "global_step[0-9]*", "release/mp_rank_*"),
    *("mp_rank_*", "*.distcp"),
)


def map_saving(t: Translation) -> None:
    every = t.count("save-interval")
    t.put(
        "checkpoint.every_steps",
        t.count("non-persistent-save-interval") or every,
        "non-persistent-save-interval",
    )
    # Megatron deletes no checkpoint unless it is told which to retain.
    kept = t.count("save-retain-interval") or every
    t.put("checkpoint.keep_every_steps", kept, "save-interval", "save-retain-interval")
    t.put(
        "checkpoint.pause_after_minutes",
        t.number("exit-duration-in-mins") or None,
        "exit-duration-in-mins",
    )
    if step := t.number("exit-interval"):
        t.put("checkpoint.pause_at_step", step, "exit-interval")
        t.notes.append(
            f"--exit-interval pauses the run once, at step {step:,}, and not at its multiples."
        )
    t.skip("0 turns it off", "exit-duration-in-mins", "exit-interval")


def map_loading(t: Translation) -> None:
    """After the overrides, which may name another output or the weights to start from."""
    output, load, pretrained = t.get("output"), t.text("load"), t.text("pretrained-checkpoint")
    flags = ("load", "pretrained-checkpoint", "finetune", "exit-on-missing-checkpoint")
    if t.get("init_from") or t.get("resume_from"):
        t.skip("--set names what the run starts from", *flags, "no-load-optim")
    else:
        for flag in flags[:2]:
            _refuse_megatrons(f"--{flag}", t.text(flag))
        is_own = load is not None and os.path.realpath(load) == os.path.realpath(str(output))
        is_another_run = load is not None and not is_own and Path(load, PROGRESS).is_file()
        # Megatron too falls back on it only if --load is empty.
        pretrained = None if is_another_run else pretrained
        if pretrained or t.switch("finetune"):
            t.put(
                "init_from",
                _model_in(pretrained or (None if is_own else load)),
                *flags,
                "no-load-optim",
            )
        elif is_another_run:
            t.put("resume_from", load, "load")
        elif load and not is_own and Path(load, "config.json").is_file():
            t.put("init_from", load, "load", "no-load-optim")
        elif load and t.switch("exit-on-missing-checkpoint") and not Path(load, PROGRESS).is_file():
            raise InputError(
                f"--load {load} holds no checkpoint. Name one, or remove "
                "--exit-on-missing-checkpoint."
            )
        elif load and not is_own:
            t.notes.append(
                f"--load {load} holds no checkpoint here, so a new run starts from random weights."
            )
        t.skip("a run resumes from its own folder", *flags)
        if not t.get("init_from"):
            t.refuse(
                "a run resumes with its optimizer; init_from starts a new one", "no-load-optim"
            )
    _refuse_megatrons("The run's folder", output)


def _model_in(folder: str | None) -> str:
    if folder is None or not any(
        Path(folder, name).is_file() for name in (PROGRESS, "config.json")
    ):
        raise InputError(
            "The flags ask to start from trained weights, but name no folder beside --save that "
            "holds a model. Add --set init_from=MODEL."
        )
    return folder


def _refuse_megatrons(role: str, folder: object) -> None:
    if folder is not None and any(
        glob.glob(entry, root_dir=str(folder)) for entry in MEGATRON_ENTRIES
    ):
        raise InputError(
            f"{role} {folder} holds Megatron's checkpoints, which cannot be resumed, and starting "
            "at step 0 would throw their training away. Convert the last one to a Transformers "
            "folder with Megatron's tools, then add --set init_from=THAT_FOLDER --set "
            "output=A_NEW_FOLDER. The optimizer, schedule and data order start anew."
        )
