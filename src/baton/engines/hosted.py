"""The built-in engines as their parent sees them, each in a host process of its own.

Engines start process groups, fork, set signal handlers and change the environment. In a process
of their own, none of that reaches a trainer, and spawning does not import the user's script.
"""

import asyncio
import itertools
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from baton.device import get_visible_devices_keyword
from baton.device.kernels import close_torch_cache
from baton.engines.backend import EngineLaunch
from baton.engines.host import LOG
from baton.engines.weights import WeightManifest, share
from baton.errors import ConfigError, EngineLostError, TrainingError
from baton.model.loading import ModelSource
from baton.records import Completion, Request
from baton.sampler.interface import EngineSettings
from baton.support.process import Child, ChildLost

_START_TIMEOUT_S = 3600.0  # engines compile kernels at their first start
_CALL_TIMEOUT_S = 600.0
_GRACE_S = 5.0  # for an engine to end by itself
_TAIL_BYTES = 3000

_TRAINERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# All ranks are on one node. Without an address, engines find theirs by a socket to 8.8.8.8.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_FIXED = {
    "vllm": {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the host is the engine's own process already
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_ZENTORCH_WEIGHT_PREPACK": "0",  # a tied head's packed copy would go stale
    },
    "sglang": {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_RETURN_ORIGINAL_LOGPROB": "0"},
    "trtllm": {},
}
_DEFAULTS = {
    "vllm": {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the learner's model takes such lengths too
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # every replica would take the same cores
    },
    "sglang": {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
    "trtllm": {"TRTLLM_NO_USAGE_STATS": "1"},
}


class HostedEngine:
    """`InferenceEngine` for every built-in engine: the order of calls, versions and checks."""

    def __init__(self, name: str, settings: EngineSettings, manifest: WeightManifest) -> None:
        self._host = HostProcess(name, settings.devices)
        self._manifest, self._settings = manifest, settings
        self._version: int | None = None  # None while asleep
        self._updating = False
        self._keys = map(str, itertools.count())

    @classmethod
    async def start(cls, name: str, settings: EngineSettings) -> Self:
        source = ModelSource.open(settings.model)
        launch = EngineLaunch.of(name, settings, source.config)
        engine = cls(name, settings, WeightManifest(source.skeleton()))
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
        self._manifest.begin()
        self._updating = True
        await self._host.call("begin")

    async def load(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        if not self._updating:
            raise RuntimeError("No update has begun. Call begin() before load().")
        self._manifest.check(weights)
        with share(self._manifest.as_stored(weights)) as tensors:
            if tensors.size:
                await self._host.call("load", tensors)
        self._manifest.note_loaded(name for name, _ in weights)

    async def wake(self, version: int) -> None:
        self._version = None
        await self.abort()
        self._manifest.check_whole()
        if self._updating:
            await self._host.call("finish")
            self._updating = False
        await self._host.call("resume")
        self._version = version

    def close(self) -> None:
        self._host.close()


class HostProcess:
    """The client of `baton.engines.host`. Calls may overlap, and come from any event loop."""

    def __init__(self, name: str, devices: Sequence[str]) -> None:
        self._name = name
        path = os.environ.get(LOG)
        self._log = Path(path).open("a+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
        close_torch_cache()
        self._child = Child(
            ["-m", "baton.engines.host"],
            grace_s=_GRACE_S,
            env=environment(name, devices),
            stdout=self._log,
            stderr=self._log,
            umask=0o077,  # for its sockets, locks and caches of kernels
        )
        self.pid = self._child.pid
        self._answers: dict[int, Future[Any]] = {}
        self._end: str | None = None  # why it answers no more
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read, name=f"{name} answers", daemon=True)
        self._reader.start()

    def send(self, method: str, *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if self._end:
                raise EngineLostError(self._end)
            self._answers[self._child.send((method, args))] = answer
        return answer

    async def call(self, method: str, *args: Any, timeout_s: float | None = _CALL_TIMEOUT_S) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(self.send(method, *args))
        except TimeoutError:
            message = f"{self._name} did not answer {method} within {timeout_s:g} s.{self._tail()}"
            self.close()
            raise EngineLostError(message) from None

    def close(self) -> None:
        with suppress(EngineLostError):
            self.send("close")
        self._end = self._end or f"The {self._name} engine has been closed."
        self._reader.join(_GRACE_S)
        self._child.kill()
        self._reader.join()
        self._log.close()

    def _read(self) -> None:
        try:
            for number, (value, error) in self._child.messages():
                with self._lock:
                    answer = self._answers.pop(number)
                _settle(answer, value, error)
        except ChildLost as lost:
            self._child.kill()  # first, as a sender with the lock may be waiting for a fork of it
            with self._lock:
                self._end = self._end or f"The process of {self._name} {lost}.{self._tail()}"
                self._child.close()
            for answer in self._answers.values():
                _settle(answer, None, EngineLostError(self._end))

    def _tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
        return f" Set {LOG} to a file for all its output. It ends:\n{tail.decode(errors='replace')}"


def _settle(answer: Future[Any], value: Any, error: Exception | None) -> None:
    with suppress(InvalidStateError):  # its caller was cancelled
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(value)


def environment(name: str, devices: Sequence[str]) -> dict[str, str]:
    """The variables of an engine's processes: its own devices, no trainer's rank, no network."""
    inherited = {
        key: value
        for key, value in os.environ.items()
        if key not in _TRAINERS and not key.startswith(("TORCHELASTIC_", "RAY_"))
    }
    defaults = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", **_DEFAULTS[name]}
    fixed = {**_LOOPBACK, **_FIXED[name], "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    fixed["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // len(devices), 1))
    if any(devices):
        fixed[get_visible_devices_keyword()] = ",".join(devices)
    return defaults | inherited | fixed
