"""Large fp32 matrix products on AMD's CPUs, where the oneDNN in torch outruns its MKL.

torch hands a product to MKL and a convolution to oneDNN, so a linear layer is run as a convolution of one pixel.
"""

import torch
from torch import Tensor, nn

_CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # a Hub model may meet an older torch
ONEDNN_IS_FASTER = bool(_CPU.get("sse4a") and _CPU.get("avx512_f"))  # only AMD has SSE4a
FEWEST_ROWS, NARROWEST = 1024, 256  # each call rearranges the weight, which smaller products do not earn back
IMAGES = 16  # with fewer, torch keeps a convolution on one thread from oneDNN


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not ONEDNN_IS_FASTER or x.device.type != "cpu" or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    rows = x.shape[:-1].numel()
    return rows >= FEWEST_ROWS and rows % IMAGES == 0 and min(weight.shape) >= NARROWEST


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `nn.functional.linear`."""
    if not suits_onednn(x, weight):
        return nn.functional.linear(x, weight, bias)
    images = x.reshape(IMAGES, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)  # channels last, so nothing is copied
    return nn.functional.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
