"""One rank's learner and sampler, which take turns on its device."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from baton.checkpoint.places import Place
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.controller import Dispatch, Worker, register
from baton.device.hardware import (
    Hardware,
    is_out_of_memory,
    release_memory,
    reusing_memory,
    share_host,
)
from baton.device.parking import Parking
from baton.errors import TrainingError
from baton.learner import Learner, Objective, Optimizer
from baton.model import ModelSource, Policy
from baton.model.ranks import Ranks
from baton.model.sharded import ShardedPolicy
from baton.records import Completion, Example, Metrics, Request
from baton.runner.state import RankState, Saved, check_shared
from baton.sampler import NativeSampler
from baton.sampler.group import Desk


@dataclass(frozen=True, slots=True)
class Job:
    model: ModelConfig
    optim: OptimConfig
    train: TrainConfig
    steps: int
    objective: Objective
    shard_size: int
    cache_bytes: int
    chat_template: Any = None  # the one that the prompts were made with, for the export


class PolicyWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._until_finished = ExitStack()

    @register(Dispatch.DP_COMPUTE)
    def own_process(self, ranks_on_node: int, threads: int | None) -> None:
        """For a worker that is not in the driver's process."""
        share_host(ranks_on_node, threads)
        transformers_logging.disable_progress_bar()

    @register(Dispatch.ONE_TO_ALL)
    def hardware(self, dtype: str) -> Hardware:
        return Hardware.here(dtype)

    @register(Dispatch.ONE_TO_ALL)
    def load(self, job: Job) -> None:
        here = Hardware.here(job.model.dtype)
        self._source = source = ModelSource.open(job.model)
        source.tokenizer.chat_template = job.chat_template
        ranks = Ranks(self.world_size, job.shard_size, here.device.type)
        with _explaining_memory():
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
            self._hand_over()
            self._sampler = NativeSampler(
                policy.whole, job.cache_bytes, weights_move=policy.is_sharded
            )
        self._desk = Desk(self._sampler)
        self._state = RankState(policy, optimizer, self._learner, source.tokenizer)
        self._until_finished.callback(self._state.abandon)
        embedding = policy.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda *_: self.report_progress())
        self._until_finished.enter_context(reusing_memory(here.device))

    async def generate(self, batch: int, requests: dict[int, Request]) -> dict[int, Completion]:
        with _explaining_memory():
            return await self._desk.generate(batch, requests)

    @register(Dispatch.ONE_TO_ALL)
    async def sleep(self) -> None:
        await self._desk.drop_all()
        await self._sampler.sleep()

    @register(Dispatch.DP_COMPUTE)
    def update(self, step: int, batches: Sequence[Sequence[Example]]) -> Metrics:
        with self._training():
            return self._learner.step(step, batches)

    @register(Dispatch.ONE_TO_ALL)
    async def wake(self, version: int) -> None:
        await self._sampler.wake(version)

    @register(Dispatch.ONE_TO_ALL)
    def check_shared(self, probe: str) -> None:
        check_shared(probe, self.rank)

    @register(Dispatch.ONE_TO_ALL)
    def begin_save(self, run: dict[str, Any], **arguments: Any) -> None:
        with self._training() if self._parking.holds_any else nullcontext():
            self._state.begin_save(run, **arguments)

    def is_saving(self) -> bool:
        return self._state.is_saving

    @register(Dispatch.ONE_TO_ALL)
    def end_save(self) -> Saved:
        return self._state.end_save()

    @register(Dispatch.ONE_TO_ALL)
    def restore(self, checkpoint: Place) -> str | None:
        with self._training():
            return self._state.restore(str(checkpoint))

    def export(self, folder: Path, token: str) -> dict[Path, int] | None:
        """Write the model to `folder`, if the driver's `token` file shows that it is shared.

        Otherwise write it on this node, and return the files with their sizes.
        """
        model = self._policy.whole.model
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

    def finish(self) -> None:
        self._until_finished.close()

    @contextmanager
    def _training(self) -> Iterator[None]:
        """The learner's state has the device, and the sampler then gets its weights."""
        with _explaining_memory():
            self._policy.scatter()
            self._parking.fetch()
            yield
            self._hand_over()

    def _hand_over(self) -> None:
        self._policy.gather()
        self._parking.park()
        release_memory(self._policy.device)


@contextmanager
def _explaining_memory() -> Iterator[None]:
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
