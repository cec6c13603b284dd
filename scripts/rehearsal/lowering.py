"""Inductor as on a GPU, up to the point where Triton would build a kernel.

The wrapper code that it generates runs for real, on the fake GPU. Each Triton kernel in it only
reports its traffic.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext, TracingContext
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from tokenmill.modeling.block import Block
from tokenmill.scripts.rehearsal.costs import bytes_of, tensors_in
from tokenmill.scripts.rehearsal.device import GPU
from tokenmill.scripts.rehearsal.ledger import Ledger, Work, frames
from tokenmill.scripts.rehearsal.runtime_api import replace


@dataclass
class TritonKernel:
    name: str
    source: str
    ledger: Ledger
    traffic: float = 0.0  # by Inductor's count, at the sizes of its first launch
    first_size: int | None = None

    def run(self, *args: Any, **kwargs: Any) -> None:
        if "flex_attention" in self.source and self.name.startswith("triton_tem"):
            self.ledger.add(Work.ATTENTION, self.name, 0)
            return
        # A graph with dynamic shapes serves other sizes too.
        size = max(bytes_of(tensors_in(args)), 1)
        self.first_size = self.first_size or size
        self.ledger.add(Work.COMPILED, self.name, self.traffic * size / self.first_size)


@dataclass(frozen=True)
class Graph:
    name: str
    is_backward: bool
    code: str
    kernels: list[TritonKernel]


class Lowering:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.graphs: list[Graph] = []
        self.functions: dict[int | None, str] = {}  # by Dynamo's number for the frame
        # Of the graph at hand: kernels by its node.
        self.launches: defaultdict[Any, list[str]] = defaultdict(list)

    def install(self) -> None:
        config.compile_threads = 1
        config.shape_padding = False  # it times matmuls
        config.joint_graph_constant_folding = False  # it computes on the device
        config.fx_graph_cache = False
        torch._functorch.config.enable_autograd_cache = False
        # To check an input's alignment.
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        compile_to_module = GraphLowering.compile_to_module
        generate_kernel_call = PythonWrapperCodegen.generate_kernel_call

        def note_launch(
            wrapper: PythonWrapperCodegen, kernel_name: str, *args: Any, **kwargs: Any
        ) -> None:
            self.launches[V.graph.scheduler.current_node].append(kernel_name)
            generate_kernel_call(wrapper, kernel_name, *args, **kwargs)

        replace(PythonWrapperCodegen, generate_kernel_call=note_launch)
        replace(
            AsyncCompile,
            triton=lambda _, name, source, *args, **kwargs: TritonKernel(name, source, self.ledger),
        )
        replace(
            GraphLowering,
            compile_to_module=lambda graph: self._adopt(graph, compile_to_module(graph)),
        )

    def _adopt(self, lowered: GraphLowering, module: Any) -> Any:
        kernels = {
            name: value for name, value in vars(module).items() if isinstance(value, TritonKernel)
        }
        for node, names in self.launches.items():
            for name in kernels.keys() & names:
                kernels[name].traffic = node.get_read_write_buffers_sizes() / len(names)
        self.launches.clear()
        with open(module.__file__) as file:
            code = file.read()
        graph = Graph(self._name(lowered), lowered.is_backward, code, list(kernels.values()))
        self.graphs.append(graph)
        # The wrapper's own ways to make tensors go around the dispatcher.
        replace(module, empty_strided_cuda=_empty_strided, reinterpret_tensor=_reinterpret)
        replace(module, call=self._recorded(graph, module.call))
        return module

    def _name(self, lowered: GraphLowering) -> str:
        compilation = CompileContext.current_compile_id()
        assert compilation is not None
        if not lowered.is_backward:
            function = TracingContext.get().traced_code[0].co_qualname
            self.functions[compilation.frame_id] = "Block" if _running_block() else function
        name = f"{self.functions[compilation.frame_id]} {compilation}"
        return f"{name} backward" if lowered.is_backward else name

    def _recorded(
        self, graph: Graph, call: Callable[[list[Any]], Any]
    ) -> Callable[[list[Any]], Any]:
        def run(inputs: list[Any]) -> Any:
            block = None if graph.is_backward else _running_block()
            if block:
                self.ledger.graphs_by_block[block].add(graph.name)
            self.ledger.graph = graph.name
            try:
                return call(inputs)
            finally:
                self.ledger.graph = None

        return run


def _running_block() -> Block | None:
    modules = (
        frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == "_call_impl"
    )
    return next((module for module in modules if isinstance(module, Block)), None)


def _empty_strided(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=GPU)


def _reinterpret(
    tensor: Tensor, size: tuple[int, ...], stride: tuple[int, ...], offset: int = 0
) -> Tensor:
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset).detach()
