"""Start workers in the place of lost ones, while the run goes on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from baton.controller import WorkerGroup

logger = logging.getLogger(__name__)


class Restarter:
    """Replaces groups of one `kind`, such as separate samplers."""

    def __init__(
        self, kind: str, replace: Callable[[WorkerGroup], Awaitable[WorkerGroup]], limit: int
    ) -> None:
        """`replace` ends one group and starts another, at most `limit` times within a step."""
        self.starting: set[asyncio.Task[None]] = set()
        self.on_change: Callable[[], None] = lambda: None  # a start has ended, well or not
        self._kind, self._replace, self._limit, self._used = kind, replace, limit, 0
        self._vacant: list[WorkerGroup] = []
        self._ready: list[WorkerGroup] = []

    def replace(self, lost: WorkerGroup) -> None:
        if self._used < self._limit:
            self._used += 1
            self.starting.add(asyncio.create_task(self._start(lost)))
        else:
            self._vacant.append(lost)

    def take_ready(self) -> list[WorkerGroup]:
        ready, self._ready = self._ready, []
        return ready

    def next_step(self) -> None:
        vacant, self._vacant, self._used = self._vacant, [], 0
        for lost in vacant:
            self.replace(lost)

    def close(self) -> None:
        for task in self.starting:
            task.cancel()

    async def _start(self, lost: WorkerGroup) -> None:
        try:
            group = await self._replace(lost)
            self._ready.append(group)
        except Exception as error:
            logger.warning("A %s cannot be replaced yet. %s", self._kind, error)
            self._vacant.append(lost)
        self.starting -= {asyncio.current_task()}
        self.on_change()
