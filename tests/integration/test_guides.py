"""Each guide's quick commands, as a shell runs them, in an empty folder.

They get Python's own manual as text, and tiny models in place of the Hub's. With GUIDE_TEXT set to a folder that holds
text/ and more-text/, they run on that, with the real models.
"""

import math
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from retrieval_support import write_encoder
from support import LOOPBACK, ROOT, free_port, write_jsonl

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
EXTRAS = {"adapt": "gguf", "nayara": "compressed_tensors", "retro": "faiss"}


def write_text(folder):
    paragraphs = [part for topic in topics.values() for part in topic.split("\n\n\n") if len(part) > 100]
    for name, share in (("text", paragraphs[40:]), ("more-text", paragraphs[:40])):
        pages = [text[start : start + 1500] for text in share for start in range(0, len(text), 1500)]
        write_jsonl(folder / name / "manual.jsonl", [{"text": page} for page in pages])
    return paragraphs


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
@pytest.mark.slow
def test_a_guides_quick_commands_run_without_noise(guide, tmp_path, request):
    pytest.importorskip(EXTRAS.get(guide.stem, "tokenmill"))
    section = guide.read_text("utf-8").partition("\n## Try it on a CPU\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).replace("29512", str(free_port()))
    if real := os.environ.get("GUIDE_TEXT"):
        for name in ("text", "more-text"):
            (tmp_path / name).symlink_to(Path(real, name))
    else:
        paragraphs = write_text(tmp_path)
        if "all-MiniLM" in script:
            script = re.sub(r"sentence-transformers/[\w-]+", str(write_encoder(tmp_path / "bert", paragraphs)), script)
        if "SmolLM2" in script:
            script = re.sub(r"HuggingFaceTB/[\w-]+", str(request.getfixturevalue("own_run") / "final"), script)
    environment = os.environ | LOOPBACK | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-exc", script],
        cwd=tmp_path,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert re.search(r"^(perplexity.* (loss|bits_per_byte)|Loss|  validation: loss) ", done.stdout, re.MULTILINE)
    assert guide.stem != "chat" or done.stdout.endswith("It is in the barn.\n")
    assert not re.findall(r"^.*(?:\w+Warning|Traceback|\[transformers\]|it/s\]).*", done.stdout, re.MULTILINE)


def test_the_notebook_example_runs_and_lists_the_whole_interface(tmp_path, monkeypatch):
    page, names = (ROOT / "docs" / "python.md").read_text("utf-8"), {}
    write_text(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["scores"]["results"]["perplexity"]["loss"] < names["losses"][0] == pytest.approx(math.log(1024), 0.05)
    assert all(re.search(rf"`(tokenmill.api.)?{name}\b", page) for name in names["api"].__all__)
