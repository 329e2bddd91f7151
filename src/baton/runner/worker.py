"""One rank's learner, which takes turns on its device with a colocated sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)

from baton.checkpoint.storage import StoragePath
from baton.controller import Dispatch, register
from baton.device.hardware import Hardware, release_memory, reusing_memory
from baton.device.parking import Parking
from baton.model import ModelSource
from baton.model.lora import merged_weights
from baton.parallel.mesh import ParallelDims
from baton.records import Example, Metrics, Reading
from baton.runner.models import Job, Models
from baton.runner.sampling import SamplerWorker, SamplingJob, explaining_memory
from baton.runner.state import Contents, RankState, Saved, check_shared
from baton.sampler import NativeSampler
from baton.sampler.interface import EngineSettings
from baton.sync import WeightSender


class PolicyWorker(SamplerWorker, WeightSender):
    @register(Dispatch.ONE_TO_ALL)
    def load(self, job: Job) -> None:
        here = Hardware.here(job.model.dtype)
        source = job.source or ModelSource.open(job.model, commits=job.commits)
        source = replace(source, seed=job.train.seed)
        source.tokenizer.chat_template = job.chat_template
        ranks = ParallelDims(self.world_size, job.shard_size, here.device.type, job.parallel)
        # Reading and probing a large model can take longer than cluster.timeout_s.
        with (
            explaining_memory(),
            register_module_parameter_registration_hook(_note_progress),
            register_module_forward_pre_hook(_note_progress),
        ):
            self._models = Models(job, source, here, ranks)
            self._parking = Parking(self._models.idle_while_sampling() if job.train.offload else [])
        self._policy = self._models.policy
        self._sends_merged = job.sends_merged
        if self._models.learners:
            self._state = RankState(self._models.learners, source)
            self._until_finished.callback(self._state.abandon)
        for model in self._models.all:
            model.get_input_embeddings().register_forward_pre_hook(_note_progress)
        self._until_finished.enter_context(reusing_memory(here.device))

    @register(Dispatch.DP_COMPUTE)
    def update(
        self,
        step: int,
        batches: Sequence[Sequence[Example]],
        witnesses: Sequence[Example],
        kl_coef: float,
    ) -> Metrics:
        with explaining_memory():
            self._parking.fetch()
            return self._models.update(step, batches, witnesses, kl_coef)

    @register(Dispatch.DP_COMPUTE)
    def add_part(self, examples: Sequence[Example], kl_coef: float) -> None:
        with explaining_memory():
            self._models.learner.add_part(examples, kl_coef)

    @register(Dispatch.ONE_TO_ALL)
    def drop_parts(self) -> None:
        self._models.learner.drop_parts()

    @register(Dispatch.DP_COMPUTE)
    def read_tokens(
        self, examples: Sequence[Example], readings: Sequence[Reading]
    ) -> dict[Reading, Tensor]:
        with explaining_memory():
            self._parking.fetch()
            return {reading: self._models.read(examples, reading) for reading in readings}

    @register(Dispatch.ONE_TO_ALL)
    async def start_sampler(self, job: SamplingJob) -> None:
        if job.engine != "native":  # it takes its share of the device at once
            self._parking.park()
            release_memory(self._policy.device)
        await super().start_sampler(job)

    def weights_to_send(self) -> Mapping[str, Tensor]:
        self._parking.fetch()
        self._policy.settle()
        model = self._policy.model
        with explaining_memory():
            own = merged_weights(model) if self._sends_merged else dict(model.named_parameters())
        return {name: self._policy.whole_weight(name, weight) for name, weight in own.items()}

    async def sleep(self) -> None:
        await super().sleep()
        self._policy.scatter()

    async def before_weights(self) -> None:
        await super().before_weights()
        if isinstance(self._engine, NativeSampler):
            with explaining_memory():
                self._policy.make_room()

    async def after_weights(self, version: int) -> None:
        self._parking.park()
        release_memory(self._policy.device)
        await super().after_weights(version)

    @register(Dispatch.ONE_TO_ALL)
    def check_shared(self, probe: str) -> None:
        check_shared(probe, self.rank)

    @register(Dispatch.ONE_TO_ALL)
    def begin_save(self, run: dict[str, Any], **arguments: Any) -> None:
        self._parking.fetch()
        self._state.begin_save(run, **arguments)

    def is_saving(self) -> bool:
        return self._state.is_saving

    @register(Dispatch.ONE_TO_ALL)
    def end_save(self) -> Saved:
        return self._state.end_save()

    @register(Dispatch.ONE_TO_ALL)
    def restore(self, checkpoint: StoragePath) -> str | None:
        return self._state.restore(str(checkpoint))

    def contents(self) -> Contents:
        return self._state.contents()

    @register(Dispatch.ONE_TO_ALL)
    def read_weight(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """The first rank gives all of it."""
        with explaining_memory():
            self._parking.fetch()
            self._policy.settle()
            values = self._state.model.gathered(name, dtype)
            return None if self.rank else values.to("cpu", copy=True)

    def _native(self, settings: EngineSettings) -> tuple[NativeSampler, dict[str, Tensor]]:
        """It reads the learner's own weights, or a sharded learner's whole copy."""
        policy = self._policy
        policy.gather()  # it probes the model
        sampler = NativeSampler(policy.whole, settings.cache_bytes, weights_move=policy.is_sharded)
        policy.scatter()
        return sampler, dict(policy.whole.model.named_parameters())


def _note_progress(*_: Any) -> None:
    PolicyWorker.report_progress()
