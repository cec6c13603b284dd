"""The installer against a server on loopback that answers as GitHub does, and a real pip in a throwaway environment."""

import hashlib
import importlib.metadata
import io
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
import venv
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
# Not imported: after pip, a process can no longer import setuptools, which compilation needs.
PIP = next((pip.locate_file("pip") for pip in importlib.metadata.distributions(name="pip")), None)
if PIP is None:
    pytest.skip("pip is not installed", allow_module_level=True)

PYTHON = f"cp3{sys.version_info.minor}"
TAGS = f"{PYTHON}-{PYTHON}-linux_{platform.machine()}"
HERE = "cu12torch2.11cxx11abiTRUE"
REPOSITORIES = {"flash_attn": "flash-attention", "causal_conv1d": "causal-conv1d"}
TORCH = """
from types import SimpleNamespace as N
__version__, version, _C = {torch!r}, N(cuda={cuda!r}, hip={hip!r}), N(_GLIBCXX_USE_CXX11_ABI={abi})
gpu = N(major={major}, minor={minor}, gcnArchName="gfx90a:sramecc+:xnack-")
cuda = N(device_count=lambda: {count}, get_device_properties=lambda index: gpu)
"""


def wheel_bytes(module, version, code="", requires=("torch>=99",)):
    """As in the official ones, the version inside lacks the name's +cu12... A pip that saw to torch would fail."""
    info, archive = f"{module}-{version}.dist-info", io.BytesIO()
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(archive, "w") as wheel:
        wheel.writestr(f"{module}/__init__.py", f"__version__ = {version!r}\n{code}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAGS}\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in [*wheel.namelist(), f"{info}/RECORD"]))
    return archive.getvalue()


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        site, link = self.server, ""
        path, _, page = unquote(self.path).partition("?page=")
        site.requests.append(path)
        if path in site.releases:  # one to a page
            page = int(page or 0)
            body = json.dumps(site.releases[path][page : page + 1]).encode()
            link = f'<{site.url}{path}?page={page + 1}>; rel="next"' * (page + 1 < len(site.releases[path]))
        elif (body := site.files.get(path[1:])) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Link", link)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(site.spoil(body) if path.endswith(".whl") else body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Publisher)
        self.url, self.files, self.requests, self.spoil = f"http://127.0.0.1:{self.server_port}", {}, [], bytes
        self.releases = {f"/repos/Dao-AILab/{name}/releases": [] for name in REPOSITORIES.values()}

    def publish(self, module, version, builds=(HERE,), code="", digest=True, prerelease=False):
        """Each release is older than the one before. Gives the digest of the last build."""
        assets = []
        for build in builds:
            name = f"{module}-{version}+{build}{'' if '-' in build else '-' + TAGS}.whl"
            self.files[name] = wheel_bytes(module, version, f"build = {build!r}\n{code}")
            sha256 = hashlib.sha256(self.files[name]).hexdigest()
            url = f"{self.url}/{quote(name)}"
            assets.append({"name": name, "browser_download_url": url, "digest": f"sha256:{sha256}" if digest else None})
        release = {"tag_name": f"v{version}", "prerelease": prerelease, "assets": assets}
        self.releases[f"/repos/Dao-AILab/{REPOSITORIES[module]}/releases"].append(release)
        return sha256

    def downloads(self):
        return [path for path in self.requests if path.endswith(".whl")]


class Machine:
    """An environment with pip, and a torch that only says what it is."""

    def __init__(self, root):
        venv.create(root / "env", symlinks=True)
        self.root, self.python, self.cache = root, root / "env" / "bin" / "python", root / "wheels"
        self.packages, self.index = next(root.glob("env/lib/*/site-packages")), root / "index"
        (self.packages / "pip").symlink_to(PIP)
        for name in ("pip", "torch", "einops", "ninja", "packaging", "psutil", "setuptools", "wheel"):
            self.write(self.packages / f"{name}-1.dist-info" / "METADATA", f"Name: {name}\nVersion: 1\n")
        self.write(self.packages / "torch" / "utils.py", f"class cpp_extension: CUDA_HOME = ROCM_HOME = {str(root)!r}")
        self.index.mkdir()
        self.has()

    def write(self, path, text):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def has(self, **changes):
        facts = {"torch": "2.11.0+cu128", "cuda": "12.8", "hip": None, "abi": True, "major": 8, "minor": 6, "count": 2}
        self.write(self.packages / "torch" / "__init__.py", TORCH.format(**facts | changes))

    def has_compiler(self, name="nvcc", release="12.4"):
        script = f'#!/bin/sh\n[ "$1" = --version ] && echo "Cuda compilation tools, release {release}" || echo "$@"\n'
        self.write(self.root / "bin" / name, script)

    def installed(self, module="flash_attn"):
        file = self.packages / module / "__init__.py"
        return file.read_text() if file.exists() else ""

    def cached(self):
        return sorted(self.cache.glob("*"))


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "a $b 'c'")
    for name in [name for name in os.environ if name.startswith(("PIP_", "NVIDIA_", "MAX_JOBS", "PYTHONPATH"))]:
        monkeypatch.delenv(name)
    variables = {"PYTHON": machine.python, "WHEEL_DIR": machine.cache, "no_proxy": "127.0.0.1", "CXX": "sh"}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": machine.index.as_uri()}
    for name, value in (variables | {"PIP_DISABLE_PIP_VERSION_CHECK": 1}).items():
        monkeypatch.setenv(name, str(value))
    return machine


