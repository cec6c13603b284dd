"""What a recipe can say: its keys, their types and their defaults.

A `#:` comment beside or above a field is its meaning in docs/recipes.md, by way of
scripts/checks/write_reference.py. Its annotation also holds its policies, such as whether a resume
may change it. common/policies.py explains each.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tokenmill import InputError
from tokenmill.common.display import counted
from tokenmill.common.policies import (
    PATH,
    PATH_OR_HUB_ID,
    WORDS,
    FixedOnResume,
    Incidental,
    Inherited,
    Limit,
    NameFrom,
    WholeRun,
)
from tokenmill.data.spec import Shuffle, SourceSpec
from tokenmill.eval.request import Request
from tokenmill.train.choices import ENGINES, OPTIMIZERS
from tokenmill.train.config.spellings import (
    MODEL_FIELDS,
    PLUGINS,
    SHARES,
    SOURCES,
    STAGE_MODEL_FIELDS,
)

Count = Annotated[int, Limit("at least 1", lambda value: value >= 1)]
Index = Annotated[int, Limit("at least 0", lambda value: value >= 0)]
Positive = Annotated[float, Limit("above 0", lambda value: value > 0)]
Finite = Annotated[float, Limit("above 0 and finite", lambda value: 0 < value < math.inf)]
Amount = Annotated[float, Limit("at least 0 and finite", lambda value: 0 <= value < math.inf)]
Share = Annotated[float, Limit("between 0 and 1", lambda value: 0 <= value <= 1)]
Beta = Annotated[float, Limit("at least 0 and below 1", lambda value: 0 <= value < 1)]
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = bool | Literal["selective"]
AttentionKernel = Literal[
    "auto", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"
]

AMOUNTS_OF_DATA = ("tokens", "tokens_per_parameter", "flops", "epochs")  # in a budget
RESHUFFLES = FixedOnResume("the data would be shuffled anew, so that some of it repeats")
STARTS_ANEW = FixedOnResume("the weights are already trained", unless_branching=True)


@dataclass(frozen=True)
class DataConfig:
    #: Tokens per sequence.
    seq_len: Annotated[
        Count,
        FixedOnResume(
            "steps would change their meaning (a new stage or resume_from can change it)",
            unless_branching=True,
        ),
    ] = 1024
    #: The [sources](#sources) to train on.
    train: Annotated[list[SourceSpec], SOURCES] = field(default_factory=list)
    #: Weights by source name, as in `{code: 0.8, web: 0.2}`. Name every source; 0 leaves one out.
    weights: dict[str, Amount] | None = None
    #: The sources to validate on; by default the packed data's held-out part.
    valid: Annotated[list[SourceSpec], SOURCES, Incidental()] = field(default_factory=list)
    #: Instead of `valid`: split each source into train, valid and test, as in `"98,2,0"`.
    split: Annotated[
        str | None, SHARES, WholeRun(), FixedOnResume("validation data would be trained on")
    ] = None
    #: How many times a source may be read. `null` is no limit.
    max_epochs: Annotated[Positive | None, Incidental()] = 1
    #: `block` shuffles runs of 64 sequences, which suits network disks. `none` reads in order.
    shuffle: Annotated[Shuffle, WholeRun(), RESHUFFLES] = "full"
    #: The token id that ends a document, for formats without an index; by default EOS.
    separator: Annotated[Index | None, WholeRun()] = None
    #: Document masking: attention stops at document boundaries, and positions restart.
    isolate_documents: bool = False
    mask_borders: bool = False  #: Leave each document's first token out of the loss.
    #: With document masking, a separator starts the next document instead of ending its own. By
    #: default it does, unless documents start with a BOS.
    separator_first: bool | None = None
    #: `{STEP: N}` skips N batches before STEP, to get past [bad steps](runs.md#bad-steps).
    skip_batches: Annotated[dict[Count, Count], WholeRun(), Incidental()] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        for source in self.train + self.valid:
            if source.weight is not None and not 0 <= source.weight < math.inf:
                raise InputError(
                    f"{source.path} has the weight {source.weight:g}. Give a weight of 0 or more."
                )
            if source.max_epochs is not None and source.max_epochs <= 0:
                raise InputError(
                    f"{source.path} has max_epochs {source.max_epochs:g}. Give a number above 0."
                )
        for key, blend in (("train", self.train), ("valid", self.valid)):
            if blend and all(source.weight == 0 for source in blend):
                raise InputError(
                    f"Every source of data.{key} has the weight 0. Give one a weight above 0."
                )
        if self.split is not None and self.valid:
            raise InputError(
                "data.valid and data.split both name the validation data. Set one of them to null."
            )
        if self.split is not None and not self.shares[0]:
            raise InputError(
                f"data.split is {self.split!r}. "
                'Give shares of train, valid and test, as in "98,2,0".'
            )

    @property
    def shares(self) -> list[float]:
        parts = re.split(r"\s*[,/ ]\s*", (self.split or "").strip())
        if len(parts) > 3 or not all(re.fullmatch(r"\d*\.?\d+", part) for part in parts):
            return [0.0, 0.0, 0.0]
        return [float(part) for part in parts] + [0.0] * (3 - len(parts))


@dataclass(frozen=True)
class RampConfig:
    start: Count  #: Sequences in the first step.
    tokens: Count  #: How many tokens the ramp lasts, from the stage's start.
    increment: Count | None = None  #: Sequences added at a time; by default `start`.

    @property
    def step(self) -> int:
        return self.increment or self.start


@dataclass(frozen=True)
class BatchConfig:
    #: Sequences per step, over all processes. Gradient accumulation is derived from it.
    global_: Count = 32
    #: Sequences per forward pass on each process. `auto` takes the most that fit.
    micro: Annotated[Count | Literal["auto"], Incidental()] = "auto"
    ramp: RampConfig | None = None  #: Grow the batch to `batch.global`.

    def __post_init__(self) -> None:
        if self.ramp is None:
            return
        growth = self.global_ - self.ramp.start
        if growth <= 0 or growth % self.ramp.step:
            raise InputError(
                f"batch.ramp must reach batch.global ({self.global_}) from below, but starts at "
                f"{self.ramp.start} and grows by {self.ramp.step}. "
                "Change its start or increment, or set batch.ramp=null."
            )

    def per_process(self, processes: int) -> int:
        """The sequences of a step. In a ramp, the largest number that divides each step's."""
        sizes = {"global": self.global_}
        if self.ramp:
            sizes |= {"ramp.start": self.ramp.start, "ramp.increment": self.ramp.step}
        unit = processes * self.smallest_micro
        for key, size in sizes.items():
            if size % unit == 0:
                continue
            other_fix = ", or batch.micro=auto" if size % processes == 0 else ""
            raise InputError(
                f"batch.{key} ({size}) does not divide into batch.micro ({self.micro}) on "
                f"{counted(processes, 'process')}. "
                f"Set batch.{key}={math.ceil(size / unit) * unit}{other_fix}."
            )
        return math.gcd(*sizes.values()) // processes

    @property
    def smallest_micro(self) -> int:
        return 1 if self.micro == "auto" else self.micro

    @property
    def sizes(self) -> list[int]:
        return [*(size for size, _ in self.ramp_phases), self.global_]

    @property
    def ramp_phases(self) -> tuple[tuple[int, float], ...]:
        """Each smaller batch, and the tokens of the stage up to which it is used.

        As in Megatron, they last alike.
        """
        if self.ramp is None:
            return ()
        sizes = range(self.ramp.start, self.global_, self.ramp.step)
        return tuple(
            (size, self.ramp.tokens * number / len(sizes)) for number, size in enumerate(sizes, 1)
        )


