"""Which replicas are still part of one call of the manager, and why the others are not."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from baton.controller import WorkerGroup
from baton.controller.blame import worker_error
from baton.errors import BatonError, ClusterError, SyncError, WorkerError


class Roll:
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
