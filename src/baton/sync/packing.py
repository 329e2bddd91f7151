"""Fill buckets from a trainer's tensors, gathering no more of a sharded one than a bucket holds."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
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
        split = {axis: how for axis, how in enumerate(tensor.placements) if not how.is_replicate()}
        if not split:
            read(tensor.to_local(), piece.start, flat)
        elif [(type(how), getattr(how, "dim", None)) for how in split.values()] == [(Shard, 0)]:
            return self._gather_rows(tensor, tensor.device_mesh.get_group(*split), piece, flat)
        elif self._on_all or 0 in tensor.device_mesh.mesh:
            if self._whole is None:
                self._whole = tensor.full_tensor()
            read(self._whole, piece.start, flat)
            if piece.stop == tensor.numel():
                self._whole = None
        return []

    def _gather_rows(self, tensor: DTensor, group: Any, piece: Piece, flat: Tensor) -> list[Any]:
        """FSDP2's layout: each rank has one run of elements, which goes straight to its place."""
        owners, me = dist.get_process_group_ranks(group), dist.get_rank()
        if not self._on_all and 0 not in owners:
            return []  # another copy of the model
        share = -(-tensor.shape[0] // len(owners)) * prod(tensor.shape[1:])
        transfers = []
        for index, owner in enumerate(owners):
            start, stop = max(piece.start, index * share), min(piece.stop, (index + 1) * share)
            if start >= stop:
                continue
            part = flat[start - piece.start : stop - piece.start]
            if owner == me:
                read(tensor.to_local(), start - index * share, part)
            data = part.view(torch.uint8)
            if self._on_all:
                transfers.append(dist.broadcast(data, owner, group, async_op=True))
            elif me == owner != 0:
                transfers.append(dist.isend(data, 0, group))
            elif me == 0 != owner:
                transfers.append(dist.irecv(data, owner, group))
        return transfers
