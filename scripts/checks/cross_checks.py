"""The toy data of cross_features.py, and what a finished run must pass."""

import json
import math
from itertools import islice
from pathlib import Path

import torch
from cross_cases import SEQ_LEN, STEPS, VOCAB, Case, recipe_of
from transformers import BertConfig, BertModel, BertTokenizer

from tokenmill import InputError
from tokenmill.common.run_layout import METRICS, read_metrics
from tokenmill.data.corpus import gather
from tokenmill.data.pack import pack
from tokenmill.data.pack_job import PackOptions
from tokenmill.data.text import TextOptions
from tokenmill.data.tokenizer import train_tokenizer
from tokenmill.release.compatibility import obstacles
from tokenmill.release.export import export
from tokenmill.release.load import config_as_ours, load_model, require_tokenizer
from tokenmill.release.quantize import quantize
from tokenmill.tools import retro

TEXT = Path(__file__).parents[2] / "LICENSE"
# Of the loss and of the gradient norm, relative to one process in fp32. The loosest that applies
# counts.
TOLERANCES = {"fp32": (1e-4, 1e-3), "fp16": (2e-3, 3e-2), "bf16": (1e-2, 1e-1), "fp8": (2e-2, 3e-1)}
TOLERANCES["sampled-softmax"] = (2e-2, 5e-1)  # each layout draws other ids
QUANTIZED_TOLERANCES = {8: 0.02, 4: 0.3}  # how far the logits may move, as a share of their spread


class Failure(Exception):
    pass


def make_data(folder: Path, with_store: bool) -> None:
    lines = list(islice(filter(None, map(str.strip, TEXT.read_text().splitlines())), 60))
    text = folder / "text.jsonl"
    text.write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    pack(
        gather([str(text)], TextOptions()),
        train_tokenizer(lines, VOCAB),
        folder / "packed",
        PackOptions(),
    )
    if with_store:
        words = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *sorted(set(" ".join(lines).lower().split())),
        ]
        shape = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder / "encoder")
        vocab = {word: number for number, word in enumerate(words)}
        BertTokenizer(vocab=vocab).save_pretrained(folder / "encoder")
        retro.build(recipe_of(("retro",), folder))


def check_curves(case: Case, run: Path, reference: Path) -> str:
    """Returns the largest differences, in words."""
    loss_limit, norm_limit = max(TOLERANCES[name] for name in ("fp32", *case) if name in TOLERANCES)
    limits = {
        "loss": (loss_limit, STEPS),
        "grad_norm": (norm_limit, STEPS),
        "valid_loss": (loss_limit, 1),
    }
    found = []
    for key, (limit, fewest) in limits.items():
        actual = [record[key] for record in read_metrics(run / METRICS) if key in record]
        expected = [record[key] for record in read_metrics(reference / METRICS) if key in record]
        is_complete = fewest <= len(actual) == len(expected)
        error = math.inf
        if is_complete and all(value is not None and math.isfinite(value) for value in actual):
            error = max(abs(a / b - 1) for a, b in zip(actual, expected, strict=True))
        if not error <= limit:
            raise Failure(
                f"{key} is off by {error:.1e}, more than {limit:.0e}:\n"
                f"{actual}\n"
                "against\n"
                f"{expected}"
            )
        found.append(f"{key} {error:.0e}")
    return ", ".join(found)


def check_exports(model: Path, output: Path) -> str:
    """Each export checks its own logits. Returns the forms that were written."""
    written = []
    for form, in_the_way in obstacles(config_as_ours(model), require_tokenizer(model)).items():
        try:
            export(str(model), form, output / form)
            written.append(form)
        except InputError:
            if not in_the_way:
                raise
    return ", ".join(written)


@torch.no_grad()
def check_quantized(model: Path, output: Path) -> str:
    """On logits, since the loss of a model this young would hardly notice spoilt matrices."""
    encoded = require_tokenizer(model).backend.encode(TEXT.read_text())
    ids = torch.tensor(encoded.ids[-8 * SEQ_LEN :]).view(-1, SEQ_LEN)
    source = load_model(model)
    found = []
    inputs = {"input_ids": ids}
    chunk = source.config.retrieval_chunk_length
    if source.config.retrieval_layers and chunk:
        inputs["neighbor_ids"] = ids.view(len(ids), -1, 1, chunk).repeat(1, 1, 1, 2).roll(1, 0)
    expected = source(**inputs).logits[..., :VOCAB]
    for bits, limit in QUANTIZED_TOLERANCES.items():
        calibration_tokens = 8 * SEQ_LEN if bits == 4 else 0
        quantize(model, bits, output / f"{bits}-bits", calibration_tokens=calibration_tokens)
        actual = load_model(output / f"{bits}-bits")(**inputs).logits[..., :VOCAB]
        error = ((actual - expected).std() / expected.std()).item()
        if not error <= limit:  # NaN fails too
            raise Failure(
                f"In {bits} bits the logits move by {error:.1e} of their spread, more than "
                f"{limit:.0e}."
            )
        found.append(f"{bits} bits {error:.0e}")
    return ", ".join(found)
