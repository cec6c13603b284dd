"""How a trained model's fields may change, under `init_from` or between stages.

The native and the stock models share these rules.
"""

from pathlib import Path
from typing import Any, get_type_hints

from tokenmill import InputError
from tokenmill.modeling.architecture import ADJUSTABLE, Architecture

Fields = dict[str, Any]

SCALED_FROM_TRAINED_LENGTH = ("yarn", "llama3", "longrope")


def is_adjustable(name: str) -> bool:
    """Whether a field may differ from the value that the weights were trained with."""
    annotation = get_type_hints(Architecture, include_extras=True)[name]
    return ADJUSTABLE in getattr(annotation, "__metadata__", ())


def changed_rope(original: Fields, changes: Fields, base: str | Path) -> Fields:
    """The `rope_parameters` of `original` after `changes`. `base` names it in errors."""
    rope = dict(original["rope_parameters"])
    share = rope.get("partial_rotary_factor", 1.0)
    if changes.get("partial_rotary_factor", share) != share:
        raise InputError(
            f"The weights of {base} were trained with a partial_rotary_factor of {share}. "
            "Leave it out."
        )
    # The old type's settings no longer apply.
    if changes.get("rope_type", rope["rope_type"]) != rope["rope_type"]:
        kept = ("rope_theta", "partial_rotary_factor")
        rope = {name: rope[name] for name in kept if name in rope}
        if changes["rope_type"] in SCALED_FROM_TRAINED_LENGTH:
            rope["original_max_position_embeddings"] = original["max_position_embeddings"]
    return rope | changes


def stated_length(rope: Fields, stated: int, trained: int, seq_len: int) -> int:
    """A stage's `max_position_embeddings`. Dynamic scaling begins there, so there it stays."""
    if seq_len <= trained or rope.get("rope_type") == "dynamic":
        return stated
    return max(stated, seq_len)