@dataclass(frozen=True)
class LrScaleConfig:
    matrices: Amount = 1.0  #: Learning-rate multiplier for the blocks' matrices.
    embeddings: Amount = 1.0  #: The same for embeddings, and for a tied head.
    head: Amount = 1.0  #: The same for an untied head.
    others: Amount = 1.0  #: The same for norm gains, biases and learned scalars.


@dataclass(frozen=True)
class OptimizerConfig:
    #: `muon` is Muon for the blocks' matrices, and AdamW for the rest.
    name: Annotated[str, NameFrom(lambda: list(OPTIMIZERS))] = "adamw"
    lr: Amount = 6e-4  #: The peak learning rate.
    betas: tuple[Beta, Beta] = (0.9, 0.95)  #: AdamW's betas.
    eps: Finite = 1e-8  #: AdamW's epsilon.
    weight_decay: Amount = 0.1  #: Decoupled weight decay, applied to matrices.
    decay_embeddings: bool = True  #: Apply weight decay to embeddings too.
    #: Apply it to norm gains, biases and learned scalars too, except recurrent decay rates.
    decay_norms: bool = False
    clip: Amount | None = 1.0  #: Clip the gradient to this norm. 0 or `null` turns it off.
    lr_scale: LrScaleConfig = LrScaleConfig()
    momentum: Beta = 0.95  #: Muon's Nesterov momentum.
    #: How [Muon's](#muon) update is scaled.
    muon_scaling: Literal["match_rms_adamw", "original"] = "match_rms_adamw"


