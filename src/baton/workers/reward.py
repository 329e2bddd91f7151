"""The worker that holds a reward model, and the client that scores through its group."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton.controller import Dispatch, WorkerGroup, register
from baton.device.hardware import Hardware, tuning
from baton.device.memory import release_memory
from baton.errors import BatonError, RewardError, WorkerError
from baton.rewards.classifier import Classifier, ClassifierInput, ClassifierSource, share_batches
from baton.workers.base import BaseWorker, explaining_memory

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = (
    "The reward model ran out of memory. Give it devices of its own with reward_model.workers, "
    "lower rollout.cache_mb, or name a smaller one."
)


@dataclass(frozen=True, slots=True)
class RewardSpec:
    """What a rank needs to load the reward model."""

    source: ClassifierSource
    dtype: str  # the setting `model.dtype`
    probe: ClassifierInput


class RewardWorker(BaseWorker):
    """A rank with a whole reward model. It joins no collective, so a call may come at any time."""

    @register(Dispatch.ONE_TO_ALL)
    def load_reward_model(self, spec: RewardSpec) -> tuple[int, bool]:
        """The tokens that a batch should have, and whether its rows run together."""
        here = Hardware.here(spec.dtype)
        self._reward_device = here.device
        with explaining_memory(_OUT_OF_MEMORY, RewardError):
            self._classifier = Classifier(spec.source.load(here.dtype, here.device), spec.probe)
        return tuning(here.device).micro_batch_tokens, self._classifier.takes_padding

    @register(Dispatch.DP_COMPUTE)
    def classify(self, batches: Sequence[Sequence[ClassifierInput]]) -> list[list[float]]:
        """The rows' logits, batch after batch."""
        logits = []
        with explaining_memory(_OUT_OF_MEMORY, RewardError):
            for batch in batches:
                logits += self._classifier.logits(batch)
                self.report_progress()
        release_memory(self._reward_device)
        return logits


class RewardClient:
    """The reward model as the scorer sees it: a group whose ranks share the batches."""

    def __init__(
        self,
        group: WorkerGroup,
        spec: RewardSpec,
        restart: Callable[[WorkerGroup], Awaitable[WorkerGroup]] | None,
        max_restarts: int,
    ) -> None:
        """`restart` ends a group and starts another. Without it, the ranks are the trainers."""
        self._group, self._spec, self._restart = group, spec, restart
        self._max_restarts = max_restarts
        self._restarting = asyncio.Lock()
        self._failure: RewardError | None = None

    async def load(self) -> None:
        self._tokens, takes_padding = min(await self._group.call("load_reward_model", self._spec))
        if not takes_padding:
            logger.info(
                "Padding changes the reward model's scores, so it reads one text at a time."
            )

    async def classify(self, rows: Sequence[ClassifierInput]) -> list[list[float]]:
        """Each row's logits."""
        lengths = [len(row.ids) for row in rows]
        shares = share_batches(lengths, self._tokens, self._group.world_size)
        results = await self._call([[[rows[i] for i in b] for b in share] for share in shares])
        order = [index for share in shares for batch in share for index in batch]
        found = dict(zip(order, (row for result in results for row in result), strict=True))
        return [found[index] for index in range(len(rows))]

    async def _call(self, shares: list[list[list[ClassifierInput]]]) -> list[list[list[float]]]:
        """A RewardError says that the trainers are sound, so that they save before the run ends."""
        restarts = 0
        while True:
            async with self._restarting:
                if self._failure:
                    raise self._failure
                group = self._group
            try:
                return await group.call("classify", shares)
            except WorkerError as error:
                if not error.is_loss:
                    raise RewardError(f"The reward model failed. {error}") from None
                if self._restart is None:
                    raise
                if (restarts := restarts + 1) > self._max_restarts:
                    raise RewardError(
                        "The reward model's workers were lost more often than "
                        f"cluster.max_restarts ({self._max_restarts}) allows. {error}"
                    ) from None
                await self._replace(group, error)

    async def _replace(self, lost: WorkerGroup, cause: WorkerError) -> None:
        assert self._restart
        async with self._restarting:
            if lost is not self._group or self._failure:  # another call has seen to it
                return
            logger.warning("%s\nStarting the reward model's workers again.", cause)
            try:
                self._group = await self._restart(lost)
                await self.load()
            except BatonError as error:
                self._failure = RewardError(
                    f"{cause}\nThe reward model's workers cannot start again. {error}"
                )
