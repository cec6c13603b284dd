"""`tokenmill eval` on lm-eval's tasks, against lm-eval's own model class and against sums done by hand."""

import gzip
import json
import math
import shutil
import statistics
import time

import pytest
import torch
from support import TINY, free_port, metrics, progress, run, toy, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenmill.data.tokenizer import load_tokenizer
from tokenmill.eval import task_data
from tokenmill.eval.request import SUITES

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.xdist_group("benchmarks")


@pytest.fixture(scope="module")
def data(tmp_path_factory, documents):
    """Rows in each task's fields, made of the text that the model knows."""
    folder, texts = tmp_path_factory.mktemp("data"), [" ".join(text.split()[:14])[:70] for text in documents[:24]]
    triples = list(zip(texts[:6], texts[6:12], texts[12:18], strict=True))
    arc = [{"question": a, "choices": {"text": [b, c], "label": ["A", "B"]}, "answerKey": "B"} for a, b, c in triples]
    cloze = [
        {"context": f"[DOC] {a} Is it", "question": "is it", "answers": ["qqq", "E" * (1 + 9 * (n % 2))]}
        for n, a in enumerate(texts[:6])
    ]
    completion = [{"text": a, "value": "e" * (1 + 9 * (n % 2))} for n, a in enumerate(texts[:6])]
    rows = {
        "arc_easy": arc,
        "arc_challenge": arc,
        "hellaswag": [
            {"ctx_a": a, "ctx_b": "b", "activity_label": "c", "endings": [b, c], "label": "1"} for a, b, c in triples
        ],
        "piqa": [{"goal": a, "sol1": b, "sol2": c, "label": n % 2} for n, (a, b, c) in enumerate(triples)],
        "boolq": [{"passage": a, "question": b, "label": n % 2} for n, (a, b, _) in enumerate(triples)],
        "winogrande": [
            {"sentence": f"{a} _ {b}", "option1": "if", "option2": "self", "answer": "2"} for a, b, _ in triples
        ],
        "lambada_openai": [{"text": text} for text in texts],
        "wikitext": [{"page": "\n".join(texts)}, {"page": "def main(self): return"}],
        **dict.fromkeys(("swde", "fda", "squad_completion"), completion),
        **dict.fromkeys(("based_triviaqa", "based_drop", "based_nq_2048"), cloze),
    }
    for task, each in rows.items():
        write_jsonl(folder / f"{task}.jsonl", each)
    return folder


@pytest.fixture
def scores(command, tmp_path):
    def evaluate(model, *options):
        status, printed, errors = command("eval", model, *options, "--output", tmp_path / "scores.json")
        assert status == 0, errors
        return json.loads((tmp_path / "scores.json").read_text()) | {"printed": printed, "errors": errors}

    return evaluate


def test_a_suite_gives_lm_evals_own_scores_and_their_average(own_run, data, scores):
    from lm_eval.models.huggingface import HFLM

    from tokenmill.eval.request import Request
    from tokenmill.eval.task_loading import load_tasks, task_manager

    ours = scores(own_run, "--suite", "csr", "--tasks", "wikitext", "--data", data, "--context", 100)
    tasks = load_tasks(Request(["wikitext"], "csr", str(data)))
    plain = HFLM(str(own_run / "final"), device="cpu", max_length=100)
    theirs = lm_eval.simple_evaluate(plain, tasks=list(tasks.values()), task_manager=task_manager(), bootstrap_iters=10)
    for task, found in ours["results"].items():
        for name in found.keys() - {"perplexity_stderr"}:
            assert found[name] == pytest.approx(theirs["results"][task][f"{name},none"], rel=1e-4), (task, name)
    counted = [ours["results"][task][name] for task, name in SUITES["csr"].items()]
    assert len(counted) == 7
    assert ours["averages"]["csr"]["average"] == pytest.approx(statistics.mean(counted))
    assert (ours["context_length"], ours["versions"]["lm_eval"], ours["step"]) == (100, lm_eval.__version__, 60)
    assert "±" in ours["printed"]
    assert "csr" in ours["printed"]
    assert len(list((own_run / "evaluations").iterdir())) == 1


def test_the_recall_suite_scores_containment(own_run, data, scores):
    from tokenmill.eval.tasks import cloze

    found = scores(own_run, "--suite", "recall", "--data", data, "--limit", 4)
    assert all(each.keys() == {"contains", "contains_stderr"} for each in found["results"].values())
    assert found["results"].keys() == SUITES["recall"].keys()
    assert "recall" in found["averages"]
    row = {"context": "[DOC] [TLE] Ann (b) ran. Who (b) is", "question": "who (b) is", "answers": ["x", "Ann"]}
    assert cloze.prompt(row) == "Ann (b) ran. who (b) is"
    assert [cloze.contains(row, [answer])["contains"] for answer in (" aNN.", "Bob")] == [1, 0]


