"""Greedy responses to held-out prompts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from baton.agents import Episodes
from baton.records import Draw, Metrics, Prompt, Rollout, Score
from baton.rewards import score_metrics
from baton.tracking import Clock, rollout_metrics


@dataclass(frozen=True, slots=True)
class Validator:
    episodes: Episodes
    prompts: Sequence[Prompt]
    every: int | None
    last_step: int

    async def after(self, step: int) -> tuple[list[Rollout], Metrics]:
        """The responses and their metrics, or nothing where validation is not due."""
        is_due = step in (0, self.last_step) or (self.every and step % self.every == 0)
        if not (self.prompts and is_due):
            return [], {}
        clock = Clock()
        with clock("validation"):
            groups = await self.episodes.greedy().run([Draw(p) for p in self.prompts], step)
            # What validation left in the cache would change the next step's rounding.
            await self.episodes.sampler.wake(version=step)
        rollouts = [rollout for group in groups for rollout in group]
        metrics = score_metrics([r.score for r in rollouts]) | rollout_metrics(rollouts)
        by_source: dict[str, list[Score]] = defaultdict(list)
        for rollout in rollouts:
            if rollout.prompt.source is not None:
                by_source[rollout.prompt.source].append(rollout.score)
        for source, scores in by_source.items():
            metrics |= {f"{source}/{key}": value for key, value in score_metrics(scores).items()}
        return rollouts, {f"val/{key}": value for key, value in metrics.items()} | clock.metrics