@dataclass(frozen=True)
class TransferConfig:
    """The shape at which `optimizer` and the initialization were [tuned](tuning.md#transfer)."""

    hidden_size: Count | None = None  #: The width that you tuned at; by default the model's.
    num_hidden_layers: Count | None = None  #: The depth that you tuned at; by default the model's.


@dataclass(frozen=True)
class LossConfig:
    z_weight: Amount = 0.0  #: Weight of the z-loss on the output logits, such as 0.0001.
    router_z_weight: Amount = 0.001  #: Weight of the z-loss on each [expert](experts.md) router.
    #: Weight of each layer's load-balancing loss; by default 0.01 x `num_experts_per_tok`, or 0
    #: with a sigmoid router.
    balance_weight: Amount | None = None
    balance_bias_rate: Amount = 0.01  #: The most that a sigmoid router's bias moves per step.


@dataclass(frozen=True)
class ScheduleConfig:
    #: `wsd` is warm-up, stable, decay: flat until the cooldown.
    name: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Amount | None = None  #: By default 5% of the schedule, and at most 2,000.
    min_lr_ratio: Share = 0.1  #: The final learning rate, as a fraction of the peak.
    #: The schedule's length, including the warm-up; by default the budget.
    decay_steps: Finite | None = None
    cooldown: Share = 0.2  #: For `wsd`, the fraction of the schedule that decays.
    cooldown_shape: Literal["linear", "cosine"] = "linear"  #: For `wsd`, the shape of the decay.
    #: After this step, warm up and decay again over the rest of the budget.
    restart_after_step: Annotated[Count | None, WholeRun()] = None
    momentum_warmup_steps: Amount = 0  #: Steps over which Muon's momentum rises linearly.
    momentum_start: Beta = 0.85  #: Muon's momentum at the start of that warm-up.
    #: Steps over which the attention window grows to `model.sliding_window`.
    window_warmup_steps: Annotated[Amount, WholeRun()] = 0


@dataclass(frozen=True)
class BudgetConfig:
    steps: Count | None = None  #: Optimizer steps.
    #: Tokens to read, including masked ones. Rounded down to whole steps.
    tokens: Count | None = None
    #: Instead of `tokens`: tokens per active parameter, including embeddings.
    tokens_per_parameter: Finite | None = None
    flops: Finite | None = None  #: Instead of `tokens`: the training compute.
    #: Instead of `tokens`: stop when a source has been read this many times. It overrides
    #: `data.max_epochs`.
    epochs: Finite | None = None
    minutes: Finite | None = None  #: A wall-clock [deadline](runs.md#deadlines).

    def __post_init__(self) -> None:
        given = [key for key in AMOUNTS_OF_DATA if getattr(self, key)]
        if len(given) > 1:
            raise InputError(
                f"budget.{given[0]} and budget.{given[1]} both say how many tokens to read. "
                f"Set one to null, as in budget.{given[0]}=null."
            )

    @property
    def has_length(self) -> bool:
        """Other than by a deadline."""
        return any(getattr(self, key) for key in ("steps", *AMOUNTS_OF_DATA))


