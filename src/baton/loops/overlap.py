"""Cut a step's groups into parts as they end, such that timing has no say in the cut.

The prompts, in sorted order, are the leaves of a binary tree. Once all groups below a node have
ended, those that are in no part yet become one if they are worth a pass, and else move up.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter

from baton.loops.advantages import Credit, Readings, is_counted
from baton.loops.rollouts import Groups, RolloutQueue
from baton.model.attention import shared_length
from baton.records import Draw, Metrics, Rollout, TokenIds
from baton.workers.group import GroupLearner

Group = list[Rollout]
_TOKENS_PER_REPEATED = 8  # a prefix that parts share passes through the model for each


@dataclass(frozen=True, slots=True)
class PartSize:
    teams: int  # of ranks, each of which should get a group or more
    tokens: int  # for each team, at least


class Cutter:
    def __init__(self, prompts: Sequence[TokenIds], least: PartSize) -> None:
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        self._places, self._least = {index: place for place, index in enumerate(order)}, least
        self._prompts = prompts = [prompts[index] for index in order]
        self._shared = [0, *map(shared_length, prompts, prompts[1:]), 0]  # with the one before
        self._waiting: dict[tuple[int, int], dict[int, Group]] = {}  # by first leaf and width

    def add(self, index: int, group: Group) -> list[list[Group]]:
        """The parts that are whole now. An empty `group` joins none, nor do those at the root."""
        place, width, parts = self._places[index], 1, []
        held = {place: group} if group else {}
        while width < len(self._prompts):
            if self._is_worth_a_pass(held):
                parts.append([held[leaf] for leaf in sorted(held)])
                held = {}
            first = place - place % width
            if (sibling := first ^ width) < len(self._prompts):
                if (sibling, width) not in self._waiting:
                    self._waiting[first, width] = held
                    break
                held |= self._waiting.pop((sibling, width))
            width *= 2
        return parts

    def _is_worth_a_pass(self, held: dict[int, Group]) -> bool:
        shared, (teams, tokens) = self._shared, (self._least.teams, self._least.tokens)
        if len(held) < teams:
            return False
        own = sum(len(self._prompts[leaf]) - max(shared[leaf : leaf + 2]) for leaf in held)
        own += sum(len(rollout.response_ids) for group in held.values() for rollout in group)
        edges = set(held) ^ {leaf + 1 for leaf in held}  # between a member and another prompt
        repeated = max(shared[edge] for edge in edges)
        return own >= teams * max(tokens, _TOKENS_PER_REPEATED * repeated)


@dataclass(frozen=True, slots=True)
class Overlap:
    pipeline: RolloutQueue
    credit: Credit
    learner: GroupLearner
    handing_over: asyncio.Lock  # a lost sampler's replacement gets its weights in mid-step
    least: PartSize | None  # None switches it off
    skips_flat: bool  # whether a group of equal rewards costs the trainers nothing

    @asynccontextmanager
    async def step(self, step: int, kl_scale: float) -> AsyncIterator["Early"]:
        """Leaving it before the update leaves the trainers idle, and as the step found them."""
        early = Early(self, step, kl_scale)
        try:
            yield early
        except Exception:
            await early.abandon()
            raise
        finally:
            early.close()


class Early:
    """What the trainers do for one step, ahead of its update."""

    def __init__(self, overlap: Overlap, step: int, kl_scale: float) -> None:
        self.readings: Readings = {}
        self._overlap, self._step, self._kl_scale = overlap, step, kl_scale
        self._parts = asyncio.Queue[Groups | None]()
        self._in_parts: set[str] = set()
        self._is_abandoned = False
        self._busy_s, self._busy_since = 0.0, float("inf")
        self._work = asyncio.create_task(self._serve())

    async def take(self) -> tuple[Groups, Metrics]:
        """The step's groups, as soon as all have ended."""
        pipeline = self._overlap.pipeline
        if self._overlap.least is None:
            return await pipeline.take(self._step)
        taking = asyncio.create_task(pipeline.take(self._step, self._watch))
        try:
            await asyncio.wait([taking, self._work], return_when=asyncio.FIRST_COMPLETED)
            if self._work.done():
                self._work.result()  # so early, it has failed
            groups, metrics = taking.result()
        finally:
            taking.cancel()
            await asyncio.gather(taking, return_exceptions=True)
        busy_s = self._busy_s + max(perf_counter() - self._busy_since, 0.0)
        return groups, metrics | {"time/overlap": busy_s}

    async def finish(self, groups: Groups) -> None:
        """If there are parts, the other groups become the last."""
        rest = [g for g in groups if g[0].group not in self._in_parts and any(map(is_counted, g))]
        if self._in_parts and rest:
            self._parts.put_nowait(rest)
        self._parts.put_nowait(None)
        await self._work

    async def abandon(self) -> None:
        """The part under way has to end, as its ranks would otherwise be amid collectives."""
        if self._in_parts and not self._work.done():
            self._is_abandoned = True
            self._parts.put_nowait(None)
            await self._work
            await self._overlap.learner.drop_parts()

    def close(self) -> None:
        if not self._work.cancel() and not self._work.cancelled():
            self._work.exception()  # or asyncio would log it

    def _watch(self, draws: Sequence[Draw]) -> Callable[[int, Group], None]:
        assert self._overlap.least
        cutter = Cutter([draw.prompt.token_ids for draw in draws], self._overlap.least)

        def ended(index: int, group: Group) -> None:
            rewards = {rollout.score.value for rollout in group if is_counted(rollout)}
            is_work = len(rewards) > self._overlap.skips_flat
            for part in cutter.add(index, group if is_work else []):
                self._in_parts |= {each[0].group for each in part}
                self._parts.put_nowait(part)

        return ended

    async def _serve(self) -> None:
        overlap = self._overlap
        while part := await self._parts.get():
            async with overlap.handing_over:
                if self._is_abandoned:
                    return
                self._busy_since = perf_counter()
                credit = await overlap.credit.assign(part, self._step - 1, self._kl_scale)
                self.readings |= credit.readings
                await overlap.learner.add_part(self._step, credit.batches[0], credit.kl_coef)
                self._busy_s += perf_counter() - self._busy_since
                self._busy_since = float("inf")
