"""What reaches the terminal."""

from contextlib import contextmanager

import pytest

from tokenmill.common import hub
from tokenmill.common.terminal import stdout


def test_streamed_text_keeps_its_script_and_loses_its_escapes(capsys):
    text = "\u0645\u06cc\u200c\u0631\u0648\u062f\u3000a\xa0b"  # with a Persian joiner and two wide spaces
    stdout.out(f"{text}\x1b[2J", end="")
    assert capsys.readouterr().out == f"{text}\\x1b[2J"


@pytest.mark.parametrize(("missing_bytes", "bars"), [(0, 0), (100, 1)])
def test_a_download_has_one_bar_and_a_cached_model_none(monkeypatch, capsys, missing_bytes, bars):
    labels = []

    @contextmanager
    def progress_bar(label, show):
        labels.append(label)
        yield dict

    def snapshot_download(repository, tqdm_class, **options):
        for counter in (tqdm_class(total=0, unit="B"), tqdm_class(total=0, unit="B")):
            counter.total += missing_bytes
            counter.refresh()
        tqdm_class(total=3, desc="Fetching 3 files").close()
        return "folder"

    monkeypatch.setattr(hub, "progress_bar", progress_bar)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    hub.download("hf://datasets/owner/name")
    assert labels == ["Downloading owner/name"] * bars
    assert capsys.readouterr() == ("", "")
