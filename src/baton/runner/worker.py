"""One rank's learner, which takes turns on its device with a colocated sampler."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from baton.checkpoint.places import Place
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.controller import Dispatch, register
from baton.device.hardware import Hardware, release_memory, reusing_memory
from baton.device.parking import Parking
from baton.learner import Learner, Objective, Optimizer
from baton.model import ModelSource, Policy
from baton.model.ranks import Ranks
from baton.model.sharded import ShardedPolicy
from baton.records import Example, Metrics
from baton.runner.sampling import SamplerWorker, SamplingJob, explaining_memory
from baton.runner.state import RankState, Saved, check_shared
from baton.sampler import NativeSampler
from baton.sampler.interface import EngineSettings
from baton.sync import WeightSender


@dataclass(frozen=True, slots=True)
class Job:
    model: ModelConfig
    optim: OptimConfig
    train: TrainConfig
    steps: int
    objective: Objective
    shard_size: int
    chat_template: Any = None  # the one that the prompts were made with, for the export


class PolicyWorker(SamplerWorker, WeightSender):
    @register(Dispatch.ONE_TO_ALL)
    def load(self, job: Job) -> None:
        here = Hardware.here(job.model.dtype)
        self._source = source = ModelSource.open(job.model)
        source.tokenizer.chat_template = job.chat_template
        ranks = Ranks(self.world_size, job.shard_size, here.device.type)
        with explaining_memory():
            if job.shard_size > 1:
                policy: Policy = ShardedPolicy(source, here.dtype, here.device, ranks)
                exact_weights = None
            else:
                policy = Policy(source.load(here.dtype, here.device))
                exact_weights = source.exact_weights(here.dtype)
            optimizer = Optimizer(policy.model, job.optim, job.steps, exact_weights, ranks)
            self._policy = policy
            self._learner = Learner(policy, optimizer, job.objective, job.train)
            idle = optimizer.state(with_weights=policy.is_sharded) if job.train.offload else []
            self._parking = Parking(idle)
        self._state = RankState(policy, optimizer, self._learner, source.tokenizer)
        self._until_finished.callback(self._state.abandon)
        embedding = policy.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda *_: self.report_progress())
        self._until_finished.enter_context(reusing_memory(here.device))

    @register(Dispatch.DP_COMPUTE)
    def update(
        self, step: int, batches: Sequence[Sequence[Example]], witnesses: Sequence[Example]
    ) -> Metrics:
        with explaining_memory():
            self._parking.fetch()
            return self._learner.step(step, batches, witnesses)

    @register(Dispatch.ONE_TO_ALL)
    async def start_sampler(self, job: SamplingJob) -> None:
        if job.engine != "native":  # it takes its share of the device at once
            self._parking.park()
            release_memory(self._policy.device)
        await super().start_sampler(job)

    def weights_to_send(self) -> Mapping[str, Tensor]:
        self._parking.fetch()
        self._policy.settle()
        return dict(self._policy.model.named_parameters())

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
    def restore(self, checkpoint: Place) -> str | None:
        return self._state.restore(str(checkpoint))

    @register(Dispatch.ONE_TO_ALL)
    def gather(self) -> None:
        with explaining_memory():
            self._parking.fetch()
            self._exported = self._policy.exported(keep=self.rank == 0)

    def export(self, folder: Path, token: str) -> dict[Path, int] | None:
        """After `gather`, write the model to `folder`, if the driver's `token` file is there.

        Otherwise write it on this node, and return the files with their sizes.
        """
        model = self._exported
        if (folder / token).exists():
            self._source.export(model, folder)
            return None
        own = Path(tempfile.mkdtemp(prefix="baton-model-"))
        self._until_finished.callback(shutil.rmtree, own, ignore_errors=True)
        self._source.export(model, own)
        return {path: path.stat().st_size for path in own.rglob("*") if path.is_file()}

    def read(self, path: Path, start: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _native(self, settings: EngineSettings) -> tuple[NativeSampler, dict[str, Tensor]]:
        """It reads the learner's own weights, or a sharded learner's whole copy."""
        policy = self._policy
        policy.gather()  # it probes the model
        sampler = NativeSampler(policy.whole, settings.cache_bytes, weights_move=policy.is_sharded)
        policy.scatter()
        return sampler, dict(policy.whole.model.named_parameters())
