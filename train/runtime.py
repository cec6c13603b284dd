"""Settling every `auto` of a recipe for a device: precision, engine, attention, compilation, micro-batch."""

import importlib.util
import logging
from dataclasses import dataclass, replace

import torch

from tokenmill import InputError
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM
from tokenmill.modeling.fla_kernels import LONGEST_KEY, fla_runs_on
from tokenmill.modeling.masks import TILED
from tokenmill.release.load import DTYPES
from tokenmill.train import layout
from tokenmill.train.choices import ENGINES, EngineKind
from tokenmill.train.freezing import trained_names
from tokenmill.train.hardware import GIB, Device, flash_kernels, missing_compiler
from tokenmill.train.memory import Footprint
from tokenmill.train.model_setup import empty_model
from tokenmill.train.ops import banded_attention
from tokenmill.train.ops.library import has_kernels
from tokenmill.train.optimizer import group_of, moments_of
from tokenmill.train.recipe import Recipe, Stage

log = logging.getLogger(__name__)

# Runs shorter than this do not earn back a cold compilation: about 8 minutes on 2 cores, 1 minute on an H100.
COMPILE_PAYS_FROM = {"cpu": (6e13, 8.0), "cuda": (2e16, 1.0)}  # FLOPs per device, and minutes
USABLE_MEMORY = {"cpu": 0.6, "cuda": 0.9}
NEEDS = {
    "flash_attention_2": "a GPU, bf16 or fp16, and a flash-attn that imports (scripts/install_kernels.py)",
    "flash_attention_3": "a Hopper GPU, bf16 or fp16, no attention dropout, and the package flash-attn-3",
    "flex_attention": "a GPU, a compiler, heads of 16 or more, and no attention dropout",
}
MEMORY_FIXES = (
    "Lower batch.micro or data.seq_len, set activation_checkpointing=true, "
    "or shard over more devices with engine=fsdp2 or engine=zero3."
)


@dataclass(frozen=True)
class Runtime(Footprint):
    micro_rows: list[int]  # by stage
    tf32: bool
    fp8: bool
    fp8_head: bool

    @property
    def number_formats(self) -> str:
        extras = " with TF32 products" * (self.tf32 and self.precision == "fp32")
        if in_fp8 := " and ".join(["linears"] * self.fp8 + ["head"] * self.fp8_head):
            extras += f" with {'emulated ' * (self.device == 'cpu')}FP8 {in_fp8}"
        return self.precision + extras

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def peak_memory(self, recipe: Recipe) -> int:
        return max(
            self.total(n, stage.data.seq_len) for n, stage in zip(self.micro_rows, recipe.all_stages, strict=True)
        )


