"""The workers of a weight sync: a trainer's ranks send, and a replica's ranks receive."""

import asyncio
import secrets
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from baton.controller import Dispatch, Worker, register
from baton.errors import SyncError
from baton.sync.link import Pending, TransportEnd, TransportError, new_buffer
from baton.sync.packing import BucketPacker, BucketUnpacker, checksum
from baton.sync.plan import Bucket, Inventory, Piece, TransferPlan, take_inventory
from baton.sync.transports import TransportSettings

_NOTHING = Inventory(specs={})
_identities = WeakIdKeyDictionary()


class SyncWorker(Worker):
    """A worker that holds an end of a transport, which lasts from one sync to the next.

    Methods that begin with `sync_` are the manager's to call.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_links: dict[str, TransportEnd] = {}

    async def sync_open(
        self, link_id: str, transport: TransportSettings, rank: int, world_size: int, address: str
    ) -> Any:
        link = self._sync_links[link_id] = TransportEnd(transport, rank, world_size, address)
        try:
            return await link.prepare()
        except TransportError as error:
            raise SyncError(f"The back end cannot start: {error}") from None

    @register(Dispatch.ONE_TO_ALL)
    def sync_close(self, link_id: str) -> None:
        if link := self._sync_links.pop(link_id, None):
            link.close()

    async def _sync_link(self, link_id: str, members: Sequence[Any]) -> TransportEnd:
        if not (link := self._sync_links.get(link_id)):
            raise TransportError  # closed already, as another member has failed
        await link.connect(members)
        return link


class WeightReceiver(SyncWorker):
    """One rank of a replica, which takes weights. It may serve only with a `weights_version`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weights_version: int | None = None
        self._sync_targets: Mapping[str, Tensor] = {}
        self._sync_receiving = asyncio.Lock()
        # Each frozen weight's stamp and checksum. They count again only once verified.
        self._sync_held: dict[str, tuple[str, int | None]] = {}
        self._sync_kept: dict[str, tuple[str, int | None]] = {}

    def weights_to_fill(self) -> Mapping[str, Tensor]:
        """The tensors expected, by name. Empty for a rank that takes no weights.

        Real tensors are filled in place, and meta tensors' values go to `load_weights`.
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
        self, link_id: str, members: Sequence[Any], plan: TransferPlan
    ) -> list[int] | TransportError:
        """Empty each bucket while the next one travels, and return the pieces' checksums."""
        async with self._sync_receiving:
            unpacker = BucketUnpacker(self._sync_targets, plan, self.load_weights)
            try:
                link = await self._sync_link(link_id, members)
                buffers, buckets = link.buffers, plan.buckets()

                def start(bucket: Bucket, buffer: Tensor) -> tuple[Pending, Mapping[Piece, Tensor]]:
                    placed = link.in_place(bucket, unpacker.separate)
                    return link.move(bucket, buffer, placed), placed

                started = deque(map(start, buckets, buffers))
                for index, (bucket, buffer) in enumerate(zip(buckets, cycle(buffers))):
                    pending, placed = started.popleft()
                    await link.wait(pending)
                    await unpacker.take(bucket, buffer, placed)
                    if index + 2 < len(buckets):
                        started.append(start(buckets[index + 2], buffer))
                return unpacker.finish(buffers[0])
            except TransportError as error:
                return TransportError(*error.args)

    @register(Dispatch.ALL_TO_ALL)
    async def sync_commit(self, version: int, stamps: Mapping[str, str]) -> None:
        targets, self._sync_targets = self._sync_targets, {}
        for name in stamps.keys() & targets.keys():
            kept = self._sync_kept.get(name)
            if kept is None or kept[0] != stamps[name]:
                kept = stamps[name], _checksum_of(targets[name])
            self._sync_held[name] = kept
        self._sync_forget(asleep=False)
        self.weights_version = version
        try:
            await self.after_weights(version)
        except BaseException:
            self.weights_version = None
            raise

    @register(Dispatch.ONE_TO_ALL)
    async def sync_sleep(self) -> None:
        self._sync_forget(asleep=True)
        await self.sleep()

    @register(Dispatch.ONE_TO_ALL)
    async def sync_wake_up(self) -> None:
        await self.wake_up()

    def _sync_retains(self, frozen: Collection[str], *, asleep: bool) -> bool:
        """Whether the next sync may leave out these frozen weights, which went to `load_weights`.

        They cannot be checked there, and an engine may discard them in its sleep.
        """
        return not asleep

    def _sync_forget(self, *, asleep: bool) -> None:
        loaded = {name for name, held in self._sync_held.items() if held[1] is None}
        if not self._sync_retains(loaded, asleep=asleep):
            self._sync_held = {n: held for n, held in self._sync_held.items() if n not in loaded}

    async def _sync_pause(self) -> Mapping[str, Tensor]:
        self.weights_version = None
        async with self._sync_receiving:  # one that the driver gave up on may still be writing
            self._sync_targets, self._sync_kept, self._sync_held = {}, self._sync_held, {}
        await self.before_weights()
        return _check_mapping(self.weights_to_fill(), "weights_to_fill")

    def _sync_inventory(self, targets: Mapping[str, Tensor]) -> Inventory:
        for name, target in targets.items():
            if isinstance(target, DTensor):
                raise SyncError(
                    f"{name} from weights_to_fill() is a DTensor. Give a meta tensor of its whole "
                    "shape, and take this rank's part in load_weights()."
                )
            if not target.is_meta:
                _check_memory(name, target, "weights_to_fill")
        self._sync_targets = targets
        self._sync_kept = {
            name: kept
            for name, kept in self._sync_kept.items()
            if name in targets and kept[1] == _checksum_of(targets[name])
        }
        return take_inventory(targets, {name: kept[0] for name, kept in self._sync_kept.items()})


