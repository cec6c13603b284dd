"""fp32 matmuls by the oneDNN in torch, on the CPUs where that outruns its MKL.

torch hands a matmul to MKL and a convolution to oneDNN. So where gradients are needed, a linear
layer is run as a convolution of one pixel. Where none are, oneDNN's own matmul takes any number of
rows, and a weight packed in advance.
"""

from dataclasses import dataclass
from types import MethodType

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# A Hub model may meet an older torch.
_CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
# Only AMD has SSE4a.
ONEDNN_IS_FASTER = bool(_CPU.get("sse4a")) and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Each call rearranges the weight, which smaller matmuls do not earn back.
FEWEST_ROWS = 1024
NARROWEST = 256
IMAGES = 16  # with a smaller batch and one thread, torch would not hand it to oneDNN
# Without gradients. Fewer rows only wait for memory, and a smaller matmul does not earn back the
# call.
FEWEST_DIRECT_ROWS = 4
FEWEST_MULTIPLICATIONS = 2**23


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return ONEDNN_IS_FASTER and (_suits_convolution(x, weight) or _suits_direct_matmul(x, weight))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `nn.functional.linear`."""
    if ONEDNN_IS_FASTER and _suits_convolution(x, weight):
        # Channels last, so nothing is copied.
        images = x.reshape(IMAGES, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        output = nn.functional.conv2d(images, weight[:, :, None, None], bias)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    if ONEDNN_IS_FASTER and _suits_direct_matmul(x, weight):
        return _direct_matmul(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def use_onednn(model: nn.Module, packed_bytes: int = 0) -> None:
    """Sends the model's linear layers to oneDNN, for the inputs where that is faster.

    Up to `packed_bytes` of weights get a second copy in oneDNN's own layout, when first used
    without gradients.
    """
    if not ONEDNN_IS_FASTER:
        return
    for layer in model.modules():
        is_linear = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
        is_patched = "forward" in vars(layer)
        if is_linear and not is_patched:
            packed_bytes -= _weight_of(layer).nbytes
            layer.forward = MethodType(_packed_forward if packed_bytes >= 0 else _forward, layer)


def _is_fp32_on_cpu(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _suits_convolution(x: Tensor, weight: Tensor) -> bool:
    rows = x.shape[:-1].numel()
    return (
        _is_fp32_on_cpu(x, weight)
        and rows >= FEWEST_ROWS
        and rows % IMAGES == 0
        and min(weight.shape) >= NARROWEST
    )


def _suits_direct_matmul(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _is_fp32_on_cpu(x, weight):
        return False
    rows = x.shape[:-1].numel()
    return rows >= FEWEST_DIRECT_ROWS and rows * weight.numel() >= FEWEST_MULTIPLICATIONS


def _direct_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # "none": no activation after it.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _weight_of(layer: nn.Linear | Conv1D) -> Tensor:
    """[outputs, inputs]. GPT-2's layers hold theirs the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _forward(layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    return linear(x, _weight_of(layer), layer.bias)


@dataclass(frozen=True)
class _Packed:
    weight: Tensor
    source: Tensor  # held, so that no other weight can take its address
    version: int

    def is_copy_of(self, weight: Tensor) -> bool:
        return weight.data_ptr() == self.source.data_ptr() and weight._version == self.version


def _packed_forward(layer: nn.Linear | Conv1D, x: Tensor) -> Tensor:
    weight = _weight_of(layer)
    if not _suits_direct_matmul(x, weight):
        return linear(x, weight, layer.bias)
    packed = vars(layer).get("packed")
    # Quantizing changes weights between passes.
    if packed is None or not packed.is_copy_of(layer.weight):
        reordered = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), None)
        packed = _Packed(reordered, source=layer.weight.detach(), version=layer.weight._version)
        vars(layer)["packed"] = packed
    return _direct_matmul(x, packed.weight, layer.bias)
