"""Finding out what a stock model does, by running it on a few tokens.

No list says which models are causal, keep documents apart or have a plain head. The trial runs the
very class and configuration, so it also holds for a plug-in's class and for next year's models. Its
weights are random, since a model's own start may hide a path behind zeros. They are overlapping
views of one pool, so a model of any size takes about the memory of its largest matrix.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill import InputError
from tokenmill.common.logs import only_errors_from
from tokenmill.common.patching import replaced
from tokenmill.release.load import call
from tokenmill.train.models import stock_building, stock_loss
from tokenmill.train.models.stock_loss import Auxiliary, PlainHead
from tokenmill.train.models.stock_watch import PassWatch, graph_of
from tokenmill.train.ops.selection import stock_document_arguments

TOKENS = 16
BORDER = 7  # where a second document starts. It is odd, so that no model's own chunks end there.
ALIGNMENT = 16  # elements, between one view's rows and the next's
# A difference up to this share of the outputs' own is rounding.
NOISE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
SMALL_LOGIT, HUGE_LOGIT = 2.0**-10, 2.0**20


@dataclass(frozen=True)
class Findings:
    block_calls: Counter[str]  # by module name, in their order. A looped block has several.
    reached: set[str]  # the parameters that get a gradient
    changing_buffers: set[str]  # stored ones that a training pass writes to
    head: PlainHead | None
    auxiliary: Auxiliary
    hands_on_only_hidden_states: bool  # from block to block
    blocks_get_a_cache: bool  # though none is asked for
    # Whether a block's backward hook runs once, after all of its gradients are there. That takes
    # one call of each block, with a positional argument that needs a gradient.
    blocks_suit_backward_hooks: bool
    kept_numbers: float  # the elements that all blocks save for the backward pass, per token


class TrialPass:
    def __init__(self, config: PreTrainedConfig, tied_names: Mapping[str, str]) -> None:
        self.config = config
        self.tied_names = tied_names
        # On a GPU, a model may call kernels that take neither a CPU's tensors nor fp32.
        on_gpu = torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        self.dtype = torch.bfloat16 if on_gpu else torch.float32
        generator = torch.Generator().manual_seed(0)
        # Special tokens lie at either end of a vocabulary.
        ordinary = (config.vocab_size // 4, config.vocab_size // 2 + 2)
        self.ids = torch.randint(*ordinary, (2, TOKENS), generator=generator).to(self.device)

    def findings(self) -> Findings:
        with self._running() as model:
            self._require_causal(model)
            return self._watch_training(model, self._plain_head(model))

    def isolates_documents(self, attention: str) -> bool:
        """Whether a document's outputs depend on nothing before it, and count from its start."""
        with self._running(attention if self.device.type == "cuda" else None) as model:
            kernel = attention if self.device.type == "cuda" else ""
            columns = torch.arange(TOKENS, device=self.device).repeat(2, 1)
            ids = self.ids.clone()
            ids[1, BORDER:] = ids[0, BORDER:]
            plain = self._outputs(model, ids)

            def with_positions(positions: Tensor) -> Tensor:
                ends = torch.cat((positions.flatten(), positions.new_zeros(1)))
                offsets = (ends == 0).nonzero().flatten().int()
                arguments = stock_document_arguments(kernel, positions, offsets)
                return self._outputs(model, ids, **arguments)

            whole = with_positions(columns)
            first, second = with_positions(torch.where(columns < BORDER, columns, columns - BORDER))
        noise = NOISE[self.dtype] * (first - second)[:BORDER].abs().max()
        counts_from_zero = (whole - plain).abs().max() <= noise
        return bool(counts_from_zero and (first - second)[BORDER:].abs().max() <= noise)

    def needs_autocast(self, dtype: torch.dtype) -> bool:
        """Some classes take a weight to be in fp32, which an engine hands them in `dtype`."""
        if dtype == torch.float32:
            return False
        failure = f"does not run in {dtype}, though it does with precision=fp32"
        with self._running(dtype=dtype, failure=failure) as model:
            for parameter in model.parameters():
                parameter.data = parameter.to(dtype)
            with suppress(RuntimeError):
                self._outputs(model, self.ids)
                return False
            with torch.autocast(self.device.type, dtype):
                self._outputs(model, self.ids)
            return True

    def keeps_ranks_apart(self, dividing: list[str], joining: list[str], ranks: int) -> bool:
        """Whether, between these matmuls, one rank's share depends on no other rank's.

        A norm over all heads would break that, and tensor parallelism would compute it wrongly.
        """
        shares: list[Tensor] = []

        def disturb_others(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            own = output.shape[-1] // ranks
            return torch.cat((output[..., :own], 1 - 2 * output[..., own:]), dim=-1)

        def note_share(_module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            shares.append(inputs[0].chunk(ranks, dim=-1)[0].flatten().float())
            return torch.zeros_like(output)  # so that later layers get the same in both passes

        with self._running() as model:
            for name in joining:
                model.get_submodule(name).register_forward_hook(note_share)
            self._outputs(model, self.ids)
            for name in dividing:
                model.get_submodule(name).register_forward_hook(disturb_others)
            self._outputs(model, self.ids)
        if not shares:
            return True
        plain, disturbed = torch.cat(shares).chunk(2)
        return bool((plain - disturbed).abs().max() <= NOISE[self.dtype] * plain.abs().max())

    # The model.

    @contextmanager
    def _running(
        self,
        attention: str | None = None,
        dtype: torch.dtype | None = None,
        failure: str = "does not run on token ids alone",
    ) -> Iterator[Any]:
        dtype = dtype or self.dtype
        with (
            stock_building.refusing_failures(self.config, failure),
            only_errors_from("transformers"),
            torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []),
        ):
            torch.manual_seed(0)
            # The other ways to run experts would copy the overlapping weights.
            options = {"experts_implementation": "eager", "attn_implementation": attention}
            model = stock_building.empty_model(self.config, dtype=dtype, **options)
            self._fill(model, dtype)
            yield model

    def _fill(self, model: Any, dtype: torch.dtype) -> None:
        buffers = stock_building.computed_buffers(self.config, dtype)
        for name, buffer in buffers.items():
            stock_building.put(model, name, buffer.to(self.device))

        parameters = dict(model.named_parameters(remove_duplicate=False))
        layouts = {
            name: _strides(tensor.shape, is_table=self.config.vocab_size in tensor.shape[:1])
            for name, tensor in parameters.items()
        }
        extents = [_extent(parameters[name].shape, strides) for name, strides in layouts.items()]
        size = max(extents) + ALIGNMENT * len(parameters)
        width = model.get_input_embeddings().weight.shape[-1]
        pool = torch.randn(size, dtype=dtype, device=self.device).mul_(width**-0.5)
        for number, (name, parameter) in enumerate(parameters.items()):
            value = pool.as_strided(parameter.shape, layouts[name], ALIGNMENT * number)
            if parameter.dim() < 2 and "bias" not in name:  # a gain, which should not be near 0
                value = value + 0.5
            value = value.to(parameter.dtype)
            stock_building.put(model, name, nn.Parameter(value, parameter.requires_grad))
        stock_building.tie(model, self.tied_names)

    @torch.no_grad()
    def _outputs(self, model: Any, ids: Tensor, **arguments: Any) -> Tensor:
        """[batch, time, any]"""
        logits = call(model.eval(), input_ids=ids, **arguments).logits
        if logits.shape[:-1] != ids.shape:
            raise InputError(
                f"The model, of type {self.config.model_type}, gives logits of the shape "
                f"{list(logits.shape)} for {list(ids.shape)} tokens, not one row for each. "
                "Choose another model."
            )
        return logits.float()

    # What it does.

    def _require_causal(self, model: Any) -> None:
        ids = self.ids.clone()
        ids[1, :BORDER] = ids[0, :BORDER]
        first, second = self._outputs(model, ids)
        differences = (first - second).abs()
        if differences[:BORDER].max() > NOISE[self.dtype] * differences[BORDER:].max():
            raise InputError(
                f"The model, of type {self.config.model_type}, looks at later tokens, so its loss "
                "would mean nothing. Set the field that makes it causal, or choose another model."
            )

    def _plain_head(self, model: Any) -> PlainHead | None:
        """Puts known numbers in the place of the head's results, and sees what becomes of them."""
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear or head.bias is not None:
            return None
        shape = (*self.ids.shape, head.out_features)
        known = 20 * torch.randn(shape, device=self.device)
        known[..., :2] = torch.tensor([SMALL_LOGIT, HUGE_LOGIT])
        inputs = []

        def give_known(hidden: Tensor) -> Tensor:
            inputs.append(hidden.shape[:-1])
            return (
                known.clone() if inputs[-1] == self.ids.shape else nn.Linear.forward(head, hidden)
            )

        with replaced(head, forward=give_known):
            logits = self._outputs(model, self.ids)
        if inputs != [self.ids.shape] or logits.shape != known.shape:
            return None
        of_small, of_huge = logits[0, 0, :2].tolist()
        scale = of_small / SMALL_LOGIT
        cap = of_huge if of_huge < scale * HUGE_LOGIT / 2 else None
        if abs(scale - 1) < 1e-6:
            scale = 1.0
        expected = cap * torch.tanh(scale * known / cap) if cap else scale * known
        is_the_same = torch.allclose(logits, expected, rtol=1e-5, atol=1e-5)
        return PlainHead(scale, cap) if is_the_same else None

    def _watch_training(self, model: Any, head: PlainHead | None) -> Findings:
        stored = model.state_dict().keys()
        before = {name: each.clone() for name, each in model.named_buffers() if name in stored}
        watch = PassWatch(model)
        with watch.watching(), replaced(model, loss_function=watch.loss_function):
            output = call(model.train(), input_ids=self.ids, labels=self.ids)

        auxiliary = self._auxiliary(output, watch.has_used_loss_function)
        behind_loss = graph_of([output.loss] if auxiliary is not Auxiliary.NONE else [])
        if watch.head_node in behind_loss:  # then its loss needs the logits
            head = None
        graph = behind_loss | graph_of([output.logits])
        leaves = {getattr(node, "variable", None) for node in graph}
        in_blocks = {each for name in watch.calls for each in watch.candidates[name].parameters()}
        if any(each.requires_grad for each in in_blocks) and not in_blocks & leaves:
            raise InputError(
                f"The model, of type {self.config.model_type}, computes its layers' gradients by "
                "hand, where no engine sees them. Choose another model."
            )
        parameters = model.named_parameters(remove_duplicate=False)
        is_looped = any(calls > 1 for calls in watch.calls.values())
        return Findings(
            block_calls=watch.whole_blocks(),
            reached={name for name, parameter in parameters if parameter in leaves},
            changing_buffers={
                name for name, value in before.items() if not value.equal(model.get_buffer(name))
            },
            head=head,
            auxiliary=auxiliary,
            hands_on_only_hidden_states=watch.hands_on_only_hidden_states,
            blocks_get_a_cache=watch.blocks_get_a_cache,
            blocks_suit_backward_hooks=watch.inputs_are_positional and not is_looped,
            kept_numbers=watch.kept_bytes / self.dtype.itemsize / self.ids.numel(),
        )

    def _auxiliary(self, output: Any, has_used_loss_function: bool) -> Auxiliary:
        loss = getattr(output, "loss", None)
        if loss is None:
            return Auxiliary.NONE
        if has_used_loss_function:
            return Auxiliary.ALONE if loss.requires_grad and loss != 0 else Auxiliary.NONE
        # Some older models expect labels that are shifted already.
        for logits, targets in (
            (output.logits[:, :-1], self.ids[:, 1:]),
            (output.logits, self.ids),
        ):
            plain = stock_loss.summed_cross_entropy(logits, targets) / targets.numel()
            if torch.isclose(loss.float(), plain, rtol=1e-6):
                return Auxiliary.NONE
        return Auxiliary.BY_DIFFERENCE


def _strides(shape: torch.Size, is_table: bool) -> list[int]:
    """A matrix lies as usual. Stacked matrices overlap, and so do the rows of a table."""
    strides = [*[ALIGNMENT] * (len(shape) - 2), *shape[-1:], 1][-len(shape) :] if shape else []
    if is_table and len(shape) == 2:
        strides[0] = min(strides[0], ALIGNMENT)
    return strides


def _extent(shape: torch.Size, strides: list[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
