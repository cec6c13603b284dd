"""Ways to spread a model over processes.

A new one is a subclass of `Engine`, with a name in choices.py.
"""

from tokenmill.train.choices import ENGINES, class_of
from tokenmill.train.config.runtime import Runtime
from tokenmill.train.engines.base import Engine

__all__ = ["Engine", "engine_for"]


def engine_for(runtime: Runtime) -> type[Engine]:
    """Tensor and pipeline parallelism need the mesh engine, even with unsharded replicas."""
    kind = ENGINES["fsdp2"] if runtime.parallel.is_used else runtime.engine_kind
    return class_of(kind.code)
