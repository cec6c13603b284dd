"""Token data and mirrors on a real S3 server, and on a web server."""

import functools
import http.server
import itertools
import shutil
import sys
import threading

import fsspec
import numpy as np
import pytest
from support import ROOT, TINY, contents, metrics, progress, run, same_weights, saved_steps, toy, write_llmc

from tokenmill import InputError
from tokenmill.data import formats, remote
from tokenmill.data.stream import TokenStream
from tokenmill.train.loop import Loop

pytestmark = pytest.mark.xdist_group("remote")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("MinIO is not installed; conda-forge has it as minio-server")
    sys.path.append(str(ROOT / "scripts" / "checks"))
    from s3_server import s3_server

    with s3_server(tmp_path_factory.mktemp("minio")) as proxy:
        yield proxy


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr("tokenmill.common.retries.PAUSES", (0.01,) * 6)
    monkeypatch.setattr(server, "fault", server.fault)
    return server


def upload(path, name):
    fsspec.filesystem("s3").put(f"{path}/" if path.is_dir() else str(path), f"bucket/{name}", recursive=path.is_dir())
    return f"s3://bucket/{name}"


def before_step(monkeypatch, number, action):
    step = Loop.step

    def step_after_action(loop, micro_batches):
        if loop.state.step + 1 == number:
            action()
        return step(loop, micro_batches)

    monkeypatch.setattr(Loop, "step", step_after_action)


def test_a_packed_folder_trains_as_the_local_one_and_may_move(s3, packed, tmp_path):
    settings = {"model": TINY, "data__isolate_documents": True, "validation__tokens": 256}
    local = run(toy(tmp_path / "local", packed, **settings))
    url = upload(packed, "packed")
    far = run(toy(tmp_path / "far", url, **settings))
    assert [metrics(far, key) for key in ("loss", "valid_loss")] == [
        metrics(local, key) for key in ("loss", "valid_loss")
    ]
    assert (far / "final" / "tokenizer.json").exists()
    assert not [file for file, content in contents(far).items() if b"dummy-secret" in content]

    run(toy(tmp_path / "moved", packed, **settings, checkpoint__pause_at_step=4))
    assert same_weights(run(toy(tmp_path / "moved", url, **settings)), local)


def test_every_format_reads_as_from_a_disk(s3, samples):
    url = upload(samples, "formats")
    read = 0
    for path in sorted(samples.iterdir()):
        try:
            local = TokenStream(formats.scan(str(path)))
        except InputError:
            continue
        far = TokenStream(formats.scan(f"{url}/{path.name}"))
        assert np.array_equal(far.read(0, len(far)), local.read(0, len(local))), path.name
        assert far.document_starts(0, len(far)) == local.document_starts(0, len(local)), path.name
        read += 1
    assert read >= 8


def test_a_pattern_and_a_folder_find_shards_in_natural_order(s3, tmp_path):
    (tmp_path / "parts").mkdir()
    for number in (1, 2, 10):
        write_llmc(tmp_path / "parts" / f"part_{number}.bin", [number] * 3)
    url = upload(tmp_path / "parts", "parts")
    for path, expected in {url: [1, 2, 10], f"{url}/": [1, 2, 10], f"{url}/part_1*.bin": [1, 10]}.items():
        assert TokenStream(formats.scan(path)).read(0, 99)[::3].tolist() == expected
    with pytest.raises(InputError, match="Nothing is at s3://bucket/nowhere"):
        formats.scan("s3://bucket/nowhere")


def test_only_the_ranges_that_are_needed_travel(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.data.identity.HASHED_WHOLE", 0)
    monkeypatch.setattr("tokenmill.data.identity.PROBES", 8)
    large = write_llmc(tmp_path / "large.bin", np.arange(10**7) % 60)
    url, before = upload(large, "large.bin"), s3.bytes_served
    run(toy(tmp_path / "run", url))
    assert s3.bytes_served - before < large.stat().st_size / 20


def test_timeouts_503s_and_short_bodies_change_nothing(s3, shard, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 0.5}})
    faults = itertools.chain(["hang", "503", "short", None, "short", "503"] * 2, itertools.repeat(None))
    url = upload(shard, "flaky.bin")
    before_step(monkeypatch, 1, lambda: setattr(s3, "fault", lambda method, _: method == "GET" and next(faults)))
    assert same_weights(run(toy(tmp_path / "far", url)), run(toy(tmp_path / "local", shard)))
    assert next(faults) is None


