"""The RL loop of `baton train`: sample, score, estimate advantages, update."""

import logging
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from baton.agents.turn_credit import credit_call
from baton.config import Config
from baton.errors import DataError, RolloutsLostError
from baton.loops.advantages import AdvantageEstimator, Readings, TrainBatch
from baton.loops.credit import check_takes_credit
from baton.loops.evaluation import validate
from baton.loops.loop import RunContext, Stop, TrainingLoop, with_batch_size
from baton.loops.overlap import Overlap
from baton.loops.prompt_data import PromptData
from baton.loops.prompt_sources import PromptSources
from baton.loops.rollouts import Groups, PromptsEndedError, RolloutQueue, with_greedy
from baton.loops.source_metrics import source_metrics
from baton.plan import DEFAULT_PROMPTS_PER_STEP, MakeScorer
from baton.plan.algorithm import make_algorithm
from baton.records import Metrics, Prompt
from baton.rewards.scorer import score_metrics
from baton.rewards.state import Schedule
from baton.session import RunSession
from baton.tracking import Clock, Observer, StepReport, rollout_metrics

logger = logging.getLogger(__name__)

Take = Callable[[int], Coroutine[Any, Any, tuple[Groups, Metrics]]]
Estimate = Callable[[Groups], Awaitable[TrainBatch]]


@dataclass(frozen=True)
class RlLoop(TrainingLoop[Prompt]):
    """Online RL. The config's advantage and loss make it GRPO, PPO or one of their relatives."""

    sources: PromptSources = field(kw_only=True)  # `train` has only a stream's first prompts

    @classmethod
    def prepare(cls, config: Config, stack: ExitStack, make_scorer: MakeScorer) -> Self:
        data = PromptData.read(config, stack, make_scorer)
        sources = PromptSources(data)
        rows = sys.maxsize if sources.streams else len(data.train.prompts)
        config = with_batch_size(data.config, rows, data.train.dropped, DEFAULT_PROMPTS_PER_STEP)
        algorithm = make_algorithm(config, data.generation.scorer.weights)
        for agent in data.generation.agents.in_use:
            if algorithm.advantage and (call := credit_call(agent.function)):
                how = f"The agent {agent.name} calls {call}"
                check_takes_credit(algorithm.advantage, config.algorithm, how)
        return data.loop(partial(cls, sources=sources), config, algorithm)

    @property
    def schedule(self) -> Schedule:
        rows = 0 if self.sources.streams else len(self.train)
        return Schedule(self.plan.steps, rows / self.plan.prompts_per_step)

    async def restore(self, context: RunContext) -> None:
        await context.stop.may_drop(self.sources.restore(context.progress))

    async def run(self, session: RunSession, context: RunContext) -> None:
        losses = Counter[int]()  # by step
        while session.step < context.length.last:
            try:
                async with self._stages(session, context) as stages:
                    while session.step < context.length.last:
                        await self._step(session, context, *stages)
                        await context.conclude()
            except PromptsEndedError:
                reason = self.sources.why_ended()
                if not session.step:
                    raise DataError(f"No step can be made, because {reason}") from None
                context.length.end_after(session.step, reason, "data.train")
            except RolloutsLostError as error:  # before the step has changed any weight
                losses[session.step] += 1
                if losses[session.step] > self.plan.config.cluster.max_restarts:
                    raise
                logger.warning("%s\nStep %d is sampled again.", error, session.step + 1)
                await session.zero_grad_async()
                await session.pause_sampling()
                await session.sync_weights(context.stop.may_drop)

    async def _step(
        self,
        session: RunSession,
        context: RunContext,
        queue: RolloutQueue,
        take_rollouts: Take,
        estimate_advantages: Estimate,
    ) -> None:
        clock = Clock()
        session.reset_idle_timer()

        async def take() -> tuple[Groups, Metrics, dict[str, Any]]:
            """The sources hear now, so that their failure cannot leave half a step."""
            groups, metrics = await take_rollouts(session.step + 1)
            await self.sources.hear(queue.outcomes, session.step + 1)
            return groups, metrics, await self.sources.state(queue.drawn)

        with clock("rollout"):
            groups, metrics, state = await context.stop.may_drop(take())
        with clock("update"):
            batch = await estimate_advantages(groups)
            metrics |= await session.update(batch.updates, batch.kl_coef)
        context.progress.drawn, context.progress.kl_scale = queue.drawn, batch.next_kl_scale
        context.progress.sources = state
        self.sources.forget(queue.drawn)
        metrics |= score_metrics([rollout.score for rollout in batch.rollouts])
        metrics |= rollout_metrics(batch.rollouts) | batch.metrics | self.sources.metrics()
        metrics |= source_metrics(groups) if self.sources.has_labels else {}
        try:
            with clock("sync"):
                await session.sync_weights(context.stop.may_drop)
            metrics |= session.sampler_metrics()
        finally:  # a failure here does not unmake the step
            whole = sum(clock.metrics.values())
            idle = (clock.metrics["time/rollout"] - metrics.get("time/overlap", 0)) / whole
            metrics |= clock.metrics | {"time/step": whole, "time/trainers_idle": idle}
            context.observe(StepReport(session.step, metrics, batch.rollouts, []))

    async def after_hooks(self, context: RunContext) -> None:
        if self.sources.streams:  # a hook may have changed one
            context.progress.sources = await self.sources.state(context.progress.drawn)

    async def validate(self, session: RunSession, observe: Observer, stop: Stop) -> StepReport:
        work = validate(session, self.val, observe, self.schedule)
        responses, metrics = await stop.may_drop(work)
        return StepReport(session.step, metrics, [], responses)

    @asynccontextmanager
    async def _stages(
        self, session: RunSession, context: RunContext
    ) -> AsyncIterator[tuple[RolloutQueue, Take, Estimate]]:
        """Where a step's rollouts and advantages come from, with any lag and overlap inside."""
        plan, config, algorithm = self.plan, self.plan.config, self.plan.algorithm
        assert algorithm and algorithm.advantage
        estimator = AdvantageEstimator(
            algorithm.advantage,
            config.algorithm,
            session.read,
            plan.max_response_tokens,
            config.train.updates_per_step,
        )
        episodes = session.episodes(config.rollout).changed(
            with_logprobs=estimator.needs_logprobs, schedule=self.schedule
        )
        queue = RolloutQueue(
            sample=partial(with_greedy, episodes) if algorithm.samples_greedily else episodes.run,
            draws=self.sources.draws,
            keeps_outcomes=self.sources.listens,
            wait_for_probe=session.probe_samples,
            drawn=context.progress.drawn,
            size=plan.prompts_per_step,
            steps=plan.steps,
            max_lag=config.rollout.max_lag,
            max_refills=config.algorithm.max_refills,
            refill_metric=config.algorithm.refill_metric,
        )

        def estimate(groups: Groups, known: Readings | None = None) -> Awaitable[TrainBatch]:
            return estimator.estimate(groups, context.progress.kl_scale, known, session.step + 1)

        with closing(queue):
            if (least := session.least_chunk()) is None:
                yield queue, queue.take, estimate
                return
            # A group of equal rewards then costs the trainers nothing.
            skips_flat = algorithm.objective.skips_zeros and not (
                estimator.wanted or algorithm.samples_greedily
            )
            async with Overlap(queue, estimate, session, least, skips_flat) as overlap:
                yield queue, overlap.take, overlap.estimate
