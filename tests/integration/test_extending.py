"""The examples of docs/extending.md, applied to a copy of the code."""

import os
import re
import shutil
import subprocess
import sys

from support import ROOT, metrics, progress, recipe_file, toy

TRAIN_AND_LOAD = """
import sys, transformers
from tokenmill import api
api.train(api.load_recipe(sys.argv[1], ["checkpoint.pause_at_step=5"]))
api.train(api.load_recipe(sys.argv[1]))
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], trust_remote_code=True)
print(type(model.model.layers[0].linear_attn).__name__)
"""


def apply_examples(package):
    page = (ROOT / "docs" / "extending.md").read_text("utf-8")
    for kind, name, body in re.findall(r"```(python|diff)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            lines = body.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            text = (package / name).read_text()
            assert old in text
            body = text.replace(old, new)
        (package / name).write_text(body)


def test_a_new_optimizer_engine_format_and_mixer_train_together(tmp_path, shard):
    apply_examples(shutil.copytree(ROOT / "src" / "tokenmill", tmp_path / "code" / "tokenmill"))
    (folder := tmp_path / "data").mkdir()
    (folder / "a.tok").write_bytes(b"TOK1" + shard.read_bytes()[1024:])
    settings = {"engine": "thrifty", "optimizer__name": "signum", "model__layer_pattern": ["retention", "attention"]}
    command = [sys.executable, "-c", TRAIN_AND_LOAD, recipe_file(toy(run := tmp_path / "run", folder, **settings))]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "code"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    output = subprocess.check_output([*command, run / "final"], env=environment, text=True)
    assert "Signum at" in output and output.split()[-1] == "Retention" and progress(run)["engine"] == "thrifty"
    assert (run / "final" / "retention.py").exists() and metrics(run, "loss")[-1] < metrics(run, "loss")[0] - 0.3