def test_an_answer_longer_than_the_context_is_scored_and_cut_prompts_are_counted(own_run, data, scores):
    found = scores(own_run, "--tasks", "piqa", "--data", data, "--context", 8)
    cut = found["details"]["piqa"]["prompts_cut"]
    assert 0 < cut <= 12
    assert f"{cut} prompts lost their start" in found["errors"]
    assert found["averages"] == {}


def test_scoring_starts_a_text_as_the_tokenizer_and_training_did(tmp_path, text_file, tokenizer_folder, scores):
    """The tokenizer starts each text with a token that is not the separator."""
    from tokenizers import processors

    from tokenmill.api import pack

    tokenizer = load_tokenizer(tokenizer_folder)
    tokenizer.backend.add_special_tokens(["<s>", "<sep>"])
    tokenizer.backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 500)])
    tokenizer.settings["bos_token"] = "<s>"
    tokenizer.save(tmp_path / "tokenizer")
    pack([str(text_file)], str(tmp_path / "tokenizer"), tmp_path / "packed", eos="<sep>")
    final = run(toy(tmp_path / "run", tmp_path / "packed", model=TINY)) / "final"

    sentence = "def main(self): return"
    ids = torch.tensor([[500, *tokenizer.backend.encode(sentence, add_special_tokens=False).ids]])
    assert AutoTokenizer.from_pretrained(final)(sentence).input_ids == ids[0].tolist()
    nats = AutoModelForCausalLM.from_pretrained(final)(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    write_jsonl(tmp_path / "data" / "wikitext.jsonl", [{"page": sentence}])
    (tmp_path / "sentence.txt").write_text(sentence)
    found = scores(final, "--tasks", "wikitext", "--data", tmp_path / "data", "--text", tmp_path / "sentence.txt")
    for task in ("wikitext", "perplexity"):
        assert found["results"][task]["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(sentence), rel=1e-5), (
            task
        )


def test_missing_data_is_named_at_once_and_nothing_is_scored(command, data, tmp_path):
    partial = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("hellaswag*", "boolq*"))
    status, printed, errors = command("eval", "no-model", "--suite", "csr", "--data", partial)
    assert (status, printed) == (2, "")
    assert "hellaswag.jsonl[.gz], boolq.jsonl[.gz]" in errors
    assert "data fetch --suite csr" in errors
    assert "ruler/essays.json" in command("eval", "no-model", "--suite", "ruler", "--data", partial)[2]


@pytest.mark.parametrize(
    ("content", "message"), [('{"goal": "a"}\n', "piqa: "), ("{}\nnot json\n", "line 2"), ("", "empty")]
)
def test_bad_rows_are_refused(command, trained, tmp_path, content, message):
    (tmp_path / "piqa.jsonl").write_text(content)
    status, _, errors = command("eval", trained, "--tasks", "piqa", "--data", tmp_path)
    assert status == 2
    assert message in errors


