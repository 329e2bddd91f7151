"""The driver's side of a transport from the trainer's rank 0 to some replicas' ranks."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from baton.controller import WorkerGroup
from baton.errors import ClusterError
from baton.sync.addresses import sender_address
from baton.sync.config import Transport
from baton.sync.link import Broken
from baton.sync.plan import Plan
from baton.sync.roll import Roll, together

Seat = tuple[WorkerGroup, int]  # a replica, and one of its ranks


class Channel:
    def __init__(self, trainer: WorkerGroup, seats: Sequence[Seat], transport: Transport) -> None:
        self.seats = list(seats)
        self.replicas = list(dict.fromkeys(replica for replica, _ in seats))
        self.transport = transport
        self.is_closed = False
        self.failures: list[str] = []  # as the members saw them
        self._trainer = trainer
        self._id = secrets.token_hex(8)
        self._members: list[Any] = []

    async def carry(self, plan: Plan, roll: Roll) -> tuple[list[int], dict[Seat, list[int]]] | None:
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

    async def _open(self, roll: Roll) -> None:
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

    async def _send(self, plan: Plan) -> Any:
        settings = (self._id, self._members, plan, self.transport.device)
        return self._checked((await self._trainer.call("sync_send", *settings))[0], "The trainer")

    async def _receive(
        self, replica: WorkerGroup, plan: Plan, roll: Roll, found: dict[Seat, list[int]]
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
        if isinstance(result, Broken):
            if result.args:
                self.failures.append(f"{title}: {result}")
            self.close()
        return result
