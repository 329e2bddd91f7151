"""A tensor's device memory, as another process on the same device can map it (CUDA IPC)."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.multiprocessing import reductions


def has_ipc(device: torch.device) -> bool:
    """Whether this kind of device has handles. A container or a driver may still forbid them."""
    return device.type == "cuda"


@dataclass(frozen=True, slots=True)
class IpcHandle:
    """It is to be opened once, while its maker holds the tensor."""

    arguments: dict[str, Any]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        rebuild, values = reductions.reduce_tensor(tensor)
        return cls(dict(inspect.signature(rebuild).bind(*values).arguments))

    def open(self, device: torch.device) -> Tensor:
        """`device` is the maker's, which may have another index in this process."""
        return reductions.rebuild_cuda_tensor(**self.arguments | {"storage_device": device.index})
