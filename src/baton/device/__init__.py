"""The only package that knows which hardware there is.

Importing it does not import torch, so that a worker which needs none starts quickly.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

__all__ = [
    "get_device_id",
    "get_device_name",
    "get_nccl_backend",
    "get_resource_name",
    "get_torch_device",
    "get_visible_devices_keyword",
]


class DeviceKind(NamedTuple):
    """What a kind of device is called by Ray, by torch.distributed and in the environment."""

    resource: str
    backend: str
    visible_devices: str


KINDS = {
    "cuda": DeviceKind("GPU", "nccl", "CUDA_VISIBLE_DEVICES"),
    "npu": DeviceKind("NPU", "hccl", "ASCEND_RT_VISIBLE_DEVICES"),
    # Ray hands out logical GPUs through this variable, also where there are no real ones.
    "cpu": DeviceKind("CPU", "gloo", "CUDA_VISIBLE_DEVICES"),
}
ACCELERATORS = [kind for name, kind in KINDS.items() if name != "cpu"]


def get_device_name() -> str:
    """`cuda` (also on ROCm), `npu` or `cpu`: the first that this process can use."""
    import torch

    if torch.cuda.is_available():
        return "cuda"
    # torch loads torch_npu by itself where it is installed.
    npu = getattr(torch, "npu", None)
    return "npu" if npu is not None and npu.is_available() else "cpu"


def get_torch_device() -> ModuleType:
    """`torch.cuda`, `torch.npu` or `torch.cpu`."""
    import torch

    return getattr(torch, get_device_name())


def get_device_id() -> int:
    """The index of the current device among the visible ones. A CPU is 0."""
    return 0 if get_device_name() == "cpu" else get_torch_device().current_device()


def set_device_id(index: int) -> None:
    """Make it the current device of this thread. A CPU has no choice."""
    if get_device_name() != "cpu":
        get_torch_device().set_device(index)


def get_nccl_backend() -> str:
    """The back end for `torch.distributed`: `nccl`, `hccl` or `gloo`."""
    return KINDS[get_device_name()].backend


def get_visible_devices_keyword() -> str:
    """The environment variable that hides devices from a process."""
    return KINDS[get_device_name()].visible_devices


def get_resource_name() -> str:
    """Ray's name for one device: `GPU`, `NPU` or `CPU`."""
    return KINDS[get_device_name()].resource


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a library that is starting, and undo all changes to them afterwards."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:  # key by key, so that other threads never see an empty environment
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
