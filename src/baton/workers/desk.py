"""A sampler's side of the calls that a `Router` makes to its worker."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from time import monotonic

from baton.errors import EngineLostError, TrainingError
from baton.records import Completion, Request, StopReason
from baton.sampler.interface import InferenceEngine

_POLL_S = 1.0


class Desk:
    """Takes batches of requests for a sampler, and hands out completions as they end."""

    def __init__(self, sampler: InferenceEngine, timeout_s: float) -> None:
        """Another process's tokens cannot be seen, so some response must end within `timeout_s`."""
        self._sampler, self._timeout_s, self._news_at = sampler, timeout_s, monotonic()
        self._batches: dict[int, _Batch] = {}

    async def generate(self, name: int, requests: dict[int, Request]) -> dict[int, Completion]:
        """The first call for a batch brings its requests. Each gives what has ended since the last.

        It returns within a second or so, which shows the driver that the worker lives.
        """
        if not self._batches:
            self._news_at = monotonic()
        if requests:
            self._batches[name] = _Batch(self._sampler, requests)
        batch = self._batches[name]
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.news.wait(), _POLL_S)
        batch.news.clear()
        ended, batch.ended = batch.ended, []
        if ended:
            self._news_at = monotonic()
        elif monotonic() - self._news_at > self._timeout_s:
            raise EngineLostError(
                f"The engine has ended no response for {self._timeout_s:g} s. If it is only slow, "
                "raise cluster.timeout_s."
            )
        tasks = {ticket: batch.tasks.pop(ticket) for ticket in ended}
        if not batch.tasks:
            del self._batches[name]
        return {ticket: task.result() for ticket, task in tasks.items()}

    async def abort(self) -> None:
        """End every request with what it has, also one that has yet to reach the sampler."""
        tasks = [task for batch in self._batches.values() for task in batch.tasks.values()]
        while tasks := [task for task in tasks if not task.done()]:
            await self._sampler.abort()
            await asyncio.wait(tasks, timeout=0.01)


class _Batch:
    def __init__(self, sampler: InferenceEngine, requests: dict[int, Request]) -> None:
        self.news = asyncio.Event()
        self.ended: list[int] = []
        self.tasks = {t: asyncio.create_task(_checked(sampler, r)) for t, r in requests.items()}
        for ticket, task in self.tasks.items():
            task.add_done_callback(partial(self._end, ticket))

    def _end(self, ticket: int, task: asyncio.Task[Completion]) -> None:
        if not task.cancelled():
            task.exception()  # one failure fails them all, and asyncio would log each
        self.ended.append(ticket)
        self.news.set()


async def _checked(sampler: InferenceEngine, request: Request) -> Completion:
    """A NaN would pass the learner's check of the gap, and an empty reply never end a turn."""
    completion = await sampler.generate(request)
    tokens, least = len(completion.token_ids), completion.stop_reason != StopReason.ABORT
    if not least <= tokens <= request.max_tokens:
        fault = f"{tokens} tokens for a request of 1 to {request.max_tokens}"
    elif not tokens == len(completion.logprobs) == len(completion.policy_versions):
        fault = (
            f"{tokens} tokens with {len(completion.logprobs)} log-probabilities and "
            f"{len(completion.policy_versions)} versions"
        )
    elif not math.isfinite(sum(completion.logprobs)):
        fault = "a log-probability that is not finite"
    else:
        return completion
    raise TrainingError(
        f"The engine gave {fault}, which baton cannot train on. Check rollout.engine and "
        "rollout.engine_kwargs, or set rollout.engine=native."
    )
