"""Loading, saving and training tokenizers. Only `tokenizers` is imported, so packing starts without torch."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenmill import InputError
from tokenmill.data.files import write_json, write_text
from tokenmill.data.formats.shard import Integers

END_OF_TEXT = "<|endoftext|>"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
OLDER_FILES = ["config.json", "vocab.json", "merges.txt", "vocab.txt", "*.model"]


@dataclass
class Tokenizer:
    backend: tokenizers.Tokenizer
    settings: dict[str, str]  # special tokens by role, and the chat template

    def __post_init__(self) -> None:
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # their spelling inside a document stays text
        if "eos_token" not in self.settings and len(self.special_tokens) == 1:
            self.settings["eos_token"] = next(iter(self.special_tokens))

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab(with_added_tokens=True)

    @property
    def size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def id_of(self, role: str) -> int | None:
        return self.backend.token_to_id(self.settings[role]) if role in self.settings else None

    @property
    def first_id(self) -> int | None:
        """What stands before a document's first token. lm-eval chooses it the same way."""
        return self.id_of("bos_token" if "bos_token" in self.settings else "eos_token")

    def separate_with(self, id_: int, also_first: bool) -> None:
        """Record the token between the training documents as their end and, if `also_first`, as their start."""
        token = self.settings["eos_token"] = str(self.backend.id_to_token(id_))
        if also_first and self.first_id != id_:
            self.settings["bos_token"] = token
        if also_first and self.backend.encode("").ids:  # it adds tokens that no training row starts with
            self.backend.post_processor = None

    @cached_property
    def fingerprint(self) -> str:
        """Of what each id means, so every way of storing one tokenizer has the same."""
        return hashlib.sha256(json.dumps(sorted(self.vocabulary.items())).encode()).hexdigest()[:16]

    def decode(self, ids: Integers) -> str:
        return self.backend.decode(ids.tolist(), skip_special_tokens=False)

    def byte_lengths(self) -> Integers:
        """How many bytes of text each id stands for; none for a special token."""
        byte_level = "ByteLevel" in repr(self.backend.decoder)
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        lengths = np.zeros(self.size, np.int64)
        for token, id_ in self.vocabulary.items():
            if byte_level and token not in added:
                lengths[id_] = len(token)
            else:
                lengths[id_] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("\u2581", " ").encode())
        lengths[list(self.special_tokens.values())] = 0
        return lengths

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "tokenizer.json", self.backend.to_str())
        # This class reads tokenizer.json as it is, in Transformers 4 and 5. A model's own may rebuild it differently.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_json(folder / "tokenizer_config.json", config | self.settings)


def load_tokenizer(where: str | Path | Mapping[Any, str]) -> Tokenizer:
    """From a folder, a tokenizer.json, a Hub id, a vocab.json with merges.txt beside it, or {vocab, merges}."""
    try:
        if isinstance(where, Mapping):
            return _from_merges(Path(where["vocab"]), Path(where["merges"]))
        path = Path(where) if os.path.exists(where) else _download(str(where))
        if path.name == "vocab.json":
            return _from_merges(path, path.with_name("merges.txt"))
        file = path / "tokenizer.json" if path.is_dir() else path
        if file.exists():
            backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
            return Tokenizer(backend, _settings(file.parent, backend))
        if (path / "merges.txt").exists() and not (path / "tokenizer_config.json").exists():
            return _from_merges(path / "vocab.json", path / "merges.txt")
        return _through_transformers(path)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(
            f"No tokenizer can be loaded from {where}: {str(error).splitlines()[0]}\n"
            "Give a folder, a tokenizer.json, a Hub id, or a vocab.json with merges.txt beside it."
        ) from None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    if (
        not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        or name.endswith(".json")
        or os.path.isdir(os.path.dirname(name))
    ):
        raise FileNotFoundError("it does not exist")
    folder = Path(snapshot_download(name, allow_patterns=FILES))
    return folder if (folder / FILES[0]).exists() else Path(snapshot_download(name, allow_patterns=OLDER_FILES))


def _settings(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, str]:
    stored: dict[str, Any] = {}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        stored |= json.loads(file.read_bytes()) if file.exists() else {}
    if (template := folder / "chat_template.jinja").exists():
        stored["chat_template"] = template.read_text("utf-8")
    tokens = {role: token["content"] if isinstance(token := stored.get(role), dict) else token for role in ROLES}
    settings = {role: token for role, token in tokens.items() if token and backend.token_to_id(token) is not None}
    if isinstance(stored.get("chat_template"), str):
        settings["chat_template"] = stored["chat_template"]
    return settings


def _through_transformers(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(loaded) <= len(loaded.all_special_ids):  # given only a config, Transformers builds an empty tokenizer
        raise FileNotFoundError("it holds no tokenizer files")
    return Tokenizer(loaded.backend_tokenizer, {role: getattr(loaded, role) for role in ROLES if getattr(loaded, role)})


def _from_merges(vocab_file: Path, merges_file: Path) -> Tokenizer:
    vocabulary = json.loads(vocab_file.read_bytes())
    lines = merges_file.read_text("utf-8-sig").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    backend = _byte_level(models.BPE(vocabulary, merges))
    # These files do not mark special tokens. They are the bracketed entries that no merge makes.
    merged = {"".join(pair) for pair in merges}
    specials = [token for token in vocabulary if re.fullmatch("<.+>", token) and token not in merged]
    backend.add_special_tokens(specials)
    eos = next((token for token in (END_OF_TEXT, "</s>") if token in specials), None)
    return Tokenizer(backend, {"eos_token": eos} if eos else {})


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE with GPT-2's splitting and one special token."""
    if not 257 <= vocab_size <= 2**20:
        raise InputError(f"--vocab-size is {vocab_size}. Use 257 (the bytes and a separator) to {2**20:,}.")
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})
