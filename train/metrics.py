"""What a run records about itself: metrics.jsonl, trackers, the log line and progress.json."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.data.files import write_text
from tokenmill.data.planner import ENDLESS
from tokenmill.eval.curves import read_metrics
from tokenmill.release.card import Training
from tokenmill.release.locate import METRICS
from tokenmill.train.feed import MicroBatch
from tokenmill.train.job import Job
from tokenmill.train.schema import to_plain
from tokenmill.train.state import State
from tokenmill.train.trackers import start_tracker, store_recipe

log = logging.getLogger(__name__)

NOTABLE_WAIT = 0.1  # of a step


def progress_of(job: Job, status: str) -> dict[str, Any]:
    state = job.state
    return {
        "status": status,
        "step": state.step,
        "tokens": state.tokens,
        "seconds": round(state.seconds, 2),
        "skipped_steps": state.skipped,
        "overflows": state.overflows,
        "engine": job.runtime.engine,
        "world_size": job.runtime.devices,
        "parallel": to_plain(job.recipe.parallel),
    }


def training_of(job: Job, state: State, latest: dict[str, Any]) -> Training:
    """What a model card says of the weights at `state`. `latest` is the last record of the metrics."""
    runtime, segments = job.runtime, job.order.up_to(state.step).segments
    flops = sum(s.steps * s.rows * s.seq_len * job.flops_per_token[min(s.stage, len(job.stages) - 1)] for s in segments)
    formula = "6N + 12LdT" + " and the other layers' products" * bool(runtime.neighbors or runtime.config.is_recurrent)
    facts = {
        "Parameters": f"{runtime.parameters:,}",
        "Context": f"{job.recipe.longest_seq_len:,} tokens",
        # A resumed run reads its precision from the end of this. See Checkpoint.precision.
        "Trained on": f"{state.tokens:,} tokens in {state.step:,} steps, in {runtime.precision}",
        "Compute": f"{flops:.2e} FLOPs by {formula}, in {state.seconds / 3600:.3g} hours",
        "Hardware": f"{runtime.devices} x {job.device.name}",
    }
    if job.recipe.init_from:
        facts["Started from"] = Path(job.recipe.init_from).name
    if latest.get("valid_loss") is not None:
        facts["Validation loss"] = f"{latest['valid_loss']:.4f}" + ", with retrieval" * bool(runtime.neighbors)
    if retrieval := job.recipe.retrieval:
        facts["Retrieval"] = (
            f"{retrieval.neighbors} neighbours for each {retrieval.chunk_length} tokens. The store is not included, "
            "and without it this is a plain model with a higher loss"
        )
    mix = Counter[str]()
    for key, tokens in job.tokens_by_source(state.step).items():
        mix[job.order.sources[key].name] += tokens
    return Training(job.folder.path.name, state.step, facts, dict(mix))


@dataclass
class Timers:
    """Sums over the steps since the last record. Validation and checkpoints are left out."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    spared_flops: float = 0.0  # of the head, by a sampled softmax


