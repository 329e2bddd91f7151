"""The workers of a weight sync: a trainer's ranks send, and a replica's ranks receive."""

import asyncio
import secrets
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from baton.controller import Dispatch, Worker, register
from baton.errors import SyncError
from baton.sync.deltas import Snapshot, host_room
from baton.sync.link import Pending, TransportEnd, TransportError, new_buffer
from baton.sync.packing import BucketPacker, BucketUnpacker, checksum, view_of
from baton.sync.plan import Bucket, Inventory, Offer, Piece, PieceKey, TransferPlan, take_inventory
from baton.sync.shards import BucketGatherer

_NOTHING = Inventory(specs={})
_PLAIN_BYTES = 2**25  # beside DTensors, the most that rank 0 passes to the other senders
_identities = WeakIdKeyDictionary()
Sums = dict[int, list[int]]  # the pieces' checksums, by bucket


class SyncWorker(Worker):
    """A worker that holds an end of a transport, which lasts from one sync to the next.

    Methods that begin with `sync_` are the manager's to call.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_links: dict[str, TransportEnd] = {}

    async def sync_open(self, link_id: str, *settings: Any) -> Any:
        link = self._sync_links[link_id] = TransportEnd(*settings)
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
        self._sync_digest: str | None = None  # see `Inventory`
        self._sync_copies: dict[PieceKey, Tensor] = {}  # see `BucketUnpacker`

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
    async def sync_expect(self, neighbours: int) -> Inventory | None:
        digest, targets = self._sync_digest, await self._sync_pause()
        if not targets:
            return None
        inventory = replace(self._sync_inventory(targets), digest=digest)
        if any(target.is_meta for target in targets.values()):
            return replace(inventory, room=host_room(neighbours, self._sync_copies.values()))
        return inventory

    async def sync_receive(
        self, link_id: str, members: Sequence[Any], plan: TransferPlan
    ) -> list[int] | TransportError:
        """Empty each bucket while the next one travels, and return the pieces' checksums."""
        async with self._sync_receiving:
            targets, copies = self._sync_targets, self._sync_copies
            unpacker = BucketUnpacker(targets, plan, self.load_weights, copies)
            try:
                link = await self._sync_link(link_id, members)
                buffers, buckets = link.buffers, plan.buckets()

                def start(index: int, buffer: Tensor) -> tuple[Pending, Mapping[Piece, Tensor]]:
                    placed = _landing_places(link, buckets[index], unpacker.separate, buffer)
                    return link.move(plan.sender_of(index), buckets[index], buffer, placed), placed

                started = deque(map(start, range(len(buckets)), buffers))
                for index, (bucket, buffer) in enumerate(zip(buckets, cycle(buffers))):
                    pending, placed = started.popleft()
                    await link.wait(pending)
                    await unpacker.take(bucket, buffer, placed)
                    if index + 2 < len(buckets):
                        started.append(start(index + 2, buffer))
                return unpacker.finish(buffers[0])
            except TransportError as error:
                return TransportError(*error.args)

    @register(Dispatch.ALL_TO_ALL)
    async def sync_commit(
        self, version: int, stamps: Mapping[str, str], digest: str | None = None
    ) -> None:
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
        self._sync_digest = digest

    @register(Dispatch.ONE_TO_ALL)
    def sync_drop_copies(self) -> None:
        self._sync_digest, self._sync_copies = None, {}

    @register(Dispatch.ONE_TO_ALL)
    async def sync_sleep(self) -> None:
        self._sync_forget(asleep=True)
        self.sync_drop_copies()  # it may discard its weights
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
        self.weights_version = self._sync_digest = None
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

    _sync_ranks_agree = False  # whether all ranks' copies of a weight are sure to be equal

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sync_sources: Mapping[str, Tensor] = {}
        self._sync_snapshots: dict[str, Snapshot] = {}  # by manager

    def weights_to_send(self) -> Mapping[str, Tensor]:
        """Plain tensors or DTensors, with the same names in the same order on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define weights_to_send().")

    @register(Dispatch.ONE_TO_ALL)
    def sync_offer(self, neighbours: int) -> Offer | None:
        """`neighbours` is the most members on one node, or 0 if it only fills itself."""
        sources = self._sync_sources = _check_mapping(self.weights_to_send(), "weights_to_send")
        if not neighbours:
            return None
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None
        exchanges = place == (self.rank, self.world_size)
        may_send = exchanges and (self._sync_ranks_agree or _spans(sources, self.world_size))
        if may_send and self.rank:
            _check_sources(sources)
        held = [each for own in self._sync_snapshots.values() for each in own.pieces.values()]
        inventory = _describe(sources) if self.rank == 0 else None
        return Offer(inventory, host_room(neighbours, held), exchanges, may_send)

    @register(Dispatch.ONE_TO_ALL)
    def sync_release(self) -> None:
        self._sync_sources = {}

    @register(Dispatch.ONE_TO_ALL)
    def sync_drop_snapshot(self, manager: str) -> None:
        self._sync_snapshots.pop(manager, None)

    @register(Dispatch.ONE_TO_ALL)
    def sync_compare(self, manager: str, plan: TransferPlan) -> dict[int, list[int | None]]:
        """Bring this rank's snapshot up to date, and return its buckets' `plan.changes`."""
        snapshot, changes = self._sync_snapshots.setdefault(manager, Snapshot()), {}
        gatherer = self._sync_gatherer(plan)
        buffer = new_buffer(plan.transport) if self.rank < plan.senders else None
        for buckets in plan.rounds():
            kept = {plan.sender_of(index): index for index in buckets if index in plan.kept}
            parts = gatherer.gather({sender: buckets[n] for sender, n in kept.items()}, buffer)
            if (index := kept.get(self.rank)) is not None:
                snapshot.sums[index] = list(map(int, _checksums(parts, plan)))
                changes[index] = snapshot.update(parts)
        return changes

    @register(Dispatch.ONE_TO_ALL)
    async def sync_send(
        self, manager: str, link_id: str, members: Sequence[Any], plan: TransferPlan
    ) -> Sums | TransportError:
        """Send this rank's buckets, if it has any, and help the others to gather theirs."""
        gatherer, rounds = self._sync_gatherer(plan), iter(plan.rounds())
        result: Sums | TransportError = {}
        if self.rank < plan.senders:
            try:
                link = await self._sync_link(link_id, members)
                snapshot = self._sync_snapshots.get(manager, Snapshot())
                result = await _send(link, self.rank, plan, rounds, gatherer, snapshot)
            except TransportError as error:
                result = TransportError(*error.args)
                self.sync_close(link_id)  # which tells the receivers that wait for this rank
        # A sender also gathers what it can no longer send, so that the ranks stay in step.
        is_sharded = any(isinstance(source, DTensor) for source in self._sync_sources.values())
        if is_sharded and (rest := list(rounds)):
            buffer = new_buffer(plan.transport) if self.rank < plan.senders else None
            for buckets in rest:
                gatherer.gather(_not_kept(buckets, plan), buffer)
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
        packer = BucketPacker(self._sync_sources)
        unpacker = BucketUnpacker(self._sync_targets, plan, self.load_weights, {})
        buffer, sums = new_buffer(plan.transport), []
        for bucket in plan.buckets():
            packer.pack(bucket, buffer)
            sums += _checksums({piece: piece.within(buffer) for piece in bucket}, plan)
            await unpacker.take(bucket, buffer, {})
        return list(map(int, sums)), unpacker.finish(buffer)

    def _sync_gatherer(self, plan: TransferPlan) -> BucketGatherer:
        agree = self._sync_ranks_agree
        return BucketGatherer(self._sync_sources, self.rank, plan, ranks_agree=agree)


