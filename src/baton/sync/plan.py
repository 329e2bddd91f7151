"""The plan of a weight sync: which tensors travel, and where each lies in buckets of bytes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from baton.device import get_device_name
from baton.errors import SyncError, suggestion
from baton.sync.transports import TransportSettings

ALIGNMENT = 16  # bytes; a multiple of every dtype's size
_LARGE_BYTES = 2**17  # from here on, a message of its own costs less than a copy
PieceKey = tuple[str, int, int, torch.dtype]


class TensorEntry(NamedTuple):
    """A tensor that travels."""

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
    changes: int | None = None  # how many elements its delta has, if it travels as one

    @property
    def key(self) -> PieceKey:
        """What it is from one hand-over to the next."""
        return self[:4]

    @property
    def nbytes(self) -> int:
        count = self.stop - self.start if self.changes is None else 2 * self.changes
        return count * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    @property
    def may_be_delta(self) -> bool:
        return self.dtype.itemsize == 2 and self.stop > self.start

    @property
    def is_large(self) -> bool:
        return self.nbytes >= _LARGE_BYTES

    def within(self, buffer: Tensor) -> Tensor:
        """Its elements [stop - start] or its delta, as a view of a bucket's bytes."""
        return buffer[self.offset : self.end].view(self.dtype)


Bucket = list[Piece]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lay_out(entries: Iterable[TensorEntry], bucket_bytes: int) -> list[Bucket]:
    """The tensors' pieces, in buckets. Only a tensor that is larger than a bucket is cut."""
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
            used += aligned(size)
    return buckets


@dataclass(frozen=True, slots=True, kw_only=True)
class TransferPlan:
    """The tensors that travel. Each side works the same buckets out of it for itself."""

    entries: tuple[TensorEntry, ...]
    transport: TransportSettings
    on_host: bool  # whether no member has an accelerator
    senders: int = 1  # the trainer's first so many ranks take the buckets in turn
    exchanges: bool = False  # whether the trainer's ranks are torch.distributed's, in that order
    kept: frozenset[int] = frozenset()  # the buckets that both sides keep, for the next deltas
    changes: Mapping[int, Sequence[int | None]] = field(default_factory=dict)  # by bucket and piece

    @property
    def has_deltas(self) -> bool:
        return any(count is not None for counts in self.changes.values() for count in counts)

    def buckets(self) -> list[Bucket]:
        """As they travel: each delta takes its piece's place, and the others move up."""
        buckets = lay_out(self.entries, self.transport.bucket_bytes)
        for index, counts in self.changes.items():
            used, bucket = 0, buckets[index]
            for place, count in enumerate(counts):
                bucket[place] = bucket[place]._replace(offset=used, changes=count)
                used += aligned(bucket[place].nbytes)
        return buckets

    def sender_of(self, bucket: int) -> int:
        return bucket % self.senders

    def rounds(self) -> list[dict[int, Bucket]]:
        """Runs of one bucket for each sender, by their numbers."""
        numbered = list(enumerate(self.buckets()))
        return [dict(numbered[at:][: self.senders]) for at in range(0, len(numbered), self.senders)]


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    tied_to: str  # the first name of this very tensor, which may be its own


@dataclass(frozen=True, slots=True, kw_only=True)
class Inventory:
    """The tensors that one rank offers or expects, without their values."""

    specs: Mapping[str, TensorSpec]
    stamps: Mapping[str, str] = field(default_factory=dict)  # of the frozen ones that it holds
    device: str = "cpu"  # the accelerator that this rank has, if any
    digest: str | None = None  # of the hand-over that it holds, if deltas may build on that
    room: float = inf  # bytes for copies on the host, if it needs any


class Offer(NamedTuple):
    """What one of the trainer's ranks has to say before a hand-over to other groups."""

    inventory: Inventory | None  # rank 0's
    room: int  # bytes for a snapshot on the host
    exchanges: bool  # see `TransferPlan`
    may_send: bool  # whether the buckets that it would gather are sure to equal rank 0's


def take_inventory(tensors: Mapping[str, Tensor], stamps: Mapping[str, str]) -> Inventory:
    specs = {}
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        shape = tuple(tensor.shape)
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        address = 0 if local.is_meta else local.data_ptr()
        place = (address, local.device, shape, local.stride(), local.dtype) if address else name
        specs[name] = TensorSpec(shape, tensor.dtype, first.setdefault(place, name))
    return Inventory(specs=specs, stamps=stamps, device=get_device_name() if specs else "cpu")


def entries_for(pairs: Sequence[tuple[Inventory, Inventory]]) -> tuple[TensorEntry, ...]:
    """What a replica needs, given the offer and the expectation for each rank that receives."""
    if not pairs:
        raise SyncError("weights_to_fill() is empty on every rank. One at least must take weights.")
    entries: dict[str, TensorEntry] = {}
    for offer, expected in pairs:
        _check(offer.specs, expected.specs)
        for name, source in offer.specs.items():
            shape, dtype, tied_to = expected.specs[name]
            is_held = name in offer.stamps and offer.stamps[name] == expected.stamps.get(name)
            is_twin = tied_to != name and source.tied_to == offer.specs[tied_to].tied_to
            if is_held or is_twin:
                continue
            other = entries.setdefault(name, TensorEntry(name, prod(shape), dtype)).dtype
            if other != dtype:
                raise SyncError(
                    f"Its ranks expect {name} as {other} and as {dtype}. Give them one dtype."
                )
    return tuple(entries.values())


def check_sums(plan: TransferPlan, sent: Sequence[int], found: Sequence[int], rank: int) -> None:
    """Raise unless each piece's checksum on a replica's `rank` is the trainer's."""
    if sent == found:
        return
    pieces = [piece for bucket in plan.buckets() for piece in bucket]
    wrong = {p.name: None for p, a, b in zip(pieces, sent, found, strict=True) if a != b}
    raise SyncError(
        f"On its rank {rank} the checksum of {_listed(wrong)} differs from the trainer's. The "
        "bytes changed on the way, or the replica ties weights that differ in the trainer."
    )


def _check(offered: Mapping[str, TensorSpec], expected: Mapping[str, TensorSpec]) -> None:
    missing = [name for name in expected if name not in offered]
    extra = [name for name in offered if name not in expected]
    if missing or extra:
        text = f"It expects {_listed(missing)}, which the trainer does not send. " * bool(missing)
        text += f"The trainer sends {_listed(extra)}, which it does not expect. " * bool(extra)
        hint = suggestion(missing[0], extra) if missing else ""
        raise SyncError(f"{text}Give weights_to_send() and weights_to_fill() the same names.{hint}")
    for name, (shape, dtype, _) in offered.items():
        own = expected[name]
        converts = dtype.is_floating_point and own.dtype.is_floating_point
        if shape != own.shape or not (converts or dtype == own.dtype):
            raise SyncError(
                f"It expects {name} with shape {own.shape} in {own.dtype}, but the trainer's has "
                f"shape {shape} in {dtype}. Build both from one model config."
            )


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(list(names)[:5]) + more
