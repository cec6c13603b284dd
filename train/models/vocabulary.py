"""Fitting a model's vocabulary to its tokenizer: checks of the size, and rows for new tokens."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill import InputError
from tokenmill.data.tokenizer import Tokenizer


def require_known_size(fields: Collection[str], tokenizer: Tokenizer | None) -> None:
    if tokenizer is None and "vocab_size" not in fields:
        raise InputError(
            "The size of the vocabulary is unknown. "
            "Name the data's `tokenizer`, or set model.vocab_size."
        )


def require_room(vocab_size: int, tokenizer: Tokenizer | None, is_trained: bool = False) -> None:
    """A trained model may lack rows for special tokens, as Gemma 3 does for its images'."""
    if tokenizer is None:
        return
    spared = tokenizer.special_tokens if is_trained else {}
    ids = (id_ for token, id_ in tokenizer.vocabulary.items() if token not in spared)
    if vocab_size <= max(ids):
        raise InputError(
            f"model.vocab_size is {vocab_size:,}, but the tokenizer has {tokenizer.size:,} "
            "entries. Leave model.vocab_size out, or use the tokenizer that belongs to the model. "
            "A vocabulary grows only under init_from."
        )


@dataclass(frozen=True)
class Growth:
    """A new token starts as the mean of the old tokens that spelt it.

    The model then reads it much as it read those, and expects it where it expected them.
    """

    pieces: dict[int, list[int]]  # the old ids, by new id
    old_size: int  # of the tokenizer

    @classmethod
    def between(cls, old: Tokenizer | None, new: Tokenizer | None) -> "Growth | None":
        if old is None or new is None or new.size <= old.size:
            return None
        added = new.backend.get_added_tokens_decoder()
        pieces = {}
        for token, id_ in new.vocabulary.items():
            if token in old.vocabulary:
                continue
            if id_ in added:  # its entry is plain text
                pieces[id_] = old.text_backend.encode(token, add_special_tokens=False).ids
            else:  # its entry is in the model's own alphabet
                pieces[id_] = [piece.id for piece in old.backend.model.tokenize(token)]
        return cls(pieces, old.size)

    def grown(self, tensor: Tensor, size: int, axis: int = 0) -> Tensor:
        """With `size` rows along the vocabulary's `axis`. A row without a token is the mean."""
        old = tensor.movedim(axis, 0).float()
        mean = old[: self.old_size].mean(0)
        rows = torch.cat((old, mean.expand(size - len(old), *mean.shape)))
        for id_, pieces in self.pieces.items():
            rows[id_] = old[pieces].mean(0) if pieces else mean
        return rows.movedim(0, axis).contiguous()

    def describe(self) -> str:
        return f"Vocabulary: {len(self.pieces):,} new tokens, each from the mean of its old pieces"
