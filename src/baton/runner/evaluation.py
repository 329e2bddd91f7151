"""`baton eval` from start to end: the workers of a run, with the policy alone."""

import logging
from contextlib import closing
from dataclasses import replace
from time import monotonic

from baton.agents import Episodes
from baton.loops import evaluation as validation
from baton.loops.evaluation import Results
from baton.rewards.scorer import Scorer
from baton.runner.crew import Crew
from baton.runner.parts import make_job
from baton.runner.plan import Plan
from baton.runner.signals import Signals
from baton.runner.summary import summarise
from baton.runner.supervision import supervise
from baton.runner.workflow import Watcher
from baton.tracking import Clock, EvalFolder

logger = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 30.0


def evaluate(
    plan: Plan, scorer: Scorer, folder: EvalFolder, watcher: Watcher, signals: Signals
) -> Results:
    config, clock = plan.config, Clock()
    results = validation.new_results(config.eval, scorer.weights)
    folder.keep_tokenizer(plan.source.tokenizer)

    async def attempt(crew: Crew) -> None:
        """After a restart it goes on with the batch that was lost."""
        watcher.facts(summarise(plan, crew.placement))
        await crew.start_reward_model(scorer)
        await crew.trainers.call("load", replace(make_job(plan, crew.placement), objective=None))
        with closing(await crew.start_samplers()) as samplers:
            await samplers.wake(0)
            total, done = (config.eval.samples * n for n in (len(plan.val), results.prompts))
            assert plan.agents is not None
            episodes = Episodes(
                samplers,
                scorer,
                plan.agents,
                config.rollout,
                config.train.seed,
                _Count(done, total),
            )
            with clock("validation"):
                await validation.evaluate(episodes, plan.val, config.eval, results, folder.add)

    supervise(plan, signals, attempt)
    folder.finish(results.metrics() | clock.metrics)
    return results


class _Count:
    """Says now and then how far sampling has come."""

    def __init__(self, done: int, total: int) -> None:
        self._done, self._total, self._said_at = done, total, monotonic()

    def __call__(self) -> None:
        self._done += 1
        if monotonic() - self._said_at >= _PROGRESS_EVERY_S:
            self._said_at = monotonic()
            logger.info("Sampled %d of %d responses.", self._done, self._total)
