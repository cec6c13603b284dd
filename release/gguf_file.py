"""A model as one GGUF file for llama.cpp, with its weights unrounded."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from tokenmill import InputError, needs_extra
from tokenmill.common.terminal import without_library_bars
from tokenmill.data.tokenizer import Tokenizer
from tokenmill.modeling import TokenmillConfig, TokenmillForCausalLM, stock
from tokenmill.release import compatibility
from tokenmill.release.assets import Assets, stop_ids

with needs_extra("gguf", "GGUF export"):
    import gguf

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}


@contextlib.contextmanager
def written(model: TokenmillForCausalLM, assets: Assets, name: str, output: Path) -> Iterator[Path]:
    """Gives the file under another name.

    It becomes `output` when the block ends without an error.
    """
    partial = output.with_name(f".{output.name}.partial.gguf")
    kind = compatibility.nearest_stock(model.config, compatibility.GGUF_TYPES).model_type
    vocab_size = model.config.real_vocab_size
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[kind]])
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[model.dtype])
    _add_shape(writer, model.config, kind, vocab_size)
    assert assets.tokenizer is not None
    _add_tokenizer(writer, assets.tokenizer, vocab_size)
    _add_generation(writer, assets.tokenizer, assets.generation_for(model.config))
    _add_tensors(writer, model, kind, vocab_size)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield partial
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, config: TokenmillConfig) -> Any:
    """Through Transformers' reader, which knows nothing of our writer.

    It must be told some sizes that it skips.
    """
    sizes = {
        "qwen3": {"head_dim": config.head_dim},
        "gpt2": {
            "n_positions": config.max_position_embeddings,
            "n_inner": config.intermediate_size,
        },
    }
    kind = compatibility.nearest_stock(config, compatibility.GGUF_TYPES).model_type
    with without_library_bars():
        read = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        read.update(sizes.get(kind, {}))
        return AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, config=read, dtype=torch.float32
        )


def _add_shape(writer: Any, config: TokenmillConfig, kind: str, vocab_size: int) -> None:
    writer.add_vocab_size(vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if kind == "gpt2":
        writer.add_layer_norm_eps(config.rms_norm_eps)
        return
    assert config.rope_parameters is not None
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    tokens = [f"[PAD{id_}]" for id_ in range(vocab_size)]
    types = [gguf.TokenType.UNUSED] * vocab_size
    for token, id_ in tokenizer.vocabulary.items():
        tokens[id_] = token
        types[id_] = gguf.TokenType.NORMAL
    for id_, added in tokenizer.backend.get_added_tokens_decoder().items():
        types[id_] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(compatibility.splitting_rule(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = json.loads(tokenizer.backend.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    first = tokenizer.first_id
    if first is not None:  # left out, llama.cpp would take id 11
        writer.add_bos_token_id(first)
    for role, add in (
        ("pad_token", writer.add_pad_token_id),
        ("unk_token", writer.add_unk_token_id),
    ):
        special = tokenizer.id_of(role)
        if special is not None:
            add(special)
    writer.add_add_bos_token(bool(tokenizer.prompt_start))
    writer.add_add_eos_token(len(tokenizer.backend.encode("").ids) > len(tokenizer.prompt_start))
    template = tokenizer.settings.get("chat_template")
    if template:
        writer.add_chat_template(template)


def _add_generation(writer: Any, tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    own_end = tokenizer.id_of("eos_token")
    if own_end is None:
        own_end = tokenizer.first_id
    stops = list(dict.fromkeys([*stop_ids(own_end), *stop_ids(settings.get("eos_token_id"))]))
    places = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if len(stops) > len(places):
        raise InputError(
            f"The model stops at {len(stops)} tokens, and a GGUF file can name {len(places)}. "
            "Shorten eos_token_id in its generation_config.json and config.json."
        )
    for add, id_ in zip(places, stops, strict=False):
        add(id_)
    sampling = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for name in sampling.keys() & settings.keys():
        sampling[name](settings[name])


def _add_tensors(writer: Any, model: TokenmillForCausalLM, kind: str, vocab_size: int) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[kind], model.config.num_hidden_layers)
    for name, tensor in stock.weights_for(kind, dict(model.named_parameters()), vocab_size).items():
        tensor = tensor.data
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if kind == "gpt2" and ".h." in name and tensor.dim() == 2:
            tensor = tensor.T
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _with_neighbouring_pairs(tensor, model.config.rotary_dim)
        if tensor.dim() == 1 or "wpe" in name:  # llama.cpp adds and scales in fp32 only
            tensor = tensor.float()
        if tensor.dtype == torch.bfloat16:
            writer.add_tensor(
                theirs,
                tensor.contiguous().view(torch.uint8).numpy(),
                raw_dtype=gguf.GGMLQuantizationType.BF16,
            )
        else:
            writer.add_tensor(theirs, tensor.contiguous().numpy())


def _with_neighbouring_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder for llama.cpp's Llama, which rotates dimension j with j + 1, not j + head_dim / 2."""
    return weight.view(-1, 2, head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
