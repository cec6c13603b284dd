"""The settings that do not combine, whatever the model and the machine.

A recipe's own keys decide them, so a command refuses them before it imports torch. That is not done
while a recipe is read, since a launcher may yet choose its engine.
"""

from tokenmill import InputError
from tokenmill.train.choices import BUILT_IN_OPTIMIZERS, ENGINES
from tokenmill.train.config.recipe import Recipe


def check_combinations(recipe: Recipe) -> None:
    conflict = conflict_in(recipe)
    if conflict:
        raise InputError(conflict)


def check_takes_conversations(recipe: Recipe) -> None:
    """Asked once the data is open, since only the data says that it holds conversations."""
    if recipe.retrieval:
        raise InputError("Retrieved chunks span conversations. Set retrieval=null.")


def conflict_in(recipe: Recipe) -> str | None:
    """The first one, with its fix."""
    return _engine_conflict(recipe) or _parallel_conflict(recipe)


def _engine_conflict(recipe: Recipe) -> str | None:
    parallel = recipe.parallel
    engine = recipe.usual_engine
    kind = ENGINES[engine]
    if parallel.shard and engine != "fsdp2":
        return f"parallel.shard needs the engine fsdp2, not {engine}. Set engine=fsdp2."
    if parallel.is_used and not kind.takes_parallel:
        return (
            f"parallel combines with the engines ddp and fsdp2, not with {engine}. "
            "Set engine=fsdp2, or parallel=null."
        )
    if recipe.offload == "optimizer" and not kind.on_deepspeed:
        return "offload=optimizer needs engine=zero1, zero2 or zero3."
    if recipe.offload == "all" and not kind.swaps_weights:
        return "offload=all needs engine=zero3."
    if recipe.fp8 and kind.swaps_weights:
        return "FP8 needs torch.compile, which ZeRO-3 cannot use. Set engine=fsdp2, or fp8=false."
    return None


def _parallel_conflict(recipe: Recipe) -> str | None:
    parallel = recipe.parallel
    if parallel.layers_per_virtual_stage and parallel.pipeline == 1:
        return "parallel.layers_per_virtual_stage needs a pipeline. Set it to null."
    # The experts are gathered within the block, so its recomputation is not the same operations.
    if parallel.expert > 1 and recipe.activation_checkpointing == "selective":
        return "parallel.expert takes activation_checkpointing=true, but not selective."

    def keys_in_use(*keys: str) -> list[str]:
        return [key for key in keys if getattr(recipe, key)]

    optimizers = [stage.optimizer.name for stage in recipe.all_stages]
    from_plugins = [name for name in optimizers if name not in BUILT_IN_OPTIMIZERS]
    ruled_out_by = {
        "tensor": keys_in_use("retrieval", "sampled_softmax", "fp8", "fp8_head") + from_plugins,
        "pipeline": keys_in_use("retrieval"),
        "context": keys_in_use("retrieval"),
    }
    for axis, features in ruled_out_by.items():
        if getattr(parallel, axis) > 1 and features:
            return (
                f"parallel.{axis} does not combine with {features[0]}. "
                f"The nearest layout that works has parallel.{axis}=1."
            )
    return None