class Recorder:
    """On the main rank it writes; on the others it does nothing. A failure to record never costs the run."""

    def __init__(self, job: Job, is_main: bool) -> None:
        self.job = job
        self.is_main = is_main
        self.timers = Timers()
        self.latest: dict[str, Any] = {}
        self.trackers: list[Any] = []
        self.restart = {"resumed_from": job.state.step} if job.state.step else {}  # goes into the first record
        self.path: Path = job.folder.path / METRICS
        if is_main:
            # Steps after the checkpoint are taken again, and each must appear once.
            kept = [record for record in read_metrics(self.path) if record["step"] <= job.state.step]
            self._rewrite(kept)
            self.latest = kept[-1] if kept else {}
            self.trackers = [start_tracker(name, job) for name in job.recipe.log.trackers]
            for tracker in self.trackers:
                with _forgiving(tracker.name):
                    store_recipe(tracker, job)

    def count(self, tokens: int, seconds: float, data_seconds: float) -> None:
        self.timers.steps += 1
        self.timers.tokens += tokens
        self.timers.seconds += seconds
        self.timers.data_seconds += data_seconds

    def count_sampled(self, micro_batches: list[MicroBatch]) -> None:
        """So that MFU counts only the rows of the head that were used. The other ranks are taken to be alike."""
        config = self.job.runtime.config
        for micro in micro_batches:
            if "sampled_vocabulary" in micro:
                unused = (config.vocab_size - len(micro["sampled_vocabulary"][0])) * config.hidden_size
                self.timers.spared_flops += 6 * unused * micro["input_ids"].numel() * self.job.runtime.devices

    def record(self, values: dict[str, Any], last_step: int) -> None:
        job, timers, self.timers = self.job, self.timers, Timers()
        segment, rate = job.order.segment_of(job.state.step), timers.tokens / timers.seconds
        flops = timers.tokens * job.flops_per_token[segment.stage] - timers.spared_flops
        peak = job.recipe.log.peak_tflops or job.device.peak_tflops
        record: dict[str, Any] = {"step": job.state.step, "tokens": job.state.tokens, **values, **self.restart}
        self.restart = {}
        record |= {
            "tokens_per_second": rate,
            "mfu": flops / timers.seconds / (peak * 1e12 * job.runtime.devices) if peak else None,
            "batch_size": segment.rows,
            "step_seconds": timers.seconds / timers.steps,
            "data_seconds": timers.data_seconds / timers.steps,
            "seconds": job.state.seconds,
        }
        self.latest = record
        if not self.is_main:
            return
        log.info(describe(record, last_step))
        finite = {key: value if value is None or math.isfinite(value) else None for key, value in record.items()}
        with _forgiving(METRICS), self.path.open("a") as file:
            file.write(json.dumps(finite) + "\n")
        self._track(finite)
        self.report("running")

    def amend(self, values: dict[str, float]) -> None:
        """Add to this step's record, on the main rank."""
        with _forgiving(METRICS):
            records = [r | values if r["step"] == self.job.state.step else r for r in read_metrics(self.path)]
            self._rewrite(records)
        self._track(values)

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in records))

    def _track(self, values: dict[str, Any]) -> None:
        for tracker in self.trackers:
            with _forgiving(tracker.name):
                tracker.log(
                    {key: value for key, value in values.items() if value is not None}, step=self.job.state.step
                )

    def report(self, status: str) -> None:
        if self.is_main:
            with _forgiving("progress.json"):
                self.job.folder.write_progress(progress_of(self.job, status))

    def close(self) -> None:
        for tracker in self.trackers:
            with _forgiving(tracker.name):
                tracker.finish()


@contextmanager
def _forgiving(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a full disk, or whatever a tracker's service raises
        log.warning(f"{what} could not be written: {error}. The run goes on.")


def describe(record: dict[str, Any], last_step: int) -> str:
    step = f"{record['step']:>{len(str(last_step))}}/{last_step}" if last_step < ENDLESS else record["step"]
    line = (
        f"step {step}  loss {record['loss']:.4f}  lr {record['lr']:.2e}"
        f"  norm {record['grad_norm']:.2f}  {record['tokens_per_second']:,.0f} tokens/s"
    )
    if record["mfu"] is not None:
        line += f"  MFU {record['mfu']:.1%}"
    if (waited := record["data_seconds"] / record["step_seconds"]) > NOTABLE_WAIT:
        line += f"\n  waited for data {waited:.0%} of the time; a local disk or data.shuffle=block reads faster"
    if "valid_loss" in record:
        line += f"\n  validation: loss {record['valid_loss']:.4f}, perplexity {record['valid_perplexity']:.4g}"
        if "valid_bits_per_byte" in record:
            line += f", {record['valid_bits_per_byte']:.3f} bits per byte"
        line += f", on {record['valid_tokens']:,} tokens"
        if len(sources := [key for key in record if key.startswith("valid_loss/")]) > 1:
            line += " (" + ", ".join(f"{key.partition('/')[2]} {record[key]:.4f}" for key in sources) + ")"
    return line