@dataclass(frozen=True)
class Stage:
    """The recipe's own settings with a stage's overrides on top, and the stage's budget."""

    data: DataConfig  #: Overrides of `data`.
    batch: BatchConfig  #: Overrides of `batch`.
    #: The stage's length. The last stage may instead run until `budget.minutes`.
    budget: BudgetConfig = BudgetConfig()
    optimizer: OptimizerConfig = OptimizerConfig()  #: Overrides of `optimizer`.
    schedule: ScheduleConfig = ScheduleConfig()  #: Overrides of `schedule`.
    #: New RoPE settings, `sliding_window` or `window_pattern`, from this stage to the run's end.
    model: Annotated[dict[str, Any], STAGE_MODEL_FIELDS] = field(default_factory=dict)
    #: Replaces the recipe's `freeze` for this stage.
    freeze: Annotated[list[str], WORDS] = field(default_factory=list)
    name: str | None = None  #: A name for the log and `only_stage`; by default the stage's number.
    #: Reset the optimizer's state. By default only if `optimizer.name` changes.
    fresh_optimizer: bool | None = None
    #: Start a new warm-up and decay. By default only if a `schedule` key changes.
    fresh_schedule: bool | None = None
    fresh_data: bool = False  #: Refuse any training file that an earlier stage uses.


@dataclass(frozen=True)
class ParallelConfig:
    tensor: Count = 1  #: Tensor parallelism: processes that split each layer.
    pipeline: Count = 1  #: Pipeline parallelism: the number of stages.
    #: Interleave the pipeline, with about this many layers per virtual stage.
    layers_per_virtual_stage: Count | None = None
    context: Count = 1  #: Context parallelism: processes that split each sequence.
    #: HSDP: processes that shard one copy of the weights under `fsdp2`; by default all.
    shard: Count | None = None
    expert: Count = 1  #: Expert parallelism: data-parallel ranks that split each layer's experts.

    @property
    def is_used(self) -> bool:
        return self.per_replica * self.expert > 1 or self.shard is not None

    @property
    def per_replica(self) -> int:
        """The processes that work on the same sequences."""
        return self.tensor * self.pipeline * self.context

    @property
    def fewest_processes(self) -> int:
        return self.tensor * self.pipeline * math.lcm(self.context, self.expert, self.shard or 1)

    def replicas(self, processes: int) -> int:
        return processes // self.per_replica


