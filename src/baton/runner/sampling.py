"""A worker that samples. `PolicyWorker` is one that also trains."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from torch import Tensor

from baton.controller import Dispatch, register
from baton.device import get_device_id, get_device_name, get_visible_devices_keyword
from baton.device.hardware import Hardware, get_device, is_out_of_memory, reusing_memory
from baton.engines import open_engine
from baton.errors import TrainingError
from baton.model import ModelSource, Policy
from baton.records import Completion, Request
from baton.runner.hosts import HostSharer
from baton.sampler import NativeSampler
from baton.sampler.interface import EngineSettings, InferenceEngine
from baton.sync import WeightReceiver
from baton.workers.desk import Desk


@dataclass(frozen=True, slots=True)
class SamplingJob:
    engine: str
    settings: EngineSettings  # with the devices of all the group's ranks
    tensor_parallel: int
    timeout_s: float


class SamplerWorker(HostSharer, WeightReceiver):
    """The first of each run of `tensor_parallel` ranks has the engine, on all their devices."""

    def __init__(self) -> None:
        super().__init__()
        self._until_finished = ExitStack()
        self._engine: InferenceEngine | None = None
        self._weights: Mapping[str, Tensor] = {}

    @register(Dispatch.ONE_TO_ALL)
    def hardware(self, dtype: str) -> Hardware:
        return Hardware.here(dtype)

    @register(Dispatch.ONE_TO_ALL)
    def visible_device(self) -> str:
        if get_device_name() == "cpu":
            return ""
        visible = os.environ.get(get_visible_devices_keyword())
        return visible.split(",")[get_device_id()] if visible else str(get_device_id())

    @register(Dispatch.ONE_TO_ALL)
    async def start_sampler(self, job: SamplingJob) -> None:
        settings, size = job.settings, job.tensor_parallel
        if self.rank % size:
            return
        with explaining_memory():
            if job.engine == "native":
                self._engine, self._weights = self._native(settings)
            else:
                source = ModelSource.open(settings.model)
                skeleton = source.skeleton().to(settings.dtype)
                merged = {"path": source.files.path, "lora_rank": None}  # as the weights come
                plain = settings.model.model_copy(update=merged)
                own = replace(settings, model=plain, devices=settings.devices[self.rank :][:size])
                self._engine = await open_engine(job.engine, own)
                self._weights = dict(skeleton.named_parameters())
        self._until_finished.callback(self._engine.close)
        self._desk = Desk(self._engine, math.inf if job.engine == "native" else job.timeout_s)

    async def generate(self, batch: int, requests: dict[int, Request]) -> dict[int, Completion]:
        with explaining_memory():
            return await self._desk.generate(batch, requests)

    async def abort(self) -> None:
        await self._desk.abort()

    async def drop_cache(self) -> None:
        assert self._engine is not None and self.weights_version is not None
        await self._engine.wake(self.weights_version)

    async def sleep(self) -> None:
        if self._engine is not None:
            await self._engine.sleep()

    async def before_weights(self) -> None:
        if self._engine is not None:
            await self._engine.sleep()
            await self._engine.begin()

    def weights_to_fill(self) -> Mapping[str, Tensor]:
        return self._weights

    async def load_weights(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        assert self._engine is not None
        await self._engine.load(weights)

    async def after_weights(self, version: int) -> None:
        if self._engine is not None:
            await self._engine.wake(version)

    def finish(self) -> None:
        self._until_finished.close()

    def _native(self, settings: EngineSettings) -> tuple[NativeSampler, dict[str, Tensor]]:
        policy = Policy(ModelSource.open(settings.model).load(settings.dtype, get_device()))
        self._until_finished.enter_context(reusing_memory(policy.device))
        return NativeSampler(policy, settings.cache_bytes), dict(policy.model.named_parameters())


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            "The device ran out of memory. Set train.recompute=true or train.offload=true, or "
            "lower train.micro_batch_tokens, rollout.cache_mb or rollout.max_response_tokens."
            f"\n{error}"
        ) from error
