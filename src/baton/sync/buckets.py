"""Lay tensors out in buckets of bytes. Each side works the same layout out for itself."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes; a multiple of every dtype's size
_LARGE_BYTES = 2**17  # from here on, a message of its own costs less than a copy


class Entry(NamedTuple):
    name: str
    numel: int
    dtype: torch.dtype  # the receiver's


class Piece(NamedTuple):
    """The elements from `start` to `stop` of a tensor, counted in row-major order."""

    name: str
    start: int
    stop: int
    dtype: torch.dtype
    offset: int  # in its bucket, in bytes

    @property
    def end(self) -> int:
        return self.offset + (self.stop - self.start) * self.dtype.itemsize

    @property
    def is_large(self) -> bool:
        return self.end - self.offset >= _LARGE_BYTES

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.end].view(self.dtype)


Bucket = list[Piece]


def lay_out(entries: Iterable[Entry], bucket_bytes: int) -> list[Bucket]:
    """Only a tensor that is larger than a bucket is cut."""
    buckets: list[Bucket] = []
    used = 0
    for name, numel, dtype in entries:
        step = bucket_bytes // dtype.itemsize
        for start in range(0, max(numel, 1), step):
            stop = min(start + step, numel)
            size = (stop - start) * dtype.itemsize
            if not buckets or used + size > bucket_bytes:
                buckets.append([])
                used = 0
            buckets[-1].append(Piece(name, start, stop, dtype, used))
            used += -(-size // ALIGNMENT) * ALIGNMENT
    return buckets


def in_place(bucket: Bucket, tensors: Mapping[str, Tensor]) -> dict[Piece, Tensor]:
    """The bytes of those large pieces that can travel from or to where they lie in host memory."""
    return {
        piece: tensor.detach().view(-1)[piece.start : piece.stop].view(torch.uint8)
        for piece in bucket
        if piece.is_large
        and (tensor := tensors.get(piece.name)) is not None
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == piece.dtype
        and tensor.is_contiguous()
    }


def messages(bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]) -> list[Tensor]:
    """Each large piece, and each run of small ones. Their sizes do not depend on `placed`."""
    parts = []
    for is_large, group in groupby(bucket, lambda piece: piece.is_large):
        run = list(group)
        if is_large:
            parts += [placed[p] if p in placed else buffer[p.offset : p.end] for p in run]
        elif run[-1].end > run[0].offset:
            parts.append(buffer[run[0].offset : run[-1].end])
    return parts


def read(tensor: Tensor, start: int, flat: Tensor) -> None:
    """Fill `flat` with the elements of `tensor` from `start` on."""
    for block, part in _blocks(tensor, start, flat):
        part.copy_(block)


def write(tensor: Tensor, start: int, flat: Tensor) -> None:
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
