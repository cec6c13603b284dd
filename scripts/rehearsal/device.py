"""The fake GPU: CUDA tensors have shapes but no storage, while the host's tensors stay real."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from tokenmill import RunFailed
from tokenmill.scripts.rehearsal.costs import costs_of, name_of, tensors_in
from tokenmill.scripts.rehearsal.ledger import Ledger, caller
from tokenmill.scripts.rehearsal.values import Values

GPU = torch.device("cuda", 0)
RETURN_A_NUMBER = ("_local_scalar_dense", "equal", "is_nonzero", "allclose")
SHAPED_BY_VALUES = (
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "bincount",
)
COPIES = ("_to_copy", "copy")
TAKE_HOST_INDICES = ("index", "index_put", "_index_put_impl")


class FakeGpu(TorchDispatchMode):
    """Sees every operation outside a Triton kernel, and enters it in the ledger."""

    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.values = Values()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, Dynamo compiles nothing."""
        return True

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operation, OpOverload) or operation.namespace == "prim":
            return operation(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        if any(map(is_traceable_wrapper_subclass, inputs)):
            return NotImplemented  # a DTensor, say, comes back here with its local tensors
        target = kwargs.get("device")
        if not any(tensor.is_cuda for tensor in inputs) and not (target and target.type == "cuda"):
            return operation(*args, **_unpinned(kwargs))
        if self._is_tracing(inputs):
            return operation(*args, **kwargs)
        name = name_of(operation)
        if name in COPIES:
            return self._copy(operation, args, kwargs)
        if target and target.type == "cpu":
            return self._on_host(operation, args, _unpinned(kwargs))
        if name in RETURN_A_NUMBER or _has_data_dependent_shape(operation, args, kwargs):
            self.ledger.add_sync(name)
            return tree_map_only(Tensor, self._like_on_gpu, self._on_host(operation, args, kwargs))
        if any(tensor.is_cpu and tensor.dim() > 0 for tensor in inputs):
            self._meet_host_tensor(operation)
        return self._launch(operation, args, kwargs)

    def _is_tracing(self, inputs: list[Tensor]) -> bool:
        """Torch works shapes out with fake tensors of its own, which cost a GPU nothing."""
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return True
        return any(
            isinstance(tensor, FakeTensor) and tensor.fake_mode is not self.fake_mode
            for tensor in inputs
        )

    def _launch(self, operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.fake_mode:
            # The `out` overload has no fake form, so the default one checks the inputs.
            if operation is torch.ops.aten._scaled_mm.out:
                kwargs = dict(kwargs)
                result = kwargs.pop("out")
                torch.ops.aten._scaled_mm.default(*args, **kwargs)
            else:
                result = operation(*args, **kwargs)
        costs = costs_of(operation, args, kwargs, result)
        for work, amount in costs.items():
            self.ledger.add(work, name_of(operation), amount)
        if costs:
            self.values.follow(operation, args, kwargs, result)
        # DDP takes the sum from the work, which a fake group leaves empty.
        if name_of(operation) == "allreduce":
            return result[0], _finished_work(result[0])
        return result

    def _on_host(self, operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, self.values.of, (args, kwargs))
        return operation(*args, **kwargs)

    def _like_on_gpu(self, tensor: Tensor) -> Tensor:
        with self.fake_mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU)

    def _copy(self, operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A copy between host and GPU, in either direction, waits unless it is non-blocking."""
        if name_of(operation) == "copy":
            target = args[0].device
            source = args[1].device
            non_blocking = any(args[2:])
        else:
            source = args[0].device
            target = kwargs.get("device") or source
            non_blocking = kwargs.get("non_blocking", False)
        if {target.type, source.type} == {"cpu", "cuda"} and not non_blocking:
            cause = "a copy to the host" if target.type == "cpu" else "a blocking copy to the GPU"
            self.ledger.add_sync(cause)
        if target.type == "cpu":
            return self._on_host(operation, args, _unpinned(kwargs))
        return self._launch(operation, args, kwargs)

    def _meet_host_tensor(self, operation: OpOverload) -> None:
        if name_of(operation) in TAKE_HOST_INDICES:
            self.ledger.add_sync("an index on the host")
        elif operation.namespace == "aten":
            raise RunFailed(
                f"Mixed devices: {operation} got tensors of both the GPU and the CPU, in "
                f"{caller()}."
            )


def _finished_work(tensors: list[Tensor]) -> Any:
    future = torch.futures.Future[list[Tensor]]()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def _unpinned(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pinning needs a driver."""
    return {key: value for key, value in kwargs.items() if key != "pin_memory"}


def _has_data_dependent_shape(
    operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    name = name_of(operation)
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SHAPED_BY_VALUES
