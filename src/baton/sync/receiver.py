"""The worker that takes weights."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from baton.controller import Dispatch, register
from baton.errors import SyncError
from baton.sync.buckets import Bucket, Piece
from baton.sync.checksums import checksum
from baton.sync.filling import Filler
from baton.sync.link import Broken, Link, Pending
from baton.sync.member import Member, check_memory, checked
from baton.sync.plan import Inventory, Plan, take_inventory


class WeightReceiver(Member):
    """One rank of a replica. It may serve only while `weights_version` is not None."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weights_version: int | None = None
        self._sync_targets: Mapping[str, Tensor] = {}
        self._sync_receiving = asyncio.Lock()
        # Each frozen weight's stamp and checksum. They count again only once verified.
        self._sync_held: dict[str, tuple[str, int | None]] = {}
        self._sync_kept: dict[str, tuple[str, int | None]] = {}

    def weights_to_fill(self) -> Mapping[str, Tensor]:
        """Real tensors are filled in place, and meta tensors' values go to `load_weights`.

        Empty for a rank that takes no weights.
        """
        raise NotImplementedError(f"{type(self).__name__} must define weights_to_fill().")

    async def load_weights(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        """Copy these whole tensors into the engine. Their memory is reused after the return."""
        raise NotImplementedError(
            f"{type(self).__name__} expects meta tensors, so it must define load_weights()."
        )

    async def before_weights(self) -> None:
        """Stop serving, and drop every cache that the old weights filled."""

    async def after_weights(self, version: int) -> None:
        """Serve again. Every rank of this replica has been verified."""

    async def sleep(self) -> None:
        """Give memory up."""

    async def wake_up(self) -> None:
        """Take memory back."""

    @register(Dispatch.ONE_TO_ALL)
    async def sync_expect(self) -> Inventory | None:
        targets = await self._sync_pause()
        return self._sync_inventory(targets) if targets else None

    async def sync_receive(
        self, link_id: str, members: Sequence[Any], plan: Plan
    ) -> list[int] | Broken:
        async with self._sync_receiving:
            filler = Filler(self._sync_targets, plan, self.load_weights)
            try:
                return await _receive(self._sync_link(link_id), members, plan.buckets(), filler)
            except Broken as error:
                return Broken(*error.args)

    @register(Dispatch.ALL_TO_ALL)
    async def sync_commit(self, version: int, stamps: Mapping[str, str]) -> None:
        targets, self._sync_targets = self._sync_targets, {}
        for name in stamps.keys() & targets.keys():
            kept = self._sync_kept.get(name)
            if kept is None or kept[0] != stamps[name]:
                kept = stamps[name], _sum(targets[name])
            self._sync_held[name] = kept
        self.weights_version = version
        try:
            await self.after_weights(version)
        except BaseException:
            self.weights_version = None
            raise

    @register(Dispatch.ONE_TO_ALL)
    async def sync_sleep(self) -> None:
        # An engine may discard weights in its sleep, and those inside it cannot be checked.
        self._sync_held = {n: held for n, held in self._sync_held.items() if held[1] is not None}
        await self.sleep()

    @register(Dispatch.ONE_TO_ALL)
    async def sync_wake_up(self) -> None:
        await self.wake_up()

    async def _sync_pause(self) -> Mapping[str, Tensor]:
        self.weights_version = None
        async with self._sync_receiving:  # one that the driver gave up on may still be writing
            self._sync_targets, self._sync_kept, self._sync_held = {}, self._sync_held, {}
        await self.before_weights()
        return checked(self.weights_to_fill(), "weights_to_fill")

    def _sync_inventory(self, targets: Mapping[str, Tensor]) -> Inventory:
        for name, target in targets.items():
            if isinstance(target, DTensor):
                raise SyncError(
                    f"{name} from weights_to_fill() is a DTensor. Give a meta tensor of its whole "
                    "shape, and take this rank's part in load_weights()."
                )
            if not target.is_meta:
                check_memory(name, target, "weights_to_fill")
        self._sync_targets = targets
        self._sync_kept = {
            name: kept
            for name, kept in self._sync_kept.items()
            if name in targets and kept[1] == _sum(targets[name])
        }
        return take_inventory(targets, {name: kept[0] for name, kept in self._sync_kept.items()})


async def _receive(
    link: Link, members: Sequence[Any], buckets: Sequence[Bucket], filler: Filler
) -> list[int]:
    """Empty each bucket while the next one travels."""
    buffers = link.buffers

    def start(bucket: Bucket, buffer: Tensor) -> tuple[Pending, Mapping[Piece, Tensor]]:
        placed = link.bypassing(bucket, filler.separate)
        return link.move(bucket, buffer, placed), placed

    await link.connect(members)
    started = list(map(start, buckets, buffers))
    for index, bucket in enumerate(buckets):
        slot = index % 2
        pending, placed = started[slot]
        await link.wait(pending)
        await filler.take(bucket, buffers[slot], placed)
        if index + 2 < len(buckets):
            started[slot] = start(buckets[index + 2], buffers[slot])
    return filler.finish(buffers[0])


def _sum(tensor: Tensor) -> int | None:
    if tensor.is_meta:
        return None
    return int(checksum(tensor.detach().contiguous().view(-1), on_host=tensor.is_cpu))
