import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import baton
from baton import device
from baton.device.memory import CpuOffloader


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cpu", (0, "gloo", "CUDA_VISIBLE_DEVICES", "CPU")),
        ("cuda", (3, "nccl", "CUDA_VISIBLE_DEVICES", "GPU")),
        ("npu", (3, "hccl", "ASCEND_RT_VISIBLE_DEVICES", "NPU")),
    ],
)
def test_each_kind_of_device_has_its_names(monkeypatch, name, expected):
    for kind in ("cuda", "npu"):
        module = SimpleNamespace(is_available=lambda k=kind: k == name, current_device=lambda: 3)
        monkeypatch.setattr(torch, kind, module, raising=False)
    assert device.get_device_name() == name
    assert device.get_torch_device() is getattr(torch, name)
    assert expected == (
        device.get_device_id(),
        device.get_nccl_backend(),
        device.get_visible_devices_keyword(),
        device.get_resource_name(),
    )


def test_only_the_device_package_calls_on_hardware():
    root = Path(baton.__file__).parent
    words = ("torch.cuda", "torch.npu", '"cuda"', '"npu"', '"nccl"', '"hccl"')
    files = [path for path in root.rglob("*.py") if path.parent != root / "device"]
    assert [path for path in files if any(word in path.read_text() for word in words)] == []


def test_importing_it_does_not_import_torch():
    code = "import sys, baton.device; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_parking_frees_memory_and_brings_values_back_to_all_views():
    tensor = torch.arange(12.0, device=device.get_device_name())
    view, parking = tensor[3:6], CpuOffloader([tensor])
    for shift in (1, 2):
        tensor += 1
        parking.park()
        parking.park()
        assert tensor.untyped_storage().nbytes() == 0
        parking.fetch()
        assert view.tolist() == [3 + shift, 4 + shift, 5 + shift]
