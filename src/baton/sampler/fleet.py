"""All of a run's samplers, as the one sampler that the loop sees."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from time import perf_counter

from baton.controller import WorkerGroup
from baton.errors import SyncError, TrainingError, WorkerError
from baton.records import Completion, Example, Metrics, Request
from baton.sampler.router import Router, Server
from baton.sync import CheckpointEngineManager

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Spares:
    """How separate samplers are replaced."""

    replace: Callable[[WorkerGroup], Awaitable[WorkerGroup]]  # ends one, and starts another
    tries: int  # for each sampler, between two steps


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
        self._handing_over = asyncio.Lock()
        self._witness: asyncio.Future[Completion] | None = None
        self._starting: dict[WorkerGroup, asyncio.Task[None]] = {}  # by the one that was lost
        self._vacant: list[WorkerGroup] = []  # those whose replacement has failed
        self._lost: set[WorkerGroup] = set()
        self._losses: list[WorkerError] = []  # since the last step
        self._measured = perf_counter(), 0.0

    async def generate(self, request: Request) -> Completion:
        return await self._router.submit(request)

    async def sleep(self) -> None:
        """Separate samplers go on with the weights that they have."""
        async with self._handing_over:
            self._version = None
            if self._spares is None:
                await self._router.pause()
                await self._manager.sleep_replicas()

    async def wake(self, version: int) -> None:
        if version == self._version:
            return await self._drop_caches()
        self._losses.clear()
        vacant, self._vacant = self._vacant, []
        for group in vacant:
            self._replace(group)
        while self._version != version:
            while not self._manager.replicas:
                await self._await_replacement()
            async with self._handing_over:
                await self._hand_over(version)

    async def witnesses(self) -> list[Example]:
        """Tokens of the present weights, for the learner to check where all others are older."""
        if self._probe is None or self._witness is None:
            return []
        reply = await self._witness
        mask = (1,) * len(reply.token_ids)
        return [Example(self._probe.prompt_ids, reply.token_ids, mask, reply.logprobs, 0.0)]

    def metrics(self) -> Metrics:
        """Since the last call."""
        (then, before), self._measured = (
            self._measured,
            (perf_counter(), self._router.busy_seconds()),
        )
        now, busy = self._measured
        idle = 1 - (busy - before) / (now - then) / self._size
        return {"time/samplers_idle": max(idle, 0.0), "samplers/serving": len(self._router.servers)}

    def close(self) -> None:
        self._router.close()
        for task in self._starting.values():
            task.cancel()

    def _servers(self) -> list[Server]:
        groups = self._manager.replicas
        return [Server(g, rank) for g in groups for rank in range(0, g.world_size, self._stride)]

    async def _hand_over(self, version: int) -> None:
        """If it leaves no sampler, the version stays as it was."""
        await self._router.pause()
        if not (asked := list(self._manager.replicas)):
            return
        try:
            await self._manager.update_weights(version)
        except SyncError:
            if len(self._manager.lost) < len(asked):
                raise
        for group, error in self._manager.lost.items():
            if not self._survives(group, error):
                raise error
        if servers := [server for server in self._servers() if server.group in asked]:
            if self._probe and version != self._version:
                self._witness = self._router.submit(replace(self._probe, seed=version), urgent=True)
            self._version = version
            self._router.resume(servers)

    async def _drop_caches(self) -> None:
        async with self._handing_over:
            if self._router.is_idle:
                await self._router.drop_caches()

    def _survives(self, group: WorkerGroup, error: WorkerError) -> bool:
        if self._spares is None or not error.is_loss:
            return False
        if group not in self._lost:  # each of its calls fails
            self._lost.add(group)
            if group in self._manager.replicas:
                self._manager.remove_replicas([group])
            self._losses.append(error)
            if group not in self._manager.lost:  # or it has been named
                logger.warning("%s", error)
            logger.warning("A sampler is lost, and the others take over its requests.")
            self._replace(group)
        return bool(self._manager.replicas or self._starting)

    def _replace(self, lost: WorkerGroup) -> None:
        assert self._spares is not None
        if len(self._losses) <= self._spares.tries * self._size and self._spares.tries:
            self._starting[lost] = asyncio.create_task(self._start_instead_of(lost))
        else:
            self._vacant.append(lost)

    async def _start_instead_of(self, lost: WorkerGroup) -> None:
        assert self._spares is not None
        try:
            group = await self._spares.replace(lost)
        except Exception as error:
            logger.warning("A sampler cannot be replaced yet. %s", error)
            self._vacant.append(lost)
            group = None
        try:
            async with self._handing_over:
                del self._starting[lost]
                if group is not None:
                    self._manager.add_replicas([group])
                # With none left, no step would end, and so no hand-over would come.
                if not self._router.servers and self._version is not None:
                    await self._hand_over(self._version)
                    self._check_any_left()
        except Exception as error:
            self._router.fail(error)

    async def _await_replacement(self) -> None:
        self._check_any_left()
        await asyncio.wait(self._starting.values(), return_when=asyncio.FIRST_COMPLETED)

    def _check_any_left(self) -> None:
        if not (self._manager.replicas or self._starting):
            cause = f" The last: {self._losses[-1]}" if self._losses else ""
            raise TrainingError(f"All samplers are lost, and none could be replaced.{cause}")
