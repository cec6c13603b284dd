"""One process: the loop against plain references, and what it records."""

import math

import numpy as np
import pytest
import torch
import transformers
from support import TINY, VOCAB, metrics, progress, run, tensors, toy, write_llmc

from tokenmill.modeling import TokenmillForCausalLM, matmul
from tokenmill.train.engines import Engine
from tokenmill.train.loop import Loop


@pytest.mark.parametrize("seq_len", [16, 128])  # SDPA, and banded attention
def test_fifty_steps_follow_a_plain_loop_over_llama(tmp_path, shard, seq_len):
    shared = {"data__shuffle": "none", "data__seq_len": seq_len, "batch__global": 4}
    start = run(toy(tmp_path / "start", shard, **shared, optimizer__lr=0, budget__steps=1))
    ours = run(toy(tmp_path / "run", shard, **shared, budget__steps=50, schedule={"warmup_steps": 5}))

    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, vocab_size=VOCAB, num_key_value_heads=2))
    llama.load_state_dict(tensors(start / "final"))
    groups = [{"params": [p for p in llama.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95))
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, 5, 50, {"min_lr_rate": 0.1})
    rows = torch.from_numpy(np.fromfile(shard, "<u2", offset=1024).astype(np.int64)).unfold(0, seq_len + 1, seq_len)
    losses, norms = [], []
    for batch in rows.split(4)[:50]:
        loss = torch.nn.functional.cross_entropy(llama(batch[:, :-1]).logits.mT, batch[:, 1:])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(llama.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert metrics(ours, "loss") == pytest.approx(losses, rel=1e-4)
    assert metrics(ours, "grad_norm") == pytest.approx(norms, rel=1e-2)
    assert losses[-1] < 0.7 * losses[0]


def test_accumulation_changes_neither_loss_nor_norm_nor_rate_nor_validation(tmp_path, shard):
    masked = {"data__separator": 0, "data__mask_borders": True, "data__split": "99,1"}
    whole, *others = (run(toy(tmp_path / str(n), shard, **masked, batch__micro=n)) for n in (8, 2, 1))
    for folder in others:
        for key in ("loss", "grad_norm", "lr", "valid_loss"):
            assert metrics(folder, key) == pytest.approx(metrics(whole, key), rel=1e-5)


@pytest.mark.parametrize("vocab_size", [256, 1024])  # the other path pads rows of 1,024 logits
def test_matmuls_as_convolutions_change_neither_loss_nor_norm(tmp_path, shard, monkeypatch, vocab_size):
    model = {"hidden_size": 256, "intermediate_size": 272, "num_hidden_layers": 1, "mlp_bias": True}
    shared = {"model": model | {"vocab_size": vocab_size}, "data__seq_len": 128, "budget__steps": 3}
    folders, weights = [], []
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda x, w, b: weights.append(w.shape[:2]) or convolve(x, w, b))
    for is_on in (False, True):
        assert not weights
        monkeypatch.setattr(matmul, "ONEDNN_IS_FASTER", is_on)
        folders.append(run(toy(tmp_path / str(is_on), shard, **shared, batch={"global": 8, "micro": 8})))
    of_the_block = {(3 * 256, 256), (256, 256), (2 * 272, 256), (256, 272)}
    of_the_head = {(vocab_size, 256), (256, vocab_size)}
    assert set(weights) == of_the_block | {(256, 3 * 256), (256, 2 * 272)} | of_the_head, "some also backward"
    for key in ("loss", "grad_norm"):
        assert metrics(folders[1], key) == pytest.approx(metrics(folders[0], key), rel=1e-4)


