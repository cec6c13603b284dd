"""Training speed and memory, beside Transformers' Trainer on its own model of the same shape.

Each contender runs its real training loop in a process of its own. They take turns, a few steps at
a time, so that a machine whose speed drifts treats all alike.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tokenmill.scripts.quiet  # noqa: F401
from tokenmill.common.terminal import progress_bar
from tokenmill.data.formats import llmc
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.data.stdlib_text import standard_library
from tokenmill.data.tokenizer import train_tokenizer
from tokenmill.modeling.stock import GPT2_FIELDS, GPT2_STYLE
from tokenmill.scripts.measure.peak import peak_memory
from tokenmill.train.distributed import hardware

OURS = "tokenmill"
WARM_UP_STEPS = 2
GPT2 = GPT2_STYLE | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
RUN_STEPS = 2000  # what the contenders plan for; they are stopped long before
SEPARATOR = 0  # as in a tokenizer that tokenmill trained


@dataclass(frozen=True)
class Contender:
    name: str
    settings: dict[str, Any]  # keys of a recipe, or arguments of the Trainer

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(OURS)


def peers_for(device: hardware.Device) -> list[Contender]:
    """The Trainer with each choice of its own flags that could be the fastest here."""
    if device.kind == "cpu" and not device.has_bf16:
        return [Contender("Trainer", {}), Contender("Trainer, compiled", {"torch_compile": True})]
    in_bf16 = [
        Contender("Trainer, bf16", {"bf16": True}),
        Contender("Trainer, bf16, compiled", {"bf16": True, "torch_compile": True}),
    ]
    return in_bf16 if device.kind == "cuda" else [Contender("Trainer", {}), *in_bf16]


@dataclass(frozen=True)
class Workload:
    vocab_size: int
    width: int
    inner: int
    layers: int
    heads: int
    micro_batch: int
    seq_len: int
    passes: int = 1  # micro-batches in a step
    is_gpt2: bool = False
    key_heads: int | None = None
    is_tied: bool = False
    isolates_documents: bool = False
    experts: int | None = None  # a Qwen3-MoE, in which a token's experts together have `inner`
    experts_per_token: int = 1

    @property
    def dense_twin(self) -> "Contender":
        """Our model with the same active FLOPs."""
        fields = replace(self, experts=None).model | {"qk_norm": True}
        return Contender(f"{OURS}, dense", {"model": fields})

    @property
    def model(self) -> dict[str, Any]:
        fields = {
            "vocab_size": self.vocab_size,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
        }
        if self.is_gpt2:
            return fields | GPT2
        if self.experts:
            fields |= {
                "num_experts": self.experts,
                "num_experts_per_tok": self.experts_per_token,
                "moe_intermediate_size": self.inner // self.experts_per_token,
                "norm_topk_prob": True,
                "qk_norm": True,
            }
        return fields | {
            "num_key_value_heads": self.key_heads or self.heads,
            "tie_word_embeddings": self.is_tied,
        }


WORKLOADS = {
    "reference": Workload(
        vocab_size=8192, width=256, inner=768, layers=4, heads=4, micro_batch=8, seq_len=512
    ),
    "smollm2": Workload(
        vocab_size=49152,
        width=576,
        inner=1536,
        layers=30,
        heads=9,
        micro_batch=2,
        seq_len=512,
        key_heads=3,
        is_tied=True,
    ),
    "isolated": Workload(
        vocab_size=8192,
        width=256,
        inner=768,
        layers=4,
        heads=4,
        micro_batch=1,
        seq_len=4096,
        isolates_documents=True,
    ),
    "large-vocabulary": Workload(
        vocab_size=131072, width=256, inner=768, layers=4, heads=4, micro_batch=16, seq_len=512
    ),
    "124m": Workload(
        vocab_size=50304,
        width=768,
        inner=3072,
        layers=12,
        heads=12,
        micro_batch=32,
        seq_len=1024,
        passes=8,
        is_gpt2=True,
    ),
    "350m": Workload(
        vocab_size=32000,
        width=1024,
        inner=2816,
        layers=24,
        heads=16,
        micro_batch=12,
        seq_len=2048,
        passes=4,
    ),
    "toy": Workload(
        vocab_size=8192,
        width=32,
        inner=64,
        layers=1,
        heads=2,
        micro_batch=2,
        seq_len=32,
        passes=2,
        is_gpt2=True,
    ),
}
WORKLOADS["experts-8"] = replace(WORKLOADS["reference"], experts=8, experts_per_token=2)
WORKLOADS["experts-64"] = replace(WORKLOADS["reference"], experts=64, experts_per_token=8)
WORKLOADS["experts-350m"] = replace(
    WORKLOADS["350m"], experts=8, experts_per_token=2, micro_batch=4
)


class Turns:
    """Called after each step. When a turn is over, it reports and waits for the next."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.on_gpu = torch.cuda.is_available()
        self.steps_left = self.timed_steps = WARM_UP_STEPS
        self.started = 0.0

    def __call__(self) -> None:
        self.steps_left -= 1
        if self.steps_left not in (0, self.timed_steps):
            return
        if self.on_gpu:
            torch.cuda.synchronize()
        if self.steps_left == 0:
            seconds = (time.perf_counter() - self.started) / self.timed_steps
            torch.cuda.empty_cache()  # the contenders share the GPU
            self.pipe.send((seconds, peak_memory()))
            self.timed_steps = self.pipe.recv()
            self.steps_left = self.timed_steps
            if self.on_gpu:
                self.steps_left += 1  # an untimed step, which fills the allocator's cache again
        self.started = time.perf_counter()


