"""The worker that samples, its server of batches, and the driver's handle on one replica."""

import asyncio
import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from time import monotonic
from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.controller import Dispatch, WorkerGroup, register
from baton.device import get_device_id, get_device_name, get_visible_devices_keyword
from baton.device.hardware import get_device
from baton.device.memory import reusing_memory
from baton.engines import experimental_notice, open_engine
from baton.engines.adapters import AdapterLayout, AdapterSplitter
from baton.engines.buffers import BufferRouter
from baton.engines.hosted import HostedEngine
from baton.engines.images import guarded
from baton.errors import EngineLostError, TrainingError
from baton.model import ModelSource, Policy
from baton.model.handover import expected_in, handed_over
from baton.records import Completion, Request, StopReason
from baton.sampler import NativeSampler
from baton.sampler.interface import EngineSettings, InferenceEngine
from baton.sync import WeightReceiver
from baton.workers.base import BaseWorker, explaining_memory
from baton.workers.sent_images import ImageStore

logger = logging.getLogger(__name__)

_POLL_S = 1.0

# By ticket. None asks for the request again, with the bytes of all its images.
Ended = dict[int, Completion | None]


@dataclass(frozen=True, slots=True)
class SamplerSpec:
    """What a group needs to start its engines."""

    engine: str
    settings: EngineSettings  # with the devices of all the group's ranks
    tensor_parallel: int
    timeout_s: float


class Replica(NamedTuple):
    """The client of one engine: the rank of a group of `SamplerWorker`s that holds it."""

    group: WorkerGroup
    rank: int

    async def generate(self, batch: int, requests: dict[int, Request], router: str) -> Ended:
        return await self.group.call_rank(self.rank, "generate", batch, requests, router)

    async def dismiss(self, router: str) -> None:
        await self.group.call_rank(self.rank, "dismiss", router)

    async def abort(self) -> None:
        await self.group.call_rank(self.rank, "abort")

    async def drop_cache(self) -> None:
        await self.group.call_rank(self.rank, "drop_cache")


async def start_engines(group: WorkerGroup, spec: SamplerSpec) -> None:
    """They start asleep, and wake at their first weights."""
    if untried := experimental_notice(spec.engine):
        _warn_once(untried)
    devices = await group.call("visible_device")
    spec = replace(spec, settings=replace(spec.settings, devices=devices))
    for notices in await group.call("start_sampler", spec):
        for notice in notices:
            _warn_once(notice)


@cache
def _warn_once(notice: str) -> None:
    """Every replica has the same to say, and so has each replacement."""
    logger.warning("%s", notice)


