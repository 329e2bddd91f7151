"""Copy tensors into buckets and out of them, and checksum each piece.

A `buffer` is a bucket's bytes, [bucket_bytes] in uint8, and a `flat` is one piece's elements.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from baton.support.retry import report_progress
from baton.sync import deltas
from baton.sync.plan import Bucket, Piece, PieceKey, TransferPlan

_ROW_WORDS = 1024
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


class BucketPacker:
    """Fills buckets on all of a trainer's ranks, which must pack the same ones in order."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._whole: Tensor | None = None

    def pack(self, bucket: Bucket, buffer: Tensor) -> None:
        transfers = []
        for piece in bucket:
            tensor, flat = self._tensors[piece.name].detach(), piece.within(buffer)
            if not isinstance(tensor, DTensor):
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
        report_progress()

    def _gather(self, tensor: DTensor, piece: Piece, flat: Tensor) -> list[Any]:
        split = {axis: how for axis, how in enumerate(tensor.placements) if not how.is_replicate()}
        if not split:
            read(tensor.to_local(), piece.start, flat)
        elif all(type(how) is Shard and how.dim == 0 for how in split.values()):
            return self._gather_rows(tensor, list(split), piece, flat)
        else:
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
        holders = holders_of(mesh, axes)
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
            for level in reversed(range(len(axes))):  # along one axis after the other
                if own[:level] == place[:level]:
                    source = int(holders[(*place[: level + 1], *own[level + 1 :])])
                    along = mesh.get_group(axes[level])
                    transfers.append(dist.broadcast(data, source, along, async_op=not level))
        return [transfer for transfer in transfers if transfer is not None]


def holders_of(mesh: DeviceMesh, axes: list[int]) -> Tensor:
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


class BucketUnpacker:
    """Empties buckets into a replica's tensors, and checksums each piece where it ends up.

    After a failure it ignores further buckets, as the others in a collective still need them.
    """

    def __init__(
        self,
        targets: Mapping[str, Tensor],
        plan: TransferPlan,
        load: Callable[..., Awaitable[None]],
        copies: dict[PieceKey, Tensor],
    ) -> None:
        """`copies` has what went to `load`, on the host, for the buckets that the plan keeps."""
        # Names that the plan has for another rank's sake may be absent here.
        self._targets = {name: targets[name] for name, _, _ in plan.entries if name in targets}
        self._on_host = plan.on_host
        self._load, self._copies = load, copies
        buckets = plan.buckets() if plan.kept else []
        self._kept = {p.key for index in plan.kept for p in buckets[index] if p.may_be_delta}
        for key in copies.keys() - self._kept:
            del copies[key]
        self._sums: dict[Piece, int | Tensor] = {}
        self._joined: Tensor | None = None  # a tensor for `load` that is larger than a bucket
        self._error: Exception | None = None
        real = {name: each for name, each in self._targets.items() if not each.is_meta}
        storages = {name: each.untyped_storage().data_ptr() for name, each in real.items()}
        users = Counter(storages.values())
        self._may_overlap = {name for name, storage in storages.items() if users[storage] > 1}
        self.separate = {name: each for name, each in real.items() if name not in self._may_overlap}
        # A transport that writes to them directly would not tell what is cached from them.
        torch.autograd.graph.increment_version(list(self.separate.values()))

    async def take(self, bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]) -> None:
        """The pieces that are `placed` have arrived in their tensors, and the rest in `buffer`."""
        if self._error is None:
            try:
                if whole := self._unpack(bucket, buffer, placed):
                    await self._load(whole)
            except Exception as error:
                self._error = error
        report_progress()

    @torch.inference_mode()
    def finish(self, buffer: Tensor) -> list[int]:
        """Each piece's checksum. `buffer` is free to be used."""
        if self._error is not None:
            raise self._error
        for piece in self._sums:
            if piece.name in self._may_overlap:  # a later piece may have overwritten it
                scratch = buffer.view(piece.dtype)[: piece.stop - piece.start]
                self._sums[piece] = self._sum(self._targets[piece.name], piece, scratch)
        return list(map(int, self._sums.values()))

    @torch.inference_mode()
    def _unpack(
        self, bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]
    ) -> list[tuple[str, Tensor]]:
        """Return the tensors for `load` that this bucket completes."""
        whole = []
        for piece in bucket:
            flat, target = piece.within(buffer), self._targets.get(piece.name)
            if target is None or piece in placed:
                self._sums[piece] = checksum(placed.get(piece, flat), on_host=self._on_host)
                continue
            if not target.is_meta:
                flat = _store(target, piece, flat)
            else:
                target = self._assemble(piece, self._remembered(piece, flat), target.shape)
                if piece.stop == target.numel():
                    whole.append((piece.name, target))
                    self._joined = None
            is_early = piece.name in self._may_overlap
            self._sums[piece] = 0 if is_early else self._sum(target, piece, flat)
        return whole

    def _remembered(self, piece: Piece, arrived: Tensor) -> Tensor:
        """The elements of a piece for `load`, whose result a delta cannot be applied to."""
        if piece.key not in self._kept:
            return arrived
        if piece.key not in self._copies:  # if it is a delta, the checksum will differ
            size = piece.stop - piece.start
            self._copies[piece.key] = torch.zeros(size, dtype=piece.dtype, device="cpu")
        copy = self._copies[piece.key]
        if piece.changes is None:
            copy.copy_(arrived)
            return arrived
        deltas.apply(arrived, copy)
        return copy.to(arrived.device, copy=True)  # `load` may write to it

    def _assemble(self, piece: Piece, flat: Tensor, shape: torch.Size) -> Tensor:
        if flat.numel() == shape.numel():
            return flat.view(shape)
        if self._joined is None:
            self._joined = flat.new_empty(shape)
        write(self._joined, piece.start, flat)
        return self._joined

    def _sum(self, target: Tensor, piece: Piece, scratch: Tensor) -> int | Tensor:
        if target.is_contiguous():
            return checksum(target.view(-1)[piece.start : piece.stop], on_host=self._on_host)
        read(target, piece.start, scratch.zero_())
        return checksum(scratch, on_host=self._on_host)


