"""Turn the trainers' shards into whole buckets, one on each rank that sends.

Were the shards themselves sent, a replica would have a piece to place for each tensor and rank.
This way no member's work grows with the number of ranks.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from baton.device.hardware import get_device
from baton.errors import SyncError
from baton.support.retry import report_progress
from baton.sync.packing import holders_of, read, view_of
from baton.sync.plan import Bucket, Piece, TransferPlan, aligned

Box = tuple[tuple[int, int], ...]  # a part of a tensor: its start and stop in each dimension
Parts = dict[
    int, list[tuple[Tensor, torch.dtype]]
]  # by the other rank, with the dtype to travel in


class BucketGatherer:
    """Gathers a round of buckets with one all-to-all. All ranks must take the same rounds.

    A bucket comes from the copy of the model that its sender is part of. Plain tensors are each
    sender's own if the `ranks_agree`, and otherwise rank 0's.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], rank: int, plan: TransferPlan, *, ranks_agree: bool
    ) -> None:
        self._tensors, self._rank, self._exchanges = tensors, rank, plan.exchanges
        self._reads_plain = ranks_agree or plan.senders == 1
        kinds = {t.device_mesh.device_type for t in tensors.values() if isinstance(t, DTensor)}
        self._device = get_device() if kinds - {"cpu"} else torch.device("cpu")
        self._layouts: dict[object, dict[int, Box]] = {}
        self._whole: dict[str, Tensor] = {}  # one at most

    @torch.no_grad()
    def gather(self, buckets: Mapping[int, Bucket], buffer: Tensor | None) -> dict[Piece, Tensor]:
        """The elements of this rank's pieces, in `buffer` or where they lie already.

        `buckets` is by sender, and only a sender needs a buffer.
        """
        own: dict[Piece, Tensor] = {}
        leaving: Parts = defaultdict(list)
        arriving: Parts = defaultdict(list)
        needs_exchange = False
        for sender, bucket in buckets.items():
            for piece in bucket:
                tensor, flat = self._tensors[piece.name].detach(), None
                if sender == self._rank:
                    assert buffer is not None
                    flat = own[piece] = piece.within(buffer)
                if shards := self._shards(tensor):
                    needs_exchange = True
                    if flat is not None or sender in shards or not isinstance(tensor, DTensor):
                        self._route(piece, tensor, shards, sender, flat, leaving, arriving)
                    continue
                whole = self._as_whole(piece, tensor)
                if flat is None:
                    continue
                if whole is tensor and (view := view_of(whole, piece, flat.device)) is not None:
                    own[piece] = view
                else:
                    read(whole, piece.start, flat)
        if needs_exchange:
            self._exchange(leaving, arriving)
        report_progress()
        return own

    def _shards(self, tensor: Tensor) -> dict[int, Box]:
        """What each rank of this copy of the model has. Empty if `_as_whole` serves."""
        if not isinstance(tensor, DTensor):
            return {} if self._reads_plain else {0: tuple((0, size) for size in tensor.shape)}
        cuts = {axis: how for axis, how in enumerate(tensor.placements) if not how.is_replicate()}
        dims = [how.dim for how in cuts.values() if type(how) is Shard]
        if not (self._exchanges and dims and len(dims) == len(cuts)):
            return {}
        key = tensor.device_mesh, tensor.placements, tensor.shape
        if key not in self._layouts:
            holders = holders_of(tensor.device_mesh, list(cuts))
            boxes = _cut(tuple((0, size) for size in tensor.shape), dims, holders.shape)
            self._layouts[key] = dict(zip(holders.flatten().tolist(), boxes, strict=True))
        return self._layouts[key]

    def _as_whole(self, piece: Piece, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if piece.name not in self._whole:
            self._whole.clear()
            self._whole[piece.name] = tensor.full_tensor()
        is_last = piece.stop == tensor.numel()
        return self._whole.pop(piece.name) if is_last else self._whole[piece.name]

    def _route(
        self,
        piece: Piece,
        tensor: Tensor,
        shards: Mapping[int, Box],
        sender: int,
        flat: Tensor | None,
        leaving: Parts,
        arriving: Parts,
    ) -> None:
        """Note which parts of a piece leave this rank or arrive here, and copy those that stay."""
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        held, done = shards.get(self._rank), 0
        if held is not None and prod(_sizes(held)) != local.numel():
            raise SyncError(
                f"{piece.name} from weights_to_send() has a shard of {list(local.shape)} on rank "
                f"{self._rank}, but its placements mean {_sizes(held)}. Cut it as torch.chunk does."
            )
        for box in _boxes(tensor.shape, piece.start, piece.stop):
            if flat is None:
                if held is not None and (part := _overlap(box, held)) is not None:
                    leaving[sender].append((_select(local, held, part), piece.dtype))
                continue
            block = flat[done : (done := done + prod(_sizes(box)))].view(_sizes(box))
            for rank, shard in shards.items():
                if (part := _overlap(box, shard)) is None:
                    continue
                if rank == self._rank:
                    _select(block, box, part).copy_(_select(local, shard, part))
                else:
                    arriving[rank].append((_select(block, box, part), piece.dtype))

    def _exchange(self, leaving: Parts, arriving: Parts) -> None:
        sent, sent_sizes, slots = self._staged(leaving)
        for part, slot in slots:
            slot.copy_(part)
        received, received_sizes, slots = self._staged(arriving)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
        for part, slot in slots:
            part.copy_(slot)

    def _staged(self, parts: Parts) -> tuple[Tensor, list[int], list[tuple[Tensor, Tensor]]]:
        """Room for `parts` in the ranks' order, its bytes by rank, and each part with its slot."""
        sizes = [0] * dist.get_world_size()
        ordered = [(rank, *each) for rank in sorted(parts) for each in parts[rank]]
        lengths = [aligned(part.numel() * dtype.itemsize) for _, part, dtype in ordered]
        data = torch.empty(sum(lengths), dtype=torch.uint8, device=self._device)
        slots = []
        for (rank, part, dtype), size, end in zip(
            ordered, lengths, accumulate(lengths), strict=True
        ):
            sizes[rank] += size
            slots.append(
                (part, data[end - size : end].view(dtype)[: part.numel()].view(part.shape))
            )
        return data, sizes, slots


def _cut(box: Box, dims: Sequence[int], counts: Sequence[int]) -> Iterator[Box]:
    """The shards in the mesh's order, where every axis cuts what the one before it has left."""
    if not dims:
        yield box
        return
    dim = dims[0] % len(box)
    first, end = box[dim]
    share = -(-(end - first) // counts[0])
    for index in range(counts[0]):
        span = min(first + index * share, end), min(first + (index + 1) * share, end)
        yield from _cut((*box[:dim], span, *box[dim + 1 :]), dims[1:], counts[1:])


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` in row-major order, as a few boxes."""
    if not shape:
        yield ()
        return
    row_size = prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        if column == 0 and (rows := (stop - start) // row_size):
            yield (row, row + rows), *((0, size) for size in shape[1:])
            start += rows * row_size
        else:
            size = min(row_size - column, stop - start)
            yield from (((row, row + 1), *box) for box in _boxes(shape[1:], column, column + size))
            start += size


def _overlap(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(start < stop for start, stop in box) else None


def _select(tensor: Tensor, box: Box, part: Box) -> Tensor:
    """`part` of a tensor that holds `box`."""
    return tensor[tuple(slice(a - at, b - at) for (at, _), (a, b) in zip(box, part, strict=True))]


def _sizes(box: Box) -> list[int]:
    return [stop - start for start, stop in box]
