"""The one training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.agents import Episodes
from baton.learner import Learner
from baton.records import Draw
from baton.rewards import score_metrics
from baton.sampler import Sampler
from baton.tracking import Clock, Observer, StepReport, rollout_metrics
from baton.trainer.batches import Advantage, split_updates, with_advantages
from baton.trainer.validation import Validator


@dataclass(frozen=True, slots=True)
class Trainer:
    steps: int
    updates_per_step: int
    draws: Callable[[int], Sequence[Draw]]  # the prompts of a step
    episodes: Episodes
    advantage: Advantage
    sampler: Sampler
    learner: Learner
    validator: Validator
    observe: Observer

    async def run(self) -> None:
        validation, scores = await self.validator.after(0)
        if validation:
            self.observe(StepReport(0, scores, [], validation))
        for step in range(1, self.steps + 1):
            clock = Clock()
            with clock("step"):
                with clock("rollout"):
                    groups = await self.episodes.run(self.draws(step), step)
                with clock("update"):
                    groups = [with_advantages(group, self.advantage) for group in groups]
                    await self.sampler.sleep()
                    metrics = self.learner.step(step, split_updates(groups, self.updates_per_step))
                    await self.sampler.wake(version=step)
            validation, scores = await self.validator.after(step)
            rollouts = [rollout for group in groups for rollout in group]
            metrics |= score_metrics([r.score for r in rollouts]) | rollout_metrics(rollouts)
            self.observe(StepReport(step, metrics | clock.metrics | scores, rollouts, validation))
