"""The one training loop."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass

from baton.loops.advantages import Credit
from baton.loops.evaluation import Validator
from baton.loops.overlap import Overlap
from baton.loops.rollouts import RolloutQueue
from baton.loops.stop import Stop
from baton.records import Metrics, Progress, Rollout
from baton.rewards.scorer import score_metrics
from baton.tracking import Clock, Observer, StepReport, rollout_metrics
from baton.workers.fleet import Fleet
from baton.workers.group import GroupLearner


@dataclass(frozen=True, slots=True)
class Trainer:
    steps: int
    pipeline: RolloutQueue
    overlap: Overlap
    credit: Credit
    samplers: Fleet
    learner: GroupLearner
    validator: Validator
    observe: Observer
    save: Callable[[int], Awaitable[None]]  # decides for itself whether a step is due
    stop: Stop
    progress: Progress

    async def run(self, done: int, *, is_validated: bool) -> None:
        """Go on after step `done`."""
        with closing(self.pipeline):
            if not is_validated:
                await self._conclude(done, {}, [])
            for step in range(done + 1, self.steps + 1):
                clock, kl_scale = Clock(), self.progress.kl_scale
                self.samplers.metrics()  # they count from here
                async with self.overlap.step(step, kl_scale) as early:
                    with clock("rollout"):
                        groups, metrics = await self.stop.may_drop(early.take())
                        witnesses = await self.stop.may_drop(self.samplers.witnesses())
                    with clock("update"):
                        await early.finish(groups)
                        await self.samplers.sleep()
                        credit = await self.credit.assign(
                            groups, step - 1, kl_scale, early.readings
                        )
                        metrics |= await self.learner.step(
                            step, credit.batches, witnesses, credit.kl_coef
                        )
                self.progress.drawn = self.pipeline.drawn
                self.progress.kl_scale = credit.next_kl_scale
                rollouts = credit.rollouts
                metrics |= score_metrics([r.score for r in rollouts]) | rollout_metrics(rollouts)
                await self._conclude(step, metrics | credit.metrics, rollouts, clock)
                await self.save(step)

    async def _conclude(
        self, step: int, metrics: Metrics, rollouts: list[Rollout], clock: Clock | None = None
    ) -> None:
        """Hand the weights over, validate, and report. A failure here does not unmake the step."""
        validation: list[Rollout] = []
        try:
            if clock:
                with clock("sync"):
                    await self.samplers.wake(step, self.stop.may_drop)
                metrics |= self.samplers.metrics()
            validation, scores = await self.stop.may_drop(self.validator.after(step))
            metrics |= scores
        finally:
            if clock:
                whole = sum(clock.metrics.values())
                idle = (clock.metrics["time/rollout"] - metrics.get("time/overlap", 0)) / whole
                metrics |= clock.metrics | {"time/step": whole, "time/trainers_idle": idle}
            if metrics:
                self.observe(StepReport(step, metrics, rollouts, validation))
