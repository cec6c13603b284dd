"""Which keys each query sees: causal, within its document, and within the layer's window."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers.cache_utils import Cache
from transformers.masking_utils import create_causal_mask, sliding_window_overlay
from transformers.modeling_outputs import CausalLMOutputWithPast

from .configuration_tokenmill import TokenmillConfig
from .short_convolution import Layout

# Transformers renamed the cache within the range of versions that we support. `forward` takes both
# names.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
FLEX_BLOCK = 128
# The trainer's attention on a CPU, which takes the first key that each query sees.
TILED = "tokenmill_tiled"


def masks_by_window(
    config: TokenmillConfig,
    x: Tensor,
    given: Tensor | None,
    cache: Cache | None,
    position_ids: Tensor | None,
    windows: Collection[int | None],
) -> dict[int | None, Any]:
    """A mask for each window, in the form that the configured attention takes.

    The window None has no limit.
    """
    if "attention" not in config.mixers:
        return dict.fromkeys(windows)
    kernel = config._attn_implementation or "eager"
    arguments = {"attention_mask": given, CACHE: cache, "position_ids": position_ids}
    is_plain = given is None and cache is None
    if kernel == TILED and is_plain:
        return {window: _first_visible(x, position_ids, window).int() for window in windows}
    # Transformers would make the host wait, to find documents that it then ignores.
    if "flash" in kernel and is_plain:
        return dict.fromkeys(windows)
    if kernel == "flex_attention" and is_plain:
        return {window: block_mask(_first_visible(x, position_ids, window)) for window in windows}
    if kernel == "flex_attention":
        overlays = {window: window and sliding_window_overlay(window) for window in windows}
        return {
            window: create_causal_mask(config, x, **arguments, and_mask_function=overlay)
            for window, overlay in overlays.items()
        }
    causal = create_causal_mask(config, x, **arguments)
    if "flash" in kernel:  # takes its window as a number
        return dict.fromkeys(windows, causal)
    return {
        window: causal if window is None else _narrowed(causal, window, x, cache)
        for window in windows
    }


def _narrowed(causal: Tensor | None, window: int, x: Tensor, cache: Cache | None) -> Tensor | None:
    """The causal mask, limited to a window. None stands for plain causal attention."""
    past = cache.get_seq_length() if cache else 0
    length = int(past) + x.shape[1] if causal is None else causal.shape[-1]
    if length <= window:
        return causal
    queries = torch.arange(x.shape[1], device=x.device)[:, None] + past
    keys = torch.arange(length, device=x.device)
    near = keys > queries - window
    if causal is None:
        return (near & (keys <= queries))[None, None]
    if causal.dtype == torch.bool:
        return causal & near
    return causal.masked_fill(~near, torch.finfo(causal.dtype).min)  # an additive mask


def _first_visible(x: Tensor, position_ids: Tensor | None, window: int | None) -> Tensor:
    """[batch, time]: the earliest key that each query sees. It never falls along a sequence."""
    columns = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
    first = torch.zeros_like(columns)
    if position_ids is not None:
        starts_document = position_ids.diff(prepend=position_ids[:, :1]) != 1
        first = (columns * starts_document).cummax(-1).values
    return first if window is None else first.maximum(columns - window + 1)


def block_mask(first: Tensor) -> BlockMask:
    """FlexAttention's mask from the blocks' corners alone, without a pass over all token pairs.

    Window and documents are data in it, so that changing them compiles nothing.
    """
    length = first.shape[1]
    first = torch.nn.functional.pad(first, (0, -length % FLEX_BLOCK), value=length)
    starts = torch.arange(0, length, FLEX_BLOCK, device=first.device)
    by_block = first.view(len(first), 1, -1, FLEX_BLOCK)
    # Both are [batch, 1, query blocks, key blocks]: some pairs are visible, or all of them.
    touched = (starts <= starts[:, None]) & (starts + FLEX_BLOCK > by_block[..., :1])
    whole = (starts < starts[:, None]) & (starts >= by_block[..., -1:])

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        """For each query block, the number of these key blocks, and their indices first."""
        counts = blocks.sum(-1, dtype=torch.int32)
        indices = blocks.int().argsort(dim=-1, descending=True, stable=True).int()
        return counts, indices

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[sequence, query])

    return BlockMask.from_kv_blocks(
        *listed(touched & ~whole),
        *listed(whole),
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=sees,
        seq_lengths=(length, length),
    )


def continued(length: int, given: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """[batch, time]: whether the next token continues from this one. None if all do.

    Nothing continues from padding, or from a document's last token.
    """
    result = None
    if given is not None and len(given.shape) == 2:
        result = given[:, -length:].bool()
    if position_ids is None:
        return result
    in_sequence = position_ids.diff(append=position_ids[:, -1:] + 1) == 1
    return in_sequence if result is None else result & in_sequence


def layout_of(
    x: Tensor, given: Tensor | None, cache: Cache | None, position_ids: Tensor | None
) -> Layout:
    """What the masks say to attention, for the recurrent mixers."""
    if given is not None and len(given.shape) == 2:
        return Layout(is_real=given[:, -x.shape[1] :].bool())
    if position_ids is None or cache is not None:
        return Layout()
    starts = position_ids.diff(prepend=position_ids[:, :1] - 1) != 1
    return Layout(starts=starts.expand(x.shape[:2]))
