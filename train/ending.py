"""How a run ends: with final/, or with a message that says how to go on."""

import logging
import shlex
from collections.abc import Callable
from contextlib import suppress

import torch

from tokenmill import InputError, RunFailed
from tokenmill.data import ownership
from tokenmill.release.card import CARD, RECORD, write_card
from tokenmill.release.folder import write_description, write_weights
from tokenmill.release.identity import kept_for
from tokenmill.release.locate import RECIPE, checkpoints_of
from tokenmill.train import evaluations
from tokenmill.train.checkpoint import Checkpoint
from tokenmill.train.engines import Engine
from tokenmill.train.engines.base import WEIGHT
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job
from tokenmill.train.metrics import Recorder, training_of
from tokenmill.train.mirror import Mirror

log = logging.getLogger(__name__)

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
    runtime = job.runtime
    try:
        with ownership.replacing(job.folder.final) as partial:
            digests = write_weights(partial, engine.shapes, runtime.dtype, read)
            write_description(partial, runtime.config, job.assets, runtime.dtype)
            write_card(partial, training_of(job, job.state, recorder.latest), [])
            ownership.seal(partial, digests)
    except (OSError, ArithmeticError) as error:
        raise RunFailed(f"{job.folder.final} was not written: {error}. Mend that, then run the same command.") from None
    if mirror:
        mirror.send(job.folder.final)


def score_final(job: Job, recorder: Recorder, mirror: Mirror | None, interrupts: Interrupts) -> None:
    """Comes after final/ is whole, and only adds to its card."""
    assert job.recipe.evaluation is not None
    if not (scores := evaluations.evaluate(job.recipe.evaluation, job.folder.final, interrupts)):
        return
    recorder.amend(scores)
    try:
        final = job.folder.final
        write_card(final, training_of(job, job.state, recorder.latest), kept_for(final, job.state.step))
        ownership.claim(final, CARD, RECORD)
    except (OSError, InputError) as error:
        log.warning(f"The scores did not reach the model card: {error}.")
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
