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
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from baton.device import get_visible_devices_keyword
from baton.device.hardware import get_device
from baton.device.ipc import has_ipc
from baton.device.kernels import close_torch_cache
from baton.engines.adapters import AdapterLayout
from baton.engines.backend import Abilities, EngineLaunch
from baton.engines.frozen_tower import FrozenTower
from baton.engines.host import LOG
from baton.engines.images import image_refusal
from baton.engines.model_files import engine_folder
from baton.engines.pixels import PixelSender
from baton.engines.sharing import share, share_on_device
from baton.engines.weights import WeightManifest
from baton.errors import BatonError, ConfigError, EngineLostError, SyncError, TrainingError
from baton.model.loading import ModelSource
from baton.model.lora import Factors
from baton.model.towers import is_within, towers
from baton.records import Completion, Request, StopReason
from baton.sampler.interface import EngineSettings
from baton.support.process import Child, ChildLost

_START_TIMEOUT_S = 3600.0  # engines compile kernels at their first start
_CALL_TIMEOUT_S = 600.0
_GRACE_S = 5.0  # for an engine to end by itself
_TAIL_BYTES = 3000
_TRIAL_VALUES = 2**20  # enough to be allocated as a bucket is, and not among small tensors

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
        self.notices: list[str] = []  # the slower or less exact ways that it has fallen back on
        self._host = HostProcess(name, settings.devices)
        self._manifest, self._settings, self._device = manifest, settings, get_device()
        self._abilities = Abilities()
        self._on_device = False  # whether weights go that way, and not through the host
        self._adapter: AdapterLayout | None = None  # if it takes it as one
        self._version: int | None = None  # None while asleep
        self._updating = False
        self._keeps_base = False  # this update has brought none of the model's own weights so far
        self._lacks_adapter = False
        self._pixels: PixelSender | None = None  # if it takes images
        self._refusal = f"A request has an image, but {name} was started for text only."
        self._tower: FrozenTower | None = None
        self._lacks_tower = True
        self._keys = map(str, itertools.count())
        self._files = ExitStack()

    @classmethod
    async def start(
        cls, name: str, settings: EngineSettings, adapter: AdapterLayout | None = None
    ) -> Self:
        source = ModelSource.open(settings.model)
        skeleton = source.skeleton()
        launch = EngineLaunch.of(name, settings, skeleton)
        engine = cls(name, settings, WeightManifest(skeleton, source.config))
        try:
            path = engine._files.enter_context(engine_folder(source))
            model = settings.model.model_copy(update={"path": path})
            engine._prepare_for_images(name, source, adapter)
            own = replace(settings, model=model, has_images=engine._pixels is not None)
            await engine._start(replace(launch, settings=own), adapter)
            await engine.sleep(update_follows=True)
        except BaseException:
            engine.close()
            raise
        return engine

    @property
    def takes_adapter(self) -> bool:
        """If so, each update has a `load_adapter`, and may leave out all other weights."""
        return self._adapter is not None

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
        if not request.images:
            return await self._generate(request, version)
        if not self._pixels:
            raise ConfigError(self._refusal)
        async with self._pixels.holding(span.image for span in request.images) as has_all:
            if not has_all:
                return Completion((), (), (), StopReason.ABORT)
            return await self._generate(request, version)

    async def _generate(self, request: Request, version: int) -> Completion:
        key = next(self._keys)
        try:
            sampled, reason = await self._host.call("generate", key, request, timeout_s=None)
        except asyncio.CancelledError:
            with suppress(TrainingError):  # a dead engine has nothing left to abort
                self._host.send("abort", key).cancel()
            raise
        tokens, logprobs, routes = sampled
        return Completion(tuple(tokens), tuple(logprobs), (version,) * len(tokens), reason, routes)

    async def abort(self) -> None:
        if self._pixels:
            self._pixels.abort()
        await self._host.call("abort")

    async def sleep(self, *, update_follows: bool = False) -> None:
        """With `update_follows` it may discard its weights, and then cannot wake without one."""
        self._version = None
        await self.abort()
        if not self._settings.colocated:
            return
        if update_follows and self._on_device and self._abilities.discards:
            self._manifest.begin()
            self._lacks_tower = True
            await self._host.call("discard")
        else:
            await self._host.call("release")

    async def begin(self) -> None:
        if self._version is not None:
            await self.sleep(update_follows=True)
        self._updating = True
        self._keeps_base = self._lacks_adapter = self.takes_adapter
        if not self._keeps_base:
            self._manifest.begin()
        await self._host.call("begin")

    async def load(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        self._check_updating()
        if self._keeps_base:
            if self._manifest.holds(weights):  # buffers come in every update, after any weights
                return
            self._keeps_base = False
            self._manifest.begin()
        self._manifest.check(weights)
        if any(tensor.numel() for _, tensor in weights):
            await self._send(self._manifest.as_stored(weights))
        self._manifest.note_loaded(weights)

    async def load_adapter(self, factors: Factors) -> None:
        """The whole adapter, after any other weights."""
        self._check_updating()
        assert self._adapter
        for layer in sorted(factors.keys() | self._adapter.shapes.keys()):
            found = {part: tuple(values.shape) for part, values in factors.get(layer, {}).items()}
            wanted = self._adapter.factor_shapes(layer) if layer in self._adapter.shapes else {}
            if found != wanted:
                raise SyncError(
                    f"The engine was sent factors of {found} for {layer}, but needs {wanted}."
                )
        with share(
            (f"{self._manifest.stored_layer(layer)}.lora_{part}", values)
            for layer, pair in factors.items()
            for part, values in pair.items()
        ) as tensors:
            await self._host.call("load_adapter", tensors)
        self._lacks_adapter = False

    async def wake(self, version: int) -> None:
        self._version = None
        await self.abort()
        self._manifest.check_whole()
        if self._lacks_adapter:
            raise SyncError("The engine serves nothing until an update brings its adapter.")
        if self._updating:
            for part in self._tower.parts() if self._tower and self._lacks_tower else ():
                await self._send(part)
            await self._host.call("finish")
            self._updating = self._lacks_tower = False
        await self._host.call("resume")
        self._version = version

    def close(self) -> None:
        self._host.close()
        self._files.close()

    def _prepare_for_images(
        self, name: str, source: ModelSource, adapter: AdapterLayout | None
    ) -> None:
        settings, on_cpu = self._settings, self._device.type == "cpu"
        if not (settings.has_images or settings.model.train_tower):
            return
        if refusal := image_refusal(name, source, settings.kwargs, on_cpu=on_cpu):
            if settings.model.train_tower:
                raise ConfigError(refusal)
            self._refusal = refusal
            return
        self._pixels = PixelSender(source.processor, settings.dtype, self._host.call_and_wait)
        self._files.callback(self._pixels.close)
        if not settings.model.train_tower:
            self._tower = FrozenTower(source, self._manifest.published, settings.dtype, adapter)

    async def _send(self, stored: Iterable[tuple[str, Tensor]]) -> None:
        sharing = share_on_device(stored, self._device) if self._on_device else share(stored)
        with sharing as tensors:
            await self._host.call("load", tensors)

    async def _start(self, launch: EngineLaunch, adapter: AdapterLayout | None) -> None:
        why = None
        if adapter:
            stored = {self._manifest.stored_layer(n) or "": s for n, s in adapter.shapes.items()}
            paths = towers(self._manifest.published)
            if any(is_within(layer, paths) for layer in adapter.shapes):
                why = "it adapts the vision tower"
            elif "" in stored:
                why = "it adapts fused experts, or weights that the model's files hold in parts"
            else:
                launch = replace(launch, adapter=replace(adapter, shapes=stored, frozen={}))
        self._abilities = await self._host.call("start", launch, timeout_s=_START_TIMEOUT_S)
        if self._abilities.takes_adapter:
            self._adapter = adapter
        elif adapter and self._settings.dtype != torch.float32:
            why = why or self._abilities.adapter_fault
            self.notices.append(
                f"{launch.name} does not take the LoRA adapter{f': {why}' if why else ''}. It "
                f"samples from merged weights in {launch.dtype}, which lose the smallest changes."
            )
        if self._abilities.on_device and has_ipc(self._device):
            if fault := await self._try_on_device():
                self.notices.append(
                    f"{launch.name} cannot take weights on the device, so they pass through host "
                    f"memory, which is slower. {fault}"
                )
            self._on_device = not fault

    async def _try_on_device(self) -> str | None:
        """What goes wrong, if anything. Twice, as each bucket reuses the memory of the last."""
        try:
            for first in (0, 1):
                values = torch.arange(first, first + _TRIAL_VALUES, dtype=torch.int32)
                with share_on_device([("a trial", values)], self._device) as tensors:
                    if fault := await self._host.call("try_on_device", tensors):
                        return fault
        except BatonError:
            raise
        except (RuntimeError, OSError) as error:  # there is no handle to be had
            return f"{type(error).__name__}: {error}"
        return None

    def _check_updating(self) -> None:
        if not self._updating:
            raise RuntimeError("No update has begun. Call begin() before load().")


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

    def call_and_wait(self, method: str, *args: Any) -> Any:
        """For a thread without an event loop."""
        return asyncio.run(self.call(method, *args))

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
