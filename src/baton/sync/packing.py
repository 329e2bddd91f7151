"""Fill buckets from a trainer's tensors, gathering no more of a sharded one than a bucket holds."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from baton.controller import Worker
from baton.sync.buckets import Bucket, Piece, read


class Packer:
    """Every rank packs the same buckets in order. They come out whole on rank 0, or `on_all`."""

    def __init__(self, tensors: Mapping[str, Tensor], rank: int, *, on_all: bool) -> None:
        self.tensors = tensors
        self._on_all = on_all
        self._collects = on_all or rank == 0
        self._whole: Tensor | None = None

    def pack(self, bucket: Bucket, buffer: Tensor) -> None:
        transfers = []
        for piece in bucket:
            tensor, flat = self.tensors[piece.name].detach(), piece.within(buffer)
            if not isinstance(tensor, DTensor):
                if self._collects:
                    read(tensor, piece.start, flat)
            elif tensor.device.type == flat.device.type:
                transfers += self._gather(tensor, piece, flat)
            else:  # the mesh's back end reaches only its own kind of device
                staged = torch.empty_like(flat, device=tensor.device)
                for transfer in self._gather(tensor, piece, staged):
                    transfer.wait()
                flat.copy_(staged)
        for transfer in transfers:
            transfer.wait()
        Worker.report_progress()

    def _gather(self, tensor: DTensor, piece: Piece, flat: Tensor) -> list[Any]:
        mesh, placements = tensor.device_mesh, tensor.placements
        split = {axis: how for axis, how in enumerate(placements) if not how.is_replicate()}
        if not split:
            read(tensor.to_local(), piece.start, flat)
        elif all(type(how) is Shard and how.dim == 0 for how in split.values()):
            return self._gather_rows(tensor, list(split), piece, flat)
        elif self._on_all or 0 in _holders(mesh, list(split)):
            if self._whole is None:
                self._whole = tensor.full_tensor()
            read(self._whole, piece.start, flat)
            if piece.stop == tensor.numel():
                self._whole = None
        return []

    def _gather_rows(
        self, tensor: DTensor, axes: list[int], piece: Piece, flat: Tensor
    ) -> list[Any]:
        """Each rank has one run of elements, as under FSDP2, which goes straight to its place."""
        mesh, me, width = tensor.device_mesh, dist.get_rank(), prod(tensor.shape[1:])
        holders = _holders(mesh, axes)
        if not self._on_all and 0 not in holders:
            return []  # another copy of the model
        group = mesh.get_group(*axes) if len(axes) == 1 else None
        own = tuple(mesh.get_local_rank(axis) for axis in axes)
        transfers: list[Any] = []
        for place, first, end in _runs(holders.shape, 0, tensor.shape[0]):
            start, stop = max(piece.start, first * width), min(piece.stop, end * width)
            if start >= stop:
                continue
            part, owner = flat[start - piece.start : stop - piece.start], int(holders[place])
            if owner == me:
                read(tensor.to_local(), start - first * width, part)
            data = part.view(torch.uint8)
            if not self._on_all:
                if me == owner != 0:
                    transfers.append(dist.isend(data, 0, group))
                elif me == 0 != owner:
                    transfers.append(dist.irecv(data, owner, group))
                continue
            for level in reversed(range(len(axes))):  # along one axis after the other
                if own[:level] == place[:level]:
                    source = int(holders[(*place[: level + 1], *own[level + 1 :])])
                    along = mesh.get_group(axes[level])
                    transfers.append(dist.broadcast(data, source, along, async_op=not level))
        return [transfer for transfer in transfers if transfer is not None]


def _holders(mesh: DeviceMesh, axes: list[int]) -> Tensor:
    """The ranks that have one copy between them, this one among them."""
    at = [slice(None) if axis in axes else mesh.get_local_rank(axis) for axis in range(mesh.ndim)]
    return mesh.mesh[tuple(at)]


def _runs(sizes: Sequence[int], first: int, end: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Each place's rows, where every axis cuts what the one before it has left."""
    if not sizes:
        yield (), first, end
        return
    share = -(-(end - first) // sizes[0])
    for index in range(sizes[0]):
        start, stop = (min(first + n * share, end) for n in (index, index + 1))
        yield from (((index, *place), a, b) for place, a, b in _runs(sizes[1:], start, stop))
