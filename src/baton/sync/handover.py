"""One update of the weights: pause, plan, carry, verify, resume."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton.controller import WorkerGroup
from baton.errors import SyncError
from baton.sync.buckets import Entry
from baton.sync.channel import Channel, Seat
from baton.sync.config import Backend, Transport
from baton.sync.plan import Inventory, Plan, check_sums, entries_for
from baton.sync.roll import Roll

_DEFAULT_STALL_S = 1800.0
Expected = Mapping[WorkerGroup, Sequence[Inventory | None]]  # by replica and rank


class Courier:
    """Carries out hand-overs one at a time, and keeps the latest channel for the next."""

    def __init__(self, trainer: WorkerGroup, backend: Backend) -> None:
        self.channel: Channel | None = None
        self._trainer = trainer
        self._backend = backend

    async def hand_over(self, roll: Roll, version: int) -> dict[str, Any]:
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
        self, entries: tuple[Entry, ...], offer: Inventory, cohort: Expected, roll: Roll
    ) -> Plan | None:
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
        self, entries: tuple[Entry, ...], members: list[Inventory], replicas: list[WorkerGroup]
    ) -> tuple[Plan, Transport]:
        devices = {member.device for member in members}
        groups = [self._trainer, *replicas]
        stall_s = max(getattr(group, "timeout_s", _DEFAULT_STALL_S) for group in groups)
        transport = self._backend.transport(devices, stall_s)
        on_host = devices == {"cpu"}
        return Plan(
            entries=entries, bucket_bytes=transport.bucket_bytes, on_host=on_host
        ), transport

    def _channel(self, seats: list[Seat], transport: Transport) -> Channel:
        old = self.channel
        if old is None or old.is_closed or (old.seats, old.transport) != (seats, transport):
            self.close()
            self.channel = old = Channel(self._trainer, seats, transport)
        return old


def _cohorts(offer: Inventory, expected: Expected, roll: Roll) -> Mapping[Any, Expected]:
    """The replicas by what they need. They differ in dtype, or in the frozen weights they hold."""
    cohorts: dict[tuple[Entry, ...], dict[WorkerGroup, Any]] = {}
    for replica, ranks in expected.items():
        with roll.watching(replica):
            entries = entries_for([(offer, each) for each in ranks if each])
            cohorts.setdefault(entries, {})[replica] = ranks
    return cohorts


def _count(plan: Plan | None, metrics: dict[str, int]) -> None:
    if plan is not None:
        metrics["bytes"] += sum(entry.numel * entry.dtype.itemsize for entry in plan.entries)
        metrics["buckets"] += len(plan.buckets())
