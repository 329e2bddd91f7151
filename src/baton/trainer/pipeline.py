"""Sample ahead of the learner, by at most `max_lag` steps."""

import asyncio
from collections.abc import Callable, Sequence
from statistics import fmean

from baton.agents import Episodes
from baton.errors import SyncError
from baton.records import Draw, Metrics, Rollout

Groups = list[list[Rollout]]


class Pipeline:
    """A step's prompts are the same at any lag, so none is starved, dropped or drawn twice."""

    def __init__(
        self, episodes: Episodes, draws: Callable[[int], Sequence[Draw]], steps: int, max_lag: int
    ) -> None:
        self._episodes, self._draws, self._steps, self._max_lag = episodes, draws, steps, max_lag
        self._ahead: dict[int, asyncio.Task[Groups]] = {}

    async def take(self, step: int) -> tuple[Groups, Metrics]:
        """The samplers must have the weights of the step before."""
        for coming in range(step, min(step + self._max_lag, self._steps) + 1):
            if coming not in self._ahead:
                work = self._episodes.run(self._draws(coming), coming)
                self._ahead[coming] = asyncio.create_task(work)
        groups = await self._ahead.pop(step)
        lags = [step - 1 - v for group in groups for r in group for v in r.policy_versions]
        if not 0 <= min(lags) <= max(lags) <= self._max_lag:
            raise SyncError(
                f"Step {step} got tokens from the weights of steps {step - 1 - max(lags)} to "
                f"{step - 1 - min(lags)}, but rollout.max_lag is {self._max_lag}. A sampler has "
                "missed a hand-over, or gives wrong policy versions."
            )
        return groups, {"lag/mean": fmean(lags), "lag/max": max(lags)}

    def close(self) -> None:
        for task in self._ahead.values():
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it
