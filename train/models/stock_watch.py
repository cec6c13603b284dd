"""One training pass of a stock model: its blocks, what they hand on, and what they keep."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from tokenmill.train.models import stock_loss


class PassWatch:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.candidates = dict(_listed_modules(model))
        self.calls = Counter[str]()
        self.running: list[str] = []
        self.used_from_outside: set[str] = set()
        self.last_output: Any = None
        self.hands_on_only_hidden_states = True
        self.blocks_get_a_cache = False
        self.inputs_are_positional = True
        self.head_node: Any = None
        self.has_used_loss_function = False
        self.weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        self.kept: dict[int, Tensor] = {}
        self.kept_bytes = 0

    def loss_function(self, *arguments: Any, **options: Any) -> Tensor:
        self.has_used_loss_function = True
        return stock_loss.no_cross_entropy(*arguments, **options)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, block in self.candidates.items():
                enter = partial(self._enter, name)
                hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
                for inner in list(block.modules())[1:]:
                    hooks.enter_context(inner.register_forward_pre_hook(partial(self._use, name)))
            head = self.model.get_output_embeddings()
            if head is not None:
                hooks.enter_context(head.register_forward_hook(self._note_head))
            # No backward pass follows, so what is saved for one is only counted.
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._count, torch.clone))
            yield

    def whole_blocks(self) -> Counter[str]:
        """Those that can be sharded by themselves: nothing else uses or shares their weights."""
        owners = Counter(
            parameter for _, parameter in self.model.named_parameters(remove_duplicate=False)
        )

        def is_whole(name: str) -> bool:
            own = self.candidates[name].named_parameters(remove_duplicate=False)
            counts = Counter(parameter for _, parameter in own)
            is_shared = any(owners[parameter] > count for parameter, count in counts.items())
            return not is_shared and name not in self.used_from_outside

        return Counter({name: calls for name, calls in self.calls.items() if is_whole(name)})

    def _enter(self, name: str, _: Any, arguments: tuple[Any, ...], options: Any) -> None:
        hidden, *others = arguments or (None,)
        follows = not self.calls or hidden is self.last_output
        if not (follows and torch.is_tensor(hidden) and _is_constant([others, options])):
            self.hands_on_only_hidden_states = False
        if any(isinstance(each, Cache) for each in (*others, *options.values())):
            self.blocks_get_a_cache = True
        if not any(torch.is_tensor(each) and each.requires_grad for each in arguments):
            self.inputs_are_positional = False
        self.calls[name] += 1
        self.running.append(name)

    def _leave(self, _block: Any, _arguments: Any, output: Any) -> None:
        self.running.pop()
        self.kept.clear()
        self.last_output = output
        self.hands_on_only_hidden_states &= torch.is_tensor(output)

    def _use(self, name: str, *_: Any) -> None:
        if name not in self.running:
            self.used_from_outside.add(name)

    def _note_head(self, _head: Any, _arguments: Any, output: Tensor) -> Tensor:
        logits = output.float()  # so that the model's own loss compares exactly
        self.head_node = logits.grad_fn
        return logits

    def _count(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if self.running and address not in self.weights and address not in self.kept:
            self.kept[address] = tensor.detach()  # so that no other takes its address
            self.kept_bytes += storage.nbytes()
        return tensor.new_empty(0)


def _listed_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists that are built of other modules."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList)
        if isinstance(module, nn.ModuleList) and not is_list:
            if any(inner.dim() > 1 for each in child.children() for inner in each.parameters()):
                yield path + name, child
        else:
            yield from _listed_modules(child, f"{path}{name}.")


def _is_constant(value: Any) -> bool:
    """Whether it holds nothing that a block has computed, or could leave for the next."""
    if isinstance(value, Tensor):
        return not value.requires_grad
    if isinstance(value, list | tuple):
        return all(map(_is_constant, value))
    if type(value) is dict:
        return all(map(_is_constant, value.values()))
    return isinstance(value, int | float | str | None)


def graph_of(tensors: Iterable[Tensor]) -> set[Any]:
    nodes = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes
