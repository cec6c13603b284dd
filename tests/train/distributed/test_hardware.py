"""Devices as torch describes them, and kernels that are missing, sound or broken."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tokenmill import InputError
from tokenmill.tools import doctor
from tokenmill.train.distributed import hardware, toolchain
from tokenmill.train.distributed.hardware import GIB, Device, known_device
from tokenmill.train.distributed.toolchain import flash_kernels

MISMATCH = "raise ImportError('undefined symbol: _ZN3c105Error')"


@pytest.mark.parametrize(
    ("name", "capability", "units", "peak", "fp8"),
    [
        ("AMD Instinct MI210", (9, 0), 104, 181, False),
        ("AMD Instinct MI250X/MI250", (9, 0), 104, 362 / 2, False),
        ("AMD Instinct MI250X / MI250", (9, 0), 110, 383 / 2, False),
        ("AMD Instinct MI300A", (9, 4), 228, 981, True),
        ("AMD Instinct MI300X VF", (9, 4), 304, 1307, True),
        ("AMD Instinct MI325X", (9, 4), 304, 1307, True),
        ("AMD Instinct MI350X", (9, 5), 256, 2300, True),
        ("AMD Instinct MI355X", (9, 5), 256, 2500, True),
        ("AMD Radeon RX 7900 XTX", (11, 0), 48, None, False),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 312, False),
        ("NVIDIA RTX A1000", (8, 6), 18, None, False),
        ("NVIDIA H100 PCIe", (9, 0), 114, 756, True),
        ("NVIDIA GH200 480GB", (9, 0), 132, 989, True),
    ],
)
def test_gpus_of_both_makers_are_recognised(monkeypatch, name, capability, units, peak, fp8):
    major, minor = capability
    gpu = SimpleNamespace(name=name, total_memory=GIB, major=major, minor=minor, multi_processor_count=units)
    monkeypatch.setattr(torch.version, "hip", "7.0" if "AMD" in name else None)
    for function, answer in {"is_available": True, "device_count": 1, "get_device_properties": gpu}.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    device = hardware.find_device()
    assert (device.peak_tflops, device.has_fp8, device.has_bf16) == (peak, fp8, True)


def test_an_assumed_device_does_not_depend_on_the_torch_at_hand(monkeypatch):
    for hip in (None, "7.0"):
        monkeypatch.setattr(torch.version, "hip", hip)
        devices = [known_device(name) for name in ("A100", "h100", "H200", "B200", "MI250X", "mi300x")]
        assert [device.peak_tflops for device in devices] == [312, 989, 989, 2250, 191.5, 1307]
        assert [device.has_fp8 for device in devices] == [False, True, True, True, False, True]
    with pytest.raises(InputError, match=r"'V100'.*A100, H100, H200, B200, MI250X, MI300X"):
        known_device("V100")


def test_an_amd_gpu_that_torch_cannot_use_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "rocm-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in hardware.VISIBLE_DEVICES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware, "ROCM_DRIVER", tmp_path / "kfd")
    assert hardware.find_device().kind == "cpu", "a login node has the tools but no GPU"
    (tmp_path / "kfd").touch()
    with pytest.raises(InputError, match="has an AMD GPU that torch"):
        hardware.find_device()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
    assert hardware.find_device().kind == "cpu"


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """Hides what is installed. `kernels(package, module, code)` installs a stand-in."""
    tops = ("fla", "flash_attn", "flash_attn_interface", "causal_conv1d")

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] in tops]

    def add(package, module, code=""):
        for depth in range(len(parts := module.split("."))):
            (folder := tmp_path.joinpath(*parts[: depth + 1])).mkdir()
            (folder / "__init__.py").write_text(code)
        (info := tmp_path / f"{package.replace('-', '_')}-7.7.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 7.7\n")
        importlib.invalidate_caches()

    monkeypatch.setattr(toolchain, "missing_compiler", lambda _: None)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(folder for folder in sys.path if "-packages" not in folder)])
    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    flash_kernels.cache_clear()
    yield add
    flash_kernels.cache_clear()
    for name in loaded():
        del sys.modules[name]


def test_flash_attention_is_picked_only_where_it_runs(kernels):
    kernels("flash-attn", "flash_attn")
    kernels("flash-attn-3", "flash_attn_interface")
    assert flash_kernels(known_device("H100")) == ["flash_attention_3", "flash_attention_2"]
    assert flash_kernels(known_device("MI250X")) == flash_kernels(known_device("A100")) == ["flash_attention_2"]
    assert flash_kernels(Device("cuda", "Tesla T4", GIB, False, (7, 5))) == flash_kernels(hardware.find_device()) == []


def test_flash_attention_4_is_not_taken_for_version_2(kernels):
    kernels("flash-attn-4", "flash_attn.cute")
    assert flash_kernels(known_device("H100")) == []


def test_a_flash_attn_that_does_not_import_is_passed_over_and_reported_once(kernels, monkeypatch):
    kernels("flash-attn", "flash_attn", MISMATCH)
    monkeypatch.setattr(toolchain.log, "warning", (warnings := []).append)
    assert flash_kernels(known_device("H100")) == flash_kernels(known_device("H100")) == []
    assert len(warnings) == 1
    assert "undefined symbol" in warnings[0]


@pytest.mark.parametrize(
    ("fla", "convolution", "path"),
    [
        (None, None, "plain PyTorch, which is slow"),
        (MISMATCH, "", "plain PyTorch, which is slow"),
        ("", None, "fla-core's kernels, with its own convolution"),
        ("", MISMATCH, "fla-core's kernels, with its own convolution"),
        ("", "", "fla-core's kernels, with causal-conv1d's convolution"),
    ],
)
def test_the_doctor_says_which_kernels_run_and_how_to_get_the_rest(kernels, monkeypatch, fla, convolution, path):
    packages = {"fla-core": ("fla.ops.kda", fla), "causal-conv1d": ("causal_conv1d", convolution)}
    for package, (module, code) in packages.items():
        if code is not None:
            kernels(package, module, code)
    assert doctor.examine()["recurrent mixers"] == "plain PyTorch"
    monkeypatch.setattr(hardware, "find_device", lambda: known_device("H100"))
    findings = doctor.examine()
    assert findings["recurrent mixers"].startswith(path)
    for package, (_, code) in packages.items():
        start = {None: "missing", "": "7.7", MISMATCH: "7.7 is installed but does not import (ImportError: undefined"}
        assert findings[package].startswith(start[code])
        assert ("install" in findings[package]) == (code != "")
    assert findings["flash-attn"].endswith("python -m tokenmill.scripts.install_kernels flash-attn")
    assert findings["faiss-cpu"] == "missing; for retro build: pip install 'tokenmill[retro]'"