@pytest.mark.parametrize("event", ["changed", "deleted", "outage"])
def test_the_run_saves_and_stops(s3, shard, tmp_path, monkeypatch, event):
    url = upload(shard, f"{event}.bin")
    other = write_llmc(tmp_path / "other.bin", np.ones(40_000))
    action = {
        "changed": lambda: upload(other, f"{event}.bin"),
        "deleted": lambda: fsspec.filesystem("s3").rm(url),
        "outage": lambda: setattr(s3, "fault", lambda method, _: method == "GET" and "short"),
    }[event]
    values = toy(tmp_path / "run", url, budget__steps=12)
    with monkeypatch.context() as patch:
        before_step(patch, 2, action)
        with pytest.raises(InputError, match="several tries" if event == "outage" else "changed while it was in use"):
            run(values)
    assert saved_steps(tmp_path / "run") == [progress(tmp_path / "run")["step"]]

    s3.fault = lambda *_: None
    upload(shard, f"{event}.bin")
    assert same_weights(run(values), run(toy(tmp_path / "local", shard, budget__steps=12)))


def test_wrong_credentials_are_told_at_once(s3, shard, tmp_path, monkeypatch):
    url = upload(shard, "private.bin")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "nobody", "secret": "wrong"})
    with pytest.raises(InputError, match=r"cannot be reached.*credentials"):
        run(toy(tmp_path / "run", url))


def test_a_run_comes_back_from_its_mirror_although_uploads_failed(s3, shard, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"max_attempts": 0}}})
    failures = iter(["503"] * 3)
    s3.fault = lambda method, path: method == "PUT" and "exp_avg" in path and next(failures, None)
    values = toy(tmp_path / "run", shard, checkpoint={"mirror": "s3://bucket/mirror", "pause_at_step": 4})
    shutil.rmtree(run(values))
    assert next(failures, None) is None
    assert same_weights(run(values), run(toy(tmp_path / "local", shard)))
    assert "Resuming at step 4" in (tmp_path / "run" / "train.log").read_text()
    assert fsspec.filesystem("s3").exists("bucket/mirror/final/model.safetensors")


class Ranges(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.translate_path(self.path), "rb") as file:
            body = file.read()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_scores_on_a_signed_url_leave_no_trace(shard, own_run, command, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Ranges, directory=shard.parent)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{web.server_port}/{shard.name}?signature=hunter2"
        assert command("eval", own_run, "--tokens", url, "--limit", 1, "--output", tmp_path / "scores.json")[0] == 0
        web.shutdown()
    assert command("export", own_run, "--to", "hub", "--output", tmp_path / "hub")[0] == 0
    assert not [file for file, content in contents(tmp_path).items() if b"hunter2" in content]


def test_a_signed_url_leaves_no_trace(shard, tmp_path, capsys):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Ranges, directory=shard.parent)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{web.server_port}/{shard.name}?signature=hunter2"
        run(toy(tmp_path / "run", url, checkpoint__pause_at_step=2, budget__steps=4))
        far = run(toy(tmp_path / "run", url, budget__steps=4))
        web.shutdown()
    assert same_weights(far, run(toy(tmp_path / "local", shard, budget__steps=4)))
    assert not [file for file, content in contents(far).items() if b"hunter2" in content]
    assert "hunter2" not in capsys.readouterr().out
    with pytest.raises(InputError, match="Give the whole URL again"):
        remote.location_of("http://me:***@127.0.0.1/a.bin")


def test_a_file_url_may_name_a_single_shard(shard, tmp_path):
    local = run(toy(tmp_path / "local", shard, budget__steps=2))
    assert same_weights(run(toy(tmp_path / "url", shard.as_uri(), budget__steps=2)), local)
