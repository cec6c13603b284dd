"""Retrieval from a recipe on: training, retrofitting, engines, scoring and generating."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from rank_pool import run_on_ranks
from retrieval_support import write_encoder, write_word_tokenizer
from support import (
    TINY,
    VOCAB,
    checkpoint_at,
    installed,
    metrics,
    recipe_file,
    run,
    same_weights,
    tensors,
    toy,
    write_llmc,
)

from tokenmill import InputError
from tokenmill.data.order import Order
from tokenmill.data.retrieval import Searcher, Store
from tokenmill.data.sources import Catalog
from tokenmill.data.spec import SourceSpec
from tokenmill.eval.live_retrieval import retrieving
from tokenmill.modeling import TokenmillForCausalLM
from tokenmill.tools import retro
from tokenmill.train.recipe_files import recipe_from

pytest.importorskip("faiss")
pytestmark = pytest.mark.xdist_group("retro")

CHUNK, ENGINES = 4, installed("ddp", "zero2", "zero3", "fsdp2")


@pytest.fixture(scope="module")
def case(tmp_path_factory, shard):
    """Makes recipes on one store, and has trained `retro` and the plain `base`."""
    root, tokens = tmp_path_factory.mktemp("retro"), np.fromfile(shard, "<u2", offset=1024)
    data = {"seq_len": 16, "separator": 0}
    data |= {"train": write_llmc(root / "a.bin", tokens[:3000]), "valid": write_llmc(root / "b.bin", tokens[-203:])}
    retrieval = {"store": root / "store", "chunk_length": CHUNK, "embedder": write_encoder(root / "encoder")}
    shared = {"data": data, "retrieval": retrieval, "tokenizer": write_word_tokenizer(root / "words", VOCAB)}

    def case(name, **changes):
        return toy(root / name, None, **shared | changes)

    case.root = root
    with pytest.raises(InputError, match="tokenmill retro build"):
        run(case("retro"))
    retro.build(recipe_from(case("retro")))
    run(case("retro", log__peak_tflops=1))
    run(case("base", retrieval=None, log__peak_tflops=1))
    return case


def test_training_reads_each_rows_own_neighbors(case):
    """The last step's loss, from the checkpoint before it and the store's files."""
    before = run(case("nine", checkpoint__pause_at_step=9))
    model = TokenmillForCausalLM.from_pretrained(before / "checkpoints" / "step-00000009")
    stream, store = Catalog().open([SourceSpec(str(case.root / "a.bin"))])[0].stream, Store.open(case.root / "store")
    starts = [start for _, start in Order.load(before).windows(10)]
    rows = torch.tensor(np.stack([stream.read(start, 17) for start in starts]))
    neighbors = torch.tensor(np.stack([store.neighbors(stream, 16, start, 2) for start in starts]))
    losses = [model(rows, labels=rows, neighbor_ids=ids).loss.item() for ids in (neighbors, neighbors.roll(1, 0))]
    assert losses[0] == pytest.approx(metrics(case.root / "retro", "loss")[-1], rel=1e-6) != losses[1]
    assert same_weights(run(case("nine")), case.root / "retro")


def test_mfu_counts_the_retrieval_layers(case):
    retro_flops, base_flops = (
        r["mfu"] / r["tokens_per_second"] * 1e12 for r in (metrics(case.root / n)[-1] for n in ("retro", "base"))
    )
    model = TokenmillForCausalLM.from_pretrained(case.root / "retro" / "final")
    assert (retro_flops, base_flops) == pytest.approx((model.flops_per_token(16, 2), model.flops_per_token(16)))
    assert retro_flops > 3 * base_flops


@pytest.mark.parametrize("origin", ["base", "gpt2"])
def test_a_retrofit_starts_as_its_base_and_can_leave_it_frozen(case, origin):
    folder = case.root / origin / "final"
    if origin == "gpt2":
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
        transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCAB, **shape)).save_pretrained(folder)
    base, x = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(1, 17)[None]
    neighbors = torch.randint(VOCAB, (1, 4, 2, 2 * CHUNK))
    for name, rate in (("start", 0), ("frozen", 1e-2)):
        values = case(f"{origin}-{name}", model={}, init_from=folder, freeze="base", optimizer__lr=rate)
        model = TokenmillForCausalLM.from_pretrained(run(values) / "final")
        torch.testing.assert_close(model(x).logits, base(x).logits)
        assert model(x, neighbor_ids=neighbors).logits.equal(model(x).logits) == (rate == 0)


@pytest.mark.slow
def test_every_engine_follows_one_process(case):
    retrofit = {"model": {}, "init_from": case.root / "base" / "final", "freeze": "base", "retrieval__layers": [0, 1]}
    run(case("fit", **retrofit))
    cases = [case(f"retro-{engine}", engine=engine) for engine in ENGINES]
    cases += [case(f"fit-{engine}", engine=engine, activation_checkpointing=True, **retrofit) for engine in ENGINES]
    cases += [case(f"stored-{engine}", engine=engine, **retrofit) for engine in installed("zero3")]
    run_on_ranks(2, cases)
    for engine in installed("zero3"):  # without recomputation, nothing before the first block needs a gradient
        expected = metrics(case.root / "fit", "loss")
        assert metrics(case.root / f"stored-{engine}", "loss") == pytest.approx(expected, rel=1e-4)
    for name, key in ((name, key) for name in ("retro", "fit") for key in ("loss", "grad_norm", "valid_loss")):
        for engine in ENGINES:
            assert metrics(case.root / f"{name}-{engine}", key) == pytest.approx(
                metrics(case.root / name, key), rel=1e-4
            )


def test_the_scores_are_the_trainers_and_the_plain_models(case, command):
    recipe, base = recipe_file(case("retro")), case.root / "base"
    scores = json.loads(command("retro", "eval", recipe, "--baseline", base, "--json")[1])
    command("eval", case.root / "retro", "--tokens", case.root / "b.bin", "--output", case.root / "plain.json")
    plain = json.loads((case.root / "plain.json").read_text())
    assert scores["loss"]["true"] == pytest.approx(metrics(case.root / "retro", "valid_loss")[-1], rel=1e-5)
    assert scores["loss"]["baseline"] == pytest.approx(metrics(base, "valid_loss")[-1], rel=1e-5)
    assert scores["loss"]["none"] == pytest.approx(plain["results"]["perplexity"]["loss"], rel=1e-5)
    assert len(set(scores["loss"].values())) == 4
    counts = [row["tokens"] for row in scores["by_overlap"]]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] == 12 * 15 + 7
    more = json.loads(command("retro", "eval", recipe, "retrieval.neighbors=5", "--json")[1])
    assert more["loss"]["true"] != scores["loss"]["true"]
    assert more["loss"]["none"] == scores["loss"]["none"]
    assert "no retrieval layers" in command("retro", "eval", recipe, "--model", base)[2]


@pytest.mark.parametrize("prompt", [2, 4, 9])
def test_live_retrieval_keeps_its_cache_and_equals_a_full_pass(case, prompt):
    model, lengths = TokenmillForCausalLM.from_pretrained(case.root / "retro" / "final"), []
    searcher, x = Searcher(Store.open(case.root / "store")), torch.arange(1, prompt + 1)[None]
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    with retrieving(model, searcher, 3) as searches:
        output = model.generate(
            x, min_new_tokens=12, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
        )
    assert lengths == [prompt] + [1] * 11
    seen = output.sequences[:, :-1]
    neighbors = searcher.search(seen[0, : seen.shape[1] // CHUNK * CHUNK].view(-1, CHUNK).numpy(), 3).tokens
    assert np.array_equal(np.concatenate([found.tokens for found in searches]), neighbors)
    full = model(seen, neighbor_ids=torch.from_numpy(neighbors)[None]).logits[0, prompt - 1 :]
    torch.testing.assert_close(torch.cat(output.logits), full, atol=1e-5, rtol=1e-5)


def test_generate_finds_the_runs_store_and_shows_its_passages(case, command, tmp_path):
    prompt = ["--prompt", "w1 w2 w3 w5 w6", "--max-new-tokens", 2, "--show-passages"]
    status, output, _ = command("generate", case.root / "retro", *prompt)
    assert status == 0
    assert output.count("After token 4, from document") == 2
    assert command("export", case.root / "retro", "--to", "hub", "--output", tmp_path / "hub")[0] == 0
    assert tensors(tmp_path / "hub").keys() == tensors(case.root / "retro" / "final").keys()
    assert "--store" in command("generate", tmp_path / "hub", *prompt)[2]
    assert "from memory" in command("generate", tmp_path / "hub", *prompt[:-1])[2]
    assert "from document" in command("generate", tmp_path / "hub", *prompt, "--store", case.root / "store")[1]


def test_a_second_source_and_a_stage_with_longer_rows_read_their_own_neighbors(case, shard):
    other = write_llmc(case.root / "c.bin", np.fromfile(shard, "<u2", offset=1024)[5000:6000])
    stages = [{"budget": {"steps": 2}, "data": {"seq_len": 8}}, {"budget": {"steps": 2}}]
    changes = {"retrieval__store": case.root / "two", "data__train": [case.root / "a.bin", other], "seed": 7}
    values = case("blend", **changes, stages=stages, budget={}, checkpoint__every_steps=1)
    retro.build(recipe_from(values))
    folder, store = run(values), Store.open(case.root / "two")
    streams = {s.key: s.stream for s in Catalog().open([SourceSpec(str(path)) for path in changes["data__train"]])}
    windows = Order.load(folder).windows(4)
    rows = torch.tensor(np.stack([streams[key].read(start, 17) for key, start in windows]))
    neighbors = torch.tensor(np.stack([store.neighbors(streams[key], 16, start, 2) for key, start in windows]))
    loss = TokenmillForCausalLM.from_pretrained(checkpoint_at(folder, 3))(
        rows, labels=rows, neighbor_ids=neighbors
    ).loss
    assert len(dict(windows)) == 2
    assert loss.item() == pytest.approx(metrics(folder, "loss")[-1], rel=1e-6)


def test_a_run_says_that_its_store_has_changed_or_gone(case, command):
    values = case("moving", retrieval__store=case.root / "moving-store", checkpoint__pause_at_step=2)
    shutil.copytree(case.root / "store", case.root / "moving-store")
    folder = run(values)
    shutil.rmtree(case.root / "moving-store")
    assert "from memory" in command("generate", folder, "--max-new-tokens", 1)[2]
    retro.build(recipe_from(values | {"retrieval": values["retrieval"] | {"index": "SQ8"}}))
    log = (run(values) / "train.log").read_text()
    assert "is not the store that this run has read" in log
    assert "retrieval.index has no effect" in log
    assert "The store is not included" in (folder / "final" / "README.md").read_text()


def test_branching_does_not_retrofit(case):
    with pytest.raises(InputError, match="Retrofit it with init_from"):
        run(case("branch", resume_from=case.root / "base", budget__steps=12))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data__seq_len": 8}, "seq_len 16, not 8"),
        ({"data__separator": 7}, "other document boundaries"),
        ({"retrieval__layers": [2]}, "no layer 2"),
        ({"data__isolate_documents": True}, "span documents"),
        ({"model": TINY | {"retrieval_layers": [1]}, "retrieval": None}, "has no `retrieval`"),
    ],
)
def test_what_does_not_fit_is_refused_with_nothing_written(case, changes, words):
    with pytest.raises(InputError, match=words):
        run(case("refused", **changes))
    assert not (case.root / "refused").exists()
