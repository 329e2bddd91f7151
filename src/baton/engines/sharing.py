"""How tensors reach an engine's processes: through host memory, or on the device."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.device.ipc import IpcHandle
from baton.errors import SyncError
from baton.sync.packing import checksum

_ALIGNMENT = 64
_Entry = tuple[str, torch.dtype, torch.Size, int]  # the last is an offset in bytes


def unpack(data: Tensor, entries: Iterable[_Entry]) -> list[tuple[str, Tensor]]:
    """The tensors, as views of their bytes."""
    return [
        (name, data[at : at + shape.numel() * dtype.itemsize].view(dtype).view(shape))
        for name, dtype, shape, at in entries
    ]


@dataclass(frozen=True, slots=True)
class SharedTensors:
    """A handle on tensors in shared memory, which any number of an engine's processes can map."""

    path: str
    size: int
    entries: list[_Entry]

    def open(self) -> list[tuple[str, Tensor]]:
        """The tensors stay valid for as long as they are held: the memory is never used again."""
        data = torch.from_file(self.path, size=self.size, dtype=torch.uint8, device="cpu")
        return unpack(data, self.entries)


@contextmanager
def share(weights: Iterable[tuple[str, Tensor]]) -> Iterator[SharedTensors]:
    """Copy `weights` into shared memory, which can be opened until the block ends."""
    # A file without a name needs no room in /dev/shm, and outlives no killed process.
    with os.fdopen(os.memfd_create("baton-weights"), "wb") as file:
        entries = []
        for name, tensor in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            entries.append((name, tensor.dtype, tensor.shape, file.tell()))
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        yield SharedTensors(f"/proc/{os.getpid()}/fd/{file.fileno()}", file.tell(), entries)


@dataclass(frozen=True, slots=True)
class DeviceTensors:
    """A handle on tensors in a device's memory, for one process on that device to copy."""

    handle: IpcHandle
    size: int
    entries: list[_Entry]
    checksum: int

    def copy(self, device: torch.device) -> Tensor:
        """Their bytes. An engine holds tensors from one call to the next, so views will not do."""
        mapped = self.handle.open(device)
        data = mapped.clone()
        self.check(data)  # this waits for the copy, after which the sender may reuse its memory
        return data

    def check(self, data: Tensor) -> None:
        if _checksum(data) != self.checksum:
            raise SyncError(
                f"The checksum of the bucket with {self.entries[0][0]} changed on its way to the "
                "engine's process."
            )


@contextmanager
def share_on_device(
    weights: Iterable[tuple[str, Tensor]], device: torch.device
) -> Iterator[DeviceTensors]:
    """Copy `weights` into one block on `device`, which can be copied until the block ends."""
    weights, entries, size = list(weights), [], 0
    for name, tensor in weights:
        entries.append((name, tensor.dtype, tensor.shape, size))
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    data = torch.empty(size, dtype=torch.uint8, device=device)
    for (_, place), (_, tensor) in zip(unpack(data, entries), weights, strict=True):
        place.copy_(tensor.detach())
    expected = _checksum(data)  # this waits for the copies
    yield DeviceTensors(IpcHandle.of(data), size, entries, expected)


def _checksum(data: Tensor) -> int:
    return int(checksum(data, on_host=data.is_cpu))