@pytest.fixture
def install(site, machine, capfd):
    from tokenmill.scripts.install_kernels import main

    def call(*arguments):
        return main(["--api", site.url, *arguments]), "".join(capfd.readouterr())

    return call


def test_the_newest_wheel_that_suits_is_installed_and_torch_is_kept(site, machine, install):
    others = ["cu13torch2.11cxx11abiTRUE", "cu12torch2.1cxx11abiTRUE", "cu12torch2.11cxx11abiFALSE"]
    others += [f"{HERE}-cp39-cp39-linux_{platform.machine()}", f"{HERE}-{PYTHON}-{PYTHON}-linux_s390x"]
    site.publish("flash_attn", "3.0.0", prerelease=True)
    site.publish("flash_attn", "2.9.0", others)
    site.publish("flash_attn", "2.8.3.post1", [*others, HERE], code="import einops")
    site.publish("flash_attn", "2.8.2")
    site.publish("causal_conv1d", "1.7.0")
    shutil.rmtree(machine.packages / "einops-1.dist-info")
    (machine.index / f"einops-1-{TAGS}.whl").write_bytes(wheel_bytes("einops", "1"))
    torch = machine.installed("torch")

    status, output = install("--dry-run")
    assert status == 0
    assert "Would download" in output
    assert not (site.downloads())
    assert not (machine.cache.exists())
    assert not (machine.installed())
    assert not (machine.installed("einops"))
    status, output = install()
    assert status == 0
    assert "2.8.3.post1 is installed, and imports" in output
    assert "1.7.0 is installed, and" in output
    assert HERE in machine.installed()
    assert machine.installed("torch") == torch
    assert len(machine.cached()) == 2
    site.requests.clear()
    assert install()[1].count("installed already") == 2
    assert not site.requests
    assert "flash_attn-2.8.2+" in install("flash-attn==2.8.2", "--dry-run")[1]


def test_a_cached_wheel_is_verified_again_and_repairs_a_broken_install(site, machine, install):
    site.publish("flash_attn", "2.8.3")
    [(name, content)] = site.files.items()
    machine.cache.mkdir()
    (machine.cache / name).write_bytes(wheel_bytes("flash_attn", "2.8.3", "tampered = True"))
    status, output = install("flash-attn")
    assert status == 0
    assert "has another digest" in output
    assert "tampered" not in machine.installed()
    assert (machine.cache / name).read_bytes() == content
    (machine.packages / "flash_attn" / "__init__.py").write_text("raise ImportError('undefined symbol')")
    assert install("flash-attn")[0] == 0
    assert HERE in machine.installed()
    assert len(site.downloads()) == 1


