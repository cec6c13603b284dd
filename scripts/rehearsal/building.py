"""Build Inductor's Triton kernels for real GPUs, without one, to show what each kernel needs."""

import importlib.util
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenmill.scripts.rehearsal.lowering import Graph, TritonKernel
from tokenmill.scripts.rehearsal.runtime_api import replace, returning

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx90a": GPUTarget("hip", "gfx90a", 64)}
SHARED_BYTES = {"sm_90": 227 * 1024, "gfx90a": 64 * 1024}
DECORATORS = ("pointwise", "reduction", "persistent_reduction", "foreach", "template")
# Inductor would time several block sizes on the GPU. One of the usual ones shows that the kernel
# builds.
BLOCK_SIZES = {"pointwise": 256, "reduction": 1, "persistent_reduction": 1}
TILE = 32
REDUCED_BLOCK = 1024
WARPS = 4


def build_kernels(
    graphs: list[Graph], targets: list[str], scratch: Path
) -> Iterator[dict[str, Any]]:
    replace(triton_helpers, set_driver_to_gpu=returning(None))
    for kind in DECORATORS:
        setattr(triton_heuristics, kind, _keeping_options(kind))
    kernels = {kernel.source: kernel for graph in graphs for kernel in graph.kernels}
    for number, kernel in enumerate(kernels.values()):
        function, options = _load(kernel, scratch / f"kernel_{number}.py")
        for target in targets:
            # Inductor tiled its templates for the H100, and would not write NVIDIA's own
            # multiplication for AMD.
            is_only_for_nvidia = (
                options["kind"] == "template" or "libdevice.mul_rn" in kernel.source
            )
            if target == "sm_90" or not is_only_for_nvidia:
                needs = _build(function, options, target, scratch)
                yield {"kernel": kernel.name, "target": target} | needs


def _keeping_options(kind: str) -> Any:
    """In place of Inductor's decorator, which would look for a GPU to tune on."""
    return lambda **options: lambda function: (function, options | {"kind": kind})


def _load(kernel: TritonKernel, file: Path) -> tuple[Any, dict[str, Any]]:
    """Triton reads a function's source from its file."""
    file.write_text(kernel.source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, kernel.name)


def _build(function: Any, options: dict[str, Any], target: str, scratch: Path) -> dict[str, Any]:
    meta = options["triton_meta"]
    blocks = [name for name in function.arg_names if name.endswith("BLOCK")]
    own_size = TILE if "YBLOCK" in blocks else BLOCK_SIZES.get(options["kind"])
    sizes = {name: REDUCED_BLOCK if name.startswith("R") else own_size for name in blocks}
    source = ASTSource(function, meta["signature"], meta["constants"] | sizes, meta["configs"][0])
    launch = {
        "num_warps": options.get("num_warps", WARPS),
        "num_stages": options.get("num_stages", 1),
    }
    try:
        built = triton.compile(source, target=TARGETS[target], options=launch)
    except Exception as error:  # each stage of the compiler has errors of its own
        return {"error": " ".join(str(error).split())[-200:]}
    needs = {"shared_bytes": built.metadata.shared} | _registers(built.asm, scratch)
    if built.metadata.shared > SHARED_BYTES[target]:
        return needs | {"error": f"it needs {built.metadata.shared:,} bytes of shared memory"}
    return needs


def _registers(code: dict[str, Any], scratch: Path) -> dict[str, int]:
    if "cubin" in code:
        file = scratch / "kernel.cubin"
        file.write_bytes(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        report = subprocess.check_output(command, text=True)
        found = re.search(r"REG:(?P<registers>\d+) STACK:(?P<spilled_bytes>\d+)", report)
    else:
        found = re.search(
            r"(?s)NumVgprs: (?P<registers>\d+).*?ScratchSize: (?P<spilled_bytes>\d+)",
            code["amdgcn"],
        )
    assert found is not None
    return {name: int(value) for name, value in found.groupdict().items()}
