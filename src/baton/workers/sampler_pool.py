"""All of a session's sampler replicas as one: their weight sync, and replacing lost ones."""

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
from baton.workers.restarter import Restarter
from baton.workers.router import Router, Survives
from baton.workers.sampler import Replica

logger = logging.getLogger(__name__)


Waiting = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]


class SamplerPool:
    """The samplers as a session sees them. Requests go to `router`."""

    def __init__(
        self,
        manager: CheckpointEngineManager,
        tensor_parallel: int,
        restarter: Restarter | None,
        probe: Request | None,
        make_router: Callable[[Survives], Router] = Router,
    ) -> None:
        """Without `restarter` the samplers are the trainers. `probe` is sampled at each version."""
        self._manager, self._stride = manager, tensor_parallel
        self._restarter, self._probe = restarter, probe
        self.router, self._size = make_router(self._survives), len(self._replicas())
        self.version: int | None = None  # the trainers' and the samplers'; None while it changes
        self.syncing = asyncio.Lock()
        self._probed: asyncio.Future[Completion] | None = None
        self._lost: dict[WorkerGroup, WorkerError] = {}
        self._rescues: set[asyncio.Task[None]] = set()
        self._measured = perf_counter(), 0.0
        self._sync_bytes = 0
        if restarter:
            restarter.on_change = self._rescue_soon

    async def sleep(self) -> None:
        """Free the trainers' devices. Separate samplers go on with the weights that they have."""
        async with self.syncing:
            self.version = None
            if self._restarter is None:
                await self.router.pause()
                await self._manager.sleep_replicas()

    async def wake(self, version: int, waiting: Waiting = asyncio.ensure_future) -> None:
        """Serve the trainers' weights, with empty caches.

        A wait for a lost sampler's replacement goes through `waiting`, which may cut it short.
        """
        if version == self.version:
            async with self.syncing:
                return await self.router.drop_caches()
        if self._restarter:
            self._restarter.next_step()
        while True:
            async with self.syncing:
                if await self._sync(version):
                    return
            if self._restarter and (starting := set(self._restarter.starting)):
                await waiting(asyncio.wait(starting, return_when=asyncio.FIRST_COMPLETED))

    async def drop_cancelled(self) -> None:
        """Free the replicas of requests that nobody waits for. The others go on."""
        async with self.syncing:
            if self.router.replicas:
                await self.router.pause()
                self.router.resume([] if self.router.failure else self._replicas())

    async def recover(self) -> None:
        """Forget a failure that its callers have heard of, and sleep until the next `wake`."""
        async with self.syncing:
            await self.router.pause()
            self.router.failure = None
        await self.sleep()

    async def probe_samples(self) -> list[Example]:
        """Tokens of the present weights, for the learner to check where all others are older."""
        if self._probe is None or self._probed is None:
            return []
        reply = await self._probed
        mask = (1,) * len(reply.token_ids)
        return [Example(self._probe.prompt_ids, reply.token_ids, mask, reply.logprobs, 0.0)]

    def metrics(self) -> Metrics:
        """The samplers' idleness since the last call, how many serve, and what they last got."""
        (then, before), now, busy = self._measured, perf_counter(), self.router.busy_seconds()
        self._measured = now, busy
        idle = 1 - (busy - before) / (now - then) / self._size
        return {
            "time/samplers_idle": max(idle, 0.0),
            "samplers/serving": len(self.router.replicas),
            "samplers/sync_bytes": self._sync_bytes,
        }

    def close(self) -> None:
        self.router.close()
        for task in self._rescues:
            task.cancel()
        if self._restarter:
            self._restarter.close()
        self._manager.close()

    def _replicas(self) -> list[Replica]:
        groups = self._manager.replicas
        return [Replica(g, rank) for g in groups for rank in range(0, g.world_size, self._stride)]

    async def _sync(self, version: int) -> bool:
        """Whether any sampler serves after it. If none does, one is on its way."""
        await self.router.pause()
        manager = self._manager
        if self.router.failure:
            raise self.router.failure
        while True:
            manager.add_replicas(self._restarter.take_ready() if self._restarter else [])
            if not (asked := len(manager.replicas)):
                break
            try:
                self._sync_bytes = (await manager.update_weights(version))["bytes"]
            except SyncError:
                if len(manager.lost) < asked:
                    raise
            for group, error in manager.lost.items():
                if not self._survives(group, error):
                    raise error
            if manager.replicas:
                if self._probe and version != self.version:
                    probe = replace(self._probe, seed=version)
                    self._probed = self.router.submit(probe, urgent=True)
                self.version = version
                self.router.resume(self._replicas())
                return True
        if not (self._restarter and self._restarter.starting):
            last = next(reversed(self._lost.values()))
            raise TrainingError(f"All samplers are lost, and none is replaced. The last: {last}")
        return False

    def _survives(self, group: WorkerGroup, error: WorkerError) -> bool:
        if self._restarter is None or not error.is_loss:
            return False
        if group not in self._lost:  # each of its calls fails
            self._lost[group] = error
            self._manager.remove_replicas([group])
            if group not in self._manager.lost:  # or it has been named
                logger.warning("%s", error)
            logger.warning("A sampler is lost, and the others take over its requests.")
            self._restarter.replace(group)
            self._rescue_soon()
        return True

    def _rescue_soon(self) -> None:
        self._rescues.add(task := asyncio.create_task(self._rescue()))
        task.add_done_callback(self._rescues.discard)

    async def _rescue(self) -> None:
        """With no sampler serving, no step would end, and so no hand-over would come."""
        try:
            async with self.syncing:
                if not self.router.replicas and self.version is not None:
                    await self._sync(self.version)
        except Exception as error:
            self.router.fail(error)