async def _send(
    link: TransportEnd,
    rank: int,
    plan: TransferPlan,
    rounds: Iterator[dict[int, Bucket]],
    gatherer: BucketGatherer,
    snapshot: Snapshot,
) -> Sums:
    """Gather each round while the one before it travels."""
    sums: dict[int, Sequence[int | Tensor]] = {}
    pending: deque[Pending] = deque()
    # Where all senders take part in each bucket, they need the second buffer for that. Nor may
    # they have two collectives under way, which NCCL could start in different orders.
    ahead = 0 if link.needs_all_senders else 1
    for (buffer, spare), buckets in zip(cycle([link.buffers, link.buffers[::-1]]), rounds):
        parts = gatherer.gather(_not_kept(buckets, plan), buffer)
        for index, bucket in buckets.items():
            if (sender := plan.sender_of(index)) == rank:
                if index in plan.kept:
                    parts = {piece: snapshot.payload(piece) for piece in bucket}
                sums[index] = (
                    snapshot.sums[index] if index in plan.kept else _checksums(parts, plan)
                )
                pending.append(link.move(sender, bucket, buffer, _stage(link, parts, buffer)))
            elif link.needs_all_senders:
                pending.append(link.move(sender, bucket, spare, {}))
        while len(pending) > ahead:
            await link.wait(pending.popleft())
    for each in pending:
        await link.wait(each)
    return {index: list(map(int, each)) for index, each in sums.items()}


def _not_kept(buckets: Mapping[int, Bucket], plan: TransferPlan) -> dict[int, Bucket]:
    """By sender, those that have yet to be gathered."""
    return {plan.sender_of(n): bucket for n, bucket in buckets.items() if n not in plan.kept}


def _stage(
    link: TransportEnd, parts: Mapping[Piece, Tensor], buffer: Tensor
) -> dict[Piece, Tensor]:
    """Return the pieces that can leave from where they lie, and copy the rest into `buffer`."""
    placed = {piece: flat for piece, flat in parts.items() if link.moves_in_place(piece)}
    for piece in parts.keys() - placed.keys():
        piece.within(buffer).copy_(parts[piece])  # nothing, if it is there already
    return placed


def _landing_places(
    link: TransportEnd, bucket: Bucket, targets: Mapping[str, Tensor], buffer: Tensor
) -> dict[Piece, Tensor]:
    """The pieces that can arrive in their tensors, with their elements there."""
    return {
        piece: view
        for piece in bucket
        if piece.changes is None and link.moves_in_place(piece) and piece.name in targets
        if (view := view_of(targets[piece.name], piece, buffer.device)) is not None
    }


def _checksums(parts: Mapping[Piece, Tensor], plan: TransferPlan) -> list[int | Tensor]:
    return [checksum(flat, on_host=plan.on_host) for flat in parts.values()]


def _spans(sources: Mapping[str, Tensor], ranks: int) -> bool:
    """Whether these are DTensors over all ranks, whose placements promise that copies are equal."""
    meshes = [each.device_mesh for each in sources.values() if isinstance(each, DTensor)]
    plain = sum(each.nbytes for each in sources.values() if not isinstance(each, DTensor))
    return {mesh.size() for mesh in meshes} == {ranks} and plain <= _PLAIN_BYTES


def _check_sources(sources: Mapping[str, Tensor]) -> None:
    for name, source in sources.items():
        local = source._local_tensor if isinstance(source, DTensor) else source
        _check_memory(name, local, "weights_to_send")


def _describe(sources: Mapping[str, Tensor]) -> Inventory:
    _check_sources(sources)
    stamps = {}
    for name, source in sources.items():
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
