"""From chunks of tokens to unit vectors: the mean of a text encoder's last hidden states."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from tokenmill import InputError
from tokenmill.common.display import first_line
from tokenmill.common.logs import only_errors_from
from tokenmill.common.terminal import without_library_bars
from tokenmill.data.formats.shard import Integers
from tokenmill.data.retrieval.layout import NONE, Vectors
from tokenmill.data.tokenizer import Tokenizer

LONGEST_TEXT = 512  # in the encoder's tokens
TOKENS_PER_PASS = {"cpu": 2**10, "cuda": 2**15}


def identity_of(name: str) -> str:
    """A folder is known by its weights, so that it may move."""
    if not Path(name).is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted(Path(name).glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"weights {digest.hexdigest()[:16]}"


class Embedder:
    def __init__(
        self, name: str | Path, tokenizer: Tokenizer, device: torch.device | str = "cpu"
    ) -> None:
        """`tokenizer` is that of the chunks. The encoder has its own."""
        self.tokenizer = tokenizer
        self.device = torch.device(device)
        try:
            # Transformers would list the heads that are left unused.
            with without_library_bars(), only_errors_from("transformers"):
                self.model, report = AutoModel.from_pretrained(
                    name,
                    dtype=torch.float32,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
            missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
            if missing:
                raise ValueError(f"it has no weights for {missing[0]}")
            self.words = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Transformers makes an empty one from a config.
            if len(self.words) <= len(self.words.all_special_ids):
                raise ValueError("it holds no tokenizer files")
            # RoBERTa skips two.
            positions = getattr(self.model.config, "max_position_embeddings", LONGEST_TEXT) - 2
            self.longest = min(LONGEST_TEXT, self.words.model_max_length, positions)
            self.encoder = (
                self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
            )
            probe = self._pool([self.words("a")["input_ids"]], torch.device("cpu"))
            self.dimensions = probe.shape[1]
        # From the Hub's client, Transformers, safetensors or the model itself.
        except Exception as error:
            raise InputError(
                f"{name} cannot be used as retrieval.embedder: {first_line(error)}\n"
                "Give the Hub id or the folder of a text encoder, with safetensors weights and a "
                "tokenizer."
            ) from error
        self.encoder.to(self.device)

    def save(self, folder: Path) -> None:
        with without_library_bars():
            self.model.save_pretrained(folder)
        self.words.save_pretrained(folder)
        # Written for their owner alone, and a team may share a store.
        for weights in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", weights)

    def __call__(self, chunks: Integers) -> Vectors:
        vectors = np.empty((len(chunks), self.dimensions), np.float32)
        if len(chunks):
            ids = [chunk[chunk != NONE].tolist() for chunk in chunks]
            texts = self.tokenizer.backend.decode_batch(ids, skip_special_tokens=True)
            encoded = self.words(texts, truncation=True, max_length=self.longest)["input_ids"]
            lengths = [len(sequence) for sequence in encoded]
            for batch in _of_like_length(lengths, TOKENS_PER_PASS[self.device.type]):
                vectors[batch] = self._pool([encoded[number] for number in batch], self.device)
        return vectors

    @torch.inference_mode()
    def _pool(self, sequences: list[list[int]], device: torch.device) -> Vectors:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(max(1, lengths.max())) < lengths[:, None]  # [sequences, longest]
        ids = np.full(real.shape, self.words.pad_token_id or 0)
        ids[real] = np.concatenate(sequences)
        mask = torch.from_numpy(real).to(device)
        in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            output = self.encoder(
                input_ids=torch.from_numpy(ids).to(device), attention_mask=mask.long()
            )
        total = output.last_hidden_state.float().masked_fill(~mask[..., None], 0).sum(1)
        return torch.nn.functional.normalize(total, dim=1).cpu().numpy()


def _of_like_length(lengths: list[int], tokens: int) -> Iterator[Integers]:
    """Batches of sequence numbers, each with about `tokens` once it is padded."""
    left = np.argsort(lengths, kind="stable")[::-1]
    while len(left):
        batch_size = max(1, tokens // max(1, lengths[left[0]]))
        yield left[:batch_size]
        left = left[batch_size:]
