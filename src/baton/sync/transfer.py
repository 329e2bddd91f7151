"""Which replicas are still part of one call of the manager, and why the others are not."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from baton.controller import WorkerGroup
from baton.controller.blame import worker_error
from baton.errors import BatonError, ClusterError, SyncError, WorkerError
from baton.sync.config import SyncBackend, TransportSettings
from baton.sync.link import TransportError
from baton.sync.plan import Inventory, TensorEntry, TransferPlan, check_sums, entries_for
from baton.sync.transports import sender_address


class ReplicaHealth:
    def __init__(self, trainer: WorkerGroup, replicas: Sequence[WorkerGroup]) -> None:
        self.replicas = list(replicas)
        self.lost: dict[WorkerGroup, WorkerError] = {}  # dead or stalled
        self.faults: dict[WorkerGroup, Exception] = {}  # alive, but in error
        self._trainer = trainer

    def sound(self, replicas: Iterable[WorkerGroup]) -> list[WorkerGroup]:
        return [each for each in replicas if each not in self.lost and each not in self.faults]

    @contextmanager
    def watching(self, replica: WorkerGroup) -> Iterator[None]:
        """Put an error down to `replica`, so that the others can go on."""
        try:
            yield
        except Exception as error:
            if isinstance(error, WorkerError) and error.is_loss:
                lost = error
            elif isinstance(error, ClusterError) and not isinstance(error, WorkerError):
                lost = worker_error(str(error), 0)  # its group has been closed
            else:
                self.faults.setdefault(replica, error)
                return
            if replica is self._trainer:
                raise
            self.lost.setdefault(replica, lost)

    async def each(
        self, replicas: Iterable[WorkerGroup], work: Callable[[WorkerGroup], Awaitable[Any]]
    ) -> dict[WorkerGroup, Any]:
        """Do `work` for the sound ones at once, and return the results of those that still are."""
        results = {}

        async def one(replica: WorkerGroup) -> None:
            with self.watching(replica):
                results[replica] = await work(replica)

        replicas = self.sound(replicas)
        await together([one(replica) for replica in replicas])
        return {replica: results[replica] for replica in self.sound(replicas)}

    def raise_faults(self, action: str) -> None:
        faults = {each: error for each, error in self.faults.items() if each not in self.lost}
        if faults:
            first, *others = sorted(self.replicas.index(replica) for replica in faults)
            error = faults[self.replicas[first]]
            cause = error if isinstance(error, BatonError) else f"{type(error).__name__}: {error}"
            likewise = f" (nor did {', '.join(map(str, others))})" if others else ""
            raise SyncError(f"Replica {first} did not {action}{likewise}. {cause}") from error


async def together(calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """`asyncio.gather`, but the first error cancels the rest."""
    if len(calls) == 1:
        return [await calls[0]]
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()



_DEFAULT_STALL_S = 1800.0
Expected = Mapping[WorkerGroup, Sequence[Inventory | None]]  # by replica and rank


class WeightTransfer:
    """Carries out hand-overs one at a time, and keeps the latest channel for the next."""

    def __init__(self, trainer: WorkerGroup, backend: SyncBackend) -> None:
        self.channel: Channel | None = None
        self._trainer = trainer
        self._backend = backend

    async def hand_over(self, roll: ReplicaHealth, version: int) -> dict[str, Any]:
        trainer, metrics = self._trainer, {"bytes": 0, "buckets": 0}
        others = [replica for replica in roll.replicas if replica is not trainer]
        offer = (await trainer.call("sync_offer", bool(others)))[0]
        if others:
            expected = await roll.each(others, lambda replica: replica.call("sync_expect"))
            for entries, cohort in _cohorts(offer, expected, roll).items():
                if entries:
                    _count(await self._deliver(entries, offer, cohort, roll), metrics)
                await roll.each(cohort, lambda one: one.call("sync_commit", version, offer.stamps))
        if len(others) < len(roll.replicas):
            with roll.watching(trainer):
                await self._fill_own(version, metrics)
        trainer.execute_all_async("sync_release")
        return metrics

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.channel = None

    async def _deliver(
        self,
        entries: tuple[TensorEntry, ...],
        offer: Inventory,
        cohort: Expected,
        roll: ReplicaHealth,
    ) -> TransferPlan | None:
        """Send again for as long as each failure costs a replica, which is then left out."""
        while replicas := roll.sound(cohort):
            takers = {(r, rank): one for r in replicas for rank, one in enumerate(cohort[r]) if one}
            plan, transport = self._plan(entries, [offer, *takers.values()], replicas)
            channel = self._channel(list(takers), transport)
            sums = await channel.carry(plan, roll)
            if self._backend.rebuild_group:
                self.close()
            if sums is not None:
                for (replica, rank), found in sums[1].items():
                    with roll.watching(replica):
                        check_sums(plan, sums[0], found, rank)
                return plan
            if roll.sound(replicas) == replicas:
                error = SyncError(
                    f"The back end {self._backend.name} failed, though every worker is alive. "
                    + "\n".join(channel.failures)
                )
                roll.faults.update(dict.fromkeys(replicas, error))
        return None

    async def _fill_own(self, version: int, metrics: dict[str, int]) -> None:
        pairs = await self._trainer.call("sync_expect_own")
        if entries := entries_for([pair for pair in pairs if pair]):
            plan, transport = self._plan(entries, [p[0] for p in pairs if p and p[0].specs], [])
            sums = await self._trainer.call("sync_fill_own", plan, transport.device)
            for rank, (sent, found) in enumerate(sums):
                check_sums(plan, sent, found, rank)
            _count(plan, metrics)
        stamps: list[Any] = [pair[0].stamps if pair else {} for pair in pairs]
        await self._trainer.call("sync_commit", [version] * len(pairs), stamps)

    def _plan(
        self,
        entries: tuple[TensorEntry, ...],
        members: list[Inventory],
        replicas: list[WorkerGroup],
    ) -> tuple[TransferPlan, TransportSettings]:
        devices = {member.device for member in members}
        groups = [self._trainer, *replicas]
        stall_s = max(getattr(group, "timeout_s", _DEFAULT_STALL_S) for group in groups)
        transport = self._backend.transport(devices, stall_s)
        on_host = devices == {"cpu"}
        return TransferPlan(
            entries=entries, bucket_bytes=transport.bucket_bytes, on_host=on_host
        ), transport

    def _channel(self, seats: list[Seat], transport: TransportSettings) -> Channel:
        old = self.channel
        if old is None or old.is_closed or (old.seats, old.transport) != (seats, transport):
            self.close()
            self.channel = old = Channel(self._trainer, seats, transport)
        return old


def _cohorts(offer: Inventory, expected: Expected, roll: ReplicaHealth) -> Mapping[Any, Expected]:
    """The replicas by what they need. They differ in dtype, or in the frozen weights they hold."""
    cohorts: dict[tuple[TensorEntry, ...], dict[WorkerGroup, Any]] = {}
    for replica, ranks in expected.items():
        with roll.watching(replica):
            entries = entries_for([(offer, each) for each in ranks if each])
            cohorts.setdefault(entries, {})[replica] = ranks
    return cohorts


def _count(plan: TransferPlan | None, metrics: dict[str, int]) -> None:
    if plan is not None:
        metrics["bytes"] += sum(entry.numel * entry.dtype.itemsize for entry in plan.entries)
        metrics["buckets"] += len(plan.buckets())



Seat = tuple[WorkerGroup, int]  # a replica, and one of its ranks


class Channel:
    def __init__(
        self, trainer: WorkerGroup, seats: Sequence[Seat], transport: TransportSettings
    ) -> None:
        self.seats = list(seats)
        self.replicas = list(dict.fromkeys(replica for replica, _ in seats))
        self.transport = transport
        self.is_closed = False
        self.failures: list[str] = []  # as the members saw them
        self._trainer = trainer
        self._id = secrets.token_hex(8)
        self._members: list[Any] = []

    async def carry(
        self, plan: TransferPlan, roll: ReplicaHealth
    ) -> tuple[list[int], dict[Seat, list[int]]] | None:
        """Return the checksums sent and those found, or else None, having closed the channel."""
        try:
            if not self._members:
                await self._open(roll)
            if self.is_closed:
                return None
            found: dict[Seat, list[int]] = {}
            calls = [self._receive(replica, plan, roll, found) for replica in self.replicas]
            sent, *_ = await together([self._send(plan), *calls])
        except BaseException:
            self.close()
            raise
        if not self.is_closed:
            return sent, found
        # One that died just after its last bucket shows only when it is called again.
        await roll.each(self.replicas, lambda replica: replica.call("sync_close", self._id))
        return None

    def close(self) -> None:
        """Have every member drop its end. It does not wait, since a member may have stalled."""
        if not self.is_closed:
            self.is_closed = True
            for group in (self._trainer, *self.replicas):
                with suppress(ClusterError):  # a closed group has nothing left to free
                    group.execute_all_async("sync_close", self._id)

    async def _open(self, roll: ReplicaHealth) -> None:
        address, seats = sender_address(self._trainer, self.replicas), [(self._trainer, 0)]
        seats += self.seats
        members: list[Any] = [None] * len(seats)

        async def open_ends(group: WorkerGroup) -> None:
            async def one(index: int, rank: int) -> None:
                settings = (self._id, self.transport, index, len(seats), address)
                members[index] = await group.call_rank(rank, "sync_open", *settings)

            await together([one(i, rank) for i, (own, rank) in enumerate(seats) if own is group])

        _, opened = await together([open_ends(self._trainer), roll.each(self.replicas, open_ends)])
        self._members = members
        if len(opened) < len(self.replicas):
            self.close()

    async def _send(self, plan: TransferPlan) -> Any:
        settings = (self._id, self._members, plan, self.transport.device)
        return self._checked((await self._trainer.call("sync_send", *settings))[0], "The trainer")

    async def _receive(
        self,
        replica: WorkerGroup,
        plan: TransferPlan,
        roll: ReplicaHealth,
        found: dict[Seat, list[int]],
    ) -> None:
        # A call for each rank, or one that waits for the transport would hide another's stall.
        async def one(rank: int) -> None:
            with roll.watching(replica):
                sums = await replica.call_rank(rank, "sync_receive", self._id, self._members, plan)
                title = f"Rank {rank} of replica {roll.replicas.index(replica)}"
                found[replica, rank] = self._checked(sums, title)
            if replica in roll.lost:
                self.close()
                for call in calls:
                    call.cancel()

        calls = [asyncio.create_task(one(rank)) for own, rank in self.seats if own is replica]
        await asyncio.gather(*calls, return_exceptions=True)

    def _checked(self, result: Any, title: str) -> Any:
        if isinstance(result, TransportError):
            if result.args:
                self.failures.append(f"{title}: {result}")
            self.close()
        return result
