"""The functions of tokenmill.api return what the commands print."""

import json
import subprocess
import sys

import pytest
from support import recipe_file, toy

from tokenmill import InputError, api


def test_importing_it_loads_no_torch():
    check = "import sys, tokenmill.api; print({'torch', 'transformers', 'tokenmill.cli'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


def test_tokenizing_and_packing_return_their_results_and_print_nothing(tmp_path, text_file, documents, capsys):
    tokenizer = api.train_tokenizer(text_file, vocab_size=300, output=tmp_path / "tokenizer")
    manifest = api.pack([f"code={text_file}"], tmp_path / "tokenizer", tmp_path / "packed", weight={"code": 2})
    assert tokenizer.size == 300
    assert manifest.sources["code"].documents == len(documents)
    assert manifest.sources["code"].tokens == sum(len(tokenizer.backend.encode(text).ids) + 1 for text in documents)
    assert capsys.readouterr().out == ""


def test_a_plan_is_what_the_command_prints(tmp_path, shard, command):
    values = toy(tmp_path / "run", shard)
    printed = json.loads(command("plan", recipe_file(values), "--gpu", "H100", "--json")[1])
    assert api.plan(api.recipe_from(values), gpu="H100") == printed


def test_an_unknown_form_of_export_is_refused(tmp_path):
    with pytest.raises(InputError, match="hub, stock or gguf"):
        api.export("anything", "onnx", tmp_path / "out")
