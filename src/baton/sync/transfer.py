"""The driver's side of one weight sync: pause, plan, compare, carry, verify, resume."""

import logging
import math
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import xxhash

from baton.controller import WorkerGroup
from baton.errors import ClusterError, SyncError
from baton.sync.channel import Channel, Checksums, ReplicaHealth, ReplicaRank
from baton.sync.config import SyncBackend
from baton.sync.deltas import buckets_to_keep
from baton.sync.plan import Inventory, Offer, TensorEntry, TransferPlan, check_sums, entries_for

log = logging.getLogger(__name__)
_DEFAULT_STALL_S = 1800.0
Entries = tuple[TensorEntry, ...]
Expected = dict[WorkerGroup, Sequence[Inventory | None]]  # by replica and rank

_MOST_FAILED_DELTAS = 3  # in a row, as with a receiver that fills new tensors each time


class Baseline(NamedTuple):
    """The hand-over that the senders have a snapshot of."""

    plan: TransferPlan  # without its changes
    digest: str  # of that plan and the weights


class WeightTransfer:
    """Carries out weight syncs one at a time. The channel and the snapshots last for the next."""

    def __init__(self, trainer: WorkerGroup, backend: SyncBackend) -> None:
        self._trainer, self._backend = trainer, backend
        self._id = secrets.token_hex(8)
        self._channel: Channel | None = None
        self._baseline: Baseline | None = None
        self._has_snapshots = self._has_warned = False
        self._failed_deltas = 0  # in a row

    async def run(self, health: ReplicaHealth, version: int) -> list[TransferPlan]:
        """Update every replica that stays sound, and return the plans that were carried out."""
        trainer, plans = self._trainer, list[TransferPlan | None]()
        waiting = [replica for replica in health.replicas if replica is not trainer]
        members = Counter(node for group in (trainer, *waiting) for node in group.nodes)
        neighbours = max(members.values()) if waiting else 0
        offers = await trainer.call("sync_offer", neighbours)
        # A further try begins like a new update, which an engine needs, and has no deltas.
        while waiting:
            expected = await health.each(waiting, lambda one: one.call("sync_expect", neighbours))
            cohorts, waiting = _cohorts(offers[0].inventory, expected, health), []
            for place, (entries, cohort) in enumerate(cohorts):
                plan, again = await self._update(
                    entries, cohort, offers, health, version, not place
                )
                plans.append(plan)
                waiting += again
        if trainer in health.replicas:
            with health.watching(trainer):
                plans.append(await self._fill_own(version))
        trainer.execute_all_async("sync_release")
        return [plan for plan in plans if plan]

    def drop_copies(self, replicas: Iterable[WorkerGroup]) -> None:
        for replica in replicas if self._has_snapshots else ():
            with suppress(ClusterError):
                replica.execute_all_async("sync_drop_copies")

    def close(self, replicas: Iterable[WorkerGroup]) -> None:
        self._close_channel()
        self.drop_copies(replicas)
        if self._has_snapshots:
            self._baseline, self._has_snapshots = None, False
            with suppress(ClusterError):  # a closed group has nothing left to free
                self._trainer.execute_all_async("sync_drop_snapshot", self._id)

    def _close_channel(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None

    async def _update(
        self,
        entries: Entries,
        cohort: Expected,
        offers: Sequence[Offer],
        health: ReplicaHealth,
        version: int,
        may_keep: bool,
    ) -> tuple[TransferPlan | None, list[WorkerGroup]]:
        """One try. Returns the plan if it was carried out, and the replicas that need another."""
        offer, plan, digest, again = offers[0].inventory, None, None, []
        assert offer
        if entries:
            takers = {(r, rank): one for r in cohort for rank, one in enumerate(cohort[r]) if one}
            plan = self._shared(self._plan(entries, [offer, *takers.values()], [*cohort]), offers)
            if may_keep:
                plan = await self._compared(plan, offers, takers)
            if not (sums := await self._carry(plan, list(takers), health)):
                return None, health.sound(cohort)
            if plan.kept:
                state = self._id, sorted(plan.kept), sums.sent
                digest = xxhash.xxh3_64_hexdigest(repr(state).encode())
                self._baseline = Baseline(replace(plan, changes={}), digest)
            again = _verify(plan, sums, health)
            if any(count is not None for each in plan.changes.values() for count in each):
                self._failed_deltas = self._failed_deltas + 1 if again else 0
            if again and self._failed_deltas == _MOST_FAILED_DELTAS:
                log.warning("A replica does not keep its weights, so no more deltas are sent.")
        stamps, done = offer.stamps, [replica for replica in cohort if replica not in again]
        await health.each(done, lambda one: one.call("sync_commit", version, stamps, digest))
        return plan, health.sound(again)

    def _shared(self, plan: TransferPlan, offers: Sequence[Offer]) -> TransferPlan:
        """With as many senders as the back end, the trainer and the number of buckets allow."""
        is_shared = self._backend.takes_many_senders and all(each.may_send for each in offers)
        senders = min(len(offers), len(plan.buckets())) if is_shared else 1
        return replace(plan, senders=senders, exchanges=all(each.exchanges for each in offers))

    async def _compared(
        self, plan: TransferPlan, offers: Sequence[Offer], takers: dict[ReplicaRank, Inventory]
    ) -> TransferPlan:
        """With deltas if all `takers` hold the baseline. Else it may be the start of a new one.

        A broadcast takes as long to all as to one, so all get a newcomer's full copy.
        """
        baseline, self._baseline = self._baseline, None  # until the snapshots are whole again
        has_given_up = self._failed_deltas >= _MOST_FAILED_DELTAS
        if (
            baseline
            and not has_given_up
            and baseline.plan == replace(plan, kept=baseline.plan.kept)
            and all(each.digest == baseline.digest for each in takers.values())
        ):
            plan = baseline.plan
        else:
            if self._has_snapshots:
                await self._trainer.call("sync_drop_snapshot", self._id)
            if not has_given_up:
                plan = replace(plan, kept=self._to_keep(plan, offers, takers))
        self._has_snapshots = bool(plan.kept)
        if not plan.kept:
            return plan
        found = await self._trainer.call("sync_compare", self._id, plan)
        return replace(plan, changes={index: each for own in found for index, each in own.items()})

    def _to_keep(
        self, plan: TransferPlan, offers: Sequence[Offer], takers: dict[ReplicaRank, Inventory]
    ) -> frozenset[int]:
        assert offers[0].inventory
        frozen = offers[0].inventory.stamps
        receivers = min(each.room for each in takers.values())  # infinite if they need no copies
        if (room := self._backend.delta_bytes) is not None:
            receivers = room if receivers < math.inf else receivers
            return buckets_to_keep(plan, room, receivers, frozen)[0]
        nodes = {*self._trainer.nodes, *(replica.nodes[rank] for replica, rank in takers)}
        if plan.transport.device != "cpu" and len(nodes) == 1:
            return frozenset()  # its devices reach each other as quickly as they reach the host
        senders = min(each.room for each in offers[: plan.senders])
        kept, left_out = buckets_to_keep(plan, senders, receivers, frozen)
        if left_out and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{left_out} of {left_out + len(kept)} buckets of weights travel whole in every "
                "hand-over, as the trainers or the samplers have too little free host memory for "
                "the copies that deltas need. Set sync.delta_mb to allow more."
            )
        return kept

    async def _carry(
        self, plan: TransferPlan, ranks: list[ReplicaRank], health: ReplicaHealth
    ) -> Checksums | None:
        """A failure that costs no replica is a fault of them all, so tries come to an end."""
        channel, wanted = self._channel, (plan.senders, ranks, plan.transport)
        if (
            not channel
            or channel.is_closed
            or (channel.senders, channel.ranks, channel.transport) != wanted
        ):
            self._close_channel()
            self._channel = channel = Channel(self._id, self._trainer, *wanted)
        sums = await channel.carry(plan, health)
        if self._backend.rebuild_group:
            self._close_channel()
        replicas = [replica for replica, _ in ranks]
        if not sums and health.sound(replicas) == replicas:
            error = SyncError(
                f"The back end {self._backend.name} failed, though every worker is alive. "
                + "\n".join(channel.failures)
            )
            health.faults.update(dict.fromkeys(replicas, error))
        return sums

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


