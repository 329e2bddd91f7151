"""The driver's handle on a transport, and its record of the replicas that fail."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from baton.controller import WorkerGroup
from baton.controller.worker import worker_error
from baton.errors import BatonError, ClusterError, SyncError, WorkerError
from baton.support.aio import gather
from baton.sync.link import TransportError
from baton.sync.plan import TransferPlan
from baton.sync.transports import TransportSettings, own_address

ReplicaRank = tuple[WorkerGroup, int]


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


class Checksums(NamedTuple):
    """Each piece's, as it was sent and as each rank has it."""

    sent: list[int]
    found: dict[ReplicaRank, list[int]]


class Channel:
    """The driver's handle on a transport from the trainer's first ranks to some replicas' ranks."""

    def __init__(
        self,
        manager: str,
        trainer: WorkerGroup,
        senders: int,
        ranks: list[ReplicaRank],
        transport: TransportSettings,
    ) -> None:
        self.senders, self.ranks, self.transport = senders, ranks, transport
        self.is_closed = False
        self.failures: list[str] = []  # as the members saw them
        self._manager, self._trainer = manager, trainer
        self._replicas = list(dict.fromkeys(replica for replica, _ in ranks))
        self._id = secrets.token_hex(8)
        self._is_open = False
        self._members: list[Any] = []  # how to reach each, until they have connected

    async def carry(self, plan: TransferPlan, health: ReplicaHealth) -> Checksums | None:
        """Send the weights, or else close the channel and return None."""
        found: dict[ReplicaRank, list[int]] = {}
        try:
            if not self._is_open:
                await self._open(health)
            if self.is_closed:
                return None
            calls = [self._receive(replica, plan, health, found) for replica in self._replicas]
            sent = (await gather([self._send(plan), *calls]))[0]
        except BaseException:
            self.close()
            raise
        self._members = []
        if self.is_closed:
            # One that died just after its last bucket shows only when it is called again.
            await health.each(self._replicas, lambda replica: replica.call("sync_close", self._id))
            return None
        return Checksums(sent, found)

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
        ranks = [*((self._trainer, rank) for rank in range(self.senders)), *self.ranks]
        self._is_open, self._members = True, [None] * len(ranks)

        async def open_end(index: int, group: WorkerGroup, rank: int) -> None:
            settings = (self._id, self.transport, index, len(ranks), address, self.senders)
            self._members[index] = await group.call_rank(rank, "sync_open", *settings)

        async def open_ends(group: WorkerGroup) -> None:
            await gather(open_end(i, *each) for i, each in enumerate(ranks) if each[0] is group)

        await gather([open_ends(self._trainer), health.each(self._replicas, open_ends)])
        if health.sound(self._replicas) != self._replicas:
            self.close()

    async def _send(self, plan: TransferPlan) -> Any:
        results = await self._trainer.call(
            "sync_send", self._manager, self._id, self._members, plan
        )
        for rank, result in enumerate(results):
            self._checked(result, f"Rank {rank} of the trainer")
        if self.is_closed:
            return []
        sums = {index: each for result in results for index, each in result.items()}
        return [each for index in sorted(sums) for each in sums[index]]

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