def test_validation_is_summed_loss_over_summed_tokens_by_source(tmp_path, shard):
    texts = {"short": np.arange(1, 12), "long": np.arange(70) % 9}
    valid = [{"path": write_llmc(tmp_path / f"{name}.bin", text), "name": name} for name, text in texts.items()]
    folder = run(toy(tmp_path / "run", shard, data__valid=valid))
    model, record, sums = TokenmillForCausalLM.from_pretrained(folder / "final"), metrics(folder)[-1], {}
    for name, text in texts.items():
        windows = [torch.tensor(text[None, at : at + 17]) for at in range(0, len(text) - 1, 16)]
        sums[name] = sum(model(x, labels=x).loss.item() * (x.shape[1] - 1) for x in windows)
        assert record[f"valid_loss/{name}"] == pytest.approx(sums[name] / (len(text) - 1), rel=1e-5)
    assert record["valid_loss"] == pytest.approx(sum(sums.values()) / 79, rel=1e-5)
    assert record["valid_perplexity"] == pytest.approx(math.exp(record["valid_loss"]))


def test_bits_per_byte_count_the_bytes_of_the_text(tmp_path, shard, tokenizer_folder):
    text = "x = 'naïve 🙂'  # a comment\n" * 5
    ids = [0, *transformers.AutoTokenizer.from_pretrained(tokenizer_folder)(text).input_ids]
    valid = write_llmc(tmp_path / "valid.bin", ids)
    record = metrics(run(toy(tmp_path / "run", shard, model=TINY, tokenizer=tokenizer_folder, data__valid=valid)))[-1]
    bits = record["valid_loss"] * (len(ids) - 1) / math.log(2)
    assert record["valid_bits_per_byte"] == pytest.approx(bits / len(text.encode()))


def test_what_a_run_records(tmp_path, shard, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.flop_counter import FlopCounterMode

    log = {"every_steps": 4, "peak_tflops": 0.5, "param_norm": True, "zero_grads": True}
    folder = run(toy(tmp_path / "run", shard, log=log, optimizer__lr=0))
    printed = capsys.readouterr().out
    assert str(folder / "final") in printed.splitlines()[-1]
    assert "no validation data" in printed
    assert "step 10/10" in (folder / "train.log").read_text()
    assert metrics(folder, "step") == [1, 4, 8, 10]
    assert progress(folder).items() >= {"status": "finished", "step": 10, "tokens": 1280, "engine": "ddp"}.items()
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(metrics(folder, "loss"))

    record, model = (
        metrics(folder)[1],
        TokenmillForCausalLM.from_pretrained(folder / "final", attn_implementation="eager"),
    )
    assert record["param_norm"] == pytest.approx(torch.nn.utils.get_total_norm(model.parameters()).item())
    assert record["zero_grads"] > 0, "the embedding rows of absent tokens"
    assert record["zero_grads"] % 32 == 0, "the embedding rows of absent tokens"
    assert record["tokens_per_second"] == pytest.approx(record["batch_size"] * 16 / record["step_seconds"])
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 16, dtype=torch.long)).logits.sum().backward()
    assert record["mfu"] == pytest.approx(record["tokens_per_second"] * counter.get_total_flops() / 16 / 0.5e12)


def test_embeddings_can_be_spared_the_decay(tmp_path, shard):
    gpt2 = {"norm_type": "layernorm", "attention_bias": True, "vocab_size": VOCAB}
    constant = {"model": TINY | gpt2, "schedule": {"name": "constant", "warmup_steps": 0}, "budget__steps": 1}
    start = tensors(run(toy(tmp_path / "start", shard, **constant, optimizer__lr=0)) / "final")
    decayed = run(toy(tmp_path / "run", shard, **constant, optimizer={"lr": 1, "eps": 1e30, "decay_embeddings": False}))
    for name, tensor in tensors(decayed / "final").items():
        torch.testing.assert_close(tensor, start[name] * (0.9 if tensor.ndim == 2 and "embed" not in name else 1))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(tmp_path, shard, precision):
    half, full = (run(toy(tmp_path / name, shard, precision=name)) for name in (precision, "fp32"))
    assert metrics(half, "loss") != metrics(full, "loss")
    assert metrics(half, "loss") == pytest.approx(metrics(full, "loss"), rel=1e-2)
    assert metrics(half, "grad_norm") == pytest.approx(metrics(full, "grad_norm"), rel=5e-2)


