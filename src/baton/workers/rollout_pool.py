"""The rollout workers as one: deal out prompts and samplers, and play a lost one's groups again."""

import asyncio
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from baton.agents.collector import PlayedGroup
from baton.agents.episodes import PlaySettings
from baton.config.pickling import ByValue
from baton.controller import WorkerGroup
from baton.errors import BatonError, TrainingError, WorkerError
from baton.plan import Generation
from baton.records import Draw
from baton.summaries import Ref
from baton.support.aio import settled
from baton.workers.restarter import Restarter
from baton.workers.rollout import Job, News, placed
from baton.workers.router import Router, Survives
from baton.workers.sampler import Replica

logger = logging.getLogger(__name__)

T = TypeVar("T")


def samplers_for(workers: int, replicas: Sequence[T]) -> list[list[T]]:
    """Each worker's replicas: as few as give every worker, and every replica, an equal load."""
    parts = math.gcd(workers, len(replicas))
    shares = [list(replicas[worker % parts :: parts]) for worker in range(workers)]
    # Those that share replicas begin with different ones.
    firsts = (worker * len(share) // workers for worker, share in enumerate(shares))
    return [share[first:] + share[:first] for share, first in zip(shares, firsts, strict=True)]


@dataclass(slots=True)
class _Ticket:
    """A group that a caller waits for."""

    job: Job
    result: asyncio.Future[PlayedGroup]
    losses: int = 0  # of workers that were playing it


@dataclass(eq=False)
class _Worker:
    """The driver's record of one."""

    group: WorkerGroup
    name: str  # by which the samplers know it
    jobs: set[int] = field(default_factory=set)
    begun: set[int] = field(default_factory=set)  # the jobs that it is known to have got
    known: set[int] = field(default_factory=set)  # the samplers' groups that it has been sent
    busy_s: float = 0.0


class RolloutPool(Router):
    """The driver's router, whose pauses, replicas and failures are also those of the workers'."""

    def __init__(
        self,
        generation: Generation,
        names: Mapping[WorkerGroup, str],
        replace: Callable[[WorkerGroup], Awaitable[WorkerGroup]],
        max_restarts: int,
        survives: Survives,
    ) -> None:
        """`names` has each worker's name, also once `replace` has started one."""
        super().__init__(survives)
        self._generation, self._names, self._max_restarts = generation, names, max_restarts
        self._restarter = Restarter("rollout worker", replace, max_restarts * len(names))
        self._restarter.on_change = self._add_ready
        self._workers: list[_Worker] = []
        self._jobs: dict[int, _Ticket] = {}
        self._job_numbers = itertools.count()
        self._undealt: set[int] = set()  # the new, the cancelled, and those of a lost worker
        self._is_dealing = False
        self._calls: set[asyncio.Task[None]] = set()
        self._dismissals: set[asyncio.Task[None]] = set()
        self._samplers: dict[WorkerGroup, int] = {}  # all that have ever served, with numbers
        self._served: Sequence[Replica] = ()  # the latest that did
        self._sharers, self._workers_busy_s = 1, 0.0  # workers for each replica
        self._said: set[str] = set()
        self._last_loss: WorkerError | None = None
        for group in names:
            self._add(group)

    async def play(self, draw: Draw, step: int, settings: PlaySettings) -> PlayedGroup:
        if self.failure:
            raise self.failure
        number = next(self._job_numbers)
        job = Job(draw, step, settings, self._generation.checked)
        self._jobs[number] = ticket = _Ticket(job, asyncio.Future())
        self._deal_soon(number)
        try:
            return await ticket.result
        finally:
            if self._jobs.pop(number, None):  # its worker is still at it
                self._deal_soon(number)

    async def pause(self) -> None:
        self.replicas = []
        await asyncio.gather(*(self._call(worker, "pause") for worker in list(self._workers)))
        if self._dismissals:
            await asyncio.wait(self._dismissals)
        await super().pause()

    async def drop_caches(self) -> None:
        if not self._jobs:
            await super().drop_caches()
            self._share()

    def resume(self, replicas: Sequence[Replica]) -> None:
        super().resume(replicas)
        self._restarter.next_step()
        self._share()

    def lose(self, group: WorkerGroup, error: WorkerError) -> None:
        before = self.replicas
        super().lose(group, error)
        if self.replicas != before:
            self._share()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        for ticket in self._jobs.values():
            _fail(ticket, self.failure or error)

    def close(self) -> None:
        super().close()
        self._workers = []
        self._restarter.close()
        for task in self._calls:
            task.cancel()

    def busy_seconds(self) -> float:
        return super().busy_seconds() + self._workers_busy_s

    def _add(self, group: WorkerGroup) -> None:
        self._workers.append(worker := _Worker(group, self._names[group]))
        self._spawn(self._listen(worker))

    def _add_ready(self) -> None:
        for group in self._restarter.take_ready():
            self._add(group)
            self._share()
        self._deal_soon()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Tasks begin in the order in which they are made, and so do their calls to a worker."""
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._calls.discard)
        return task

    def _call(self, worker: _Worker, method: str, *arguments: Any) -> asyncio.Task[None]:
        call = partial(worker.group.call_rank, 0, method, *arguments)
        return self._spawn(self._guarded(worker, call))

    async def _guarded(self, worker: _Worker, call: Callable[[], Awaitable[None]]) -> None:
        try:
            await call()
        except Exception as error:
            if worker not in self._workers:  # each of its calls fails
                return
            if isinstance(error, WorkerError) and error.is_loss:
                self._lose_worker(worker, error)
            elif isinstance(error, BatonError):
                self.fail(error)
            else:
                text = "If rows hold what cannot be pickled, set cluster.rollout_workers=0."
                self.fail(TrainingError(f"A rollout worker cannot be called: {error!r}. {text}"))

    def _share(self) -> None:
        """Tell each worker which replicas are its own now."""
        if not self._workers:
            return
        self._served = self.replicas or self._served
        self._sharers = len(self._workers) // math.gcd(len(self._workers), len(self._served))
        for replica in self.replicas:
            self._samplers.setdefault(replica.group, len(self._samplers))
        shares = samplers_for(len(self._workers), self.replicas)
        for worker, share in zip(self._workers, shares, strict=True):
            own = [(self._samplers[group], rank) for group, rank in share]
            new = {
                n: r.group for (n, _), r in zip(own, share, strict=True) if n not in worker.known
            }
            worker.known |= new.keys()
            self._call(worker, "serve", own, new)

    def _deal_soon(self, *numbers: int) -> None:
        self._undealt.update(numbers)
        if self._undealt and not self._is_dealing:
            self._is_dealing = True
            self._spawn(self._deal())

    async def _deal(self) -> None:
        """Groups that start together reach a worker in one call, so a run batches reproducibly."""
        await settled(lambda: len(self._undealt))
        self._is_dealing = False
        if not self._workers:
            if not self._restarter.starting:
                text = "All rollout workers are lost, and none is replaced. The last:"
                self.fail(TrainingError(f"{text} {self._last_loss}"))
            return
        numbers, self._undealt = self._undealt, set()
        cancelled = {w: w.jobs & (numbers - self._jobs.keys()) for w in self._workers}
        dealt: dict[_Worker, ByValue] = defaultdict(ByValue)
        for worker, own in cancelled.items():
            worker.jobs -= own
        for number in sorted(numbers & self._jobs.keys()):
            worker = min(self._workers, key=lambda each: len(each.jobs))
            worker.jobs.add(number)
            dealt[worker].append((number, self._jobs[number].job))
        for worker, own in cancelled.items():
            if own or dealt[worker]:
                start = partial(self._start_jobs, worker, dealt[worker], list(own))
                self._spawn(self._guarded(worker, start))

    async def _start_jobs(self, worker: _Worker, jobs: ByValue, cancelled: list[int]) -> None:
        await worker.group.call_rank(0, "start", jobs, cancelled)
        worker.begun = (worker.begun | {number for number, _ in jobs}) & worker.jobs

    async def _listen(self, worker: _Worker) -> None:
        async def poll() -> None:
            news, ref = await worker.group.call_storing(0, "poll")
            if worker in self._workers:
                self._hear(worker, news, ref)

        while worker in self._workers:
            await self._guarded(worker, poll)
            if self.failure:  # which may be this call's
                await asyncio.sleep(1)

    def _hear(self, worker: _Worker, news: News, ref: Ref) -> None:
        self._workers_busy_s += (news.busy_s - worker.busy_s) / self._sharers
        worker.busy_s, first = news.busy_s, 0
        for level, text in news.logs:
            if text not in self._said:  # each worker has the same to say
                self._said.add(text)
                logger.log(level, "%s", text)
        for number, error in news.failures:
            self.lose(list(self._samplers)[number], error)
        for number, ended in news.ended.items():
            worker.jobs.discard(number)
            ticket = self._jobs.pop(number, None)
            if isinstance(ended, BatonError):
                if ticket:
                    _fail(ticket, ended)
                continue
            if ticket and not ticket.result.done():
                ticket.result.set_result(placed(ended, ticket.job.draw, ref, first))
            first += len(ended.rollouts)

    def _lose_worker(self, worker: _Worker, error: WorkerError) -> None:
        self._workers.remove(worker)
        self._last_loss, numbers = error, worker.jobs & self._jobs.keys()
        logger.warning("%s\nIts %d unfinished groups are played again.", error, len(numbers))
        self._dismissals.add(task := self._spawn(_dismiss(worker.name, self._served)))
        task.add_done_callback(self._dismissals.discard)
        # When a node is lost, a group may be dealt to one dead worker after another.
        for ticket in map(self._jobs.__getitem__, sorted(numbers & worker.begun)):
            ticket.losses += 1
            if ticket.losses > self._max_restarts:
                text = (
                    f"The rollout worker that played {ticket.job.draw.prompt.origin} was lost more "
                    f"often than cluster.max_restarts ({self._max_restarts}) allows. Check whether "
                    f"an agent, tool or reward ends its process or fills its memory. {error}"
                )
                _fail(ticket, TrainingError(text))
        self._restarter.replace(worker.group)
        self._share()
        self._deal_soon(*numbers)


def _fail(ticket: _Ticket, error: Exception) -> None:
    if not ticket.result.done():
        ticket.result.set_exception(error)


async def _dismiss(name: str, replicas: Sequence[Replica]) -> None:
    """Free the replicas of a lost worker's requests. One that is lost too is noticed elsewhere."""

    async def one(replica: Replica) -> None:
        with suppress(BatonError):
            await replica.dismiss(name)

    await asyncio.gather(*map(one, replicas))
