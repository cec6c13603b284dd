"""Text from a trained model."""

from pathlib import Path

import torch

from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.modeling import TokenmillForCausalLM


def continuation(folder: Path, prompt: str, tokens: int, seed: int = 0) -> str:
    """The prompt with a sampled continuation."""
    model, tokenizer = TokenmillForCausalLM.from_pretrained(folder, dtype=torch.float32), load_tokenizer(folder)
    ids = torch.tensor([tokenizer.backend.encode(prompt).ids])
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 40, "max_new_tokens": tokens, "min_new_tokens": tokens}
    return tokenizer.decode(model.generate(ids, attention_mask=torch.ones_like(ids), **sampling)[0].numpy())
