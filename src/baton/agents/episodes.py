"""From prompts to scored groups of episodes, each of which waits on its own tools alone."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from baton.agents.episode import own_score, play
from baton.agents.roster import Agents
from baton.config import RolloutConfig
from baton.records import Draw, Rollout, Score
from baton.rewards.scorer import PartlyScored, Scorer, floored
from baton.sampler import Sampler

T = TypeVar("T")
Ended = Callable[[int, list[Rollout]], None]  # a draw's place, and its scored group
_Begun = tuple[list[Rollout], list[PartlyScored]]


@dataclass(frozen=True, slots=True)
class Episodes:
    sampler: Sampler
    scorer: Scorer
    agents: Agents
    config: RolloutConfig
    seed: int
    on_end: Callable[[], None] = lambda: None

    def greedy(self) -> "Episodes":
        """The same episodes with one response each, made of the likeliest tokens."""
        return replace(
            self, config=self.config.model_copy(update={"temperature": 0, "group_size": 1})
        )

    async def run(
        self, draws: Sequence[Draw], step: int, ended: Ended | None = None
    ) -> list[list[Rollout]]:
        """A scored group for each draw. Scoring begins as each ends, while others generate.

        `ended` hears of each at once, and so cannot go with a reward model, which waits for all.
        A group with a failure is empty there, since its score depends on the other groups.
        """

        async def one(index: int) -> _Begun:
            begun = await self._group(draws[index], step)
            if ended:
                assert not self.scorer.model
                [group] = await self._scored([begun])
                ended(index, [] if any(r.score.is_failure for r in group) else group)
            return begun

        groups = await self._scored(await _all(map(one, range(len(draws)))))
        self.scorer.raise_if_failing([rollout.score for group in groups for rollout in group])
        return groups

    async def _scored(self, begun: Sequence[_Begun]) -> list[list[Rollout]]:
        sums = iter(await self.scorer.finish([each for _, parts in begun for each in parts]))
        every = [r.score if _is_scored(r) else next(sums) for group, _ in begun for r in group]
        scores = iter(floored(every))  # agents' own scores and failures have their part too
        return [[replace(r, score=next(scores)) for r in group] for group, _ in begun]

    async def _group(self, draw: Draw, step: int) -> _Begun:
        group = await _all(self._episode(draw, step, n) for n in range(self.config.group_size))
        return group, await self.scorer.begin([r for r in group if not _is_scored(r)])

    async def _episode(self, draw: Draw, step: int, sample: int) -> Rollout:
        name, agents = f"{draw.group}-{sample}", self.agents
        setting = agents.setting(self.sampler.generate, self.config)
        rollout, returned = await play(
            agents, setting, draw, step, f"{self.seed}/{step}/{name}", name
        )
        self.on_end()
        if _is_scored(rollout):
            return rollout
        score = own_score(returned, rollout, agents.needs_reward and not self.scorer.weights)
        return replace(rollout, score=score or Score(None))


def _is_scored(rollout: Rollout) -> bool:
    return rollout.score.value is not None or rollout.score.error is not None


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """`asyncio.gather`, except that one failure cancels the rest and lets them clean up."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():  # a second time would cut its cleaning short
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