def _cohorts(
    offer: Inventory, expected: Expected, health: ReplicaHealth
) -> list[tuple[Entries, Expected]]:
    """Replicas differ in what they need by their dtype, or by the frozen weights they hold.

    The first cohort, which alone may get deltas, is the largest.
    """
    cohorts: dict[Entries, Expected] = {}
    for replica, ranks in expected.items():
        with health.watching(replica):
            entries = entries_for([(offer, each) for each in ranks if each])
            cohorts.setdefault(entries, {})[replica] = ranks
    return sorted(cohorts.items(), key=lambda each: -len(each[1]))


def _verify(plan: TransferPlan, sums: Checksums, health: ReplicaHealth) -> list[WorkerGroup]:
    """Return the replicas on which deltas gave other weights. After a full copy that is a fault."""
    wrong = [(member, found) for member, found in sums.found.items() if found != sums.sent]
    if not plan.has_deltas:
        for (replica, rank), found in wrong:
            with health.watching(replica):
                check_sums(plan, sums.sent, found, rank)
        return []
    again = health.sound(dict.fromkeys(replica for (replica, _), _ in wrong))
    for replica in again:
        log.warning(
            f"Replica {health.replicas.index(replica)} gets a full copy of the weights, since its "
            "checksums after a delta are not the trainer's. Its weights have changed since the "
            "last hand-over, or the bytes did on the way."
        )
    return again
