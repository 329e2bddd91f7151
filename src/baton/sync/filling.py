"""Empty buckets into a replica's tensors, and checksum each piece where it ends up."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

import torch
from torch import Tensor

from baton.controller import Worker
from baton.sync.buckets import Bucket, Piece, read, write
from baton.sync.checksums import as_numbers, checksum
from baton.sync.plan import Plan

Load = Callable[[Sequence[tuple[str, Tensor]]], Awaitable[None]]


class Filler:
    """After a failure it ignores further buckets, as the others in a collective still need them."""

    def __init__(self, targets: Mapping[str, Tensor], plan: Plan, load: Load) -> None:
        # Names that the plan has for another rank's sake may be absent here.
        self._targets = {name: targets[name] for name, _, _ in plan.entries if name in targets}
        self._on_host = plan.on_host
        self._load = load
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
        Worker.report_progress()

    @torch.inference_mode()
    def finish(self, buffer: Tensor) -> list[int]:
        """Each piece's checksum. `buffer` is free to be used."""
        if self._error is not None:
            raise self._error
        for piece in self._sums:
            if piece.name in self._may_overlap:  # a later piece may have overwritten it
                self._sums[piece] = self._sum(self._targets[piece.name], piece, buffer)
        return as_numbers(list(self._sums.values()))

    @torch.inference_mode()
    def _unpack(
        self, bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor]
    ) -> list[tuple[str, Tensor]]:
        """Return the tensors for `load` that this bucket completes."""
        whole = []
        for piece in bucket:
            if piece in placed:
                self._sums[piece] = checksum(placed[piece], on_host=self._on_host)
                continue
            flat, target = piece.within(buffer), self._targets.get(piece.name)
            if target is None:
                self._sums[piece] = checksum(flat, on_host=self._on_host)
                continue
            if not target.is_meta:
                write(target, piece.start, flat)
            else:
                target = self._join(piece, flat, target.shape)
                if piece.stop == target.numel():
                    whole.append((piece.name, target))
                    self._joined = None
            is_early = piece.name in self._may_overlap
            self._sums[piece] = 0 if is_early else self._sum(target, piece, buffer)
        return whole

    def _join(self, piece: Piece, flat: Tensor, shape: torch.Size) -> Tensor:
        if flat.numel() == shape.numel():
            return flat.view(shape)
        if self._joined is None:
            self._joined = flat.new_empty(shape)
        write(self._joined, piece.start, flat)
        return self._joined

    def _sum(self, target: Tensor, piece: Piece, buffer: Tensor) -> int | Tensor:
        if target.is_contiguous():
            flat = target.view(-1)[piece.start : piece.stop]
        else:
            flat = piece.within(buffer).zero_()
            read(target, piece.start, flat)
        return checksum(flat, on_host=self._on_host)
