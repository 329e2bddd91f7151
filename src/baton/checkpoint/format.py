"""The file whose arrival makes a checkpoint exist. docs/checkpoint-format.md describes it."""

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
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

from baton.checkpoint.storage import Pieces, StoragePath
from baton.controller import Worker
from baton.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"
PIECE_BYTES = 2**24
_STATE_FOLDER = re.compile(r"state-[0-9a-f]{16}")


class FileInfo(NamedTuple):
    size: int
    checksum: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    step: int
    interim: bool  # goes once two later checkpoints exist
    folder: str
    files: dict[str, FileInfo]

    def to_bytes(self) -> bytes:
        files = {name: info._asdict() for name, info in self.files.items()}
        fields = {"format": FORMAT, "baton": version("baton-rl"), **asdict(self), "files": files}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode()


def new_state_folder() -> str:
    """Each save has its own, so that it never touches the files of the one that it replaces."""
    return f"state-{int(time.time()):08x}{secrets.token_hex(4)}"


def state_folders(place: StoragePath) -> list[str]:
    """Oldest first. A place that has one was written by baton."""
    return [name for name in place.names() if _STATE_FOLDER.fullmatch(name)]


def read_manifest(place: StoragePath) -> Manifest | None:
    """None where no save has ended."""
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


def write_file(place: StoragePath, pieces: Pieces) -> FileInfo:
    info = FileInfo(0, "")

    def measured() -> Iterator[bytes | memoryview]:
        nonlocal info
        digest, size = xxh3_128(), 0
        for piece in pieces():
            digest.update(piece)
            size += len(piece)
            Worker.report_progress()
            yield piece
        info = FileInfo(size, digest.hexdigest())

    place.write(measured)
    return info


def checksum_of(place: StoragePath, size: int) -> str:
    digest, buffer = xxh3_128(), memoryview(bytearray(min(size, PIECE_BYTES)))
    with place.reading() as read_into:
        for start in range(0, size, PIECE_BYTES):
            piece = buffer[: size - start]
            read_into(start, piece)
            digest.update(piece)
            Worker.report_progress()
    return digest.hexdigest()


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
        if not _STATE_FOLDER.fullmatch(fields["folder"]) or any(map(_leads_out, files)):
            raise ValueError
        step, interim, folder = fields["step"], fields["interim"], fields["folder"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpointError(
            f"The checkpoint {place} is damaged: {MANIFEST} does not match its checksum."
        ) from None
    return Manifest(step=step, interim=interim, folder=folder, files=files)


def _leads_out(name: str) -> bool:
    return bool({"", ".."} & set(name.split("/")))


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
    """Tensors go into `table`, or without one into the JSON itself."""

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
    """`tensor` gives what stands in for the stored tensor of that name."""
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
class TensorChunk:
    name: str  # of the whole tensor
    offset: tuple[int, ...]  # of its first element in there
    values: Tensor


class ShardFile:
    def __init__(self, chunks: list[TensorChunk]) -> None:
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
