"""Sampling on a worker group. `GroupSampler` is on the driver, and a `Desk` in each worker."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

from baton.controller import WorkerGroup
from baton.model.balance import balance
from baton.records import Completion, Request
from baton.sampler.interface import Sampler

_PROMPT_COST = 1 / 8  # of a prompt's token, beside a sampled one
_POLL_S = 1.0


class GroupSampler:
    """Requests that start together reach each rank in one call, so a run batches reproducibly."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._tickets = itertools.count()
        self._unsent: dict[int, Request] = {}
        self._results: dict[int, asyncio.Future[Completion]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request) -> Completion:
        if not self._unsent:
            task = asyncio.create_task(self._send())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        ticket = next(self._tickets)
        self._unsent[ticket] = request
        self._results[ticket] = asyncio.get_running_loop().create_future()
        try:
            return await self._results[ticket]
        finally:
            del self._results[ticket]

    async def sleep(self) -> None:
        """Requests whose callers have given up are dropped."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._unsent = {}
        await self._group.call("sleep")

    async def wake(self, version: int) -> None:
        await self._group.call("wake", version)

    async def _send(self) -> None:
        waiting = -1
        while waiting != (waiting := len(self._unsent)):
            await asyncio.sleep(0)
        batch, self._unsent = list(self._unsent.items()), {}

        def cost(index: int, known: int) -> float:
            request = batch[index][1]
            return (len(request.prompt_ids) - known) * _PROMPT_COST + request.max_tokens

        shares = balance([r.prompt_ids for _, r in batch], self._group.world_size, cost)
        try:
            async with asyncio.TaskGroup() as ranks:
                for rank, share in enumerate(shares):
                    ranks.create_task(self._serve(rank, dict(batch[index] for index in share)))
        except ExceptionGroup as errors:
            for ticket, _ in batch:
                if (result := self._results.get(ticket)) and not result.done():
                    result.set_exception(errors.exceptions[0])

    async def _serve(self, rank: int, requests: dict[int, Request]) -> None:
        name, left = min(requests, default=0), len(requests)
        while left:
            finished = await self._group.call_rank(rank, "generate", name, requests)
            requests, left = {}, left - len(finished)
            for ticket, completion in finished.items():
                if (result := self._results.get(ticket)) and not result.done():
                    result.set_result(completion)


class Desk:
    """Takes batches of requests for a sampler, and hands out completions as they end."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._batches: dict[int, _Batch] = {}

    async def generate(self, name: int, requests: dict[int, Request]) -> dict[int, Completion]:
        """The first call for a batch brings its requests. Each gives what has ended since the last.

        It returns within a second or so, which shows the driver that tokens are being made.
        """
        if requests:
            self._batches[name] = _Batch(self._sampler, requests)
        batch = self._batches[name]
        with suppress(TimeoutError):
            await asyncio.wait_for(batch.news.wait(), _POLL_S)
        batch.news.clear()
        ended, batch.ended = batch.ended, []
        tasks = {ticket: batch.tasks.pop(ticket) for ticket in ended}
        if not batch.tasks:
            self._batches.pop(name, None)
        return {ticket: task.result() for ticket, task in tasks.items() if not task.cancelled()}

    async def drop_all(self) -> None:
        tasks = [task for batch in self._batches.values() for task in batch.tasks.values()]
        self._batches.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Batch:
    def __init__(self, sampler: Sampler, requests: dict[int, Request]) -> None:
        self.news = asyncio.Event()
        self.ended: list[int] = []
        self.tasks = {t: asyncio.create_task(sampler.generate(r)) for t, r in requests.items()}
        for ticket, task in self.tasks.items():
            task.add_done_callback(partial(self._end, ticket))

    def _end(self, ticket: int, task: asyncio.Task[Completion]) -> None:
        if not task.cancelled():
            task.exception()  # one failure fails them all, and asyncio would log each
        self.ended.append(ticket)
        self.news.set()
