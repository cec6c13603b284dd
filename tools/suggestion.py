"""A batch and a learning rate for AdamW, from published laws."""

from typing import Any

# The Step Law's sweeps reach 1B parameters and 100B tokens. Far below them, it means little.
TRUSTED_PARAMETERS = (5e7, 1.1e9)
TRUSTED_TOKENS = (1e9, 1.1e11)


def suggest(parameters: int, tokens: int, flops: int) -> dict[str, Any]:
    """`parameters` leaves out the embedding and the head."""
    outside = [
        name
        for name, value, (lowest, highest) in (
            ("parameters", parameters, TRUSTED_PARAMETERS),
            ("tokens", tokens, TRUSTED_TOKENS),
        )
        if not lowest <= value <= highest
    ]
    return {
        # arXiv 2503.04715
        "lr": 1.79 * parameters**-0.713 * tokens**0.307,
        "batch_tokens": round(0.58 * tokens**0.571),
        # arXiv 2401.02954, to show how far the laws are apart
        "deepseek": {"lr": 0.3118 * flops**-0.125, "batch_tokens": round(0.292 * flops**0.3271)},
        "extrapolates": outside,
    }