def train_ours(
    settings: dict[str, Any], workload: Workload, tokens: Path, output: str, turns: Turns
) -> None:
    from tokenmill.train.loop import Loop
    from tokenmill.train.pretrain import train
    from tokenmill.train.recipe_files import recipe_from

    take_step = Loop.take_step

    def take_step_in_turn(*arguments: Any) -> Any:
        outcome = take_step(*arguments)
        turns()
        return outcome

    data = {"seq_len": workload.seq_len, "train": str(tokens), "max_epochs": None}
    if workload.isolates_documents:
        data |= {"isolate_documents": True, "separator": SEPARATOR}
    recipe = {
        "output": output,
        "model": workload.model,
        "data": data,
        "batch": {"global": workload.micro_batch * workload.passes, "micro": workload.micro_batch},
        "budget": {"steps": RUN_STEPS},
        "checkpoint": {"every_minutes": None},
    }
    Loop.take_step = take_step_in_turn  # type: ignore[assignment]
    train(recipe_from(recipe | settings))


def train_peer(
    settings: dict[str, Any], workload: Workload, tokens: Path, output: str, turns: Turns
) -> None:
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns()

    ids = torch.from_numpy(np.fromfile(tokens, "<u2", offset=llmc.HEADER.size).astype(np.int64))
    sequences = ids.unfold(0, workload.seq_len, workload.seq_len)
    for_model = {key: settings.pop(key) for key in ("experts_implementation",) if key in settings}
    arguments = transformers.TrainingArguments(
        output,
        max_steps=RUN_STEPS,
        per_device_train_batch_size=workload.micro_batch,
        gradient_accumulation_steps=workload.passes,
        learning_rate=6e-4,
        warmup_steps=100,
        use_cpu=not turns.on_gpu,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    if workload.is_gpt2:
        fields = {
            GPT2_FIELDS[name]: value
            for name, value in workload.model.items()
            if name in GPT2_FIELDS
        }
        config = transformers.GPT2Config(
            **fields, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0, use_cache=False
        )
    elif workload.experts:
        # Without its balancing loss, which would slow it. Ours has that.
        config = transformers.Qwen3MoeConfig(**workload.model, use_cache=False)
    else:
        config = transformers.LlamaConfig(**workload.model, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, **for_model)
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    if workload.isolates_documents:  # Transformers masks by positions that restart
        dataset = [
            example | {"position_ids": positions_in_documents(example["input_ids"])}
            for example in dataset
        ]
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[TakeTurns()]).train()


def positions_in_documents(ids: torch.Tensor) -> torch.Tensor:
    columns = torch.arange(len(ids))
    follows_separator = ids.roll(1) == SEPARATOR
    return columns - (columns * follows_separator).cummax(0).values


