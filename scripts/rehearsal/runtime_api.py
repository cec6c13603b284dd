"""What Python code asks of the CUDA runtime, answered as by an H100."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._foreach_utils import _foreach_supported_types
from transformers.utils import import_utils
from triton.backends.compiler import GPUTarget

from tokenmill.scripts.rehearsal.device import GPU
from tokenmill.scripts.rehearsal.ledger import Ledger

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
)


def replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def returning(value: Any) -> Any:
    return lambda *args, **kwargs: value


def install(ledger: Ledger) -> None:
    """`torch.cuda.is_available()` stays false, or every library would go looking for the driver."""
    _describe_device()
    _install_streams(ledger)
    # `torch.tensor` then reaches the GPU by a copy that a mode sees.
    torch._C._set_only_lift_cpu_tensors(True)
    # So that a backward pass has its callers on the stack.
    torch.autograd.set_multithreading_enabled(False)
    replace(torch.Tensor, pin_memory=lambda tensor, *args: tensor)
    # One wait, not one for each element.
    replace(FakeTensor, tolist=lambda tensor: torch.Tensor.tolist(tensor.cpu()))
    # Or Transformers would skip checks that make the host wait.
    replace(import_utils, is_fake_tensor=returning(False))
    _foreach_supported_types.append(FakeTensor)


def _describe_device() -> None:
    properties = returning(H100)
    capability = returning((H100.major, H100.minor))
    architecture = 10 * H100.major + H100.minor
    replace(
        torch.cuda,
        _lazy_init=returning(None),
        _exchange_device=returning(0),
        _maybe_exchange_device=returning(0),
        set_device=returning(None),
        current_device=returning(0),
        get_device_properties=properties,
        get_device_capability=capability,
        get_device_name=returning(H100.name),
        is_bf16_supported=returning(True),
    )
    replace(torch.cuda.amp.common, amp_definitely_not_available=returning(False))
    replace(
        torch._C,
        _get_accelerator=returning(torch.device("cpu")),
        _cuda_getCurrentRawStream=returning(0),
    )
    for interface in (CudaInterface, CudaInterface.Worker):
        replace(
            interface,
            get_device_properties=staticmethod(properties),
            current_device=staticmethod(returning(0)),
        )
    replace(
        CudaInterface,
        is_available=staticmethod(returning(True)),
        is_bf16_supported=staticmethod(returning(True)),
    )
    replace(CudaInterface, get_compute_capability=staticmethod(returning(architecture)))
    torch.utils._triton.has_triton.cache_clear()
    target = GPUTarget("cuda", architecture, H100.warp_size)
    driver = SimpleNamespace(get_current_target=returning(target), get_current_device=returning(0))
    triton.runtime.driver.set_active(driver)


def _install_streams(ledger: Ledger) -> None:
    def synchronize(*args: Any) -> None:
        ledger.add_sync("synchronize")

    class CudaEvent:
        __init__ = record = wait = returning(None)
        query = returning(True)

    class Stream:
        device = GPU
        __init__ = wait_event = wait_stream = __enter__ = __exit__ = returning(None)
        record_event = returning(CudaEvent())

    replace(CudaEvent, synchronize=synchronize)
    replace(Stream, synchronize=synchronize)
    replace(
        torch.cuda,
        Event=CudaEvent,
        Stream=Stream,
        current_stream=returning(Stream()),
        stream=returning(nullcontext()),
        synchronize=synchronize,
    )
