"""What `accelerate launch` asks for through the environment: the engine and offload."""

import logging
import os
import re
from dataclasses import replace

from tokenmill import InputError
from tokenmill.train.config.recipe import Recipe

log = logging.getLogger(__name__)

ACCELERATE_SETTINGS = re.compile(
    "ACCELERATE_(USE_DEEPSPEED|USE_FSDP|DEEPSPEED_|MIXED_PRECISION|GRADIENT_|DYNAMO_)"
)
DECIDED_BY_THE_RECIPE = {  # Accelerate's setting, and our key
    "MIXED_PRECISION": "precision",
    "GRADIENT_ACCUMULATION_STEPS": "batch",
    "GRADIENT_CLIPPING": "optimizer.clip",
    "DYNAMO_BACKEND": "compile",
}


def take_accelerate_settings() -> dict[str, str]:
    """Accelerate's settings in the environment, by name without the prefix.

    The variables are consumed, or Accelerate would set up an engine of its own.
    """
    names = [name for name in os.environ if ACCELERATE_SETTINGS.match(name)]
    return {name.removeprefix("ACCELERATE_"): os.environ.pop(name).lower() for name in names}


def with_launcher_choices(recipe: Recipe) -> Recipe:
    """Settle `engine` and `offload`."""
    settings = take_accelerate_settings()
    for name, key in DECIDED_BY_THE_RECIPE.items():
        value = settings.get(name, "no")
        if value not in ("no", "none", "auto", "1", recipe.precision):
            log.warning(
                f"The launcher's {name.lower()} ({value}) is ignored: the recipe's {key} decides."
            )

    if settings.get("USE_DEEPSPEED") == "true":
        engine = _zero_engine(settings)
        recipe = _with_offload(recipe, settings)
    elif settings.get("USE_FSDP") == "true":
        engine = "fsdp2"
    else:
        return recipe
    if recipe.engine not in ("auto", engine):
        raise InputError(
            f"The launcher asks for {engine}, the recipe for {recipe.engine}. "
            "Set engine=auto, or match it."
        )
    return replace(recipe, engine=engine)


def _zero_engine(settings: dict[str, str]) -> str:
    stage = settings.get("DEEPSPEED_ZERO_STAGE", "2")
    if stage not in ("1", "2", "3") or settings.get("DEEPSPEED_CONFIG_FILE", "none") != "none":
        raise InputError(
            "Of DeepSpeed's settings, a launcher may give only zero_stage (1, 2 or 3) and CPU "
            "offload."
        )
    return f"zero{stage}"


def _with_offload(recipe: Recipe, settings: dict[str, str]) -> Recipe:
    optimizer = settings.get("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none")
    weights = settings.get("DEEPSPEED_OFFLOAD_PARAM_DEVICE", "none")
    for device in (optimizer, weights):
        if device not in ("none", "cpu"):
            raise InputError(f"The launcher asks for offload to {device}. Only cpu is supported.")
    if weights == "cpu":
        return replace(recipe, offload="all")
    if optimizer == "cpu":
        return replace(recipe, offload="optimizer")
    return recipe
