"""Start separate samplers in the place of lost ones, while the run goes on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from time import perf_counter
from typing import Any

from baton.controller import WorkerGroup
from baton.errors import SyncError, TrainingError, WorkerError
from baton.records import Completion, Example, Metrics, Request
from baton.sync import CheckpointEngineManager
from baton.workers.router import Router, Server

logger = logging.getLogger(__name__)


class Spares:
    def __init__(
        self, replace: Callable[[WorkerGroup], Awaitable[WorkerGroup]], limit: int
    ) -> None:
        """`replace` ends one sampler and starts another, at most `limit` times within a step."""
        self.starting: set[asyncio.Task[None]] = set()
        self.on_change: Callable[[], None] = lambda: None  # a start has ended, well or not
        self._replace, self._limit, self._used = replace, limit, 0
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
            logger.warning("A sampler cannot be replaced yet. %s", error)
            self._vacant.append(lost)
        self.starting -= {asyncio.current_task()}
        self.on_change()




Waiting = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]


class Fleet:
    def __init__(
        self,
        manager: CheckpointEngineManager,
        tensor_parallel: int,
        spares: Spares | None,
        probe: Request | None,
    ) -> None:
        """Without `spares` the samplers are the trainers. `probe` is sampled at each version."""
        self._manager, self._stride = manager, tensor_parallel
        self._spares, self._probe = spares, probe
        self._router, self._size = Router(self._survives), len(self._servers())
        self._version: int | None = None  # the trainers' and the samplers'; None while it changes
        self.handing_over = asyncio.Lock()
        self._witness: asyncio.Future[Completion] | None = None
        self._lost: dict[WorkerGroup, WorkerError] = {}
        self._rescues: set[asyncio.Task[None]] = set()
        self._measured = perf_counter(), 0.0
        if spares:
            spares.on_change = self._rescue_soon

    @property
    def failure(self) -> Exception | None:
        """What has ended sampling."""
        return self._router.failure

    async def generate(self, request: Request) -> Completion:
        return await self._router.submit(request)

    async def sleep(self) -> None:
        """Separate samplers go on with the weights that they have."""
        async with self.handing_over:
            self._version = None
            if self._spares is None:
                await self._router.pause()
                await self._manager.sleep_replicas()

    async def wake(self, version: int, waiting: Waiting = asyncio.ensure_future) -> None:
        """A wait for a replacement goes through `waiting`, which may cut it short."""
        if version == self._version:
            async with self.handing_over:
                return await self._router.drop_caches()
        if self._spares:
            self._spares.next_step()
        while True:
            async with self.handing_over:
                if await self._hand_over(version):
                    return
            if self._spares and (starting := set(self._spares.starting)):
                await waiting(asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED))

    async def witnesses(self) -> list[Example]:
        """Tokens of the present weights, for the learner to check where all others are older."""
        if self._probe is None or self._witness is None:
            return []
        reply = await self._witness
        mask = (1,) * len(reply.token_ids)
        return [Example(self._probe.prompt_ids, reply.token_ids, mask, reply.logprobs, 0.0)]

    def metrics(self) -> Metrics:
        """Since the last call."""
        (then, before), now, busy = self._measured, perf_counter(), self._router.busy_seconds()
        self._measured = now, busy
        idle = 1 - (busy - before) / (now - then) / self._size
        return {"time/samplers_idle": max(idle, 0.0), "samplers/serving": len(self._router.servers)}

    def close(self) -> None:
        self._router.close()
        for task in self._rescues:
            task.cancel()
        if self._spares:
            self._spares.close()

    def _servers(self) -> list[Server]:
        groups = self._manager.replicas
        return [Server(g, rank) for g in groups for rank in range(0, g.world_size, self._stride)]

    async def _hand_over(self, version: int) -> bool:
        """Whether any sampler serves after it. If none does, one is on its way."""
        await self._router.pause()
        manager = self._manager
        if self.failure:
            raise self.failure
        while True:
            manager.add_replicas(self._spares.take_ready() if self._spares else [])
            if not (asked := len(manager.replicas)):
                break
            try:
                await manager.update_weights(version)
            except SyncError:
                if len(manager.lost) < asked:
                    raise
            for group, error in manager.lost.items():
                if not self._survives(group, error):
                    raise error
            if manager.replicas:
                if self._probe and version != self._version:
                    probe = replace(self._probe, seed=version)
                    self._witness = self._router.submit(probe, urgent=True)
                self._version = version
                self._router.resume(self._servers())
                return True
        if not (self._spares and self._spares.starting):
            last = next(reversed(self._lost.values()))
            raise TrainingError(f"All samplers are lost, and none is replaced. The last: {last}")
        return False

    def _survives(self, group: WorkerGroup, error: WorkerError) -> bool:
        if self._spares is None or not error.is_loss:
            return False
        if group not in self._lost:  # each of its calls fails
            self._lost[group] = error
            self._manager.remove_replicas([group])
            if group not in self._manager.lost:  # or it has been named
                logger.warning("%s", error)
            logger.warning("A sampler is lost, and the others take over its requests.")
            self._spares.replace(group)
            self._rescue_soon()
        return True

    def _rescue_soon(self) -> None:
        self._rescues.add(task := asyncio.create_task(self._rescue()))
        task.add_done_callback(self._rescues.discard)

    async def _rescue(self) -> None:
        """With no sampler serving, no step would end, and so no hand-over would come."""
        try:
            async with self.handing_over:
                if not self._router.servers and self._version is not None:
                    await self._hand_over(self._version)
        except Exception as error:
            self._router.fail(error)