def resolve_runtime(
    recipe: Recipe, config: TokenmillConfig, tokens: int, device: Device, devices: int, trained_in: str | None = None
) -> Runtime:
    """`tokens` is the length of the whole run, so that a resume chooses as the first launch did.

    `trained_in` is the precision of the checkpoint that the run goes on from, which `auto` keeps.
    """
    model = empty_model(config)
    layout.check_layout(recipe, config, devices)
    for stage in recipe.all_stages if recipe.parallel.pipeline > 1 else ():
        layout.check_trained(recipe.parallel, config, trained_names(model, stage.freeze))
    engine = "ddp" if recipe.engine == "auto" else recipe.engine
    precision = _precision(recipe, device, trained_in)
    kind = ENGINES[engine]
    if not {"none": True, "optimizer": kind.on_deepspeed, "all": kind.swaps_weights}[recipe.offload]:
        raise InputError(f"offload={recipe.offload} needs engine={'zero3' if recipe.offload == 'all' else 'zero2'}.")
    if kind.on_deepspeed and precision == "fp16" and device.kind == "cpu":
        raise InputError("DeepSpeed has no fp16 on a CPU. Use precision=bf16 or fp32, or engine=ddp.")
    flops = tokens * model.flops_per_token(recipe.longest_seq_len) / devices
    runtime = Runtime(
        config=config,
        parameters=model.num_parameters(),
        device=device.kind,
        devices=devices,
        engine=engine,
        offload=recipe.offload,
        precision=precision,
        attention=_attention(recipe, config, device, precision),
        compiled=False,
        recompute=recipe.activation_checkpointing,
        micro_rows=[],
        tf32=recipe.tf32 and device.kind == "cuda" and device.has_bf16,
        fp8=recipe.fp8,
        fp8_head=recipe.fp8_head,
        moments=max(_moments(model, stage) for stage in recipe.all_stages),
        parallel=recipe.parallel,
        neighbors=recipe.retrieval.neighbors if recipe.retrieval else 0,
        on_fla=_has_fla(config, device),
        batch=max(stage.batch.global_ for stage in recipe.all_stages),
    )
    if recipe.fp8:
        _check_fp8(model, device, kind)
    if recipe.fp8_head and device.kind == "cuda" and (device.is_amd or not device.has_fp8):
        raise InputError(f"fp8_head needs NVIDIA's FP8 units, which {device.name} lacks. Set fp8_head=false.")
    _note_idle_keys(recipe, config)
    if (
        recipe.engine == "auto"
        and recipe.parallel.is_used
        and runtime.replicas > 1
        and not _fits(runtime, recipe, device)
    ):
        log.info(f"Plain replicas would not fit {device}, so engine=auto is fsdp2.")
        runtime = replace(runtime, engine="fsdp2")
    shapes = [(stage.batch.micro, stage.data.seq_len) for stage in recipe.all_stages]
    fits_eager = all(runtime.total(rows, length) <= device.memory for rows, length in shapes if rows != "auto")
    runtime = replace(runtime, compiled=_compiles(recipe, device, runtime, flops, fits_eager))
    if (recipe.fp8 or recipe.fp8_head) and device.kind == "cuda" and not runtime.compiled:
        log.warning("FP8 without compilation is slower than bf16. Set compile=true.")
    runtime = replace(runtime, micro_rows=[_micro_rows(stage, runtime, device) for stage in recipe.all_stages])
    if (needed := runtime.peak_memory(recipe)) > device.memory:
        log.warning(f"This needs about {needed / GIB:.0f} GiB per device, more than {device}. {MEMORY_FIXES}")
    return runtime


def _has_fla(config: TokenmillConfig, device: Device) -> bool:
    """A GPU that is only planned for is taken to have the extra."""
    if not config.is_recurrent or device.kind != "cuda" or (config.linear_key_head_dim or 0) > LONGEST_KEY:
        return False
    return not torch.cuda.is_available() or fla_runs_on(device.kind, LONGEST_KEY)


def _fits(runtime: Runtime, recipe: Recipe, device: Device) -> bool:
    shapes = (
        (1 if stage.batch.micro == "auto" else stage.batch.micro, stage.data.seq_len) for stage in recipe.all_stages
    )
    return all(runtime.total(*shape) <= device.memory for shape in shapes)


def _moments(model: TokenmillForCausalLM, stage: Stage) -> int:
    return sum(
        len(moments_of(group_of(model, name, stage.optimizer).method)) * model.get_parameter(name).numel()
        for name in trained_names(model, stage.freeze)
    )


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


def _check_fp8(model: TokenmillForCausalLM, device: Device, engine: EngineKind) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise InputError("fp8=true needs the torchao extra: pip install 'tokenmill[torchao]'")
    if device.kind == "cuda" and not device.has_fp8:
        raise InputError(f"{device.name} has no FP8 units. Set fp8=false.")
    if engine.swaps_weights:
        raise InputError("ZeRO-3 cannot compile, and FP8 is slow without that. Use engine=fsdp2, or fp8=false.")
    for name, module in model.model.layers.named_modules():
        if takes_fp8(module, name) and any(size % 16 for size in module.weight.shape):
            raise InputError(
                f"FP8 needs sizes in multiples of 16, but layer {name} is {list(module.weight.shape)}. Round them."
            )


def takes_fp8(module: torch.nn.Module, name: str) -> bool:
    """A recurrent mixer's gates are narrow, and its decay is sensitive."""
    is_gate = "linear_attn." in name and not name.endswith(("q_proj", "k_proj", "v_proj", "o_proj"))
    return isinstance(module, torch.nn.Linear) and not is_gate


