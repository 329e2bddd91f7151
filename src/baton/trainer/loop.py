"""The one training loop."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from baton.learner.group import GroupLearner
from baton.records import Metrics, Rollout
from baton.rewards import score_metrics
from baton.sampler.fleet import Fleet
from baton.tracking import Clock, Observer, StepReport, rollout_metrics
from baton.trainer.batches import Advantage, split_updates, with_advantages
from baton.trainer.pipeline import Pipeline
from baton.trainer.stop import Stop
from baton.trainer.validation import Validator


@dataclass(frozen=True, slots=True)
class Trainer:
    steps: int
    updates_per_step: int
    pipeline: Pipeline
    advantage: Advantage
    samplers: Fleet
    learner: GroupLearner
    validator: Validator
    observe: Observer
    save: Callable[[int], Awaitable[None]]  # decides for itself whether a step is due
    stop: Stop

    async def run(self, done: int, *, is_validated: bool) -> None:
        """Go on after step `done`."""
        try:
            if not is_validated:
                await self._report(done, {}, [])
            for step in range(done + 1, self.steps + 1):
                await self._report(step, *await self._step(step))
                await self.save(step)
        finally:
            self.pipeline.close()

    async def _step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        clock = Clock()
        self.samplers.metrics()  # they count from here
        with clock("step"):
            with clock("rollout"):
                groups, metrics = await self.stop.may_drop(self.pipeline.take(step))
                witnesses = await self.stop.may_drop(self.samplers.witnesses())
            with clock("update"):
                groups = [with_advantages(group, self.advantage) for group in groups]
                batches = split_updates(groups, self.updates_per_step, version=step - 1)
                await self.samplers.sleep()
                metrics |= await self.learner.step(step, batches, witnesses)
            with clock("sync"):
                await self.samplers.wake(version=step)
        rollouts = [rollout for group in groups for rollout in group]
        metrics |= score_metrics([r.score for r in rollouts]) | rollout_metrics(rollouts)
        idle = clock.metrics["time/rollout"] / clock.metrics["time/step"]
        metrics |= clock.metrics | {"time/trainers_idle": idle} | self.samplers.metrics()
        return metrics, rollouts

    async def _report(self, step: int, metrics: Metrics, rollouts: list[Rollout]) -> None:
        validation: list[Rollout] = []
        try:
            validation, scores = await self.stop.may_drop(self.validator.after(step))
            metrics = metrics | scores
        finally:  # a failed validation does not unmake the step
            if metrics:
                self.observe(StepReport(step, metrics, rollouts, validation))
