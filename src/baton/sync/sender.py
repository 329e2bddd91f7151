"""The worker that gives weights."""

import secrets
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from baton.controller import Dispatch, register
from baton.errors import SyncError
from baton.sync.buckets import Bucket, Piece
from baton.sync.checksums import as_numbers, checksum
from baton.sync.filling import Filler
from baton.sync.link import Broken, Link, Pending, new_buffer
from baton.sync.member import Member, check_memory, checked
from baton.sync.packing import Packer
from baton.sync.plan import Inventory, Plan, take_inventory
from baton.sync.receiver import WeightReceiver

_NOTHING = Inventory(specs={})
_identities = WeakIdKeyDictionary()


class WeightSender(Member):
    """One rank of a trainer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_sources: Mapping[str, Tensor] = {}

    def weights_to_send(self) -> Mapping[str, Tensor]:
        """Plain tensors or DTensors, with the same names in the same order on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define weights_to_send().")

    @register(Dispatch.ONE_TO_ALL)
    def sync_offer(self, describe: bool) -> Inventory | None:
        self._sync_sources = checked(self.weights_to_send(), "weights_to_send")
        return _describe(self._sync_sources) if describe and self.rank == 0 else None

    @register(Dispatch.ONE_TO_ALL)
    def sync_release(self) -> None:
        self._sync_sources = {}

    @register(Dispatch.ONE_TO_ALL)
    async def sync_send(
        self, link_id: str, members: Sequence[Any], plan: Plan, device: str
    ) -> list[int] | Broken | None:
        packer, buckets = Packer(self._sync_sources, self.rank, on_all=False), iter(plan.buckets())
        result: list[int] | Broken | None = None
        if self.rank == 0:
            try:
                result = await _send(self._sync_link(link_id), members, plan, packer, buckets)
            except Broken as error:
                result = Broken(*error.args)
        # Rank 0 also gathers what it can no longer send, so that the ranks stay in step.
        if any(isinstance(source, DTensor) for source in self._sync_sources.values()):
            buffer = None
            for bucket in buckets:
                buffer = new_buffer(device, plan.bucket_bytes) if buffer is None else buffer
                packer.pack(bucket, buffer)
        return result

    @register(Dispatch.ONE_TO_ALL)
    async def sync_expect_own(self) -> tuple[Inventory, Inventory] | None:
        """This rank's offer to itself and its expectation, less what is the same memory in both."""
        if not isinstance(self, WeightReceiver):
            raise SyncError(f"{type(self).__name__} must be a WeightReceiver too, to fill itself.")
        sources, targets = self._sync_sources, await self._sync_pause()
        if not targets:
            return None
        same = {name for name, target in targets.items() if _same(sources.get(name), target)}
        if len(same) == len(sources) == len(targets):
            return _NOTHING, _NOTHING
        # A name that is in place stays if another is tied to it, which would write through it.
        written = {_storage(target) for name, target in targets.items() if name not in same}
        same = {name for name in same if _storage(targets[name]) not in written}
        return (
            _describe({name: each for name, each in sources.items() if name not in same}),
            self._sync_inventory({n: each for n, each in targets.items() if n not in same}),
        )

    @register(Dispatch.ONE_TO_ALL)
    async def sync_fill_own(self, plan: Plan, device: str) -> tuple[list[int], list[int]]:
        """Return the checksums before and after."""
        assert isinstance(self, WeightReceiver)
        packer = Packer(self._sync_sources, self.rank, on_all=True)
        filler = Filler(self._sync_targets, plan, self.load_weights)
        buffer, sums = new_buffer(device, plan.bucket_bytes), []
        for bucket in plan.buckets():
            packer.pack(bucket, buffer)
            sums += _sums(bucket, buffer, {}, plan)
            await filler.take(bucket, buffer, {})
        return as_numbers(sums), filler.finish(buffer)


async def _send(
    link: Link, members: Sequence[Any], plan: Plan, packer: Packer, buckets: Iterator[Bucket]
) -> list[int]:
    """Pack each bucket while the one before it travels."""
    buffers, sums = link.buffers, []
    pending: deque[Pending] = deque()
    await link.connect(members)
    for buffer, bucket in zip(cycle(buffers), buckets):
        placed = link.bypassing(bucket, packer.tensors)
        packer.pack([piece for piece in bucket if piece not in placed], buffer)
        sums += _sums(bucket, buffer, placed, plan)
        pending.append(link.move(bucket, buffer, placed))
        if len(pending) == len(buffers):
            await link.wait(pending.popleft())
    for each in pending:
        await link.wait(each)
    return as_numbers(sums)


def _sums(
    bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor], plan: Plan
) -> list[int | Tensor]:
    parts = (placed[p] if p in placed else buffer[p.offset : p.end] for p in bucket)
    return [checksum(part, on_host=plan.on_host) for part in parts]


def _describe(sources: Mapping[str, Tensor]) -> Inventory:
    stamps = {}
    for name, source in sources.items():
        local = source._local_tensor if isinstance(source, DTensor) else source
        check_memory(name, local, "weights_to_send")
        if isinstance(source, nn.Parameter) and not source.requires_grad:
            # The counter moves when a checkpoint is loaded into it.
            identity = _identities.setdefault(source, secrets.token_hex(8))
            stamps[name] = f"{identity}.{0 if source.is_inference() else source._version}"
        else:
            _identities.pop(source, None)
    return take_inventory(sources, stamps)


def _same(source: Tensor | None, target: Tensor) -> bool:
    if source is target:
        return True
    if source is None or isinstance(source, DTensor) or isinstance(target, DTensor):
        return False
    return (
        source.device == target.device and source.dtype == target.dtype and source.is_set_to(target)
    )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
