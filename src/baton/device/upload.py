"""Copies from the host that do not wait for the device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.as_tensor`, which would wait for all the work that an accelerator has queued."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
