"""From what a user calls a model (a run, a checkpoint, a folder or a Hub id) to a folder."""

import logging
import re
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.data.files import read_versioned

log = logging.getLogger(__name__)

FINAL, CHECKPOINTS = "final", "checkpoints"
PROGRESS, RECIPE, METRICS = "progress.json", "recipe.yaml", "metrics.jsonl"
PROGRESS_VERSION = 1
LICENSE_FILES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
DESCRIPTION_FILES = [
    *("config.json", "generation_config.json", "training.json", "tokenizer*.json", "tokenizer.model"),
    *("special_tokens_map.json", "vocab.json", "merges.txt", "added_tokens.json", "*.jinja"),
    *LICENSE_FILES,
]


def checkpoint_name(step: int) -> str:
    return f"step-{step:08}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d+)", name)
    return int(match[1]) if match else None


def checkpoints_of(run: Path) -> dict[int, Path]:
    """The complete checkpoints, oldest first."""
    found = {step_of(path.name): path for path in (run / CHECKPOINTS).glob("step-*")}
    return {step: found[step] for step in sorted(step for step in found if step is not None)}


def run_of(folder: Path) -> Path | None:
    """The run that holds this final/ or checkpoint, if one does."""
    folder = folder.resolve()
    run = folder.parent if folder.name == FINAL else folder.parent.parent if folder.parent.name == CHECKPOINTS else None
    return run if run and (run / PROGRESS).is_file() else None


def progress_in(folder: Path) -> dict[str, Any] | None:
    """Of a run or a checkpoint."""
    return read_versioned(folder / PROGRESS, PROGRESS_VERSION) if (folder / PROGRESS).is_file() else None


def model_folder(model: str | Path, weights: bool = True) -> Path:
    """For a run, that is final/, or else its newest checkpoint. Only safetensors are ever fetched."""
    path = Path(model)
    if path.exists():
        for folder in (path, path / FINAL, *reversed(checkpoints_of(path).values())):
            if (folder / "config.json").is_file():
                if folder == path / FINAL:
                    _warn_if_extended(path)
                return folder
        raise InputError(f"{model} holds no config.json. Give a run, a checkpoint, a model folder or a Hub id.")
    from huggingface_hub import snapshot_download

    try:
        patterns = DESCRIPTION_FILES + (["model*.safetensors", "model.safetensors.index.json"] if weights else [])
        return Path(snapshot_download(str(model), allow_patterns=patterns))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{model} is no folder here, nor a Hub model within reach ({cause}). Check the name."
        ) from None


def _warn_if_extended(run: Path) -> None:
    """A run that goes on keeps its final/ until it finishes again."""
    progress, saved = progress_in(run), list(checkpoints_of(run).values())
    if progress and saved and progress["status"] != "finished":
        log.warning(f"{run} has not finished, so its final/ may be an earlier one. Its newest weights are {saved[-1]}")