@pytest.mark.parametrize("fault", ["cut", "changed", "absent"])
def test_a_bad_download_is_neither_kept_nor_installed(site, machine, install, fault):
    site.publish("flash_attn", "2.8.3")
    site.spoil = (lambda body: body[:100]) if fault == "cut" else (lambda body: body[::-1])
    if fault == "absent":
        site.files.clear()
    status, output = install("flash-attn")
    assert status == 1
    assert "The download of" in output
    assert not machine.cached()
    assert not machine.installed()


def test_an_interrupted_download_leaves_nothing(site, machine):
    site.publish("flash_attn", "2.8.3")
    ended = threading.Event()
    site.spoil = lambda _: ended.wait(60) and b""
    # -S: the script runs where nothing is installed.
    process = subprocess.Popen([sys.executable, "-S", ROOT / "scripts" / "install_kernels.py", "--api", site.url])
    while not site.downloads():
        assert process.poll() is None
        time.sleep(0.01)
    assert len(machine.cached()) == 1
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert not machine.cached()
    ended.set()


def test_a_digest_comes_from_the_publisher_or_the_user(site, machine, install):
    sha256, wrong = site.publish("flash_attn", "2.7.4", digest=False), "0" * 64
    site.publish("causal_conv1d", "1.7.0")
    status, output = install("--sha256", f"causal-conv1d={wrong}")
    assert status == 2
    assert "gives no SHA-256" in output
    assert "Check yours" in output
    assert not site.downloads()
    assert install("flash-attn", "--sha256", f"flash-attn={wrong}")[0] == 1
    assert not machine.cached()
    assert install("flash-attn", "--sha256", f"flash-attn={sha256.upper()}")[0] == 0
    assert machine.installed()

    shutil.rmtree(machine.packages / "flash_attn")
    assert install("flash-attn")[0] == 2, "being in the cache is no digest"
    site.releases.clear()
    site.files["repos/Dao-AILab/flash-attention/releases"] = b'{"message": "API rate limit exceeded"}'
    status, output = install("flash-attn")
    assert status == 1
    assert "needs no network" in output
    status, output = install("flash-attn", "--sha256", f"flash-attn={sha256}", "--dry-run")
    assert status == 0
    assert "has that digest" in output


def test_a_missing_wheel_and_one_that_does_not_import_are_both_reported(site, machine, install):
    site.publish("flash_attn", "2.8.3", ["cu12torch2.9cxx11abiTRUE", "cu13torch2.10cxx11abiTRUE"])
    site.publish("flash_attn", "2.6.3")
    site.publish("causal_conv1d", "1.7.0", code="raise ImportError('undefined symbol: _ZN3c10')")
    status, output = install()
    assert status == 2
    assert f"no official wheel flash_attn-*+{HERE}-{TAGS}.whl" in output
    assert not machine.installed()
    assert "for torch 2.10 with CUDA 13, torch 2.9 with CUDA 12. Train without it, or compile it with --build" in output
    assert "does not import (ImportError: undefined symbol: _ZN3c10)" in output
    assert "and imports" not in output


@pytest.mark.parametrize(
    ("facts", "flags", "message"),
    [
        ({"cuda": None, "torch": "2.13.0+cpu"}, [], "built for the CPU"),
        ({"cuda": None, "hip": "7.0.1"}, [], "for CUDA, not ROCm"),
        ({"major": 7}, [], "needs an Ampere GPU"),
        ({"abi": "1 / 0"}, [], "no torch that works (ZeroDivisionError"),
        ({"count": 0}, ["--build"], "torch sees none"),
        ({"cuda": None, "hip": "7.0.1"}, ["--build"], "needs hipcc"),
        ({"cuda": "13.0"}, ["--build"], "is not of CUDA 13"),
    ],
)
def test_a_machine_that_does_not_suit_is_told_why(site, machine, install, facts, flags, message):
    machine.has(**facts)
    machine.has_compiler()
    status, output = install("flash-attn", *flags)
    assert status == 2
    assert message in output
    assert not site.requests
    assert "Running" not in output


