"""From prompts to scored groups of episodes, each of which waits on its own tools alone."""

import asyncio
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from baton.agents.chat import Chat, readable, single_turn
from baton.agents.registry import Agent, Agents
from baton.agents.transcript import Setting, Transcript
from baton.config import RolloutConfig
from baton.errors import AgentError
from baton.records import Completion, Draw, Request, Rollout, Score, StopReason
from baton.rewards.calls import read_one
from baton.rewards.scorer import PartlyScored, Scorer, floored
from baton.support.process import exit_if_forked
from baton.support.retry import is_outage

T = TypeVar("T")
Ended = Callable[[int, list[Rollout]], None]  # a draw's place, and its scored group
_Begun = tuple[list[Rollout], list[PartlyScored]]


class Generator(Protocol):
    """All that episodes need of a sampler."""

    async def generate(self, request: Request) -> Completion: ...


@dataclass(frozen=True, slots=True)
class Episodes:
    sampler: Generator
    scorer: Scorer
    agents: Agents
    config: RolloutConfig
    seed: int
    on_end: Callable[[], None] = lambda: None
    routes_every: int = 0  # one in so many episodes records its choices of experts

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
        # To have no score is no failure, where nothing gives one.
        scores = [r.score if _is_scored(r) else Score(0.0) for group in groups for r in group]
        self.scorer.raise_if_failing(scores)
        return groups

    async def _scored(self, begun: Sequence[_Begun]) -> list[list[Rollout]]:
        sums = iter(await self.scorer.finish([each for _, parts in begun for each in parts]))
        every = [next(sums) if self._is_due(r) else r.score for group, _ in begun for r in group]
        scores = iter(floored(every))  # agents' own scores and failures have their part too
        return [[replace(r, score=next(scores)) for r in group] for group, _ in begun]

    async def _group(self, draw: Draw, step: int) -> _Begun:
        group = await _all(self._episode(draw, step, n) for n in range(self.config.group_size))
        return group, await self.scorer.begin([r for r in group if self._is_due(r)])

    def _is_due(self, rollout: Rollout) -> bool:
        return bool(self.scorer.weights) and not _is_scored(rollout)

    async def _episode(self, draw: Draw, step: int, sample: int) -> Rollout:
        name, agents = f"{draw.group}-{sample}", self.agents
        setting = agents.setting(self.sampler.generate, self.config, self.routes_every)
        rollout, returned = await play(
            agents, setting, draw, step, f"{self.seed}/{step}/{name}", name
        )
        self.on_end()
        if _is_scored(rollout):
            return rollout
        score = own_score(returned, rollout, agents.needs_reward and not self.scorer.weights)
        return replace(
            rollout, score=score or (Score(None) if self.scorer.weights else agents.default_score)
        )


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


# JOINED Play one episode: call its agent, bound its time, and read its result.

_TICKS = 100  # the time-out is counted in these, so a stall of the loop costs an agent only one
_GRACE_S = 10.0  # for a cancelled agent's `finally`
_PACKAGE = str(Path(__file__).parents[1])


