"""The simplest episode: one prompt, one reply."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import xxhash

from baton.config import RolloutConfig
from baton.model import ModelSource
from baton.records import Draw, Request, Rollout, StopReason
from baton.rewards import Scorer
from baton.sampler import Sampler

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Episodes:
    sampler: Sampler
    scorer: Scorer
    source: ModelSource
    config: RolloutConfig
    seed: int

    def greedy(self) -> "Episodes":
        """The same episodes with one response each, made of the likeliest tokens."""
        return replace(
            self, config=self.config.model_copy(update={"temperature": 0, "group_size": 1})
        )

    async def run(self, draws: Sequence[Draw], step: int) -> list[list[Rollout]]:
        """A scored group for each draw. Each is scored as it ends, while others still generate."""
        groups = await _all(self._group(draw, step) for draw in draws)
        self.scorer.raise_if_failing([rollout.score for group in groups for rollout in group])
        return groups

    async def _group(self, draw: Draw, step: int) -> list[Rollout]:
        group = await _all(self._episode(draw, step, n) for n in range(self.config.group_size))
        scores = await self.scorer.score(group)
        return [replace(rollout, score=s) for rollout, s in zip(group, scores, strict=True)]

    async def _episode(self, draw: Draw, step: int, sample: int) -> Rollout:
        config, name = self.config, f"{draw.group}-{sample}"
        assert config.max_response_tokens is not None
        reply = await self.sampler.generate(
            Request(
                prompt_ids=draw.prompt.token_ids,
                max_tokens=config.max_response_tokens,
                temperature=config.temperature,
                top_p=config.top_p,
                top_k=config.top_k,
                stop_ids=self.source.stop_ids,
                seed=xxhash.xxh64_intdigest(f"{self.seed}/{step}/{name}".encode()),
                group=f"{step}/{draw.group}",
            )
        )
        # The closing id is trained on, but is no part of the text. Other special tokens are.
        shown = reply.token_ids[:-1] if reply.stop_reason is StopReason.STOP else reply.token_ids
        return Rollout(
            id=name,
            group=draw.group,
            prompt=draw.prompt,
            response=self.source.decode(shown),
            response_ids=reply.token_ids,
            response_mask=(1,) * len(reply.token_ids),
            logprobs=reply.logprobs,
            policy_versions=reply.policy_versions,
            stop_reason=reply.stop_reason,
        )


async def _all(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """`asyncio.gather`, except that one failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
