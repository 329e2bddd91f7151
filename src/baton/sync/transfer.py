"""The driver's side of one weight sync: pause, plan, carry, verify, resume."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from baton.controller import WorkerGroup
from baton.controller.worker import worker_error
from baton.errors import BatonError, ClusterError, SyncError, WorkerError
from baton.support.aio import gather
from baton.sync.config import SyncBackend
from baton.sync.link import TransportError
from baton.sync.plan import Inventory, TensorEntry, TransferPlan, check_sums, entries_for
from baton.sync.transports import TransportSettings, own_address

_DEFAULT_STALL_S = 1800.0
Entries = tuple[TensorEntry, ...]
ReplicaRank = tuple[WorkerGroup, int]
Expected = dict[WorkerGroup, Sequence[Inventory | None]]  # by replica and rank


class ReplicaHealth:
    """Which replicas are still part of one call of the manager, and why the others are not."""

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
        await gather(map(one, replicas))
        return {replica: results[replica] for replica in self.sound(replicas)}

    def raise_faults(self, action: str) -> None:
        faults = {each: error for each, error in self.faults.items() if each not in self.lost}
        if faults:
            first, *others = sorted(self.replicas.index(replica) for replica in faults)
            error = faults[self.replicas[first]]
            cause = error if isinstance(error, BatonError) else f"{type(error).__name__}: {error}"
            likewise = f" (nor did {', '.join(map(str, others))})" if others else ""
            raise SyncError(f"Replica {first} did not {action}{likewise}. {cause}") from error
        if self.lost and len(self.lost) == len(self.replicas):
            error = next(iter(self.lost.values()))
            raise SyncError(f"No replica is left to {action}. {error}") from error


class Channel:
    """The driver's handle on a transport from the trainer's rank 0 to some replicas' ranks."""

    def __init__(
        self, trainer: WorkerGroup, ranks: list[ReplicaRank], transport: TransportSettings
    ) -> None:
        self.ranks, self.transport = ranks, transport
        self.is_closed = False
        self.failures: list[str] = []  # as the members saw them
        self._trainer = trainer
        self._replicas = list(dict.fromkeys(replica for replica, _ in ranks))
        self._id = secrets.token_hex(8)
        self._members: list[Any] = []  # how to reach each

    async def carry(self, plan: TransferPlan, health: ReplicaHealth) -> bool:
        """Send the weights and verify them, or else close the channel and return False."""
        found: dict[ReplicaRank, list[int]] = {}
        try:
            if not self._members:
                await self._open(health)
            if self.is_closed:
                return False
            calls = [self._receive(replica, plan, health, found) for replica in self._replicas]
            sent = (await gather([self._send(plan), *calls]))[0]
        except BaseException:
            self.close()
            raise
        if self.is_closed:
            # One that died just after its last bucket shows only when it is called again.
            await health.each(self._replicas, lambda replica: replica.call("sync_close", self._id))
            return False
        for (replica, rank), sums in found.items():
            with health.watching(replica):
                check_sums(plan, sent, sums, rank)
        return True

    def close(self) -> None:
        """Have every member drop its end. It does not wait, since a member may have stalled."""
        if not self.is_closed:
            self.is_closed = True
            for group in (self._trainer, *self._replicas):
                with suppress(ClusterError):  # a closed group has nothing left to free
                    group.execute_all_async("sync_close", self._id)

    async def _open(self, health: ReplicaHealth) -> None:
        # The Ray address of the trainer's rank 0, or for a local trainer this machine's.
        own, *others = (getattr(g, "master_address", "") for g in (self._trainer, *self._replicas))
        address = own or own_address(next(filter(None, others), "127.0.0.1"))
        ranks = [(self._trainer, 0), *self.ranks]
        self._members = [None] * len(ranks)

        async def open_end(index: int, group: WorkerGroup, rank: int) -> None:
            settings = (self._id, self.transport, index, len(ranks), address)
            self._members[index] = await group.call_rank(rank, "sync_open", *settings)

        async def open_ends(group: WorkerGroup) -> None:
            await gather(open_end(i, *each) for i, each in enumerate(ranks) if each[0] is group)

        await gather([open_ends(self._trainer), health.each(self._replicas, open_ends)])
        if health.sound(self._replicas) != self._replicas:
            self.close()

    async def _send(self, plan: TransferPlan) -> Any:
        results = await self._trainer.call("sync_send", self._id, self._members, plan)
        return self._checked(results[0], "The trainer")

    async def _receive(
        self, replica: WorkerGroup, plan: TransferPlan, health: ReplicaHealth, found: dict[Any, Any]
    ) -> Any:
        # A call for each rank, or one that waits for the transport would hide another's stall.
        async def one(rank: int) -> None:
            with health.watching(replica):
                sums = await replica.call_rank(rank, "sync_receive", self._id, self._members, plan)
                title = f"Rank {rank} of replica {health.replicas.index(replica)}"
                found[replica, rank] = self._checked(sums, title)
            if replica in health.lost:
                self.close()
                for call in calls:
                    call.cancel()

        calls = [asyncio.create_task(one(rank)) for own, rank in self.ranks if own is replica]
        await asyncio.gather(*calls, return_exceptions=True)

    def _checked(self, result: Any, title: str) -> Any:
        if isinstance(result, TransportError):
            if result.args:
                self.failures.append(f"{title}: {result}")
            self.close()
        return result


