"""Float32 matrix products on a CPU through oneDNN, where that beats torch's own choice."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SMALL_PRODUCT = 2**22  # multiplications, which take less time than oneDNN needs for a new shape


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


@cache
def _mkl_holds_back() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and then reaches half of oneDNN's speed.

    This is not timed, since a resumed run must round as the first one did.
    """
    info = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    )


def prefers_onednn(left: Tensor, right: Tensor) -> bool:
    """For `left @ right.T`."""
    return (
        has_onednn(left.device, left.dtype)
        and left.numel() * len(right) > _SMALL_PRODUCT
        and _mkl_holds_back()
    )


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but not differentiable."""
    if not right.T.is_contiguous():  # other strides get an unoptimised kernel
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
