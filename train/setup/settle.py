"""Settling a recipe's every `auto`: precision, engine, attention, compilation, micro-batch."""

import importlib.util
import logging

from tokenmill import InputError
from tokenmill.train.config import pipeline
from tokenmill.train.config.layout import check_layout
from tokenmill.train.config.pipeline import PipelineLayout
from tokenmill.train.config.recipe import Recipe, Stage
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.distributed.hardware import GIB, Device
from tokenmill.train.models.adapter import ModelAdapter
from tokenmill.train.ops import selection
from tokenmill.train.setup.memory import MEMORY_FIXES, Footprint

log = logging.getLogger(__name__)

USABLE_MEMORY = {"cpu": 0.6, "cuda": 0.9}  # the share that batch.micro=auto fills


def settle_runtime(
    recipe: Recipe,
    model: ModelAdapter,
    device: Device,
    *,
    devices: int,
    tokens: int,
    trained_in: str | None = None,
    has_conversations: bool = False,
) -> Runtime:
    """`tokens` is the length of the whole run, so that a resume chooses as the first launch did.

    `trained_in` is the precision of the checkpoint that the run goes on from, which `auto` keeps.
    """
    check_layout(recipe, model.layout_limits, devices)
    precision = _precision(recipe, device, trained_in)
    runtime = Runtime(
        device_type=device.kind,
        devices=devices,
        engine=recipe.usual_engine,
        offload=recipe.offload,
        parallel=recipe.parallel,
        pipeline=pipeline_layout(recipe, model),
        loss=recipe.loss,
        precision=precision,
        tf32=recipe.tf32 and device.kind == "cuda" and device.has_bf16,
        fp8=recipe.fp8,
        fp8_head=recipe.fp8_head,
        attention=model.choose_attention(recipe, device, precision, has_conversations),
        recompute=recipe.activation_checkpointing,
        compiled=False,
        micro_batch_sizes=[stage.batch.smallest_micro for stage in recipe.all_stages],
    )
    _check_engine(runtime)
    _check_fp8(runtime, device)
    model.check(recipe, runtime)
    if has_conversations:
        model.require_isolation(runtime.attention, "Conversations need that. Choose another model.")
    elif recipe.isolates_documents:
        model.require_isolation(runtime.attention, "Set data.isolate_documents=false.")
    _note_idle_keys(recipe, model)

    # Each of these depends on the memory that the one before leaves.
    footprint = _with_engine(Footprint.of(recipe, runtime, model), device)
    footprint = _with_compilation(footprint, device, tokens)
    footprint = with_micro_batches(footprint, device)

    needed = footprint.peak()
    if needed > device.memory:
        log.warning(
            f"This needs about {needed / GIB:.0f} GiB per device, more than {device}. "
            f"{MEMORY_FIXES}"
        )
    return footprint.runtime


def fastest_precision(device: Device) -> str:
    if device.has_bf16:
        return "bf16"
    return "fp32" if device.kind == "cpu" else "fp16"


def _precision(recipe: Recipe, device: Device, trained_in: str | None) -> str:
    if recipe.precision == "auto":
        return trained_in or fastest_precision(device)
    if recipe.precision == "bf16" and device.kind == "cuda" and not device.has_bf16:
        raise InputError(f"{device.name} has no bf16 units. Use precision=fp16.")
    return recipe.precision


def pipeline_layout(recipe: Recipe, model: ModelAdapter) -> PipelineLayout:
    """Balanced by cost. A schedule runs the backward pass of every part, so each must train."""
    layout = PipelineLayout.even(recipe.parallel, model.layer_costs(recipe.longest_seq_len))
    if layout.stages == 1:
        return layout
    trained_by_stage = [
        {layer for name in model.trained_names(stage.freeze) for layer in model.layers_of(name)}
        for stage in recipe.all_stages
    ]

    def allows(part: range) -> bool:
        if part.start == model.layers and not model.layout_limits.head_may_stand_alone:
            return False
        return not any(trained.isdisjoint(part) for trained in trained_by_stage)

    layout = layout.balanced(allows)
    for part in layout.parts:
        if not allows(part):
            raise InputError(
                "freeze leaves nothing to train in the pipeline's part that begins with "
                f"layer {part.start}. "
                "Set parallel.pipeline=1 parallel.layers_per_virtual_stage=null, "
                "with engine=fsdp2 if memory is short."
            )
    return layout


