import contextlib
import json
import os
import shutil
import signal
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # toy models gain nothing from threads, and tests run side by side
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the GPU has scripts/gpu_check.py; these tolerances are a CPU's
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE"  # hides bf16 units, so that `precision: auto` is fp32 on every CPU
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import rank_pool
from support import SHARED, VOCAB, run, toy, write_llmc

# With more ranks than cores, gloo's thread preempts the one whose lock it then spins on. Ranks inherit this policy.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup the trainer would ignore the hang-ups that tests send

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True, scope="session")
def ranks_end_with_the_session():
    yield
    rank_pool.close_all()


@pytest.fixture(scope="session")
def shard(tmp_path_factory):
    """Tokens with a pattern to learn, in documents of unequal length that end in 0."""
    random = np.random.default_rng(0)
    tokens = np.cumsum(random.integers(1, 4, 40_000)) % (VOCAB - 1) + 1
    tokens[random.random(len(tokens)) < 0.1] = 0
    return write_llmc(tmp_path_factory.mktemp("tokens") / "train.bin", tokens)


@pytest.fixture(scope="session")
def documents():
    """Real text that every machine has."""
    root = Path(sysconfig.get_path("stdlib"))
    modules = [(root / name).read_text("utf-8") for name in ("argparse.py", "difflib.py", "calendar.py")]
    return [part for module in modules for part in module.split("\n\n") if len(part) > 40]


@pytest.fixture(scope="session")
def text_file(tmp_path_factory, documents):
    path = tmp_path_factory.mktemp("text") / "code.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory, documents):
    from tokenmill.data.tokenizer import train_tokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(documents, 500).save(folder)
    return folder


@pytest.fixture(scope="session")
def packed(tmp_path_factory, text_file, tokenizer_folder):
    from tokenmill.api import pack

    folder = tmp_path_factory.mktemp("packed")
    pack([str(text_file)], str(tokenizer_folder), folder, valid_fraction=0.05)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, packed):
    """A finished run with a padded vocabulary and few fields at their default. To write to it, use `own_run`."""
    model = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model |= {"num_key_value_heads": 2, "rope_theta": 500_000, "tie_word_embeddings": True, "rms_norm_eps": 1e-4}
    settings = {"data__seq_len": 128, "batch": {"global": 4}, "budget__steps": 60, "optimizer__name": "muon"}
    return run(toy(tmp_path_factory.mktemp("trained") / "run", packed, model=model, **settings))


@pytest.fixture
def own_run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture
def benchmarks():
    if not (SHARED / "data" / "benchmarks").is_dir():
        pytest.skip("the benchmarks' rows are not beside this checkout")
    return SHARED / "data" / "benchmarks"


@pytest.fixture
def samples():
    if not (SHARED / "data" / "formats").is_dir():
        pytest.skip("the token files written by other tools are not beside this checkout")
    return SHARED / "data" / "formats"


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `tokenmill ARGUMENTS` in this process, and gives the exit status, standard output and standard error."""
    from tokenmill.cli import main

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["tokenmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return call
