"""tokenmill from Python, and what a plug-in registers with.

The commands call these functions and print the results.

Importing this loads neither torch nor Transformers, so each function imports what it needs.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill import InputError
from tokenmill.common import plugins, schema
from tokenmill.common.logs import quieten_libraries
from tokenmill.common.ownership import require_replaceable, require_vacant
from tokenmill.common.run_layout import METRICS, read_metrics
from tokenmill.eval.request import Request
from tokenmill.train import callbacks, choices
from tokenmill.train.callbacks import Callback, Event
from tokenmill.train.config.recipe import Recipe
from tokenmill.train.pretrain import train
from tokenmill.train.recipe_files import load_recipe, recipe_from

if TYPE_CHECKING:
    from tokenmill.data.formats import ShardReader
    from tokenmill.data.manifest import Manifest
    from tokenmill.data.tokenizer import Tokenizer

__all__ = [
    "Callback",
    "Event",
    "evaluate",
    "export",
    "fit",
    "load_recipe",
    "metrics",
    "pack",
    "plan",
    "quantize",
    "recipe_from",
    "register_callback",
    "register_engine",
    "register_format",
    "register_optimizer",
    "report",
    "sweep",
    "train",
    "train_tokenizer",
]

Location = str | Path

quieten_libraries()


# From text to tokens.


def train_tokenizer(
    texts: Location | Sequence[Location],
    vocab_size: int | None,
    output: Location,
    sample_characters: int = 500_000_000,
    column: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    skip_broken: bool = False,
    format: str | None = None,
    split_on: str | None = None,
    encoding: str | None = None,
    extend: Location | None = None,
    chat: bool = False,
) -> "Tokenizer":
    """Train a byte-level BPE tokenizer, or grow the one in `extend`, and save it in `output`.

    With `chat`, it gets turn markers and a template. For that alone, it needs no text and no size.
    """
    from tokenmill.data import corpus, text, tokenizer
    from tokenmill.data.chat.chatml import MARKERS, with_chatml
    from tokenmill.data.extension import extend_tokenizer

    require_vacant(Path(output))
    paths = _as_list(texts)
    only_adds_chat = extend and chat and not paths
    if not only_adds_chat and not (paths and vocab_size):
        raise InputError("Give the text to learn from, and --vocab-size.")
    base = tokenizer.load_tokenizer(extend) if extend else None
    if base and chat:
        base = with_chatml(base)
    reading = text.TextOptions(column, subset, split, revision, format, split_on, encoding)
    sample = corpus.sample_text(corpus.gather(paths, reading), sample_characters, skip_broken)
    if base is None:
        assert vocab_size is not None
        trained = tokenizer.train_tokenizer(sample, vocab_size, MARKERS if chat else ())
        trained = with_chatml(trained) if chat else trained
    elif only_adds_chat or (chat and vocab_size == base.size):
        trained = base
    else:
        assert vocab_size is not None
        trained = extend_tokenizer(base, sample, vocab_size)
    trained.save(Path(output))
    return trained


def pack(
    texts: Location | Sequence[Location],
    tokenizer: Location,
    output: Location,
    weight: Sequence[str] | Mapping[str, float] | None = None,
    eos: str | None = None,
    max_tokens: int | None = None,
    valid_fraction: float = 0.0,
    shard_tokens: int = 100_000_000,
    column: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    skip_broken: bool = False,
    format: str | None = None,
    split_on: str | None = None,
    encoding: str | None = None,
) -> "Manifest":
    """Tokenize text or conversations into shards, or go on with that.

    `weight` is by source name, or a list of NAME=NUMBER.
    """
    from tokenmill.data import corpus, text
    from tokenmill.data import pack as packing
    from tokenmill.data.pack_job import PackOptions
    from tokenmill.data.tokenizer import load_tokenizer

    options = PackOptions(
        weights=_weights_by_name(weight or ()),
        eos=eos,
        max_tokens=max_tokens,
        valid_fraction=valid_fraction,
        shard_tokens=shard_tokens,
    )
    reading = text.TextOptions(column, subset, split, revision, format, split_on, encoding)
    sources = corpus.gather(_as_list(texts), reading)
    return packing.pack(sources, load_tokenizer(tokenizer), Path(output), options, skip_broken)


def _as_list(given: Location | Sequence[Location]) -> list[str]:
    several = [given] if isinstance(given, str | Path) else given
    return [str(each) for each in several]


def _weights_by_name(given: Sequence[str] | Mapping[str, float]) -> dict[str, float]:
    if isinstance(given, Mapping):
        return {name: float(weight) for name, weight in given.items()}
    weights = {}
    for entry in _as_list(given):
        name, _, text = entry.partition("=")
        number = schema.parse_number(text)
        if number is None:
            raise InputError(
                f"--weight {entry} is not NAME=NUMBER. Write it as in --weight code=0.3."
            )
        if name in weights:
            raise InputError(f"--weight names {name} twice. Give each source one weight.")
        weights[name] = float(number)
    return weights


# Around a run. `train`, `load_recipe` and `recipe_from` have their homes in tokenmill.train.


def plan(
    recipe: Recipe, devices: int | None = None, mfu: float | None = None, gpu: str | None = None
) -> dict[str, Any]:
    """What a recipe will do and cost, as `tokenmill plan --json` prints it."""
    from tokenmill.train.config.combinations import check_combinations

    check_combinations(recipe)  # before the planner, which takes seconds to import torch
    from tokenmill.tools import plan as planning

    return planning.plan(recipe, devices, mfu, gpu)


def sweep(
    recipe: Location,
    vary: Mapping[str, Sequence[Any]],
    output: Location,
    overrides: Sequence[str] = (),
    jobs: int | None = None,
    cluster: Location | None = None,
) -> dict[str, Any]:
    """Train every combination of the values in `vary`, and give what sweep.json holds.

    With a `cluster` file, the trials that are not done are submitted instead.
    """
    from tokenmill.tools import sweep as sweeping
    from tokenmill.tools.slurm.cluster import load_cluster
    from tokenmill.tools.sweep.grid import Grid

    for_cluster = [each for each in overrides if cluster and each.startswith("cluster.")]
    fixed = [each for each in overrides if each not in for_cluster]
    texts = {
        key: [str(value) if isinstance(value, str | Path) else json.dumps(value) for value in values]
        for key, values in vary.items()
    }
    grid = Grid.of(recipe, texts, fixed, Path(output))
    return sweeping.sweep(grid, jobs, load_cluster(str(cluster), for_cluster) if cluster else None)


def fit(
    runs: Location | Sequence[Location],
    predict: tuple[float, float] | None = None,
    flops: float | None = None,
) -> dict[str, Any]:
    """A scaling law from runs, sweeps or CSV files. `predict` is parameters and tokens."""
    from tokenmill.eval import fit as fitting

    return fitting.fit([Path(run) for run in _as_list(runs)], predict, flops)


def metrics(run_folder: Location) -> list[dict[str, Any]]:
    """A record for each logged step."""
    return read_metrics(Path(run_folder) / METRICS)


def report(
    runs: Location | Sequence[Location],
    output: Location = "report.html",
    png: Location | None = None,
) -> Path:
    """Plot runs on one page, and give its path."""
    from tokenmill.eval.runs import read_runs

    loaded = read_runs([Path(run) for run in _as_list(runs)])
    # Matplotlib is slow to import, so errors come first.
    from tokenmill.eval.report import is_report, write_report

    require_replaceable(Path(output), is_report, "report")
    write_report(loaded, Path(output), Path(png) if png else None)
    return Path(output)


# With a trained model: a run, a checkpoint, a model folder or a Hub id.


def evaluate(model: Location, **options: Any) -> dict[str, Any]:
    """What `tokenmill eval` writes to its file.

    The options are the keys of a recipe's `evaluation`.
    """
    from tokenmill.eval import run

    return run.evaluate(str(model), schema.convert(Request, options, "evaluation"))


def export(
    model: Location,
    to: str,
    output: Location,
    scores: Sequence[Location] = (),
    license: str | None = None,
    dtype: str | None = None,
) -> float:
    """Write a model as `hub`, `stock` or `gguf`. Only the last takes a `dtype`.

    Gives how far the export's logits are from the source's.
    """
    from tokenmill.release.scores import read_scores

    if to not in ("hub", "stock", "gguf"):
        raise InputError(f"There is no export to {to}. Use hub, stock or gguf.")
    if dtype not in (None, "f32", "f16", "bf16", "q8_0"):
        raise InputError(f"--dtype is {dtype}. Use f32, f16, bf16 or q8_0.")
    if dtype and to != "gguf":
        raise InputError("--dtype is for --to gguf; a folder keeps its precision. Leave it out.")
    further = [read_scores(Path(path)) for path in _as_list(scores)]
    from tokenmill.release import export as exporting

    return exporting.export(str(model), to, Path(output), further, license, dtype)


def quantize(
    model: Location,
    bits: int,
    output: Location,
    text: str | None = None,
    tokens: str | None = None,
    group_size: int | None = None,
    calibration_tokens: int | None = None,
) -> dict[str, Any]:
    """Write a model in 8 or 4 bits.

    Gives what that costs, as `tokenmill quantize --json` prints it.
    """
    if bits not in (8, 4):
        raise InputError(f"--bits is {bits}. Use 8 or 4.")
    require_vacant(Path(output))
    from tokenmill.eval.quantized import quantize_and_measure

    return quantize_and_measure(
        str(model), bits, Path(output), text, tokens, group_size, calibration_tokens
    )


# For plug-ins. docs/extending.md has an example of each.


def register_optimizer(name: str, optimizer: type, moments: int = 1) -> None:
    """For `optimizer.name`.

    It is a subclass of `MatrixOptimizer`, which keeps `moments` tensors for each matrix.
    """
    from tokenmill.train.matrix_optimizer import MatrixHook

    _require_subclass(optimizer, MatrixHook, "tokenmill.train.matrix_optimizer.MatrixOptimizer")
    if moments not in (1, 2):
        raise InputError(
            f"The optimizer {name} asks for {moments} moments. A checkpoint holds 1 or 2."
        )
    key = _free_name(name, "optimizer", choices.BUILT_IN_OPTIMIZERS)
    choices.OPTIMIZERS[key] = choices.OptimizerKind(optimizer.__name__, optimizer, moments)


def register_engine(name: str, engine: type) -> None:
    """For `engine`.

    It is a subclass of `Engine`, whose memory is estimated as that of whole replicas.
    """
    from tokenmill.train.engines import Engine

    _require_subclass(engine, Engine, "tokenmill.train.engines.Engine")
    key = _free_name(name, "engine", [*choices.BUILT_IN_ENGINES, "auto"])
    choices.ENGINES[key] = choices.EngineKind(engine)


def register_format(name: str, read: "ShardReader", suffixes: str | Sequence[str]) -> None:
    """For token files of another format, which are found in a folder by their `suffixes`.

    `read` gets a path and its first bytes, and gives a `Shard`, or None for a file of another kind.
    """
    from tokenmill.data import formats

    dotted = ["." + suffix.lstrip(".") for suffix in _as_list(suffixes)]
    formats.PLUGIN_FORMATS[_free_name(name, "format", formats.FORMATS)] = (dotted, read)


def register_callback(callback: Callback) -> None:
    """From a plug-in, it is for the recipes that name that.

    From elsewhere, it is for every run of this process.
    """
    if not isinstance(callback, Callback):
        raise InputError(
            f"{callback!r} is no callback. Pass an instance of a subclass of "
            "tokenmill.api.Callback."
        )
    plugin = plugins.importing[-1] if plugins.importing else None
    callbacks.REGISTERED.append((callback, plugin))


def _require_subclass(given: Any, base: type, base_name: str) -> None:
    if not (isinstance(given, type) and issubclass(given, base)):
        raise InputError(
            f"{given!r} cannot be registered. Pass a subclass of {base_name}, not an instance."
        )


def _free_name(name: str, kind: str, built_in: Sequence[str]) -> str:
    """A recipe's names are read in lower case.

    A stored run must find under a built-in name what it trained with.
    """
    key = name.strip().lower()
    if key in built_in:
        raise InputError(f"tokenmill has its own {kind} named {key}. Choose another name.")
    return key
