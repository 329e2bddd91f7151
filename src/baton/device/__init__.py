"""The only package that knows which hardware there is.

Importing it does not import torch, so that a worker which needs none starts quickly.
"""

from types import ModuleType

from baton.device.kinds import KINDS

__all__ = [
    "get_device_id",
    "get_device_name",
    "get_nccl_backend",
    "get_resource_name",
    "get_torch_device",
    "get_visible_devices_keyword",
]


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