def test_the_host_reads_nothing_from_the_device_within_a_step(tmp_path, shard, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    operations, step = [], Loop.step

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    def watched(*arguments):
        with Watch():
            return step(*arguments)

    monkeypatch.setattr(Loop, "step", watched)
    run(toy(tmp_path / "run", shard, budget__steps=2, data__isolate_documents=True, data__separator=0))
    run(toy(tmp_path / "plain", shard, budget__steps=2))
    assert "_fused_adamw_" in operations
    assert not {"_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero"} & set(operations)


def test_a_compiled_run_has_one_graph_and_resumes_eager(tmp_path, shard):
    from torch._dynamo.utils import counters

    from tokenmill.train.distributed.hardware import find_device
    from tokenmill.train.distributed.toolchain import missing_compiler

    if obstacle := missing_compiler(find_device()):
        pytest.skip(obstacle)
    shared = {"data__seq_len": 128, "data__split": "98,2", "validation__every_steps": 2}
    counters.clear()
    folder = run(toy(tmp_path / "run", shard, **shared, compile=True, checkpoint__pause_at_step=5))
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    run(toy(folder, shard, **shared, compile=False))
    eager = run(toy(tmp_path / "eager", shard, **shared))
    assert metrics(folder, "loss") == pytest.approx(metrics(eager, "loss"), rel=1e-4)
    assert tensors(folder / "final").keys() == tensors(eager / "final").keys()


def test_without_a_compiler_it_says_so_and_runs_eager(tmp_path, shard, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert progress(run(toy(tmp_path / "run", shard, compile=True)))["status"] == "finished"
    assert "Running eager, without torch.compile: no C++ compiler" in capsys.readouterr().out


def test_isolated_rows_give_the_loss_of_their_documents_alone(tmp_path, shard):
    changes = {
        "data__shuffle": "none",
        "data__separator": 0,
        "data__isolate_documents": True,
        "data__mask_borders": True,
        "data__separator_first": False,
    }
    folder = run(
        toy(tmp_path / "run", shard, **changes, optimizer__lr=0, model__initializer_range=0.3, budget__steps=1)
    )
    model, losses = TokenmillForCausalLM.from_pretrained(folder / "final"), []
    for row in torch.from_numpy(np.fromfile(shard, "<u2", 129, offset=1024).astype(np.int64)).unfold(0, 17, 16):
        for document in row.tensor_split((row == 0).nonzero()[:, 0] + 1):
            if len(document) > 1:
                losses += torch.nn.functional.cross_entropy(
                    model(document[None]).logits[0, :-1], document[1:], reduction="none"
                )
    assert len(losses) < 128
    assert metrics(folder, "loss")[0] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


def test_stages_change_data_and_length_and_repeat_nothing(tmp_path, monkeypatch):
    a, b = (write_llmc(tmp_path / f"{n}.bin", np.arange(1000) + 1000 * n) for n in (0, 1))
    stages = [
        {"data": {"seq_len": 8}, "budget": {"steps": 5}, "batch": {"global": 3, "micro": 1}},
        {"data": {"seq_len": 32, "train": f"3 {a} 1 {b}"}, "budget": {"tokens": 768}},
    ]
    seen, summed_loss = [], Engine.summed_loss
    monkeypatch.setattr(Engine, "summed_loss", lambda e, micro: seen.append(micro.input_ids) or summed_loss(e, micro))
    values = toy(tmp_path / "run", a, stages=stages, budget={}, model__vocab_size=2000)
    run(values | {"checkpoint": {"pause_at_step": 5}})
    folder = run(values)
    tokens = torch.cat([batch.flatten() for batch in seen])
    assert len(tokens) == len(tokens.unique()) == progress(folder)["tokens"] == 5 * 3 * 8 + 768
    assert (tokens >= 1000).sum() == 192
    assert metrics(folder, "batch_size") == [3] * 5 + [8] * 3
