"""Checkpoint format 1: the manifest, state dicts as JSON, and a rank's shard file.

docs/checkpoint-manager.md describes it. It holds no pickles, so reading it runs no code.
"""

import json
import logging
import math
import mmap
import re
import secrets
import struct
import time
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from baton.checkpoint.paths import StoragePath
from baton.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST, STATE = "manifest.json", "state.json"
DESCRIPTION = "description/"  # the model's config and tokenizer
PIECE_BYTES = 2**24
_STATE_FOLDER = re.compile(r"state-[0-9a-f]{16}")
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


class FileInfo(NamedTuple):
    """A file's entry in the manifest."""

    size: int
    checksum: str


class Manifest(NamedTuple):
    """The list of a checkpoint's files. The checkpoint exists once it has arrived."""

    step: int
    interim: bool  # goes once two later checkpoints exist
    folder: str
    files: dict[str, FileInfo]

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, "baton": version("baton-rl"), **self._asdict()}
        fields["files"] = {name: info._asdict() for name, info in self.files.items()}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()


def new_state_folder() -> str:
    """The name of a save's own folder, so that it never touches the one that it replaces."""
    return f"state-{int(time.time()):08x}{secrets.token_hex(4)}"


def state_folders(place: StoragePath) -> list[str]:
    """The names of the saves' folders, oldest first. A place with one was written by baton."""
    return [name for name in place.names() if _STATE_FOLDER.fullmatch(name)]


def read_manifest(place: StoragePath) -> Manifest | None:
    """The checkpoint's manifest, or None where no save has ended."""
    try:
        return _parse((place / MANIFEST).read(), place)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DamagedCheckpointError:
        # Storage that cannot replace a file at a stroke may have torn it.
        for folder in reversed(state_folders(place)):
            with suppress(FileNotFoundError, DamagedCheckpointError):
                manifest = _parse((place / folder / MANIFEST).read(), place)
                logger.warning("%s is damaged, so its copy is used.", place / MANIFEST)
                return manifest
        raise


def _parse(data: bytes, place: StoragePath) -> Manifest:
    try:
        fields = json.loads(data)
        # First, or a flipped bit in the format's number would pass for a later release.
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError
        if fields["format"] > FORMAT:
            raise CheckpointError(
                f"The checkpoint {place} has format {fields['format']}, and this baton reads up "
                f"to {FORMAT}. Upgrade baton."
            )
        files = {name: FileInfo(**info) for name, info in fields["files"].items()}
        leads_out = any({"", ".."} & set(name.split("/")) for name in files)
        if leads_out or not _STATE_FOLDER.fullmatch(fields["folder"]):
            raise ValueError
        return Manifest(fields["step"], fields["interim"], fields["folder"], files)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpointError(
            f"The checkpoint {place} is damaged: {MANIFEST} does not match its checksum."
        ) from None


def _checksum(fields: dict[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


class TensorTable(dict[str, Tensor]):
    """Tensors by the path at which each was first met."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def add(self, path: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            while path in self:  # the keys 1 and "1"
                path += "'"
            self[path], self._names[id(tensor)] = tensor, path
        return self._names[id(tensor)]


def encode(value: Any, path: str, table: TensorTable | None = None) -> Any:
    """A value as JSON, with `{"$tag": ...}` for other types. Tensors go into `table`, if given."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", table) for index, item in enumerate(items)]

    match value:
        case np.generic() if value.dtype.kind in "biufU" and value.dtype.char != "g":  # longdouble
            return encode(value.item(), path)
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case Tensor() if table is not None:
            return {"$tensor": table.add(path, value)}
        case Tensor():
            return {"$small_tensor": encode(value.cpu().numpy(), path)}
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"$array": [value.dtype.str, value.shape, b64encode(value.tobytes()).decode()]}
        case bytes():
            return {"$bytes": b64encode(value).decode()}
        case list():
            return each(value)
        case tuple():
            return {"$tuple": each(value)}
        case set():
            return {"$set": each(value)}
        case Counter():
            return {"$counter": encode(dict(value), path, table)}
        case Mapping():
            items = {key: encode(item, f"{path}/{key}", table) for key, item in value.items()}
            if all(isinstance(key, str) and not key.startswith("$") for key in items):
                return items
            return {"$dict": [[encode(key, path), item] for key, item in items.items()]}
    raise CheckpointError(
        f"Cannot save {path}, which is of type {type(value).__name__}. A checkpoint holds no "
        "pickles: have state_dict() give tensors, arrays, numbers, text, bytes and containers."
    )


