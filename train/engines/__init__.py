"""Ways to spread a model over processes. A new one is a subclass of `Engine` and a line in ENGINES."""

from tokenmill.train.engines.base import Engine
from tokenmill.train.engines.ddp import DDP
from tokenmill.train.engines.fsdp2 import FSDP2
from tokenmill.train.engines.zero import Zero3, Zero12

__all__ = ["ENGINES", "Engine"]

ENGINES: dict[str, type[Engine]] = {"ddp": DDP, "fsdp2": FSDP2, "zero1": Zero12, "zero2": Zero12, "zero3": Zero3}
