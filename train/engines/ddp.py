"""One process, or a whole replica on each."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tokenmill.train.engines.base import GRADIENT, WEIGHT, Engine
from tokenmill.train.kernels import speed_up
from tokenmill.train.model_setup import empty_model
from tokenmill.train.muon import Piece
from tokenmill.train.optimizer import allocate_state, build_optimizer


class DDP(Engine):
    def build(self, updates: int) -> None:
        self.model = speed_up(empty_model(self.config), self.runtime)
        self.wrapped = self.distribute()
        self.optimizer = build_optimizer(self.model, self.settings)
        groups = enumerate(self.optimizer.param_groups)
        allocate_state(self.optimizer, [(p, number) for number, group in groups for p in group["params"]], updates)

    def distribute(self) -> torch.nn.Module:
        self.allocate()
        return self.world.accelerator.prepare_model(self.model, device_placement=False)

    def allocate(self) -> None:
        self.model.to_empty(device=self.world.device)
        self.model.tie_weights()  # new storage has undone the tie

    def stored(self, name: str, kind: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        return (
            parameter
            if kind == WEIGHT
            else parameter.grad
            if kind == GRADIENT
            else self.optimizer.state[parameter][kind]
        )

    def read(self, name: str, kind: str) -> Tensor:
        return self.stored(name, kind).detach()

    def write(self, name: str, kind: str, value: Tensor) -> None:
        self.stored(name, kind).copy_(value)

    def piece(self, name: str) -> Piece:
        return Piece(range(self.shapes[name].numel()), self.model.get_parameter(name))

    def grad_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([parameter.grad for parameter in self.model.parameters()])

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.runtime.device, self.runtime.dtype, enabled=self.runtime.precision != "fp32")

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.world.accelerator.no_sync(self.wrapped)
