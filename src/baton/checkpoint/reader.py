"""Open a stored checkpoint, verify it, and copy its tensors into others."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    Metadata,
    ReadItem,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from xxhash import xxh3_128, xxh3_128_hexdigest

from baton.checkpoint.format import (
    DESCRIPTION,
    DTYPE_OF,
    PIECE_BYTES,
    STATE,
    decode,
    read_manifest,
    shard_name,
    state_folders,
)
from baton.checkpoint.paths import ReadInto, StoragePath
from baton.errors import CheckpointError, DamagedCheckpointError
from baton.support.retry import report_progress


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """What stands for a tensor in a stored state dict, until `Checkpoint.fill` reads it."""

    name: str
    dtype: torch.dtype
    shape: torch.Size

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


class Checkpoint:
    """A checkpoint in storage. Opening it checks the manifest and the files' sizes."""

    def __init__(self, place: StoragePath) -> None:
        self.place = place
        manifest = read_manifest(place)
        if manifest is None and state_folders(place):
            raise DamagedCheckpointError(f"The checkpoint {place} was never finished.")
        if manifest is None:
            raise CheckpointError(
                f"There is no checkpoint at {place}. Name a folder that holds a manifest.json."
            )
        self.manifest, self._folder = manifest, place / manifest.folder
        for name, info in manifest.files.items():
            try:
                size = (self._folder / name).size()
            except FileNotFoundError:
                raise self._damaged(f"{name} is missing") from None
            if size != info.size:
                raise self._damaged(f"{name} has {size:,} bytes, not {info.size:,}")

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check the files' checksums. Each of `ranks` takes its share of the files."""
        for name, (size, checksum) in list(self.manifest.files.items())[rank::ranks]:
            digest, buffer = xxh3_128(), memoryview(bytearray(min(size, PIECE_BYTES)))
            with (self._folder / name).reading() as read_into:
                for start in range(0, size, PIECE_BYTES):
                    piece = buffer[: size - start]
                    read_into(start, piece)
                    digest.update(piece)
                    report_progress()
            if digest.hexdigest() != checksum:
                raise self._damaged(f"{name} does not match its checksum")

    @property
    def parts(self) -> list[str]:
        return list(self._state["parts"])

    def part(self, name: str) -> Any:
        """A part's state dict, with a `StoredTensor` for each tensor. Tied ones are equal."""
        return decode(self._state["parts"][name], self._describe)

    def random_state(self, rank: int) -> dict[str, Any] | None:
        states = self._state["random"]
        return decode(states[rank], self._describe) if rank < len(states) else None

    def description(self) -> dict[str, bytes]:
        """The model's config and tokenizer files."""
        names = [name for name in self.manifest.files if name.startswith(DESCRIPTION)]
        return {name.removeprefix(DESCRIPTION): self._read(name) for name in names}

    @torch.no_grad()
    def fill(self, pairs: Sequence[tuple[StoredTensor, Tensor]]) -> None:
        """Copy stored tensors into others of their shape, however either side is sharded."""
        entries = {str(n): self._state["tensors"][s.name] for n, (s, _) in enumerate(pairs)}
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(
            {str(n): target for n, (_, target) in enumerate(pairs)},
            Metadata({key: _metadata(entry) for key, entry in entries.items()}),
        )
        by_shard = defaultdict(list)
        for item in planner.create_local_plan().items:
            entry = entries[item.storage_index.fqn]
            chunk = entry["chunks"][item.storage_index.index]
            by_shard[chunk["rank"]].append((item, chunk, DTYPE_OF[entry["dtype"]]))
        for rank, reads in by_shard.items():
            with (self._folder / shard_name(rank)).reading() as read_into:
                for item, chunk, dtype in sorted(reads, key=lambda read: read[1]["start"]):
                    target = torch.atleast_1d(planner.resolve_tensor(item))
                    for row, values in _rows(read_into, item, chunk, dtype):
                        target[row : row + len(values)].copy_(values)
                        report_progress()

    @cached_property
    def _state(self) -> dict[str, Any]:
        return json.loads(self._read(STATE))

    def _describe(self, name: str) -> StoredTensor:
        entry = self._state["tensors"][name]
        return StoredTensor(name, DTYPE_OF[entry["dtype"]], torch.Size(entry["shape"]))

    def _read(self, name: str) -> bytes:
        data = (self._folder / name).read()
        if xxh3_128_hexdigest(data) != self.manifest.files[name].checksum:
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def _damaged(self, cause: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"The checkpoint {self.place} is damaged: {cause}.")


def _metadata(entry: dict[str, Any]) -> TensorStorageMetadata:
    chunks = [
        ChunkStorageMetadata(torch.Size(chunk["offset"]), torch.Size(chunk["shape"]))
        for chunk in entry["chunks"]
    ]
    properties = TensorProperties(DTYPE_OF[entry["dtype"]])
    return TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)


def _rows(
    read_into: ReadInto, item: ReadItem, chunk: dict[str, Any], dtype: torch.dtype
) -> Iterator[tuple[int, Tensor]]:
    """The wanted block of a chunk, a few rows at a time, with the number of the first."""
    if not all(item.lengths):
        return
    (first, *offsets), (count, *lengths) = item.storage_offsets or (0,), item.lengths or (1,)
    row_shape = chunk["shape"][1:]
    row_bytes = math.prod(row_shape) * dtype.itemsize
    at_once = max(PIECE_BYTES // row_bytes, 1)
    for row in range(0, count, at_once):
        rows = min(at_once, count - row)
        raw = torch.empty(rows * row_bytes, dtype=torch.uint8, device="cpu")
        read_into(chunk["start"] + (first + row) * row_bytes, raw.numpy().data)
        values = raw.view(dtype).view(rows, *row_shape)
        for dim, (offset, length) in enumerate(zip(offsets, lengths, strict=True), 1):
            values = values.narrow(dim, offset, length)
        yield row, values