class SamplerWorker(BaseWorker, WeightReceiver):
    """A rank that samples. The first of each `tensor_parallel` ranks has their engine."""

    def __init__(self) -> None:
        super().__init__()
        self._engine: InferenceEngine | None = None
        self._weights: Mapping[str, Tensor] = {}
        self._splitter: AdapterSplitter | None = None  # for an engine, if there is an adapter
        self._loader: HostedEngine | BufferRouter | None = None  # for an engine

    @register(Dispatch.ONE_TO_ALL)
    def visible_device(self) -> str:
        if get_device_name() == "cpu":
            return ""
        visible = os.environ.get(get_visible_devices_keyword())
        return visible.split(",")[get_device_id()] if visible else str(get_device_id())

    @register(Dispatch.ONE_TO_ALL)
    async def start_sampler(self, spec: SamplerSpec) -> list[str]:
        """Return what the user should hear of."""
        settings, size = spec.settings, spec.tensor_parallel
        if self.rank % size:
            return []
        with explaining_memory():
            if spec.engine == "native":
                self._engine, self._weights = self._native(settings)
            else:
                own = replace(settings, devices=settings.devices[self.rank :][:size])
                self._engine = await self._open(spec.engine, own)
        self._until_finished.callback(self._engine.close)
        self._server = EngineServer(
            self._engine, math.inf if spec.engine == "native" else spec.timeout_s
        )
        return self._loader.notices if self._loader else []

    async def generate(self, batch: int, requests: dict[int, Request], router: str) -> Ended:
        with explaining_memory():
            return await self._server.generate(batch, requests, router)

    async def dismiss(self, router: str) -> None:
        await self._server.dismiss(router)

    async def abort(self) -> None:
        await self._server.abort()

    async def drop_cache(self) -> None:
        assert self._engine is not None and self.weights_version is not None
        self._server.images.age()
        await self._engine.wake(self.weights_version)

    async def sleep(self) -> None:
        await self._sleep_until_update()

    async def before_weights(self) -> None:
        await self._sleep_until_update()
        if self._splitter:
            self._splitter.take_factors()  # of an update that was given up
        if self._engine is not None:
            await self._engine.begin()

    def weights_to_fill(self) -> Mapping[str, Tensor]:
        return self._weights

    async def load_weights(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        assert self._loader
        with explaining_memory():
            if weights := self._splitter.split(weights) if self._splitter else weights:
                await self._loader.load(weights)

    async def after_weights(self, version: int) -> None:
        if self._splitter and not self._splitter.merges:
            assert isinstance(self._engine, HostedEngine)
            await self._engine.load_adapter(self._splitter.take_factors())
        if self._engine is not None:
            self._server.images.age()
            await self._engine.wake(version)

    def _sync_retains(self, frozen: Collection[str], *, asleep: bool) -> bool:
        """An engine's update brings all weights, or else the adapter alone."""
        splitter = self._splitter
        return bool(splitter and not splitter.merges and splitter.base_weights == {*frozen})

    async def _sleep_until_update(self) -> None:
        """A pool wakes its samplers by an update alone, so an engine need not keep its weights."""
        if isinstance(self._engine, HostedEngine):
            await self._engine.sleep(update_follows=True)
        elif self._engine is not None:
            await self._engine.sleep()

    async def _open(self, name: str, settings: EngineSettings) -> InferenceEngine:
        source = ModelSource.open(settings.model)
        skeleton = source.skeleton()
        adapter = AdapterLayout.of(source, skeleton)
        plain = {"lora_rank": None, "adapter": None, "config": source.changes.wanted}
        base = settings.model.model_copy(update={"path": source.files.path, **plain})
        engine = await open_engine(name, replace(settings, model=base), adapter)
        self._weights = expected_in(skeleton, settings.dtype)
        hosted = engine if isinstance(engine, HostedEngine) else None
        self._loader = hosted or BufferRouter(engine, self._weights)
        if adapter:
            merges = not (hosted and hosted.takes_adapter)
            self._splitter = AdapterSplitter(skeleton, adapter, settings.dtype, merges=merges)
            self._weights = self._splitter.expected
        return hosted or guarded(engine, name, source, adapter)

    def _native(self, settings: EngineSettings) -> tuple[NativeSampler, dict[str, Tensor]]:
        source = ModelSource.open(settings.model)
        model = source.load(settings.dtype, get_device())
        policy = Policy(model, kernels=settings.model.kernels, source=source)
        if settings.has_images:
            policy.encoder.load()
        self._until_finished.enter_context(reusing_memory(policy.device))
        return NativeSampler(policy, settings.cache_bytes), handed_over(policy.model)


class EngineServer:
    """Serves batches of requests to an engine, and hands out completions as they end."""

    def __init__(self, sampler: InferenceEngine, timeout_s: float) -> None:
        """Another process's tokens cannot be seen, so some response must end within `timeout_s`."""
        self._sampler, self._timeout_s, self._news_at = sampler, timeout_s, monotonic()
        self._batches: dict[tuple[str, int], _Batch] = {}
        self._dismissed: set[str] = set()
        self.images = ImageStore()

    async def generate(self, number: int, requests: dict[int, Request], router: str = "") -> Ended:
        """The first call for a batch brings its requests. Each gives what has ended since the last.

        It returns within a second or so, which shows the driver that the worker lives.
        """
        if router in self._dismissed:
            raise TrainingError("The driver has given this rollout worker up.")
        name = router, number
        if not self._batches:
            self._news_at = monotonic()
        if requests:
            self._batches[name] = _Batch(self._sampler, self.images.unpack(requests))
        batch = self._batches[name]
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.news.wait(), _POLL_S)
        batch.news.clear()
        ended, batch.ended = batch.ended, []
        if ended:
            self._news_at = monotonic()
        elif monotonic() - self._news_at > self._timeout_s:
            raise EngineLostError(
                f"The engine has ended no response for {self._timeout_s:g} s. If it is only slow, "
                "raise cluster.timeout_s."
            )
        tasks = {ticket: batch.tasks.pop(ticket) for ticket in ended}
        if not batch.tasks or any(task.cancelled() or task.exception() for task in tasks.values()):
            for task in self._batches.pop(name, batch).tasks.values():
                task.cancel()
        return {ticket: task.result() for ticket, task in tasks.items()}

    async def dismiss(self, router: str) -> None:
        """Drop the requests of a lost rollout worker, also those that are still on their way."""
        self._dismissed.add(router)
        if names := [name for name in self._batches if name[0] == router]:
            await self.abort()
            for name in names:
                self._batches.pop(name, None)

    async def abort(self) -> None:
        """End every request with what it has, also one that has yet to reach the sampler."""
        tasks = [task for batch in self._batches.values() for task in batch.tasks.values()]
        while tasks := [task for task in tasks if not task.done()]:
            await self._sampler.abort()
            await asyncio.wait(tasks, timeout=0.01)


class _Batch:
    """The requests of one call from the router, while they are under way."""

    def __init__(self, sampler: InferenceEngine, requests: dict[int, Request | None]) -> None:
        self.news = asyncio.Event()
        self.ended: list[int] = []
        self.tasks = {t: asyncio.create_task(_checked(sampler, r)) for t, r in requests.items()}
        for ticket, task in self.tasks.items():
            task.add_done_callback(partial(self._end, ticket))

    def _end(self, ticket: int, task: asyncio.Task[Completion | None]) -> None:
        if not task.cancelled():
            task.exception()  # one failure fails them all, and asyncio would log each
        self.ended.append(ticket)
        self.news.set()


async def _checked(sampler: InferenceEngine, request: Request | None) -> Completion | None:
    """A NaN would pass the learner's check of the gap, and an empty reply never end a turn."""
    if request is None:
        return None
    if not isinstance(request.prompt_ids, tuple):  # an engine may hand it to any library
        request = replace(request, prompt_ids=tuple(request.prompt_ids))
    completion = await sampler.generate(request)
    tokens, least = len(completion.token_ids), completion.stop_reason != StopReason.ABORT
    if not least <= tokens <= request.max_tokens:
        fault = f"{tokens} tokens for a request of 1 to {request.max_tokens}"
    elif not tokens == len(completion.logprobs) == len(completion.policy_versions):
        fault = (
            f"{tokens} tokens with {len(completion.logprobs)} log-probabilities and "
            f"{len(completion.policy_versions)} versions"
        )
    elif not np.isfinite(completion.logprobs).all():
        fault = "a log-probability that is not finite"
    else:
        return completion
    raise TrainingError(
        f"The engine gave {fault}, which baton cannot train on. Check rollout.engine and "
        "rollout.engine_kwargs, or set rollout.engine=native."
    )
