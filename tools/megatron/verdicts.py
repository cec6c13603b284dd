"""What becomes of the flags that set no recipe key.

Names are in lower case with hyphens, and * is a wildcard.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from tokenmill.common.schema import parse_number


@dataclass(frozen=True)
class Verdict:
    status: Literal["mapped", "not needed", "unsupported"]
    reason: str
    is_error: bool = False


UNKNOWN = Verdict("unsupported", "it is unknown", is_error=True)

NOT_NEEDED = {
    "kernels are chosen for the device": """
        use-flash-attn* attention-backend transformer-impl no-*-fusion cross-entropy-*fusion*
        no-persist-layer-norm disable-mem-efficient-ln use-mcore-models use-legacy-models
        *cuda-graph* te-rng-tracker ds-fused-adam cpu-torch-adam
        no-clone-scatter-output-in-embedding""",
    "the engine arranges its own traffic and memory": """
        ddp-* *overlap-* *tp-comm-* no-align-* distributed-backend
        no-async-tensor-model-parallel-allreduce no-contiguous-buffers-in-local-ddp
        *scatter-gather-tensors-in-pipeline use-ring-exchange-p2p sequence-parallel *manual-gc*
        empty-unused-memory-level use-cpu-initialization lazy-mpu-init
        init-model-with-meta-device nccl-* use-tp-pp-dp-mapping disable-gloo-process-groups
        no-pipeline-parallel zero-reduce-* zero-allgather-* zero-contigious-gradients
        use-pin-memory remote-device scattered-embeddings split-transformers
        memory-centric-tiled-linear tile-factor cp-comm-type deepspeed deepspeed-mpi
        defer-embedding-wgrad-compute wgrad-deferral-limit pipeline-model-parallel-comm-backend
        num-distributed-optimizer-instances no-pin-cpu-*""",
    "the launcher gives the ranks": "local-rank",
    "the same function, computed in another way": """
        *query-key-layer-scaling attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32
        grad-reduce-in-bf16 fp32-residual-connection fp16-lm-cross-entropy
        embedding-weights-in-fp32 apply-layernorm-1p rotary-interleaved""",
    "the loss is always a mean over the step's targets": "calculate-per-token-loss",
    "the fp16 loss scale adjusts itself": "*loss-scale loss-scale-window hysteresis",
    "FP8 scales come from the tensors at hand": (
        "fp8-amax-* fp8-margin fp8-interval fp8-param-gather fp8-recipe"
    ),
    "activation_checkpointing decides what is recomputed, and attention stores no scores": """
        recompute-* *activations-checkpoint-* checkpoint-num-layers
        deepspeed-activation-checkpointing distribute-*-activations partition-activations
        contigious-checkpointing checkpoint-in-cpu synchronize-each-layer""",
    "token files are read in place, in one order for any number of ranks": """
        data-impl num-workers *mmap-* data-cache-path no-data-sharding
        no-create-attention-mask-in-dataloader num-dataset-builder-threads repeated-dataloader""",
    "the run's folder gets the logs, TensorBoard's included": """
        log-* no-log-* tensorboard-* timing-log-* no-barrier-with-level-1-timing logging-level
        *one-logger* app-tag-*""",
    "there is one checkpoint format, saved whole and in the background": """
        ckpt-format *ckpt-fully-parallel-* ckpt-assume-* *dist-ckpt* auto-detect-ckpt-format
        async-save use-persistent-ckpt-worker non-persistent-* universal-checkpoint
        no-save-optim no-*-rng""",
    "the recipe's schedule always decides": "override-opt-param-scheduler override-lr-scheduler",
    "signals always save and pause, and a step that is not finite is always skipped": """
        exit-signal-handler no-check-for-nan-in-loss-and-grad""",
    "the vocabulary's size is given": "make-vocab-size-divisible-by padded-vocab-size",
    "the tokenizer's files decide": "vocab-size tiktoken-*",
    "the store is checked by its fingerprint": "retro-no-verify-neighbor-count",
}

# Without these a run computes the same.
HARMLESS = {
    "for Weights & Biases, set log.trackers and its own variables": "wandb-*",
    "set log.profile_steps": (
        "profile* use-pytorch-profiler record-memory-history memory-snapshot-path"
    ),
    "no test set is scored; use `tokenmill eval`": "test-data-path",
    "set parallel.context": "ds-sequence-parallel-* force-ds-sequence-parallel",
    "the layers are spread by their cost, under 1F1B": """
        standalone-embedding-stage decoder-*-pipeline-num-layers account-for-*-in-pipeline-split
        enable-zbh1-* pipeline-model-parallel-layout
        microbatch-group-size-per-virtual-pipeline-stage""",
    "a file named STOP in the run's folder pauses it": "kill-switch-file adlr-autoresume*",
    "the recipe's guard section watches the steps": """
        check-for-* check-weight-hash-* *straggler* rerun-mode enable-ft-package
        calc-ft-timeouts""",
    "kernels are not forced to be deterministic": "deterministic-mode",
    "a tokenizer's own code is never run": "trust-remote-code",
}

REFUSED = {
    "experts are not imported; set model.num_experts and its related keys": (
        "*expert* *moe* topk mlp-type use-tutel"
    ),
    "the optimizers are AdamW and Muon": "optimizer sgd-momentum",
    "weight decay is constant": "*-weight-decay weight-decay-incr-style",
    "set data.skip_batches, which passes over data and not over steps": "iterations-to-skip",
    "the warm-up starts from 0": "lr-warmup-init",
    "the model has no such part": """
        apply-residual-connection-post-layernorm multi-latent-attention mtp-* hybrid-* mamba-*
        spec init-method-xavier-uniform vocab-extra-ids embed-layernorm""",
    "Retro has no such setting": "retro-num-retrieved-chunks retro-attention-gate",
    "give the flags themselves": "use-checkpoint-* yaml-cfg *data-args-path retro-project-dir",
    "there is no such kind of training": """
        skip-train random-ltd data-efficiency-* kd* mos *-teacher train-data-exact-num-epochs
        dataloader-type""",
}

# At these values a flag asks for nothing more than is done anyway.
NEUTRAL: dict[str, tuple[str | int, ...]] = {
    "optimizer": ("adam", "adamw"),
    "dataloader-type": ("single", "cyclic"),
    "weight-decay-incr-style": ("constant",),
    "mlp-type": ("standard",),
    "retro-num-retrieved-chunks": (2,),
    "lr-warmup-init": (0,),
    "vocab-extra-ids": (0,),
    "num-experts": (1,),
    "expert-model-parallel-size": (1,),
    "moe-expert-parallel-size": (1,),
    "topk": (1,),
    "ds-sequence-parallel-size": (1,),
    "retro-attention-gate": (1,),
}


def verdict_on(name: str, values: list[str]) -> Verdict:
    text = " ".join(values).lower()
    neutral = NEUTRAL.get(name, ())
    if text in neutral or parse_number(text) in neutral:
        return Verdict("not needed", "that is what a run does anyway")
    reason = _reason_in(REFUSED, name)
    if reason:
        return Verdict("unsupported", reason, is_error=True)
    reason = _reason_in(HARMLESS, name)
    if reason:
        return Verdict("unsupported", reason)
    reason = _reason_in(NOT_NEEDED, name)
    if reason:
        return Verdict("not needed", reason)
    return UNKNOWN


def _reason_in(table: dict[str, str], name: str) -> str | None:
    return next((reason for reason, patterns in table.items() if is_among(name, patterns)), None)


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