@dataclass(frozen=True)
class RetrievalConfig:
    #: The store's folder: new, empty, or built by this recipe.
    store: Annotated[str, PATH, Incidental()]
    neighbors: Count = 2  #: Neighbours that the model reads per chunk.
    chunk_length: Count = 64  #: Tokens per chunk.
    #: The layers with cross-attention to the neighbours, counted from 0.
    layers: list[Index] | None = None
    encoder_layers: Count = 2  #: Layers in the neighbour encoder.
    #: The text encoder that finds neighbours: a Hub id or a folder.
    embedder: Annotated[str, PATH_OR_HUB_ID, Incidental()] = (
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    index: str = "auto"  #: The search index, as a Faiss factory string.
    search: str | None = None  #: Faiss's search parameters, such as `nprobe=32`.
    #: Neighbours stored per chunk, which is the most that `neighbors` can be.
    stored_neighbors: Count = 10

    def __post_init__(self) -> None:
        if self.neighbors > self.stored_neighbors:
            raise InputError(
                f"retrieval.neighbors ({self.neighbors}) is more than the store keeps "
                f"({self.stored_neighbors}). "
                "Lower it, or raise retrieval.stored_neighbors and build a new store."
            )


@dataclass(frozen=True)
class CheckpointConfig:
    #: Save at this interval. A run also saves when it pauses or ends.
    every_steps: Count | None = 1000
    every_minutes: Positive | None = 15  #: Also save this long after the last save.
    keep: Count | None = 3  #: How many recent checkpoints to keep. `null` keeps all.
    keep_every_steps: Count | None = None  #: Also save at this interval, and never delete those.
    #: Also save at these steps, and never delete those.
    keep_at_steps: list[Count] = field(default_factory=list)
    mirror: Annotated[str | None, PATH] = None  #: Copy checkpoints to this folder or fsspec URL.
    pause_at_step: Count | None = None  #: Save and exit after this step.
    pause_after_minutes: Positive | None = None  #: Save and exit this long after each launch.


@dataclass(frozen=True)
class GuardConfig:
    #: Fail the run at this many skipped steps within four times as many steps.
    max_skips: Count = 5
    #: Skip a step whose gradient norm is this many times the median of the last 100. It starts
    #: after 10 steps.
    outlier_factor: Annotated[float, Limit("above 1", lambda value: value > 1)] | None = None
    timeout_minutes: Positive = 10  #: How long a rank waits for the others, in a step or a save.


@dataclass(frozen=True)
class LogConfig:
    #: The logging interval. The first, last, validated and skipped steps are always logged.
    every_steps: Count = 10
    #: Any of Accelerate's trackers, such as `wandb`.
    trackers: list[str] = field(default_factory=lambda: ["tensorboard"])
    #: One device's peak TFLOP/s, for MFU. Known GPUs need none.
    peak_tflops: Positive | None = None
    param_norm: bool = False  #: Log the norm of all weights, before the update.
    zero_grads: bool = False  #: Log the number of gradients that are exactly 0.
    #: Steps to [profile](speed.md#finding-what-is-slow).
    profile_steps: list[Count] = field(default_factory=list)


@dataclass(frozen=True)
class ValidationConfig:
    every_steps: Count | None = 1000  #: Validate at this interval, and at the end.
    tokens: Count | None = None  #: Tokens to score, if there are that many; by default 262,144.
    #: Instead of `tokens`: this many global batches, of the run's first size.
    batches: Count | None = None
    #: Choose the tokens in spans of this length; by default the longest `seq_len`. Runs with the
    #: same span score the same tokens.
    span: Count | None = None


@dataclass(frozen=True)
class EvaluationConfig(Request):
    every_steps: Count | None = None  #: Also save and score a checkpoint at this interval.
    timeout_minutes: Positive = 60  #: After this long, the run continues without the scores.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.all_tasks:
            raise InputError(
                "evaluation names nothing to score. "
                "Set its tasks, suite or text, or set it to null."
            )


@dataclass(frozen=True)
class RequiresConfig:
    cuda: bool = False  #: Refuse a machine without a GPU.
    bf16: bool = False  #: Refuse a device without bf16.
    memory_gib: Positive | None = None  #: Refuse a device with less memory.


@dataclass(frozen=True)
class Recipe:
    #: The run's folder. It must be new, empty, or hold this run.
    output: Annotated[str | None, PATH, Incidental()] = None
    #: Python files or modules to import as [plug-ins](extending.md).
    plugins: Annotated[list[str] | None, PLUGINS, Incidental()] = None
    #: Seeds the initialization, the data order and dropout.
    seed: Annotated[Index, RESHUFFLES] = 42
    #: A folder, `tokenizer.json` or Hub id. By default the tokenizer of `init_from`, or of the
    #: packed data.
    tokenizer: Annotated[
        str | dict[Literal["vocab", "merges"], str] | None, PATH_OR_HUB_ID, Incidental()
    ] = None
    #: [Start from the weights](model.md#starting-from-another-model) of a run, checkpoint, folder
    #: or Hub model.
    init_from: Annotated[str | None, PATH_OR_HUB_ID, STARTS_ANEW] = None
    #: [Branch off](runs.md#branching) a checkpoint or run, with its optimizer and data position.
    resume_from: Annotated[str | None, PATH, STARTS_ANEW] = None
    #: The [model's fields](model.md#fields), or just a [`size`](tuning.md#model-size). With
    #: `model_type`, the fields of [that Transformers class](open-models.md).
    model: Annotated[
        dict[str, Any],
        MODEL_FIELDS,
        FixedOnResume("the weights belong to the model as it was", unless_branching=True),
    ] = field(default_factory=dict)
    #: [Rescale hyperparameters](tuning.md#transfer) that were tuned on a smaller model.
    transfer: TransferConfig | None = None
    data: DataConfig = DataConfig()
    batch: BatchConfig = BatchConfig()
    optimizer: Annotated[OptimizerConfig, Inherited()] = OptimizerConfig()
    schedule: Annotated[ScheduleConfig, Inherited()] = ScheduleConfig()
    budget: BudgetConfig = BudgetConfig()
    loss: LossConfig = LossConfig()
    #: Blocks or tensors to [freeze](#freezing).
    freeze: Annotated[list[str], WORDS, Inherited()] = field(default_factory=list)
    #: The compute precision. Master weights and optimizer state are always fp32.
    precision: Precision | Literal["auto"] = "auto"
    #: Compile each block with `torch.compile`.
    compile: Annotated[bool | Literal["auto"], Incidental()] = "auto"
    #: The attention kernel. All but `sdpa` need a GPU.
    attention: Annotated[AttentionKernel, Incidental()] = "auto"
    tf32: Annotated[bool, Incidental()] = True  #: On a GPU, run fp32 matmuls in TF32.
    fp8: bool = False  #: Run the blocks' linear layers in FP8. Needs the `torchao` extra.
    fp8_head: bool = False  #: Run the output head in FP8 while training.
    #: Train with a [sampled softmax](#the-sampled-softmax) of this many extra ids.
    sampled_softmax: Count | None = None
    #: Recompute each block in the backward pass, to save memory. `selective` recomputes only the
    #: cheap parts.
    activation_checkpointing: Annotated[Recompute, Incidental()] = False
    #: How data-parallel ranks [shard the model's state](distributed.md#engines).
    engine: Annotated[str, NameFrom(lambda: [*ENGINES, "auto"]), Incidental()] = "auto"
    #: Under ZeRO, keep the `optimizer` state in host memory. With `zero3`, `all` adds the weights.
    offload: Annotated[Literal["none", "optimizer", "all"], Incidental()] = "none"
    parallel: Annotated[ParallelConfig, Incidental()] = ParallelConfig()
    checkpoint: Annotated[CheckpointConfig, Incidental()] = CheckpointConfig()
    guard: Annotated[GuardConfig, Incidental()] = GuardConfig()
    log: Annotated[LogConfig, Incidental()] = LogConfig()
    validation: Annotated[ValidationConfig, Incidental()] = ValidationConfig()
    #: [Run benchmarks](evaluation.md#during-a-run) on checkpoints and on the final model.
    evaluation: Annotated[EvaluationConfig | None, Incidental()] = None
    requires: Annotated[RequiresConfig, Incidental()] = RequiresConfig()
    retrieval: RetrievalConfig | None = None  #: Train a [Retro](retro.md) model.
    #: [Phases](#stages) of the run, each with its own budget and settings.
    stages: list[Stage] | None = None
    #: Train only this stage, by its number or name.
    only_stage: Annotated[Index | str | None, Incidental()] = None

    @property
    def all_stages(self) -> list[Stage]:
        return self.stages or [
            Stage(
                self.data,
                self.batch,
                self.budget,
                self.optimizer,
                self.schedule,
                freeze=self.freeze,
            )
        ]

    @property
    def stage_names(self) -> list[str]:
        return [stage.name or str(number) for number, stage in enumerate(self.all_stages)]

    @property
    def chosen_stage(self) -> int | None:
        if self.only_stage is None:
            return None
        for number, stage in enumerate(self.all_stages):
            if self.only_stage in (number, stage.name):
                return number
        return None

    @property
    def usual_engine(self) -> str:
        """With `auto` settled, as it is unless plain replicas turn out not to fit."""
        if self.engine != "auto":
            return self.engine
        return "fsdp2" if self.parallel.shard else "ddp"

    @property
    def longest_seq_len(self) -> int:
        return max(stage.data.seq_len for stage in self.all_stages)

    @property
    def isolates_documents(self) -> bool:
        return any(stage.data.isolate_documents for stage in self.all_stages)
