"""From Megatron's flags to a checked recipe, and to its file."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokenmill import InputError
from tokenmill.common import schema
from tokenmill.common.files import write_text
from tokenmill.common.yaml_files import apply_override
from tokenmill.tools.megatron import checkpoints, engine, model, training
from tokenmill.tools.megatron.translation import Translation
from tokenmill.tools.megatron.verdicts import Verdict
from tokenmill.train import pretrain
from tokenmill.train.checkpoint.run_folder import RunFolder
from tokenmill.train.config.changes import changes
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.distributed import launcher
from tokenmill.train.recipe_files import read_back, recipe_from

HEADER = (
    "# Imported from Megatron's flags. Once edited, it is never replaced: version 1, checksum {}\n"
)


@dataclass(frozen=True)
class Imported:
    recipe: Recipe
    # For its file: only what the flags decide, with paths as they were given.
    values: dict[str, Any]
    verdicts: list[tuple[str, Verdict]]
    defaults: dict[str, Any]
    notes: list[str]


def import_flags(words: Sequence[str], overrides: Sequence[str] = ()) -> Imported:
    translation = Translation(list(words))
    translation.require("num-layers", "hidden-size", "num-attention-heads", "seq-length", "lr")
    translation.put_text("output", "save")
    translation.put_number("seed", "seed", default=1234)
    model.map_model(translation)
    model.map_tokenizer(translation)
    model.map_retrieval(translation)
    training.map_data(translation)
    replicas = engine.map_parallel(translation)
    training.map_batch(translation, replicas)
    training.map_optimizer(translation)
    training.map_schedule(translation)
    training.map_logs(translation)
    engine.map_engine(translation)
    checkpoints.map_saving(translation)

    # Megatron pads the vocabulary by its own tensor parallel size, whatever --set makes of it.
    tensor = translation.get("parallel.tensor")
    for override in overrides:
        apply_override(translation.values, override)
    checkpoints.map_loading(translation)
    _refuse_unsupported(translation)
    if not translation.get("data.train"):
        raise InputError(
            "The flags name no token files. Add --data-path, or --set data.train=PATH."
        )
    translation.values["model"] = translation.get("model") or {}
    model.map_vocabulary(translation, tensor)

    # The file lists its keys in the order of the recipe's fields.
    keys = [*schema.fields_of(Recipe), *translation.values]
    values = {key: translation.values[key] for key in keys if key in translation.values}
    recipe = recipe_from(values)
    training.describe_cycles(translation, recipe)
    return Imported(recipe, values, translation.verdicts(), translation.defaults, translation.notes)


def _refuse_unsupported(translation: Translation) -> None:
    errors = [(flag, verdict) for flag, verdict in translation.verdicts() if verdict.is_error]
    if errors:
        raise InputError(
            "These flags are unsupported, and leaving them out may change the mathematics:\n"
            + "".join(f"  {flag}: {verdict.reason}\n" for flag, verdict in errors)
            + "Change them, or remove them to train without."
        )


def is_main_rank() -> bool:
    if not launcher.is_launched():
        return True
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    return rank == 0


def write_once(imported: Imported, path: Path) -> bool:
    """Write the recipe unless `path` already holds it, and return whether it had to be written.

    Every rank checks, so that all stop together, and the main one writes. Only an unedited import
    of the same run is replaced, as when a job is resubmitted with another flag.
    """
    recipe = imported.recipe
    if recipe.output and path.resolve().is_relative_to(Path(recipe.output).resolve()):
        raise InputError(
            f"{path} is inside the run's folder, which must start empty. Name another --output."
        )
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Give --output a file's name, such as {path / 'recipe.yaml'}."
        )
    if path.exists() and path.stat().st_size:
        try:
            earlier = read_back(path.absolute())
        except InputError as error:
            raise InputError(
                f"{path} exists, and is no recipe. Name another --output, or fix it: {error}"
            ) from error
        if earlier == recipe:
            return False
        changed = changes(earlier, recipe) or changes(recipe, earlier)
        keys = ", ".join(changed) or "model"
        header, _, body = path.read_text("utf-8", "replace").partition("\n")
        is_edited = f"{header}\n" != _header(body)
        if earlier.output != recipe.output or is_edited:
            raise InputError(
                f"{path} holds a recipe that differs from these flags in {keys}, and is left as "
                f"it is. Train that one with `tokenmill train {path}`, repeat its changes with "
                "--set, or name another --output."
            )
        imported.notes.append(
            f"{path} held an unedited import of this run, and is replaced. Changed: {keys}."
        )
    if is_main_rank():
        body = yaml.safe_dump(imported.values, sort_keys=False, allow_unicode=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, _header(body) + body)
    return True


def _header(body: str) -> str:
    return HEADER.format(hashlib.sha256(body.encode()).hexdigest()[:12])


def check_trainable(recipe: Recipe) -> None:
    if recipe.output is None:
        raise InputError(
            "The run has no folder. Add --save FOLDER to the flags, or --set output=FOLDER."
        )
    RunFolder(Path(recipe.output)).check_usable()


def train_as_rank(recipe: Recipe) -> None:
    """From the recipe in memory, so that no rank waits for the file to show on a network disk."""
    pretrain.train(recipe, launcher.seconds_since_launch())
    launcher.leave()