def contend(
    contender: Contender, workload: Workload, tokens: Path, output: str, pipe: Connection
) -> None:
    train = train_ours if contender.is_ours else train_peer
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        train(contender.settings, workload, tokens, output, Turns(pipe))


def write_tokens(data: str | None, path: Path) -> Path:
    """Up to 16M tokens of `data`, or some of Python's standard library under an 8,192-entry BPE."""
    if data:
        sources = Catalog().open([SourceSpec(data)])
        ids = np.concatenate([source.stream.read(0, 2**23, 8192) for source in sources])
    else:
        texts = standard_library()[:100]
        encoded = train_tokenizer(texts, 8192).backend.encode_batch_fast(texts)
        ids = np.concatenate([[*each.ids, SEPARATOR] for each in encoded])
    path.write_bytes(llmc.header("<u2", len(ids)) + ids.astype("<u2").tobytes())
    return path


def compare(
    workload: Workload, contenders: Sequence[Contender], data: str | None = None, rounds: int = 15
) -> dict[str, dict[str, float]]:
    """Print the table and return its figures by contender.

    A ratio or a share is the median of each round's own.
    """
    from tokenmill.modeling import TokenmillConfig
    from tokenmill.train.models.native_config import empty_model

    device = hardware.find_device()
    context = multiprocessing.get_context("spawn")
    contenders = [Contender(OURS, {}), *contenders]
    pipes = {}
    memory = {}
    limits = []  # the matmul throughput measured in each round
    seconds = {each.name: list[float]() for each in contenders}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as stack,
        progress_bar("Timing") as update,
    ):
        tokens = write_tokens(data, Path(folder, "tokens.bin"))
        for number, contender in enumerate(contenders):
            update(note=f"starting {contender.name}")
            pipes[contender.name], far_end = context.Pipe()
            process = context.Process(
                target=contend, args=(contender, workload, tokens, f"{folder}/{number}", far_end)
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            far_end.close()
            pipes[contender.name].recv()  # waits until it has warmed up
        for done in range(rounds):
            update(completed=done, total=rounds, note="")
            limits.append(hardware.measure_flops_per_second(torch.device(device.kind), 0.3))
            for name, pipe in pipes.items():
                time.sleep(0.2)  # until the last one's threads stop spinning
                pipe.send(5 if device.kind == "cuda" else 1)
                taken, memory[name] = pipe.recv()
                seconds[name].append(taken)

    flops = empty_model(TokenmillConfig(**workload.model)).flops_per_token(workload.seq_len)
    tokens_per_step = workload.passes * workload.micro_batch * workload.seq_len
    matmul_gflops = statistics.median(limits) / 1e9
    print(
        f"{device}; torch {torch.__version__}; {rounds} rounds; "
        f"matmuls at {matmul_gflops:,.0f} GFLOP/s"
    )
    print(f"{'':32}{'tokens/s':>10}{'tokenmill / it':>16}{'peak memory':>14}{'of matmuls':>14}")
    figures = {}
    for name, taken in seconds.items():
        throughput = tokens_per_step / statistics.median(taken)
        ratio = statistics.median(
            theirs / ours for theirs, ours in zip(taken, seconds[OURS], strict=True)
        )
        share = statistics.median(
            tokens_per_step * flops / s / best for s, best in zip(taken, limits, strict=True)
        )
        figures[name] = {
            "tokens_per_second": throughput,
            "ratio": ratio,
            "memory": memory[name],
            "flops": throughput * flops,
        }
        mebibytes = memory[name] / 2**20
        line = f"{name:32}{throughput:10,.0f}{ratio:15.2f}x{mebibytes:10,.0f} MiB{share:14.0%}"
        if device.peak_tflops:
            line += f"  MFU {throughput * flops / device.peak_tflops / 1e12:.1%}"
        print(line)
    peers = [each.name for each in contenders if not each.is_ours]
    if peers:
        best = min(peers, key=lambda name: figures[name]["ratio"])
        ratio = figures[best]["ratio"]
        print(f"tokenmill runs at {ratio:.2f} times the throughput of the fastest peer: {best}.")
    return figures