def _check_engine(runtime: Runtime) -> None:
    if runtime.engine_kind.on_deepspeed and runtime.precision == "fp16" and not runtime.on_gpu:
        raise InputError(
            "DeepSpeed has no fp16 on a CPU. Use precision=bf16 or fp32, or engine=ddp."
        )


def _check_fp8(runtime: Runtime, device: Device) -> None:
    if runtime.fp8:
        if importlib.util.find_spec("torchao") is None:
            raise InputError("fp8=true needs the torchao extra: pip install 'tokenmill[torchao]'")
        if runtime.on_gpu and not device.has_fp8:
            raise InputError(f"{device.name} has no FP8 units. Set fp8=false.")
    if runtime.fp8_head and runtime.on_gpu and (device.is_amd or not device.has_fp8):
        raise InputError(
            f"fp8_head needs NVIDIA's FP8 units, which {device.name} lacks. Set fp8_head=false."
        )


def _note_idle_keys(recipe: Recipe, model: ModelAdapter) -> None:
    optimizers = [stage.optimizer for stage in recipe.all_stages]
    if model.tied_names and any(optimizer.lr_scale.head != 1 for optimizer in optimizers):
        log.warning(
            "optimizer.lr_scale.head does nothing, since a tied head goes with the embeddings."
        )
    is_all_adamw = all(optimizer.name == "adamw" for optimizer in optimizers)
    if recipe.schedule.momentum_warmup_steps and is_all_adamw:
        log.warning("schedule.momentum_warmup_steps does nothing without optimizer.name=muon.")


def _with_engine(footprint: Footprint, device: Device) -> Footprint:
    runtime = footprint.runtime
    is_auto = footprint.recipe.engine == "auto" and not runtime.engine_kind.shards
    may_shard = is_auto and runtime.parallel.is_used and runtime.data_ranks > 1
    if may_shard and footprint.peak() > device.memory:
        log.info(f"Plain replicas would not fit {device}, so engine=auto is fsdp2.")
        return footprint.under(engine="fsdp2")
    return footprint


def _with_compilation(footprint: Footprint, device: Device, tokens: int) -> Footprint:
    recipe = footprint.recipe
    runtime = footprint.runtime
    model = footprint.model
    flops = tokens * model.flops_per_token(recipe.longest_seq_len, model.shapes)
    is_long = selection.earns_back_compiling(flops / runtime.devices, recipe.budget.minutes, device)
    # Compiling also saves memory, which a micro-batch that the recipe insists on may need.
    fixed = [stage for stage in recipe.all_stages if stage.batch.micro != "auto"]
    needs_the_room = any(
        footprint.total(stage, stage.batch.smallest_micro) > device.memory for stage in fixed
    )
    pays = (is_long or needs_the_room) and model.gains_from_compiling(runtime)

    compiled = selection.should_compile(recipe, runtime, device, pays)
    if (runtime.fp8 or runtime.fp8_head) and runtime.on_gpu and not compiled:
        log.warning("FP8 without compilation is slower than bf16. Set compile=true.")
    return footprint.under(compiled=compiled)


def with_micro_batches(footprint: Footprint, device: Device) -> Footprint:
    sizes = [_micro_batch(stage, footprint, device) for stage in footprint.recipe.all_stages]
    return footprint.under(micro_batch_sizes=sizes)


def _micro_batch(stage: Stage, footprint: Footprint, device: Device) -> int:
    """Under `auto`, the largest that divides each step's batch, fills a pipeline and fits."""
    if stage.batch.micro != "auto":
        return stage.batch.micro
    runtime = footprint.runtime
    room = USABLE_MEMORY[device.kind] * device.memory
    if not runtime.on_gpu:  # the processes share it
        room /= runtime.devices
    layout = runtime.pipeline
    fewest = pipeline.FULL_PIPELINE * layout.stages if layout.stages > 1 else 1

    for micro in reversed(pipeline.divisors(stage.batch.per_process(runtime.replicas))):
        counts = [size // runtime.replicas // micro for size in stage.batch.sizes]
        fills = all(count >= fewest and layout.takes(count) for count in counts)
        if fills and footprint.total(stage, micro) <= room:
            return micro
    return 1
