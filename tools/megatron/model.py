"""The flags that describe the model, its tokenizer and its retrieval."""

import os
from pathlib import Path

from tokenmill import InputError
from tokenmill.tools.megatron.translation import Translation
from tokenmill.train.config.recipe import RetrievalConfig

POSITIONS = {"learned_absolute": "learned", "rope": "rope", "none": "none"}
LLAMA3_ROPE = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")


def map_model(t: Translation) -> None:
    width = t.count("hidden-size")
    t.put("model.hidden_size", width, "hidden-size")
    t.put("model.num_hidden_layers", t.count("num-layers"), "num-layers")
    t.put("model.num_attention_heads", t.count("num-attention-heads"), "num-attention-heads")
    t.put("model.head_dim", t.count("kv-channels"), "kv-channels")
    t.put("model.num_key_value_heads", t.count("num-key-value-heads"), "num-key-value-heads")
    if t.switch("group-query-attention"):
        t.put(
            "model.num_key_value_heads",
            t.count("num-query-groups", 1),
            "group-query-attention",
            "num-query-groups",
        )
    t.skip("Megatron ignores it without --group-query-attention", "num-query-groups")

    has_bias, is_gated = not t.switch("disable-bias-linear"), t.switch("swiglu")
    usual_size = 8 * width // 3 // 64 * 64 if is_gated else 4 * width
    t.put("model.intermediate_size", t.count("ffn-hidden-size", usual_size), "ffn-hidden-size")
    t.put("model.gated_mlp", is_gated, "swiglu")
    # Megatron's fused GELU, which needs a bias, is the tanh approximation; otherwise it calls the
    # exact one.
    is_tanh = t.switch("openai-gelu") or (has_bias and not t.switch("no-bias-gelu-fusion"))
    if is_gated or t.switch("squared-relu"):
        t.put(
            "model.hidden_act",
            "silu" if is_gated else "relu2",
            *([] if is_gated else ["squared-relu"]),
        )
    else:
        t.put(
            "model.hidden_act",
            "gelu_new" if is_tanh else "gelu",
            "openai-gelu",
            "no-bias-gelu-fusion",
        )
    t.put("model.mlp_bias", has_bias, "disable-bias-linear")
    t.put("model.attention_bias", t.switch("add-qkv-bias") or has_bias, "add-qkv-bias")
    t.put(
        "model.attention_output_bias", False if t.switch("add-qkv-bias") and not has_bias else None
    )

    t.put("model.norm_type", t.text("normalization", "LayerNorm").lower(), "normalization")
    t.put("model.rms_norm_eps", t.number("norm-epsilon", 1e-5), "norm-epsilon")
    t.put("model.qk_norm", t.switch("qk-layernorm") or None, "qk-layernorm")
    if t.get("model.norm_type") != "rmsnorm":
        t.refuse("queries and keys take only an RMSNorm", "qk-layernorm")
    untie = "untie-embeddings-and-output-weights"
    t.put("model.tie_word_embeddings", not t.switch(untie), untie)
    _map_positions(t)
    t.put("model.attention_dropout", t.number("attention-dropout", 0.1), "attention-dropout")
    t.put("model.hidden_dropout", t.number("hidden-dropout", 0.1), "hidden-dropout")
    t.put("model.embedding_dropout", t.get("model.hidden_dropout"))
    t.put("model.initializer_range", t.number("init-method-std", 0.02), "init-method-std")
    t.put(
        "model.embedding_initializer_range",
        t.number("embedding-init-method-std"),
        "embedding-init-method-std",
    )
    t.put("model.depth_scaled_init", True)


def _map_positions(t: Translation) -> None:
    flags = ("use-rotary-position-embeddings", "no-position-embedding", "position-embedding-type")
    kind = (
        "rope"
        if t.switch(flags[0])
        else t.text(flags[2], "none" if t.switch(flags[1]) else "learned_absolute")
    )
    if kind not in POSITIONS:
        t.refuse(f"positions are one of {', '.join(POSITIONS)}", flags[2])
    t.put("model.position_embedding_type", POSITIONS.get(kind), *flags)
    t.put(
        "model.max_position_embeddings",
        t.count("max-position-embeddings"),
        "max-position-embeddings",
    )
    stretch = "rotary-seq-len-interpolation-factor"
    if kind == "rope":
        t.put("model.rope_theta", t.number("rotary-base", 10000), "rotary-base")
        t.put("model.partial_rotary_factor", t.number("rotary-percent"), "rotary-percent")
        if factor := t.number(stretch):
            t.put("model.rope_scaling", {"rope_type": "linear", "factor": float(factor)}, stretch)
        if t.switch("use-rope-scaling"):
            scaling = {
                "rope_type": "llama3",
                "factor": float(t.number("rope-scaling-factor", 8)),
            } | LLAMA3_ROPE
            t.put("model.rope_scaling", scaling, "use-rope-scaling", "rope-scaling-factor")
            t.refuse("RoPE takes one kind of scaling, and --use-rope-scaling is given too", stretch)
    t.skip(
        "it has no effect here",
        "rotary-base",
        "rotary-percent",
        "use-rope-scaling",
        "rope-scaling-factor",
        stretch,
    )


