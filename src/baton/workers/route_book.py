"""Carry a mixture's choices of experts from the samplers to the learner, past all between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from baton.model.attention import shared_length
from baton.records import Completion, Example, Request, TokenIds
from baton.sampler.interface import Sampler


class _Entry(NamedTuple):
    passed: TokenIds  # the tokens after the stem that have been through the model
    routes: bytes  # theirs and the stem's
    version: int


class RouteBook:
    """A sampler that notes the routes of one in `every` sequences, by their tokens."""

    def __init__(self, sampler: Sampler, every: int, max_lag: int) -> None:
        self._sampler, self._every, self._max_lag = sampler, every, max_lag
        self._entries: dict[TokenIds, dict[int, _Entry]] = defaultdict(dict)  # by stem and seed

    async def generate(self, request: Request) -> Completion:
        if request.seed % self._every or not request.temperature:
            return await self._sampler.generate(request)
        completion = await self._sampler.generate(replace(request, wants_routes=True))
        whole, routes = request.prompt_ids + completion.token_ids[:-1], completion.routes
        stem = whole[: len(request.prompt_ids) - request.sampled]
        passed, entries = whole[len(stem) :], self._entries[stem]
        if earlier := entries.get(request.seed):  # other weights may have read those turns anew
            kept = (len(stem) + shared_length(earlier.passed, passed)) * len(routes) // len(whole)
            routes = earlier.routes[:kept] + routes[kept:]
        entries[request.seed] = _Entry(passed, routes, completion.policy_versions[-1])
        return completion

    async def sleep(self) -> None:
        await self._sampler.sleep()

    async def wake(self, version: int) -> None:
        await self._sampler.wake(version)

    def attach(self, step: int, batches: Sequence[Sequence[Example]]) -> list[list[Example]]:
        """Also forgets what no later step can use."""
        found = [list(map(self._with_routes, batch)) for batch in batches]
        for stem, entries in list(self._entries.items()):
            for seed in [s for s, entry in entries.items() if entry.version < step - self._max_lag]:
                del entries[seed]
            if not entries:
                del self._entries[stem]
        return found

    def _with_routes(self, example: Example) -> Example:
        passed, entries = example.response_ids[:-1], self._entries.get(example.prompt_ids, {})
        fitting = [
            entries[s] for s in sorted(entries) if entries[s].passed[: len(passed)] == passed
        ]
        if not fitting:
            return example
        return example._replace(routes=min(fitting, key=lambda e: len(e.passed)).routes)
