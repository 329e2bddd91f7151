"""Responses to held-out prompts, for validation during a run and for `baton eval`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.agents import Episodes
from baton.config import Config, EvalConfig
from baton.records import Draw, Metrics, Prompt, Rollout
from baton.tracking import Clock, Observer, StepReport
from baton.trainer.results import PassRule, Results

# Only one batch's responses are held. It is large, because samplers idle as it runs out.
BATCH_TOKENS = 2**24
BATCH_RESPONSES = 512, 8192  # the least and the most


def new_results(config: EvalConfig, weights: dict[str, float]) -> Results:
    return Results(config.samples, PassRule(weights, config.pass_reward))


async def evaluate(
    episodes: Episodes,
    prompts: Sequence[Prompt],
    config: EvalConfig,
    results: Results,
    keep: Callable[[list[Rollout]], None],
) -> None:
    """Add the prompts that `results` lacks, and hand each batch's responses to `keep`."""
    episodes = replace(episodes, config=config.sampling(episodes.config))
    least, most = BATCH_RESPONSES
    responses = min(max(BATCH_TOKENS // (episodes.config.max_response_tokens or 1), least), most)
    while left := len(prompts) - results.prompts:
        # Even batches, or a few failed rewards could be most of a small last one.
        size = math.ceil(left / math.ceil(left * config.samples / responses))
        batch = [Draw(prompt) for prompt in prompts[results.prompts :][:size]]
        # The same draws at every step, so that a difference comes from the weights.
        groups = await episodes.run(batch, step=0)
        results.add(groups)
        keep([rollout for group in groups for rollout in group])
        del groups


def is_due(step: int, config: Config) -> bool:
    every = config.train.eval_every
    if step == 0:
        return config.train.eval_at_start
    return step == config.train.steps or bool(every and step % every == 0)


@dataclass(frozen=True, slots=True)
class Validator:
    episodes: Episodes
    prompts: Sequence[Prompt]
    config: Config
    observe: Observer

    async def after(self, step: int) -> tuple[list[Rollout], Metrics]:
        """The last batch of responses and the metrics of all, or nothing where none is due.

        Earlier batches go ahead to `observe`.
        """
        if not (self.prompts and is_due(step, self.config)):
            return [], {}
        results = new_results(self.config.eval, self.episodes.scorer.weights)
        clock, last = Clock(), []

        def keep(rollouts: list[Rollout]) -> None:
            if results.prompts < len(self.prompts):
                self.observe(StepReport(step, {}, [], rollouts))
            else:
                last.extend(rollouts)

        with clock("validation"):
            await evaluate(self.episodes, self.prompts, self.config.eval, results, keep)
            # What validation left in the cache would change the next step's rounding.
            await self.episodes.sampler.wake(version=step)
        return last, results.metrics() | clock.metrics
