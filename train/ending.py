"""How a run ends: with final/, or with a message that says how to go on."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from tokenmill.release.card import model_card
from tokenmill.release.folder import write_final
from tokenmill.release.locate import checkpoints_of
from tokenmill.train.checkpoint import Checkpoint
from tokenmill.train.engines import Engine
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.guard import RunFailed
from tokenmill.train.job import Job
from tokenmill.train.metrics import Recorder
from tokenmill.train.mirror import Mirror
from tokenmill.train.run_folder import RECIPE

Reader = Callable[[str], torch.Tensor]


def rescue_final(job: Job, engine: Engine, recorder: Recorder, mirror: Mirror | None) -> bool:
    """final/ is a fraction of a checkpoint, so it may fit on a disk that had no room for that."""
    gathered = ((name, engine.read(name, WEIGHT)) for name in engine.shapes)
    weights = {name: tensor.to("cpu", job.runtime.dtype) for name, tensor in gathered if engine.world.is_main}
    with suppress(RunFailed):
        engine.world.on_main(lambda: release(job, engine, recorder, mirror, weights.__getitem__))
        return True
    return False


def release(job: Job, engine: Engine, recorder: Recorder, mirror: Mirror | None, read: Reader) -> None:
    state, runtime = job.state, job.runtime
    facts = {
        "Parameters": f"{runtime.parameters:,}",
        "Context": f"{job.recipe.longest_seq_len:,} tokens",
        "Trained on": f"{state.tokens:,} tokens in {state.step:,} steps, in {runtime.precision}",
        "Hardware": f"{runtime.devices} x {job.device.name}",
    }
    if job.recipe.init_from:
        facts["Started from"] = Path(job.recipe.init_from).name
    if recorder.latest.get("valid_loss") is not None:
        facts["Validation loss"] = f"{recorder.latest['valid_loss']:.4f}"
    mix = {job.order.sources[key].name: tokens for key, tokens in job.tokens_by_source(state.step).items()}
    card = model_card(job.folder.path.name, facts, mix)
    try:
        write_final(read, job.folder.final, runtime.config, job.tokenizer, engine.shapes, runtime.dtype, card)
    except (OSError, ArithmeticError) as error:
        raise RunFailed(f"{job.folder.final} was not written: {error}. Mend that, then run the same command.") from None
    if mirror:
        mirror.send(job.folder.final)


def failure_message(job: Job) -> str:
    state, recipe_file = job.state, shlex.quote(str(job.folder.path / RECIPE))
    saved = checkpoints_of(job.folder.path)
    good = Checkpoint(saved[max(saved)]) if saved else job.origin
    kept = f"The last good checkpoint is {good.path}." if good else "There is no checkpoint yet."
    if not state.recent_skips:
        return f"The model has diverged: its validation loss is not finite. {kept} Lower optimizer.lr."
    first = max(state.recent_skips[0], good.state().step + 1 if good else 1)
    batches = job.recipe.data.skip_batches.get(first, 0) + state.step - first + 1
    return (
        f"Steps {', '.join(map(str, state.recent_skips))} were skipped, so the run has stopped. {kept} "
        f"If the model has diverged, lower optimizer.lr. If the data is at fault (`tokenmill data inspect RUN --step "
        f"{first}` shows it), go on past those batches with:\n"
        f"  tokenmill train {recipe_file} data.skip_batches.{first}={batches}"
    )