async def play(
    agents: Agents, setting: Setting, draw: Draw, step: int, key: str, name: str
) -> tuple[Rollout, Any]:
    """The rollout and what the agent returned. A failed one's score has the error."""
    prompt = draw.prompt
    agent = agents.of(prompt.columns)
    transcript = Transcript(setting, draw, step, key, agent.function is not single_turn)
    if agent.function is single_turn:  # it cannot fail or hang, so it needs none of the below
        await transcript.complete(setting.template.messages(prompt), prompt.tools, None, ())
        return transcript.rollout(name, []), None

    session = agents.toolbox.session(prompt)
    chat = Chat(transcript, session, *deepcopy((setting.template.messages(prompt), prompt.tools)))
    started: list[bool] = []

    async def act() -> Any:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(session)
            own: dict[str, Any] = {"chat": chat}
            if "endpoint" in agent.names:
                opened = agents.endpoints.open(transcript.complete)
                own["endpoint"] = await stack.enter_async_context(opened)
            return await _call(agents, agent, agent.arguments(prompt, own), started)

    task = asyncio.create_task(act())
    try:
        failed = await _watch(task, transcript, setting.config.agent_timeout_s, started)
    finally:
        left = {each for each in (task, *transcript.close()) if not each.done()}
        for each in left:
            if not each.cancelling():
                each.cancel()
        if left:
            await asyncio.wait(left, timeout=_GRACE_S)
        if task.done() and not task.cancelled():
            task.exception()  # or asyncio would log it
    rollout = replace(
        transcript.rollout(name, readable(chat.messages)),
        counts=dict(session.counts) if agents.has_tools else {},
        tool_rewards=tuple(session.rewards),
    )
    if not rollout.response_ids:  # so the model has no part in it
        failed = Score.outage(
            (failed and failed.error) or "It ended without asking the model for a turn."
        )
    if failed:
        score = replace(
            failed, error=f"The agent {agent.name} failed on {prompt.origin}:\n{failed.error}"
        )
        return replace(rollout, stop_reason=StopReason.ERROR, score=score), None
    return rollout, None if transcript.over.done() else task.result()


def own_score(returned: Any, rollout: Rollout, is_only_source: bool) -> Score | None:
    """None leaves the episode to the reward functions, as does an agent's text or other object."""
    if hasattr(returned, "__float__") or (isinstance(returned, Mapping) and "score" in returned):
        score = read_one(returned)
    elif is_only_source:
        score = Score.failure(f"{read_one(returned).error} Or else set reward.function.")
    else:
        return None
    if score.error:
        return Score.failure(f"The agent failed on {rollout.prompt.origin}:\n{score.error}")
    return score


async def _call(
    agents: Agents, agent: Agent, arguments: dict[str, Any], started: list[bool]
) -> Any:
    def begin() -> Any:
        started.append(True)
        try:
            return agent.function(**arguments)
        except (SystemExit, StopIteration) as error:  # a future cannot carry these
            raise RuntimeError(f"It raised {error!r}.") from error

    async def run() -> Any:
        pid = os.getpid()
        try:
            return await begin()
        except SystemExit as error:
            if not _is_users(error):  # from baton's handler of SIGTERM
                raise
            exit_if_forked(pid, error)
            raise RuntimeError(f"It raised {error!r}.") from error
        finally:  # a copy of the driver would ask its children too
            exit_if_forked(pid, sys.exception())

    if "chat" in agent.names:
        return await run()
    return await (agents.aside.run(run()) if agent.is_async else agents.aside.call(begin))


async def _watch(
    task: asyncio.Task[Any], transcript: Transcript, timeout_s: float, started: list[bool]
) -> Score | None:
    """Wait for the episode's end, and say why it failed. The sampler's errors are the run's."""
    ticks, activity = 0, transcript.activity
    while not (task.done() or transcript.over.done()):
        await asyncio.wait(
            [task, transcript.over], timeout=timeout_s / _TICKS, return_when=asyncio.FIRST_COMPLETED
        )
        is_idle = started and activity == transcript.activity and not transcript.is_generating
        ticks, activity = ticks + 1 if is_idle else 0, transcript.activity
        if ticks > _TICKS:
            return Score.failure(
                f"It neither asked the model nor ended for {timeout_s:g} s. If it is only slow, "
                "raise rollout.agent_timeout_s."
            )
    if transcript.over.done():
        error = transcript.over.result()
        if error is None or isinstance(error, AgentError):
            return None if error is None else Score.failure(str(error))
        raise error
    if task.cancelled():
        return Score.failure("It raised CancelledError.")
    if (raised := task.exception()) is None:
        return None
    return (Score.outage if is_outage(raised) else Score.failure)(_traceback(raised))


def _is_users(error: BaseException) -> bool:
    return not traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE)


def _traceback(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    lines = traceback.format_list(own[:4]) + traceback.format_exception_only(error)
    return "".join(lines).rstrip()[-4000:]
