"""`model.size`: a well-proportioned shape for a number of parameters. It needs no torch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tokenmill import InputError
from tokenmill.train.config.spellings import architecture_module, native_fields

Fields = dict[str, Any]

# Width over depth grows slowly with size: 64 in GPT-2's blocks of 85M, and 128 in Llama's of 6.5B.
USUAL_SIZE, USUAL_ASPECT, ASPECT_EXPONENT = 85e6, 64, 0.16
MLP_STRETCH = (0.75, 1.25)  # the most by which the MLP makes up for the rounding of the others
TOLERANCE = 0.15  # of the size


def sized(size: int, given: Fields) -> Fields:
    """The `given` fields, and those of the shape that they leave open."""
    aspect = USUAL_ASPECT * (size / USUAL_SIZE) ** ASPECT_EXPONENT
    shapes = []
    for fields in _candidates(size, aspect, given):
        with suppress(ValueError):  # such as heads that do not divide this width
            shapes.append((_completed(fields), fields))
    if not shapes:  # the fields contradict each other in any shape, which is said later
        return given

    def badness(shape: tuple[Any, Fields]) -> float:
        model = shape[0]
        off_size = abs(math.log(parameters_of(model) / size))
        off_aspect = abs(math.log(model.hidden_size / model.num_hidden_layers / aspect))
        return 3 * off_size + off_aspect

    model, fields = min(shapes, key=badness)
    if not given.keys() & {"intermediate_size", "moe_intermediate_size"}:
        fields |= {"intermediate_size": _fitting_mlp(size, fields, model.intermediate_size)}
    reached = parameters_of(_completed(fields))
    if abs(reached / size - 1) > TOLERANCE:
        raise InputError(
            f"model.size is {size:,}, but the nearest shape that the other fields allow has "
            f"{reached:,} parameters. Remove hidden_size and num_hidden_layers from the recipe, or "
            f"start from an empty model with the overrides model=null model.size={size}."
        )
    return fields


def _candidates(size: int, aspect: float, given: Fields) -> Iterator[Fields]:
    usual_width = (size * aspect / 12) ** (1 / 3)  # a block has about 12 x width x width
    step = _width_step(usual_width)
    widths: Sequence[int] = range(step, int(2 * usual_width) + 4 * step, step)
    if "hidden_size" in given:
        widths = [given["hidden_size"]]
    for width in widths:
        shape = {"hidden_size": width}
        if not given.keys() & {"head_dim", "num_attention_heads"}:
            shape["num_attention_heads"] = max(1, width // step)
        elif width % given.get("head_dim", 1):
            continue
        # A sample of layers, since a pattern may make them differ.
        sample = 12 + given.get("first_k_dense_replace", 0)
        with suppress(ValueError):
            sampled = _completed(shape | given | {"num_hidden_layers": sample})
            per_layer = parameters_of(sampled) / sample
            for layers in (math.floor(size / per_layer), math.ceil(size / per_layer)):
                yield shape | {"num_hidden_layers": max(1, layers)} | given


def _width_step(width: float) -> int:
    """What the widths near this one are multiples of. It is also the size of their heads."""
    for below, step in ((64, 16), (192, 32), (1500, 64)):
        if width < below:
            return step
    return 128


def _fitting_mlp(size: int, fields: Fields, usual: int) -> int:
    """The `intermediate_size`, not far from the `usual` one, that comes nearest to `size`."""
    at_usual = parameters_of(_completed(fields))
    at_double = parameters_of(_completed(fields | {"intermediate_size": 2 * usual}))
    per_unit = (at_double - at_usual) / usual
    lowest, highest = (share * usual for share in MLP_STRETCH)
    wanted = min(max(usual + (size - at_usual) / per_unit, lowest), highest)
    multiple = 64 if usual >= 1024 else 16
    return multiple * max(1, round(wanted / multiple))


def _completed(fields: Fields) -> Any:
    model = architecture_module()["Architecture"](**native_fields(fields))
    model.complete()
    return model


def parameters_of(model: Any) -> int:
    """Counts the blocks' matrices: 99.9% of the parameters outside the embedding and the head."""
    width = model.hidden_size
    matrices = 3 if model.gated_mlp else 2
    total = 0
    for layer, mixer in enumerate(model.mixers):
        inner = model.intermediate_size
        if layer in model.sparse_layers:
            inner = model.num_experts * model.moe_intermediate_size
            inner += model.shared_expert_intermediate_size or 0
        total += matrices * width * inner
        if mixer == "attention":
            heads = model.num_attention_heads + model.num_key_value_heads
            total += 2 * width * heads * model.head_dim
        elif mixer != "none":
            keys = model.linear_num_heads * model.linear_key_head_dim
            values = model.linear_num_heads * model.linear_value_head_dim
            # KDA's two gates have a low rank, and the others have one of full rank.
            gates = model.linear_value_head_dim * (2 * width + keys + values)
            total += 2 * width * (keys + values) + (gates if mixer == "kda" else width * values)
    return total
