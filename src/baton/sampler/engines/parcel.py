"""Tensors in shared memory, which any number of an engine's processes can map."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Parcel:
    path: str
    size: int
    entries: list[tuple[str, torch.dtype, torch.Size, int]]  # the last is an offset in bytes

    def open(self) -> list[tuple[str, Tensor]]:
        """The tensors stay valid for as long as they are held: no parcel's memory is used twice."""
        data = torch.from_file(self.path, size=self.size, dtype=torch.uint8, device="cpu")
        return [
            (name, data[at : at + shape.numel() * dtype.itemsize].view(dtype).view(shape))
            for name, dtype, shape, at in self.entries
        ]


@contextmanager
def pack(weights: Iterable[tuple[str, Tensor]]) -> Iterator[Parcel]:
    # A file without a name needs no room in /dev/shm, and outlives no killed process.
    with os.fdopen(os.memfd_create("baton-weights"), "wb") as file:
        entries = []
        for name, tensor in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            entries.append((name, tensor.dtype, tensor.shape, file.tell()))
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        yield Parcel(f"/proc/{os.getpid()}/fd/{file.fileno()}", file.tell(), entries)