def test_without_a_network_it_does_not_hang(command, trained, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
    status, _, errors = command("eval", trained, "--tasks", "piqa,boolq")
    assert status == 2
    assert all(word in errors for word in ("piqa:", "boolq:", "--data"))
    status, _, errors = command("data", "fetch", "--tasks", "piqa,boolq", "--output", tmp_path / "data")
    assert status == 2
    assert all(word in errors for word in ("piqa:", "boolq:", "not fetched"))


def test_fetch_writes_the_rows_that_eval_reads(command, data, tmp_path, monkeypatch):
    import datasets

    from tokenmill.eval import task_loading

    def from_the_hub(path, **_):
        name = {"Rowan/hellaswag": "hellaswag", "hazyresearch/based-fda": "fda"}[path]
        rows = datasets.Dataset.from_list(task_data.read_rows(data / f"{name}.jsonl"))
        return {"train": rows.select([0]), "validation": rows}

    monkeypatch.setattr(task_loading, "hub_answers", lambda: True)
    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    assert command("data", "fetch", "--tasks", "hellaswag,fda", "--output", tmp_path / "fetched")[0] == 0
    for task in ("hellaswag", "fda"):
        assert (
            gzip.decompress((tmp_path / "fetched" / f"{task}.jsonl.gz").read_bytes())
            == (data / f"{task}.jsonl").read_bytes()
        )


def test_real_benchmarks_load(own_run, benchmarks, scores):
    found = scores(
        own_run, "--tasks", "arc_easy,boolq,lambada_openai,piqa,winogrande", "--data", benchmarks, "--limit", 5
    )
    assert [each["examples"] for each in found["details"].values()] == [5] * 5


@pytest.fixture(scope="module")
def ruler_data(tmp_path_factory, documents):
    """Stand-ins for the essays, NLTK's sentence rules and the question sets."""
    folder = tmp_path_factory.mktemp("ruler")
    (rules := folder / task_data.SENTENCES / "english").mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (rules / name).touch()
    (folder / task_data.ESSAYS).write_text(json.dumps(["It is so. And it is not."] * 2000))
    questions = [{"query": "What?", "outputs": ["self", "other"], "context": [n]} for n in range(3)]
    for name in (task_data.SQUAD, task_data.HOTPOT):
        (folder / name).write_text(json.dumps([questions, [text[:200] for text in documents[:200]]]))
    return folder


@pytest.mark.slow
def test_ruler_runs_offline_and_its_average_names_other_lengths(own_run, ruler_data, scores, monkeypatch):
    from tokenmill.eval import compat, ruler

    def echo(model, requests):
        """Finds every answer that is in the prompt, but in lower case."""
        assert all(1000 < len(model.tok_encode(request.args[0])) < model.max_length for request in requests)
        return [request.args[0].lower() for request in requests]

    monkeypatch.setattr(compat.HarnessModel, "generate_until", echo)
    monkeypatch.setattr(ruler, "SHORTEST", dict.fromkeys(ruler.SHORTEST, 0))
    found = scores(own_run, "--suite", "ruler", "--data", ruler_data, "--lengths", 2048, "--limit", 2)
    assert all(each["fraction_2048"] == 1 for each in found["results"].values())
    assert [task for task, each in found["results"].items() if each["all"] < 1] == ["ruler_vt"], (
        "its names are capitals"
    )
    assert found["averages"]["ruler at 2048 only"]["all"] == pytest.approx(11 / 12)
    assert ruler.judge(False, {"outputs": ["a1", "b2"]}, ["a1"]) == {"fraction": 0.5, "all": 0}


@pytest.mark.slow
def test_rulers_haystack_is_filled_under_a_small_vocabulary(trained, ruler_data):
    from tokenmill.eval import ruler
    from tokenmill.eval.request import Request
    from tokenmill.eval.subject import Subject

    rows = ruler.generate_rows(Request(data=str(ruler_data), limit=2), Subject.of(trained), "niah_single_2", 1024)
    assert all(512 < length <= 1024 for length in rows["length"])


def test_ruler_has_57_cells_and_refuses_rows_that_cannot_fit(own_run, command, scores):
    from tokenmill.eval import ruler
    from tokenmill.eval.request import Request

    assert sum(len(ruler.lengths_of(Request(), task)) for task in SUITES["ruler"]) == 57
    status, _, errors = command("eval", own_run, "--tasks", "ruler_vt", "--lengths", 512, "--limit", 1)
    assert status == 2
    assert "no rows of 512 tokens" in errors
    found = scores(own_run, "--tasks", "niah_single_1", "--lengths", 512, "--limit", 2)
    assert found["results"]["niah_single_1"]["all_512"] == 0
    assert found["details"]["niah_single_1"]["examples"] == 2


@pytest.mark.slow
def test_a_recipes_evaluation_reaches_metrics_and_card_and_a_failing_one_costs_nothing(
    tmp_path, packed, text_file, monkeypatch
):
    from tokenmill.train.monitor import evaluations

    settings = {"model": TINY, "evaluation": {"text": text_file, "limit": 3, "every_steps": 4}, "log__every_steps": 5}
    output_of = evaluations._output_of

    def fail_at_step_8(settings, model, interrupts, end):
        return output_of(settings, model, interrupts, end if not model.name.endswith("8") else time.monotonic() + 0.1)

    monkeypatch.setattr(evaluations, "_output_of", fail_at_step_8)
    folder = run(toy(tmp_path / "run", packed, **settings))
    assert metrics(folder, "step") == [1, 4, 5, 8, 10]
    assert progress(folder)["status"] == "finished"
    assert [record["step"] for record in metrics(folder) if "eval/perplexity/loss" in record] == [4, 10]
    assert "step-00000008 failed, and the run goes on: it ran out of time" in (folder / "train.log").read_text()
    assert f"{metrics(folder, 'eval/perplexity/loss')[-1]:.4f}" in (folder / "final" / "README.md").read_text()

    folder = run(toy(tmp_path / "other", packed, model=TINY, evaluation={"suite": "csr", "data": tmp_path}))
    assert progress(folder)["status"] == "finished"
    assert (folder / "train.log").read_text().count("piqa.jsonl") == 2
