"""The toy data of cross_features.py, and what a finished run must pass."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import fsspec
import torch
from cross_cases import REMOTE, SEQ_LEN, STEPS, VOCAB, Case, recipe_of
from s3_server import s3_server
from transformers import BertConfig, BertModel, BertTokenizer

from tokenmill import InputError, api
from tokenmill.common.run_layout import METRICS, read_metrics
from tokenmill.release.compatibility import obstacles
from tokenmill.release.export import export
from tokenmill.release.load import load_model, require_tokenizer, stored_config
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


def make_data(folder: Path) -> None:
    """Packs `text` and `chat` in the folder."""
    lines = list(filter(None, map(str.strip, TEXT.read_text().splitlines())))
    words = " ".join(lines).split()
    turns = [
        [{"role": "user", "content": word}, {"role": "assistant", "content": following}]
        for word, following in pairwise(words[:600])
    ]
    records: dict[str, list[dict[str, object]]] = {
        "text": [{"text": line} for line in lines],
        "chat": [{"messages": messages} for messages in turns],
    }
    for name, rows in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    api.train_tokenizer(folder / "text.jsonl", VOCAB, folder / "tokenizer", chat=True)
    for name in records:
        api.pack(folder / f"{name}.jsonl", folder / "tokenizer", folder / name)


def make_store(folder: Path) -> None:
    """With a random sentence encoder, since which neighbours are found does not matter here."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = special + sorted(set(TEXT.read_text().lower().split()))
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder / "encoder")
    vocab = {word: number for number, word in enumerate(words)}
    BertTokenizer(vocab=vocab).save_pretrained(folder / "encoder")
    retro.build(recipe_of(("retro",), folder))


@contextmanager
def served_by_s3(folder: Path) -> Iterator[None]:
    """Within the block, the packed data is also under `REMOTE`."""
    (folder / "minio").mkdir()
    with s3_server(folder / "minio"):
        for name in ("text", "chat"):
            fsspec.filesystem("s3").put(str(folder / name), f"{REMOTE}/{name}", recursive=True)
        yield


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
    for form, in_the_way in obstacles(stored_config(model), require_tokenizer(model)).items():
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
    if getattr(source.config, "retrieval_layers", None):
        chunk = source.config.retrieval_chunk_length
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