class WeightTransfer:
    """Carries out weight syncs one at a time, and keeps the latest channel for the next."""

    def __init__(self, trainer: WorkerGroup, backend: SyncBackend) -> None:
        self._trainer, self._backend = trainer, backend
        self._channel: Channel | None = None

    async def run(self, health: ReplicaHealth, version: int) -> list[TransferPlan]:
        """Update every replica that stays sound, and return the plans that were carried out."""
        trainer, plans = self._trainer, []
        others = [replica for replica in health.replicas if replica is not trainer]
        offer = (await trainer.call("sync_offer", bool(others)))[0]
        expected = await health.each(others, lambda replica: replica.call("sync_expect"))
        # Replicas differ in what they need by their dtype, or by the frozen weights they hold.
        cohorts: dict[Entries, Expected] = {}
        for replica, ranks in expected.items():
            with health.watching(replica):
                entries = entries_for([(offer, each) for each in ranks if each])
                cohorts.setdefault(entries, {})[replica] = ranks
        for entries, cohort in cohorts.items():
            if entries:
                plans.append(await self._deliver(entries, offer, cohort, health))
            await health.each(cohort, lambda one: one.call("sync_commit", version, offer.stamps))
        if trainer in health.replicas:
            with health.watching(trainer):
                plans.append(await self._fill_own(version))
        trainer.execute_all_async("sync_release")
        return [plan for plan in plans if plan]

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None

    async def _deliver(
        self, entries: Entries, offer: Inventory, cohort: Expected, health: ReplicaHealth
    ) -> TransferPlan | None:
        """Send again for as long as each failure costs a replica, which is then left out."""
        while replicas := health.sound(cohort):
            takers = {(r, rank): one for r in replicas for rank, one in enumerate(cohort[r]) if one}
            plan = self._plan(entries, [offer, *takers.values()], replicas)
            channel, wanted = self._channel, (list(takers), plan.transport)
            if not channel or channel.is_closed or (channel.ranks, channel.transport) != wanted:
                self.close()
                self._channel = channel = Channel(self._trainer, *wanted)
            is_carried = await channel.carry(plan, health)
            if self._backend.rebuild_group:
                self.close()
            if is_carried:
                return plan
            if health.sound(replicas) == replicas:
                error = SyncError(
                    f"The back end {self._backend.name} failed, though every worker is alive. "
                    + "\n".join(channel.failures)
                )
                health.faults.update(dict.fromkeys(replicas, error))
        return None

    async def _fill_own(self, version: int) -> TransferPlan | None:
        """Have each of the trainer's ranks fill itself."""
        pairs, plan = await self._trainer.call("sync_expect_own"), None
        if entries := entries_for([pair for pair in pairs if pair]):
            plan = self._plan(entries, [p[0] for p in pairs if p and p[0].specs], [])
            for rank, (sent, found) in enumerate(await self._trainer.call("sync_fill_own", plan)):
                check_sums(plan, sent, found, rank)
        stamps: list[Any] = [pair[0].stamps if pair else {} for pair in pairs]
        await self._trainer.call("sync_commit", [version] * len(pairs), stamps)
        return plan

    def _plan(
        self, entries: Entries, members: list[Inventory], replicas: list[WorkerGroup]
    ) -> TransferPlan:
        devices = {member.device for member in members}
        groups = [self._trainer, *replicas]
        stall_s = max(getattr(group, "timeout_s", _DEFAULT_STALL_S) for group in groups)
        transport = self._backend.transport(devices, stall_s)
        return TransferPlan(entries=entries, transport=transport, on_host=devices == {"cpu"})
