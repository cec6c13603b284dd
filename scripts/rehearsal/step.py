"""The first steps of the trainer's own loop, on the fake GPU."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch._dynamo.utils import counters

from rehearsal import attention, runtime_api
from rehearsal.device import FakeGpu
from rehearsal.fake_world import FakeWorld
from rehearsal.ledger import Ledger, Phase
from rehearsal.lowering import Graph, Lowering
from rehearsal.stand_in_job import stand_in_job
from tokenmill.train.engines import Engine, engine_for
from tokenmill.train.freezing import trained_names
from tokenmill.train.hardware import find_device
from tokenmill.train.interrupts import Interrupts
from tokenmill.train.job import Job
from tokenmill.train.kernels import kernel_settings
from tokenmill.train.loop import Launch, Loop
from tokenmill.train.metrics import Recorder
from tokenmill.train.model_setup import empty_model
from tokenmill.train.recipe import Recipe
from tokenmill.train.saver import Saver
from tokenmill.train.watch import Watch
from tokenmill.train.world import World

# The first step compiles. In the second, DDP re-orders its buckets, and a size that varies is compiled as dynamic.
MEASURED_STEP = 3


@dataclass(frozen=True)
class Rehearsal:
    job: Job
    engine: Engine
    ledger: Ledger  # of the measured step
    graphs: list[Graph]  # Inductor's, of all steps
    traced_graphs: int  # Dynamo's
    graph_breaks: dict[str, int]  # by reason


class _Measured(Exception):
    """Leaves the loop before it saves anything."""


def rehearse(recipe: Recipe, devices: int, scratch: Path) -> Rehearsal:
    ledger = Ledger()
    lowering = Lowering(ledger)
    runtime_api.install(ledger)
    lowering.install()
    attention.install_sdpa()
    if recipe.attention.startswith("flash"):
        attention.install_flash(recipe.attention)
    job = stand_in_job(recipe, devices, scratch)
    watch = Watch(World(find_device()), stall_seconds=0)  # of a single rank, since the others have no heartbeat
    world = FakeWorld(devices, is_sharded=job.runtime.engine == "fsdp2")
    launch = Launch(Recorder(job, is_main=False), Interrupts(), watch, clock=lambda: 0.0, earlier_seconds=0.0)

    def after_step(completed: int, **_: Any) -> None:
        if completed == MEASURED_STEP:
            raise _Measured
        ledger.clear()

    with kernel_settings(job.runtime), FakeGpu(ledger):
        engine = _build_engine(job, world, ledger)
        with suppress(_Measured):
            outcome = Loop(job, engine, Saver(job, engine, None), launch).run(after_step)
            raise RuntimeError(f"The loop ended as {outcome} before step {MEASURED_STEP}.")
    breaks = {reason.splitlines()[0]: count for reason, count in counters["graph_break"].items()}
    return Rehearsal(job, engine, ledger, lowering.graphs, counters["stats"]["unique_graphs"], breaks)


def _build_engine(job: Job, world: World, ledger: Ledger) -> Engine:
    """With its weights left unfilled."""
    trained = trained_names(empty_model(job.runtime.config), job.recipe.freeze)
    engine = engine_for(job.runtime)(job.runtime, job.recipe.optimizer, world, dict.fromkeys(trained, 0))

    def as_optimizer(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            ledger.phase = Phase.OPTIMIZER
            result = method(*args, **kwargs)
            ledger.phase = Phase.MODEL
            return result

        return call

    runtime_api.replace(engine, grad_norm=as_optimizer(engine.grad_norm), step=as_optimizer(engine.step))
    return engine
