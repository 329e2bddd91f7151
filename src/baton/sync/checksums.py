"""Checksums of bytes, worked out on the device that holds them."""

import numpy as np
import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 1024
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def checksum(flat: Tensor, *, on_host: bool) -> int | Tensor:
    """Of a contiguous tensor. Both sides must agree on `on_host`, which needs it on the CPU."""
    data = flat.view(torch.uint8)
    # Tensor.numpy() would fix the storage's size for good, and a colocated sampler frees it.
    return xxhash.xxh3_64_intdigest(np.from_dlpack(data).data) if on_host else _fold(data)


def as_numbers(sums: list[int | Tensor]) -> list[int]:
    """Reading an accelerator's result waits for it, so that is left until the end."""
    return [int(each) for each in sums]


def _fold(data: Tensor) -> Tensor:
    """Sum 64-bit words by row and by column, so that one which moves changes some sum.

    Integer sums wrap around and do not depend on their order, so all devices agree.
    """
    if data.storage_offset() % 8:
        data = data.clone()
    whole = data.numel() - data.numel() % (8 * _ROW_WORDS)
    parts = [data[whole:].long()]
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        parts += [words.sum(0), words.sum(1)]
    sums = torch.cat(parts)
    sums += torch.arange(1, len(sums) + 1, device=sums.device) * _ODD[0]
    for factor in _ODD[1:]:
        sums = (sums ^ (sums >> 31)) * factor
    return sums.sum()
