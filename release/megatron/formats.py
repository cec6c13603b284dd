"""Megatron's two ways to store a model, each read as whole tensors under megatron-core's names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill import InputError
from tokenmill.release.megatron import DISTRIBUTED
from tokenmill.release.megatron.pickles import read_chunk, read_pickle, read_torch_file

NOT_WEIGHTS = re.compile(r"^(optimizer|chained_|rng_state|rerun_)|_extra_state|inv_freq")
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
# The names of Megatron's older model, and of a model without Transformer Engine. In this order.
OTHER_NAMES = {
    r"^(model\.|module\.|language_model\.)+": "",
    r"^(encoder|transformer)\.": "decoder.",
    r"^word_embeddings_for_head\.": "output_layer.",
    r"\.final_norm\.": ".final_layernorm.",
    r"\.attention\.": ".self_attention.",
    r"\.query_key_value\.": ".linear_qkv.",
    r"\.dense\.": ".linear_proj.",
    r"\.dense_h_to_4h\.": ".linear_fc1.",
    r"\.dense_4h_to_h\.": ".linear_fc2.",
    r"\.input_(layer)?norm\.": ".self_attention.linear_qkv.layer_norm_",
    r"\.(pre_mlp_layernorm|post_attention_(layer)?norm)\.": ".mlp.linear_fc1.layer_norm_",
}
SPLIT_BY_ROWS = re.compile(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$")
SPLIT_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")


@dataclass(frozen=True)
class MegatronTensors:
    readers: dict[str, Callable[[], Tensor]]
    arguments: dict[str, Any]  # of the run, where its script has saved them
    # Each tensor-parallel rank's rows of linear_fc1 hold its own gate, and then its own values.
    gated_blocks: int = 1

    @classmethod
    def of(cls, folder: Path) -> "MegatronTensors":
        read = _distributed if (folder / DISTRIBUTED).is_file() else _legacy
        try:
            return read(folder)
        except (AttributeError, LookupError, TypeError) as error:  # a pickle of something else
            raise InputError(
                f"{folder} is not laid out as Megatron's checkpoints are ({error!r}). "
                "Convert it to a Transformers folder."
            ) from error


def _usual_name(name: str) -> str:
    for pattern, replacement in OTHER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _arguments_in(state: dict[str, Any]) -> dict[str, Any]:
    arguments = state.get("args") or {}
    return arguments if isinstance(arguments, dict) else vars(arguments)


def _distributed(folder: Path) -> MegatronTensors:
    """torch's distributed checkpoint. The layers' tensors are stacked, and stored in chunks."""
    metadata = read_pickle(folder / DISTRIBUTED)
    chunks: dict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)  # by name and offset
    for index, place in metadata.storage_data.items():
        if not NOT_WEIGHTS.search(index.fqn) and getattr(index, "offset", None):
            chunks[index.fqn][index.offset.arguments[0]] = place

    def read(name: str, layer: int | None) -> Tensor:
        shape = metadata.state_dict_metadata[name].size.arguments[0]
        whole = torch.full(shape if layer is None else shape[1:], torch.nan)
        for offsets, place in chunks[name].items():
            if layer is None or offsets[0] == layer:
                file = folder / Path(place.relative_path).name
                chunk = read_chunk(file, place.offset, place.length)
                sizes = (1,) * (len(shape) - chunk.dim()) + chunk.shape
                block = [slice(at, at + size) for at, size in zip(offsets, sizes, strict=True)]
                whole[tuple(block[layer is not None :])] = chunk.view(sizes[layer is not None :])
        if whole.isnan().any():
            raise InputError(f"{folder} lacks a part of {name}, or holds NaN there. Use another.")
        return whole

    readers: dict[str, Callable[[], Tensor]] = {}
    for stored in chunks:
        name = _usual_name(stored)
        if not name.startswith("decoder.layers.") or LAYER.search(name):
            readers[name] = partial(read, stored, None)
            continue
        for layer in range(metadata.state_dict_metadata[stored].size.arguments[0][0]):
            readers[name.replace(".layers.", f".layers.{layer}.")] = partial(read, stored, layer)
    common = read_torch_file(folder / "common.pt") if (folder / "common.pt").is_file() else {}
    return MegatronTensors(readers, _arguments_in(common))


def _legacy(folder: Path) -> MegatronTensors:
    """A file for each tensor-parallel rank of each pipeline stage, which counts layers from 0."""
    states: dict[int, list[dict[str, Any]]] = defaultdict(list)  # by stage
    for file in sorted(folder.glob("mp_rank_*/model*_rng.pt")):
        _, *suffix = re.findall(r"\d+", file.parent.name)
        states[int(suffix[0]) if suffix else 0].append(read_torch_file(file))
    first = states[0][0] if states[0] else {}
    arguments = _arguments_in(first)
    ranks = arguments.get("tensor_model_parallel_size", len(states[0]))
    stages = arguments.get("pipeline_model_parallel_size", len(states))
    if not first or [len(states[stage]) for stage in range(stages)] != [ranks] * stages:
        raise InputError(f"{folder} lacks the model_optim_rng.pt of some rank. Copy it again.")
    if first.get("checkpoint_version", 3) < 2:
        raise InputError(f"{folder} is from before 2021. Save it again with a newer Megatron.")

    pieces: dict[str, list[Tensor]] = defaultdict(list)
    layers = 0
    # An interleaved stage has model0, model1 and so on.
    parts = [key for key in first if re.fullmatch(r"model\d*", key)]
    for part in parts:
        for stage in range(stages):
            own_layers = set()
            for state in states[stage]:
                for name, tensor in _flattened(state[part]):
                    layer = LAYER.search(name)
                    if layer:
                        own_layers.add(layer[0])
                        name = LAYER.sub(str(layers + int(layer[0])), name)
                    pieces[name].append(tensor)
            layers += len(own_layers)
    readers = {name: partial(_joined, name, tensors) for name, tensors in pieces.items()}
    return MegatronTensors(dict(readers), arguments, gated_blocks=ranks)


def _flattened(state: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and not NOT_WEIGHTS.search(key):
            yield _usual_name(prefix + key), value


def _joined(name: str, by_rank: list[Tensor]) -> Tensor:
    if SPLIT_BY_ROWS.search(name):
        return torch.cat(by_rank).float()
    if SPLIT_BY_COLUMNS.search(name):
        return torch.cat(by_rank, dim=1).float()
    return by_rank[0].float()