def _note_idle_keys(recipe: Recipe, config: TokenmillConfig) -> None:
    if recipe.schedule.window_warmup_steps and not config.sliding_window:
        log.warning("schedule.window_warmup_steps does nothing without model.sliding_window.")
    if config.tie_word_embeddings and any(stage.optimizer.lr_scale.head != 1 for stage in recipe.all_stages):
        log.warning("optimizer.lr_scale.head does nothing, since a tied head goes with the embeddings.")
    if recipe.schedule.momentum_warmup_steps and all(stage.optimizer.name != "muon" for stage in recipe.all_stages):
        log.warning("schedule.momentum_warmup_steps does nothing without optimizer.name=muon.")


def _attention(recipe: Recipe, config: TokenmillConfig, device: Device, precision: str) -> str:
    on_gpu, asked = device.kind == "cuda", recipe.attention
    flash = flash_kernels(device) if precision != "fp32" else []
    flash = [kernel for kernel in flash if not (kernel.endswith("3") and config.attention_dropout)]
    flex_runs = (
        on_gpu and not config.attention_dropout and (config.head_dim or 0) >= 16 and not missing_compiler(device)
    )
    if asked in NEEDS and asked not in flash + ["flex_attention"] * flex_runs:
        raise InputError(f"attention={asked} needs {NEEDS[asked]}. Or use attention=auto.")
    if asked != "auto":
        return asked
    length = recipe.longest_seq_len
    isolates = any(stage.data.isolate_documents for stage in recipe.all_stages)
    has_window = any(window and (window < length or recipe.schedule.window_warmup_steps) for window in config.windows())
    if not on_gpu:
        if not config.attention_dropout and has_kernels(DTYPES[precision]):
            return TILED
        suits_bands = banded_attention.SHORTEST_ROW <= length <= banded_attention.LONGEST_ROW
        plain = precision == "fp32" and not isolates and not has_window and not config.attention_dropout
        return banded_attention.NAME if suits_bands and plain else "sdpa"
    if not (isolates or has_window):  # SDPA then runs a flash kernel of its own, which only version 3 beats
        return "flash_attention_3" if "flash_attention_3" in flash else "sdpa"
    flex = ["flex_attention"] * flex_runs
    if not (flash or flex):
        log.warning("Documents and windows get a dense mask, which is slow on long rows. Install flash-attn.")
    # To FlexAttention a window is data, so a growing one compiles nothing anew.
    return [*(flex + flash if has_window else flash + flex), "sdpa"][0]


def _has_kernels_throughout(runtime: Runtime) -> bool:
    """In a Llama on a CPU, every step between the products has a kernel of ours, and compiling gains nothing."""
    config = runtime.config
    is_llama_like = config.norm_type == "rmsnorm" and config.gated_mlp and config.hidden_act == "silu"
    return runtime.attention == TILED and is_llama_like and not config.is_recurrent


def _compiles(recipe: Recipe, device: Device, runtime: Runtime, flops: float, fits_eager: bool) -> bool:
    enough_flops, enough_minutes = COMPILE_PAYS_FROM[device.kind]
    is_long = flops >= enough_flops and (recipe.budget.minutes or enough_minutes) >= enough_minutes
    pays = (is_long or not fits_eager) and not _has_kernels_throughout(runtime)
    if not (pays if recipe.compile == "auto" else recipe.compile):
        return False
    engine = runtime.kind
    obstacle = (
        "ZeRO-3 swaps weights under the graph (fsdp2 compiles)" if engine.swaps_weights else missing_compiler(device)
    )
    if obstacle:
        log.warning(f"Running eager, without torch.compile: {obstacle}.")
    return obstacle is None


def _micro_rows(stage: Stage, footprint: Footprint, device: Device) -> int:
    parallel, layers = footprint.parallel, footprint.config.num_hidden_layers
    rows, seq_len = stage.batch.rows_per_process(footprint.replicas), stage.data.seq_len
    if stage.batch.micro != "auto":
        return stage.batch.micro
    room = USABLE_MEMORY[device.kind] * device.memory / (footprint.devices if device.kind == "cpu" else 1)
    fewest = layout.FULL_PIPELINE * parallel.pipeline if parallel.pipeline > 1 else 1

    def suits(micro: int) -> bool:
        counts = [size // footprint.replicas // micro for size in stage.batch.sizes]
        fills = all(count >= fewest and layout.takes(parallel, layers, count) for count in counts)
        return rows % micro == 0 and fills and footprint.total(micro, seq_len) <= room

    return next(filter(suits, range(rows, 1, -1)), 1)