def decode(tree: Any, tensor: Callable[[str], Any]) -> Any:
    """The value that `encode` was given, with `tensor(name)` for each tensor of the table."""
    match tree:
        case list():
            return [decode(item, tensor) for item in tree]
        case {"$tensor": name}:
            return tensor(name)
        case {"$small_tensor": array}:
            return torch.from_numpy(decode(array, tensor))
        case {"$array": [dtype, shape, data]}:
            return np.frombuffer(b64decode(data), dtype).reshape(shape).copy()
        case {"$float": text}:
            return float(text)
        case {"$bytes": data}:
            return b64decode(data)
        case {"$tuple": items}:
            return tuple(decode(items, tensor))
        case {"$set": items}:
            return set(decode(items, tensor))
        case {"$counter": counts}:
            return Counter(decode(counts, tensor))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensor))
        case dict():
            return {key: decode(item, tensor) for key, item in tree.items()}
    return tree


def shard_name(rank: int) -> str:
    return f"shard_{rank}.safetensors"


def safetensors_header(tensors: Mapping[str, Any], **first: Any) -> tuple[bytes, list[int]]:
    """What a safetensors file begins with, and the offsets after it at which each tensor begins.

    The tensors need only a `dtype` and a `shape`. One more offset gives the end of the last.
    """
    header, offsets = first, [0]
    for name, tensor in tensors.items():
        dtype, shape = tensor.dtype, tensor.shape
        offsets.append(offsets[-1] + shape.numel() * dtype.itemsize)
        header[name] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": offsets[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, offsets


def tensor_bytes(tensor: Tensor) -> Iterator[memoryview]:
    """The row-major bytes of a tensor that is not empty, in host memory, a piece at a time."""
    for piece in tensor.reshape(-1).split(PIECE_BYTES // tensor.itemsize):
        dense = piece.cpu().contiguous()
        # Tensor.numpy() would fix the storage's size for good, and offloading frees it.
        yield np.from_dlpack(dense.as_strided(dense.shape, (1,)).view(torch.uint8)).data


class ShardFile:
    """One rank's safetensors file, which is streamed so that it never is in memory twice."""

    def __init__(self, chunks: list[tuple[str, tuple[int, ...], Tensor]]) -> None:
        """A chunk is a tensor's name, the offset of a block in that tensor, and the block."""
        # The widest come first, so that each lies at a multiple of its width.
        chunks, blocks = sorted(chunks, key=lambda chunk: -chunk[2].itemsize), {}
        for name, offset, values in chunks:
            if values.dtype not in DTYPES or values.layout != torch.strided or values.is_meta:
                raise CheckpointError(
                    f"Cannot save {name}, a {values.layout} tensor of {values.dtype} on "
                    f"{values.device}. A checkpoint holds dense tensors of the common dtypes."
                )
            blocks[f"{name}@{','.join(map(str, offset))}" if any(offset) else name] = values
        self._header, (*self._starts, self.nbytes) = safetensors_header(blocks)
        self._blocks = list(blocks.values())
        # For state.json: each chunk's tensor, and where it lies in that tensor and in the file.
        self.index = [
            (name, {"offset": offset, "shape": tuple(values.shape), "start": len(self._header) + n})
            for (name, offset, values), n in zip(chunks, self._starts, strict=True)
        ]

    def snapshot(self) -> None:
        """Take a copy in host memory, so that the tensors are free to change."""
        memory = mmap.mmap(-1, max(self.nbytes, 1), flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # page faults would take longer than the copy
            memory.madvise(mmap.MADV_HUGEPAGE)
        flat = torch.frombuffer(memory, dtype=torch.uint8)
        for n, (values, start) in enumerate(zip(self._blocks, self._starts, strict=True)):
            if values.numel():
                room = flat[start : start + values.nbytes].view(values.dtype)
                self._blocks[n] = room.view(values.shape).copy_(values)

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self._header
        for values in self._blocks:
            if values.numel():
                yield from tensor_bytes(values)
