"""The one training loop."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton.agents import Episodes
from baton.learner.group import GroupLearner
from baton.records import Draw, Metrics, Rollout
from baton.rewards import score_metrics
from baton.sampler import Sampler
from baton.tracking import Clock, Observer, StepReport, rollout_metrics
from baton.trainer.batches import Advantage, split_updates, with_advantages
from baton.trainer.stop import Stop
from baton.trainer.validation import Validator


@dataclass(frozen=True, slots=True)
class Trainer:
    steps: int
    updates_per_step: int
    draws: Callable[[int], Sequence[Draw]]  # the prompts of a step
    episodes: Episodes
    advantage: Advantage
    sampler: Sampler
    learner: GroupLearner
    validator: Validator
    observe: Observer
    save: Callable[[int], Awaitable[None]]  # decides for itself whether a step is due
    stop: Stop

    async def run(self, done: int, *, is_validated: bool) -> None:
        """Go on after step `done`."""
        if not is_validated:
            await self._report(done, {}, [])
        for step in range(done + 1, self.steps + 1):
            clock = Clock()
            with clock("step"):
                with clock("rollout"):
                    groups = await self.stop.may_drop(self.episodes.run(self.draws(step), step))
                with clock("update"):
                    groups = [with_advantages(group, self.advantage) for group in groups]
                    batches = split_updates(groups, self.updates_per_step)
                    await self.sampler.sleep()
                    metrics = await self.learner.step(step, batches)
                    await self.sampler.wake(version=step)
            rollouts = [rollout for group in groups for rollout in group]
            metrics |= score_metrics([r.score for r in rollouts]) | rollout_metrics(rollouts)
            await self._report(step, metrics | clock.metrics, rollouts)
            await self.save(step)

    async def _report(self, step: int, metrics: Metrics, rollouts: list[Rollout]) -> None:
        validation: list[Rollout] = []
        try:
            validation, scores = await self.stop.may_drop(self.validator.after(step))
            metrics = metrics | scores
        finally:  # a failed validation does not unmake the step
            if metrics:
                self.observe(StepReport(step, metrics, rollouts, validation))