@pytest.mark.parametrize(
    "arguments",
    [["torch"], ["flash-attn==2.1"], ["--sha256=flash-attn=12"], ["--build", f"--sha256=flash-attn={0:064}"]],
)
def test_bad_arguments_are_refused(install, arguments):
    with pytest.raises(SystemExit, match="2"):
        install(*arguments)


def test_a_build_is_for_the_gpu_present(site, machine, install):
    """The source's build step runs the real ninja as torch would, with the flags of causal-conv1d's setup.py."""
    if not (ninja := shutil.which("ninja", path=os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))):
        pytest.skip("ninja is not installed")
    (machine.python.parent / "ninja").symlink_to(ninja)
    machine.has_compiler()
    flags = "-O3 -gencode arch=compute_75,code=sm_75 -gencode arch=compute_90,code=sm_90 -c a.cu"
    backend = f"""
import os, pathlib, shutil, subprocess, torch
def build_wheel(folder, *_, **__):
    assert os.environ["CAUSAL_CONV1D_FORCE_BUILD"] == "TRUE" and int(os.environ["MAX_JOBS"]) > 0
    rules = "\\nrule compile\\n  command = $nvcc {flags}\\nbuild a.o: compile\\n"
    pathlib.Path("build.ninja").write_text("nvcc = " + os.environ["PYTORCH_NVCC"] + rules)
    pathlib.Path({str(machine.root / "log")!r}).write_bytes(subprocess.check_output(["ninja"]))
    return pathlib.Path(shutil.copy("causal_conv1d-1.7.0-{TAGS}.whl", folder)).name
"""
    source = machine.root / "causal_conv1d-1.7.0"
    machine.write(source / "backend.py", backend)
    machine.write(source / "pyproject.toml", '[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    (source / f"{source.name}-{TAGS}.whl").write_bytes(wheel_bytes("causal_conv1d", "1.7.0"))
    with tarfile.open(machine.index / f"{source.name}.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    status, output = install("causal-conv1d", "--build")
    assert status == 0, output
    assert "1.7.0 is installed, and imports" in output, output
    assert not site.requests, output
    assert (machine.root / "log").read_text().splitlines()[-1] == "-O3 -c a.cu -gencode=arch=compute_86,code=sm_86"

    assert "FORCE_BUILD=TRUE FLASH_ATTN_CUDA_ARCHS=80 " in install("flash-attn", "--build", "--dry-run")[1]
    machine.has(cuda=None, hip="7.0.1")
    machine.has_compiler("hipcc")
    output = install("--build", "--dry-run")[1]
    assert " GPU_ARCHS=gfx90a " in output
    assert " HIP_ARCHITECTURES=gfx90a " in output


@pytest.mark.parametrize(
    ("group", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_jobs_are_limited_by_the_memory_of_the_job(machine, tmp_path, monkeypatch, group, file):
    from tokenmill.scripts.kernel_installer.source_build import free_memory, jobs

    files = {"proc/meminfo": f"MemAvailable:  {200 * 2**20} kB", "proc/self/cgroup": group}
    for name, text in (files | {f"sys/fs/cgroup/{file}": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (jobs(free_memory(tmp_path)), jobs(2**50), jobs(2**30)) == (22, 64, 1)
    (tmp_path / "sys/fs/cgroup" / file).write_text(f"{32 * 2**30}\n")
    assert jobs(free_memory(tmp_path)) == 3
    monkeypatch.setenv("MAX_JOBS", "8")
    assert (jobs(free_memory(tmp_path)), jobs(2**50)) == (3, 8)
