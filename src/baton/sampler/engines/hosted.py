"""`InferenceEngine` for every built-in engine: the order of calls, versions and checks."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from torch import Tensor

from baton.errors import ConfigError, TrainingError
from baton.model.loading import ModelSource
from baton.records import Completion, Request
from baton.sampler.engines.backend import Launch
from baton.sampler.engines.ledger import Ledger
from baton.sampler.engines.parcel import pack
from baton.sampler.engines.process import HostProcess
from baton.sampler.interface import EngineSettings

_START_TIMEOUT_S = 3600.0  # engines compile kernels at their first start


class HostedEngine:
    def __init__(self, host: HostProcess, ledger: Ledger, settings: EngineSettings) -> None:
        self._host, self._ledger, self._settings = host, ledger, settings
        self._version: int | None = None  # None while asleep
        self._updating = False
        self._keys = map(str, itertools.count())

    @classmethod
    async def start(cls, name: str, settings: EngineSettings) -> Self:
        source = ModelSource.open(settings.model)
        launch, ledger = Launch.of(name, settings, source.config), Ledger(source.skeleton())
        engine = cls(HostProcess(name, settings.devices), ledger, settings)
        try:
            await engine._host.call("start", launch, timeout_s=_START_TIMEOUT_S)
            await engine.sleep()
        except BaseException:
            engine.close()
            raise
        return engine

    async def generate(self, request: Request) -> Completion:
        if (version := self._version) is None:
            raise RuntimeError("The sampler is asleep. Call wake() before generate().")
        if not request.prompt_ids or request.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for at least one token.")
        if (length := len(request.prompt_ids) + request.max_tokens) > self._settings.max_tokens:
            raise ConfigError(
                f"A prompt with its response may take {length} tokens, but the engine was started "
                f"for {self._settings.max_tokens}. Lower rollout.max_response_tokens or "
                "data.max_prompt_tokens."
            )
        key = next(self._keys)
        try:
            sampled, reason = await self._host.call("generate", key, request, timeout_s=None)
        except asyncio.CancelledError:
            with suppress(TrainingError):  # a dead engine has nothing left to abort
                self._host.send("abort", key).cancel()
            raise
        tokens, logprobs = sampled
        return Completion(tuple(tokens), tuple(logprobs), (version,) * len(tokens), reason)

    async def abort(self) -> None:
        await self._host.call("abort")

    async def sleep(self) -> None:
        self._version = None
        await self.abort()
        if self._settings.colocated:
            await self._host.call("release")

    async def begin(self) -> None:
        if self._version is not None:
            await self.sleep()
        self._ledger.begin()
        self._updating = True
        await self._host.call("begin")

    async def load(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        if not self._updating:
            raise RuntimeError("No update has begun. Call begin() before load().")
        self._ledger.check(weights)
        with pack(self._ledger.as_stored(weights)) as parcel:
            if parcel.size:
                await self._host.call("load", parcel)
        self._ledger.note_loaded(name for name, _ in weights)

    async def wake(self, version: int) -> None:
        self._version = None
        await self.abort()
        self._ledger.check_whole()
        if self._updating:
            await self._host.call("finish")
            self._updating = False
        await self._host.call("resume")
        self._version = version

    def close(self) -> None:
        self._host.close()