def _store(target: Tensor, piece: Piece, arrived: Tensor) -> Tensor:
    """Write a piece or its delta. Returns its elements, as a copy if `target` is strided."""
    if piece.changes is None:
        write(target, piece.start, arrived)
        return arrived
    torch.autograd.graph.increment_version(target)  # a view of its bits would not
    if (flat := view_of(target, piece, target.device)) is not None:
        deltas.apply(arrived, flat)
        return flat
    flat = arrived.new_empty(piece.stop - piece.start)
    read(target, piece.start, flat)
    deltas.apply(arrived, flat)
    write(target, piece.start, flat)
    return flat


def view_of(tensor: Tensor, piece: Piece, device: torch.device) -> Tensor | None:
    """A piece's elements where they lie, if that is on `device` and just as they travel."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_contiguous()
    if is_plain and (tensor.device, tensor.dtype) == (device, piece.dtype):
        return tensor.detach().view(-1)[piece.start : piece.stop]
    return None


def read(tensor: Tensor, start: int, flat: Tensor) -> None:
    """Fill `flat` with the elements of `tensor` from `start` on."""
    for block, part in _blocks(tensor, start, flat):
        part.copy_(block)


def write(tensor: Tensor, start: int, flat: Tensor) -> None:
    """Copy `flat` to the elements of `tensor` from `start` on."""
    for block, part in _blocks(tensor, start, flat):
        block.copy_(part)


def _blocks(tensor: Tensor, start: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of both, since flattening a tensor that is not contiguous would copy it."""
    count = flat.numel()
    if tensor.is_contiguous():
        yield tensor.view(-1)[start : start + count], flat
        return
    row_size, done = tensor[0].numel(), 0
    while done < count:
        row, column = divmod(start + done, row_size)
        if column == 0 and (rows := (count - done) // row_size):
            block = tensor[row : row + rows]
            size = block.numel()
            yield block, flat[done : done + size].view(block.shape)
        else:
            size = min(row_size - column, count - done)
            yield from _blocks(tensor[row], column, flat[done : done + size])
        done += size


def checksum(flat: Tensor, *, on_host: bool) -> int | Tensor:
    """The checksum of a contiguous tensor. Both sides must agree on `on_host`, which is for CPUs.

    An accelerator's is a tensor: reading it waits for the device, so leave that until the end.
    """
    data = flat.view(torch.uint8)
    # Tensor.numpy() would fix the storage's size for good, and a colocated sampler frees it.
    return xxhash.xxh3_64_intdigest(np.from_dlpack(data).data) if on_host else _fold(data)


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
