"""The flags for precision, parallelism and sharding, and DeepSpeed's JSON config."""

import json
import os
from pathlib import Path
from typing import Any

from tokenmill import InputError
from tokenmill.common.yaml_files import flatten
from tokenmill.tools.megatron.translation import Translation
from tokenmill.tools.megatron.verdicts import is_among

CONFIG = "deepspeed-config"
LARGEST_CONFIG = 2**20
# The config's keys that leave the mathematics alone, or that `_read_config` and `map_engine` take
# up.
KNOWN_KEYS = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping zero_* fp16.*
    bf16.* bfloat16.* steps_per_print wall_clock_breakdown memory_breakdown dump_state prescale_gradients
    gradient_predivide_factor activation_checkpointing.* flops_profiler.* tensorboard.* wandb.* csv_monitor.*
    comms_logger.* checkpoint.* data_types.* communication_data_type aio.* pipeline.*"""


def map_parallel(t: Translation) -> int:
    """Gives the number of replicas in this launch."""
    tensor, pipeline = (
        t.count("tensor-model-parallel-size", 1),
        t.count("pipeline-model-parallel-size", 1),
    )
    t.put("parallel.tensor", tensor, "tensor-model-parallel-size")
    t.put("parallel.pipeline", pipeline, "pipeline-model-parallel-size")
    layers, stages = "num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"
    if pipeline > 1:
        t.put("parallel.layers_per_virtual_stage", t.count(layers), layers)
        if count := t.count(stages):
            t.put(
                "parallel.layers_per_virtual_stage",
                t.count("num-layers") / pipeline / count,
                stages,
            )
    t.skip("there is no pipeline", layers, stages)
    if t.switch("retro-add-retriever") and tensor * pipeline > 1:
        t.notes.append(
            "Retro does not combine with tensor or pipeline parallelism, so every rank is a "
            "replica."
        )
        t.values["parallel"] = {"tensor": 1, "pipeline": 1}
        flags = ("tensor-model-parallel-size", "pipeline-model-parallel-size", layers, stages)
        t.refuse("Retro runs without it", *flags, is_error=False)
    processes = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    return max(1, processes // (tensor * pipeline))


def map_engine(t: Translation) -> None:
    config = _read_config(t)
    asked = [
        kind for kind in ("bf16", "fp16") if t.switch(kind) or config.get(f"{kind}.enabled") is True
    ]
    if len(asked) > 1:
        raise InputError(
            "Both bf16 and fp16 are asked for, by the flags or DeepSpeed's config. Keep one."
        )
    t.put("precision", asked[0] if asked else "fp32", "bf16", "fp16")
    if t.text("fp8-format") or t.switch("fp8-e4m3") or t.switch("fp8-hybrid"):
        t.put("fp8", True, "fp8-format", "fp8-e4m3", "fp8-hybrid")
    if t.switch("checkpoint-activations") or t.text("recompute-granularity") == "full":
        t.put("activation_checkpointing", True, "checkpoint-activations", "recompute-granularity")
    t.put(
        "activation_checkpointing",
        bool(t.text("activations-checkpoint-method")) or None,
        "activations-checkpoint-method",
    )
    t.put(
        "guard.timeout_minutes",
        t.number("distributed-timeout-minutes"),
        "distributed-timeout-minutes",
    )

    stage = config.get("zero_optimization.stage", 0) if config else t.number("zero-stage") or 0
    if stage not in (0, 1, 2, 3):
        raise InputError(f"The ZeRO stage is {stage!r}. Give 0, 1, 2 or 3.")
    sharded = [flag for flag in ("use-distributed-optimizer", "use-torch-fsdp2") if t.switch(flag)]
    if sharded or (stage and t.get("parallel.tensor") * t.get("parallel.pipeline") > 1):
        t.put("engine", "fsdp2", *sharded, "zero-stage", CONFIG)
    elif stage or config or "zero-stage" in t.given:
        t.put("engine", f"zero{stage}" if stage else "ddp", "zero-stage", CONFIG)
    if config and t.number("zero-stage") not in (None, stage):
        t.notes.append(
            f"--zero-stage is {t.number('zero-stage')}, but DeepSpeed follows its config: stage "
            f"{stage}."
        )
    if not config:
        t.refuse(
            "the file is not at hand, so only the flags count",
            CONFIG,
            is_error="zero-stage" not in t.given,
        )

    if "fp32-residual-connection" in t.given and t.get("engine") not in (None, "ddp"):
        t.notes.append(
            "Only engine=ddp keeps the residual stream in fp32. This engine has it in the run's "
            "precision."
        )

    offloads = [
        config.get(f"zero_optimization.offload_{part}.device", "none")
        for part in ("optimizer", "param")
    ]
    if t.switch("optimizer-cpu-offload") or offloads != ["none", "none"]:
        if str(t.get("engine")).startswith("zero"):
            t.put(
                "offload",
                "all" if stage == 3 and offloads[1] != "none" else "optimizer",
                "optimizer-cpu-offload",
            )
        else:
            t.refuse("offload needs ZeRO", "optimizer-cpu-offload", is_error=False)
            t.notes.append("Only the ZeRO engines offload, so the optimizer stays on the device.")


def _read_config(t: Translation) -> dict[str, Any]:
    """By dotted key; empty if there is none.

    Under DeepSpeed it is the config that clips, not --clip-grad.
    """
    if (name := t.text(CONFIG)) is None or not (path := Path(name)).is_file():
        return {}
    try:
        with path.open("rb") as file:
            config = flatten(dict(json.loads(file.read(LARGEST_CONFIG))))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is no DeepSpeed config ({error}). Give a JSON object of at most 1 MB."
        ) from None
    config = {
        key.replace("bfloat16.", "bf16."): value for key, value in config.items() if value != "auto"
    }
    switched_off = tuple(
        key.removesuffix("enabled")
        for key in config
        if key.endswith(".enabled") and not config[key]
    )
    if odd := [
        key for key in config if not key.startswith(switched_off) and not is_among(key, KNOWN_KEYS)
    ]:
        t.refuse(
            f"it sets {', '.join(dict.fromkeys(key.partition('.')[0] for key in odd))}", CONFIG
        )
    for key, ours in (
        ("train_batch_size", "batch.global"),
        ("train_micro_batch_size_per_gpu", "batch.micro"),
    ):
        if config.get(key, t.get(ours)) != t.get(ours) and t.get(ours):
            t.refuse(f"its {key} is {config[key]}, and the flags give {t.get(ours)}", CONFIG)
    if (clip := config.get("gradient_clipping")) is None:
        t.notes.append(
            f"{path} sets no gradient_clipping, and DeepSpeed ignores --clip-grad. Here that flag "
            "applies."
        )
    elif clip != t.get("optimizer.clip"):
        t.notes.append(
            f"The gradient is clipped at {clip}, as {path} says: DeepSpeed ignores --clip-grad."
        )
        t.put("optimizer.clip", clip)
    return {"zero_optimization.stage": 0} | config
