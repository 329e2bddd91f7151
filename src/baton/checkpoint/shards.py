"""One rank's shard: a safetensors file that is streamed, so that it never is in memory twice."""

import json
import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.checkpoint.manifest import PIECE_BYTES
from baton.errors import CheckpointError

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.bool: "BOOL",
}
DTYPE_OF = {code: dtype for dtype, code in DTYPES.items()}


def shard_name(rank: int) -> str:
    return f"shard_{rank}.safetensors"


def header_bytes(header: dict[str, Any]) -> bytes:
    """What a safetensors file begins with."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@dataclass(frozen=True, slots=True)
class Chunk:
    name: str  # of the whole tensor
    offset: tuple[int, ...]  # of its first element in there
    values: Tensor


class Shard:
    def __init__(self, chunks: list[Chunk]) -> None:
        # The widest come first, so that each lies at a multiple of its width.
        self._chunks = sorted(chunks, key=lambda chunk: -chunk.values.itemsize)
        header: dict[str, Any] = {}
        self._starts, self.nbytes = [], 0
        for chunk in self._chunks:
            values, key = chunk.values, chunk.name
            if values.dtype not in DTYPES or values.layout != torch.strided or values.is_meta:
                raise CheckpointError(
                    f"Cannot save {key}, a {values.layout} tensor of {values.dtype} on "
                    f"{values.device}. A checkpoint holds dense tensors of the common dtypes."
                )
            if any(chunk.offset):
                key += f"@{','.join(map(str, chunk.offset))}"
            self._starts.append(self.nbytes)
            self.nbytes += values.nbytes
            header[key] = {
                "dtype": DTYPES[values.dtype],
                "shape": values.shape,
                "data_offsets": [self._starts[-1], self.nbytes],
            }
        self._header = header_bytes(header)

    def contents(self) -> list[tuple[str, dict[str, Any]]]:
        """Each chunk's tensor, and where the chunk lies in that tensor and in the file."""
        first = len(self._header)
        return [
            (c.name, {"offset": c.offset, "shape": tuple(c.values.shape), "start": first + start})
            for c, start in zip(self._chunks, self._starts, strict=True)
        ]

    def snapshot(self) -> None:
        """Take a copy in host memory, so that the tensors are free to change."""
        memory = mmap.mmap(-1, max(self.nbytes, 1), flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # page faults would take longer than the copy
            memory.madvise(mmap.MADV_HUGEPAGE)
        flat, copies = torch.frombuffer(memory, dtype=torch.uint8), []
        for chunk, start in zip(self._chunks, self._starts, strict=True):
            values = chunk.values
            if values.numel():
                room = flat[start : start + values.nbytes].view(values.dtype)
                values = room.view(values.shape).copy_(values)
            copies.append(replace(chunk, values=values))
        self._chunks = copies

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for chunk in self._chunks:
            if chunk.values.numel():
                for piece in chunk.values.reshape(-1).split(PIECE_BYTES // chunk.values.itemsize):
                    dense = piece.cpu().contiguous()
                    # Tensor.numpy() would fix the storage's size for good, and offloading frees it.
                    yield np.from_dlpack(dense.as_strided(dense.shape, (1,)).view(torch.uint8)).data
