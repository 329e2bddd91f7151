"""A worker that holds a reward model, alone or beside a trainer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from baton.controller import Dispatch, register
from baton.device.hardware import Hardware, is_out_of_memory, release_memory
from baton.device.sizes import tuning
from baton.errors import RewardError
from baton.rewards.classifier import Classifier, ClassifierInput, ClassifierSource
from baton.runner.hosts import HostSharer
from baton.runner.worker import PolicyWorker


@dataclass(frozen=True, slots=True)
class RewardJob:
    source: ClassifierSource
    dtype: str  # the setting `model.dtype`
    probe: ClassifierInput


class RewardWorker(HostSharer):
    """Each rank has the whole model and joins no collective, so a call may come at any time."""

    @register(Dispatch.ONE_TO_ALL)
    def load_reward_model(self, job: RewardJob) -> tuple[int, bool]:
        """The tokens that a batch should have, and whether its rows run together."""
        here = Hardware.here(job.dtype)
        self._reward_device = here.device
        with _explaining_memory():
            self._classifier = Classifier(job.source.load(here.dtype, here.device), job.probe)
        return tuning(here.device).micro_batch_tokens, self._classifier.takes_padding

    @register(Dispatch.DP_COMPUTE)
    def classify(self, batches: Sequence[Sequence[ClassifierInput]]) -> list[list[float]]:
        """The rows' logits, batch after batch."""
        logits = []
        with _explaining_memory():
            for batch in batches:
                logits += self._classifier.logits(batch)
                self.report_progress()
        release_memory(self._reward_device)
        return logits


class PolicyRewardWorker(PolicyWorker, RewardWorker):
    """A trainer with a colocated reward model."""


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RewardError(
            "The reward model ran out of memory. Give it devices of its own with "
            f"reward_model.workers, lower rollout.cache_mb, or name a smaller one.\n{error}"
        ) from error
