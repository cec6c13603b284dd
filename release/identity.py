"""What ties a score to a model: a digest of its weights and the settings that they depend on."""

import datetime
import hashlib
import json
from pathlib import Path

import torch

from tokenmill.common.files import digest_of
from tokenmill.common.run_layout import run_of
from tokenmill.release.scores import Scores, kept_in_run
from tokenmill.release.weights import StoredTensors

# These say how a folder was saved, or how it generates, and not what its weights compute.
INCIDENTAL = {
    "transformers_version",
    "architectures",
    "auto_map",
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
}


def weights_digest(folder: Path) -> str:
    """The same however the tensors are spread over files."""
    stored = StoredTensors(folder, "model")
    tensors = {}
    for name in stored.files:
        data = stored.read(name).flatten().view(torch.uint8).numpy().data
        tensors[name] = hashlib.sha256(data).hexdigest()
    config = json.loads((folder / "config.json").read_bytes())
    settings = {name: value for name, value in config.items() if name not in INCIDENTAL}
    return digest_of(tensors, settings)


def are_of(scores: Scores, folder: Path, digest: str) -> bool:
    if "weights" in scores:
        return scores["weights"] == digest
    # Version 1 has no digest. Its scores count for the folder that they name, unless that was
    # written since.
    scored = datetime.datetime.fromisoformat(scores["date"]).timestamp()
    is_older = all(
        int(file.stat().st_mtime) <= scored for file in folder.glob("model*.safetensors")
    )
    return is_older and Path(scores["model"]).resolve() == folder.resolve()


def kept_for(folder: Path, step: int | None) -> list[Scores]:
    """The scores of a final/ or a checkpoint that its run holds.

    Those of version 1 go by their step.
    """
    run = run_of(folder)
    kept = kept_in_run(run, step) if run and step else []
    digest = weights_digest(folder) if kept else None
    return [scores for scores in kept if scores.get("weights", digest) == digest]