def map_tokenizer(t: Translation) -> None:
    kind, file = t.text("tokenizer-type", "GPT2BPETokenizer"), t.text("tokenizer-model")
    if kind == "GPT2BPETokenizer" and t.text("vocab-file") and t.text("merge-file"):
        files = {"vocab": t.text("vocab-file"), "merges": t.text("merge-file")}
        t.put("tokenizer", files, "tokenizer-type", "vocab-file", "merge-file")
    elif kind in ("HuggingFaceTokenizer", "HFTokenizer", "PretrainedFromHF"):
        name = file or t.text("tokenizer-name-or-path")
        t.put("tokenizer", name, "tokenizer-type", "tokenizer-model", "tokenizer-name-or-path")
    elif (
        kind in SENTENCEPIECE
        and file
        and file.endswith("tokenizer.model")
        and os.path.exists(f"{file[:-5]}json")
    ):
        t.put("tokenizer", str(Path(file).parent), "tokenizer-type", "tokenizer-model")
    elif kind == "NullTokenizer":  # its one token past --vocab-size ends a document
        t.require("vocab-size")
        t.put("data.separator", t.count("vocab-size"), "tokenizer-type")
    if t.get("tokenizer") is None and kind != "NullTokenizer":
        reason = "these files are not read; --set tokenizer=FOLDER names them in Transformers' form"
        t.refuse(
            reason, "tokenizer-type", "tokenizer-model", "vocab-file", "merge-file", is_error=False
        )
    t.skip(
        f"{kind} does not read it", "tokenizer-type", "tokenizer-model", "vocab-file", "merge-file"
    )


def map_vocabulary(t: Translation, tensor: int) -> None:
    """After the overrides, which may name another tokenizer or the size itself."""
    divisor, padded = "make-vocab-size-divisible-by", "padded-vocab-size"
    if t.get("model.vocab_size") or t.get("init_from"):
        return
    if size := t.count(padded):
        t.put("model.vocab_size", size, padded, divisor)
    else:
        multiple = t.count(divisor, 128) * tensor
        t.put("model.vocab_size", -(-_tokenizer_size(t, multiple) // multiple) * multiple, divisor)


def _tokenizer_size(t: Translation, multiple: int) -> int:
    from tokenmill.data.tokenizer import load_tokenizer

    cause = "The flags name no tokenizer that can be read."
    if t.get("tokenizer"):
        try:
            return load_tokenizer(t.get("tokenizer")).size
        except InputError as error:
            cause = str(error).splitlines()[0] + "."
    if size := t.count("vocab-size"):
        size += t.text("tokenizer-type") == "NullTokenizer"
        t.put("model.vocab_size", size, "vocab-size")
        # A tokenizer will mark the padding.
        t.put("model.unpadded_vocab_size", None if t.get("tokenizer") else size)
        return size
    raise InputError(
        f"{cause}\n"
        "So the vocabulary's size is unknown. Add --set model.vocab_size=N, where N is the "
        f"tokenizer's size rounded up to a multiple of {multiple}, or name the tokenizer with "
        "--set tokenizer=FOLDER."
    )


def map_retrieval(t: Translation) -> None:
    dropouts = {
        f"retro-encoder-{kind}-dropout": f"model.{kind}_dropout" for kind in ("hidden", "attention")
    }
    if t.switch("retro-add-retriever"):
        t.require("retro-workdir")
        t.put("retrieval.store", t.text("retro-workdir"), "retro-add-retriever", "retro-workdir")
        t.put(
            "retrieval.neighbors",
            neighbors := t.count("retro-num-neighbors", 2),
            "retro-num-neighbors",
        )
        t.put(
            "retrieval.stored_neighbors",
            neighbors if neighbors > RetrievalConfig.stored_neighbors else None,
        )
        t.put(
            "retrieval.encoder_layers", t.count("retro-encoder-layers", 2), "retro-encoder-layers"
        )
        t.skip("the encoder has the model's dropout", *dropouts)
        for flag, key in dropouts.items():
            if t.number(flag) not in (None, t.get(key)):
                t.refuse(f"the encoder has the model's dropout, {t.get(key)}", flag)
        t.notes.append(
            "Megatron's index and neighbours are not read: `tokenmill retro build` fills the store."
        )
    idle = ("retro-workdir", "retro-num-neighbors", "retro-encoder-layers", *dropouts)
    t.skip("Megatron ignores it without --retro-add-retriever", *idle)
