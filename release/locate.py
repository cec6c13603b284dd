"""From what a user calls a model (a run, a checkpoint, a folder or a Hub id) to a folder."""

import logging
from pathlib import Path

from tokenmill import InputError
from tokenmill.common.display import first_line
from tokenmill.common.hub import model_files
from tokenmill.common.run_layout import FINAL, checkpoints_of, progress_in
from tokenmill.release.megatron import checkpoint_in

log = logging.getLogger(__name__)

LICENSE_FILES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "training.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "*.jinja",
    *LICENSE_FILES,
]


def model_folder(model: str | Path, weights: bool = True) -> Path:
    """For a run, that is final/, or else its newest checkpoint.

    Only safetensors are ever fetched.
    """
    path = Path(model)
    if path.exists():
        for folder in (path, path / FINAL, *reversed(checkpoints_of(path).values())):
            if (folder / "config.json").is_file():
                if folder == path / FINAL:
                    _warn_if_extended(path)
                return folder
        if checkpoint_in(path):
            raise InputError(
                f"{model} is a checkpoint of Megatron's, which only `init_from` reads. "
                "Start a run from it, and use that run's model."
            )
        raise InputError(
            f"{model} holds no config.json. Give a run, a checkpoint, a model folder or a Hub id."
        )
    patterns = list(DESCRIPTION_FILES)
    if weights:
        patterns += ["model*.safetensors", "model.safetensors.index.json"]
    try:
        return model_files(str(model), tuple(patterns))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        cause = first_line(error)
        raise InputError(
            f"{model} is no folder here, nor a Hub model within reach ({cause}). Check the name."
        ) from error


def _warn_if_extended(run: Path) -> None:
    """A run that goes on keeps its final/ until it finishes again."""
    progress = progress_in(run)
    saved = list(checkpoints_of(run).values())
    if progress and saved and progress["status"] != "finished":
        log.warning(
            f"{run} has not finished, so its final/ may be an earlier one. Its newest weights are "
            f"{saved[-1]}"
        )