class WeightSender(SyncWorker):
    """One rank of a trainer, which gives weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_sources: Mapping[str, Tensor] = {}

    def weights_to_send(self) -> Mapping[str, Tensor]:
        """Plain tensors or DTensors, with the same names in the same order on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define weights_to_send().")

    @register(Dispatch.ONE_TO_ALL)
    def sync_offer(self, describe: bool) -> Inventory | None:
        self._sync_sources = _check_mapping(self.weights_to_send(), "weights_to_send")
        return _describe(self._sync_sources) if describe and self.rank == 0 else None

    @register(Dispatch.ONE_TO_ALL)
    def sync_release(self) -> None:
        self._sync_sources = {}

    @register(Dispatch.ONE_TO_ALL)
    async def sync_send(
        self, link_id: str, members: Sequence[Any], plan: TransferPlan
    ) -> list[int] | TransportError | None:
        """Rank 0 returns the pieces' checksums. The other ranks only help it to gather."""
        packer = BucketPacker(self._sync_sources, self.rank, on_all=False)
        buckets = iter(plan.buckets())
        result: list[int] | TransportError | None = None
        if self.rank == 0:
            try:
                result = await _send(await self._sync_link(link_id, members), plan, packer, buckets)
            except TransportError as error:
                result = TransportError(*error.args)
        # Rank 0 also gathers what it can no longer send, so that the ranks stay in step.
        is_sharded = any(isinstance(source, DTensor) for source in self._sync_sources.values())
        if is_sharded and (rest := list(buckets)):
            buffer = new_buffer(plan.transport)
            for bucket in rest:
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
        same = {
            name for name, target in targets.items() if _is_same_memory(sources.get(name), target)
        }
        if len(same) == len(sources) == len(targets):
            return _NOTHING, _NOTHING
        # A name that is in place stays if another is tied to it, which would write through it.
        storages = {name: target.untyped_storage()._cdata for name, target in targets.items()}
        written = {storage for name, storage in storages.items() if name not in same}
        same = {name for name in same if storages[name] not in written}
        return (
            _describe({name: each for name, each in sources.items() if name not in same}),
            self._sync_inventory({n: each for n, each in targets.items() if n not in same}),
        )

    @register(Dispatch.ONE_TO_ALL)
    async def sync_fill_own(self, plan: TransferPlan) -> tuple[list[int], list[int]]:
        """Fill this rank's targets from its sources, and return the checksums before and after."""
        assert isinstance(self, WeightReceiver)
        packer = BucketPacker(self._sync_sources, self.rank, on_all=True)
        unpacker = BucketUnpacker(self._sync_targets, plan, self.load_weights)
        buffer, sums = new_buffer(plan.transport), []
        for bucket in plan.buckets():
            packer.pack(bucket, buffer)
            sums += _checksums(bucket, buffer, {}, plan)
            await unpacker.take(bucket, buffer, {})
        return list(map(int, sums)), unpacker.finish(buffer)


async def _send(
    link: TransportEnd, plan: TransferPlan, packer: BucketPacker, buckets: Iterator[Bucket]
) -> list[int]:
    """Pack each bucket while the one before it travels."""
    buffers, sums = link.buffers, []
    pending: deque[Pending] = deque()
    for buffer, bucket in zip(cycle(buffers), buckets):
        placed = link.in_place(bucket, packer.tensors)
        packer.pack([piece for piece in bucket if piece not in placed], buffer)
        sums += _checksums(bucket, buffer, placed, plan)
        pending.append(link.move(bucket, buffer, placed))
        if len(pending) == len(buffers):
            await link.wait(pending.popleft())
    for each in pending:
        await link.wait(each)
    return list(map(int, sums))


def _checksums(
    bucket: Bucket, buffer: Tensor, placed: Mapping[Piece, Tensor], plan: TransferPlan
) -> list[int | Tensor]:
    parts = (placed[p] if p in placed else buffer[p.offset : p.end] for p in bucket)
    return [checksum(part, on_host=plan.on_host) for part in parts]


def _describe(sources: Mapping[str, Tensor]) -> Inventory:
    stamps = {}
    for name, source in sources.items():
        local = source._local_tensor if isinstance(source, DTensor) else source
        _check_memory(name, local, "weights_to_send")
        if isinstance(source, nn.Parameter) and not source.requires_grad:
            # The counter moves when a checkpoint is loaded into it.
            identity = _identities.setdefault(source, secrets.token_hex(8))
            stamps[name] = f"{identity}.{0 if source.is_inference() else source._version}"
        else:
            _identities.pop(source, None)
    return take_inventory(sources, stamps)


def _is_same_memory(source: Tensor | None, target: Tensor) -> bool:
    if source is target:
        return True
    if source is None or isinstance(source, DTensor) or isinstance(target, DTensor):
        return False
    return (
        source.device == target.device and source.dtype == target.dtype and source.is_set_to(target)
    )


def _check_mapping(tensors: Any, method: str) -> Mapping[str, Tensor]:
    if not isinstance(tensors, Mapping):
        raise SyncError(
            f"{method}() returned a {type(tensors).__name__}. Return a mapping from names to "
            "tensors, such as dict(model.named_parameters())."
        )
    return tensors


def _check_memory(name: str, tensor: Tensor, method: str) -> None:
    """Copying to or from a storage that has been resized to nothing would crash the process."""
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        raise SyncError(f"{name} from {method}() has no memory behind it. Allocate it first.")


def _checksum_of(tensor: Tensor) -> int | None:
    if tensor.is_meta:
        return None
    return int(checksum(tensor.detach().contiguous().view(-1), on_host=tensor.is_cpu))
