"""Route requests to the sampler replicas, and see each through weight syncs and deaths."""

import asyncio
import itertools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from baton.controller import WorkerGroup
from baton.errors import WorkerError
from baton.records import Completion, Request, StopReason
from baton.support.aio import settled
from baton.workers.sampler import Replica
from baton.workers.sent_images import SentImages

S = TypeVar("S", bound=Hashable)
# It hears of a replica's failure, and says whether the others take its work.
Survives = Callable[[WorkerGroup, WorkerError], bool]

_PROMPT_COST = 1 / 8  # of a prompt's token, beside a sampled one
_NOTHING = Completion((), (), (), StopReason.ABORT)


def cost(request: Request) -> float:
    return len(request.prompt_ids) * _PROMPT_COST + request.max_tokens


def _episode(request: Request) -> str:
    return f"{request.group}/{request.seed}"


def assign(
    requests: Mapping[int, Request], loads: Mapping[S, float], homes: dict[str, S]
) -> dict[S, list[int]]:
    """Each replica's tickets, in rising order. A group goes to its home, or else gets one.

    That is the least loaded replica. Only a group that exceeds a replica's fair share is divided.
    """
    groups: dict[str | int, list[int]] = defaultdict(list)
    for ticket, request in sorted(requests.items()):
        own = _episode(request)
        groups[own if own in homes else request.group or ticket].append(ticket)
    costs = {ticket: cost(request) for ticket, request in requests.items()}
    load = dict(loads)
    shares: dict[S, list[int]] = defaultdict(list)
    fair = (sum(load.values()) + sum(costs.values())) / len(load)
    for name, tickets in groups.items():
        group = name if isinstance(name, str) else ""
        home = homes.get(group) if homes.get(group) in load else None
        whole = sum(costs[ticket] for ticket in tickets)
        pieces = math.ceil(whole / fair - 1e-9) if home is None else 1
        for piece in range(pieces):
            replica = min(load, key=load.__getitem__) if home is None else home
            shares[replica] += tickets[piece::pieces]
            load[replica] += sum(costs[ticket] for ticket in tickets[piece::pieces])
            if group:
                homes[group] = replica
            if pieces > 1:  # a later turn goes where the earlier ones are cached
                homes.update({_episode(requests[t]): replica for t in tickets[piece::pieces]})
    return {replica: sorted(tickets) for replica, tickets in shares.items() if tickets}


@dataclass(slots=True)
class _Ticket:
    """A request in flight, with the tokens that it has got so far."""

    request: Request  # for what is still to be sampled
    result: asyncio.Future[Completion]
    so_far: Completion = _NOTHING
    lacks_images: bool = False  # its replica no longer had one, and sent it back

    def add(self, more: Completion) -> None:
        self.so_far += more
        if more.stop_reason is StopReason.ABORT:
            self.request = self.request.after(more)


class Router:
    """The queue of all requests in flight, and which replica has each.

    Requests that start together reach a replica in one call, so a run batches reproducibly.
    """

    def __init__(self, survives: Survives) -> None:
        self.name = secrets.token_hex(8)  # a replica may serve several routers
        self.replicas: list[Replica] = []  # none while paused
        self._survives = survives
        self._numbers, self._urgent = itertools.count(), itertools.count(-1, -1)
        self._tickets: dict[int, _Ticket] = {}
        self._unsent: set[int] = set()
        self._sent: dict[Replica, dict[int, Request]] = {}
        self._homes: dict[str, Replica] = {}
        self._images: dict[Replica, SentImages] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_sending = False
        self.failure: Exception | None = None
        self._busy_s, self._counted_at = 0.0, perf_counter()

    async def generate(self, request: Request) -> Completion:
        return await self.submit(request)

    def submit(self, request: Request, *, urgent: bool = False) -> asyncio.Future[Completion]:
        """Replicas take requests in the order of their submission, and urgent ones first."""
        number = next(self._urgent if urgent else self._numbers)
        ticket = self._tickets[number] = _Ticket(request, asyncio.Future())
        self._unsent.add(number)
        if self.failure:
            self.fail(self.failure)
        self._send_soon()
        return ticket.result

    async def pause(self) -> None:
        """Take back every request in flight, with its tokens so far."""
        self.replicas = []
        for replica in list(self._sent):
            self._start(self._watched(replica, replica.abort()))
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def drop_caches(self) -> None:
        """Empty the replicas' KV caches, unless requests are under way."""
        if self._unsent or self._sent:
            return
        calls = [self._watched(s, s.drop_cache()) for s in self.replicas]
        self._is_sending = True  # an episode may come back from its tool meanwhile
        try:
            await asyncio.gather(*calls)
        finally:
            self._is_sending = False
            self._start_anew()
        self._send_soon()

    def resume(self, replicas: Sequence[Replica]) -> None:
        """Send requests again, to `replicas`, whose caches are empty."""
        self.replicas = list(replicas)
        self._start_anew()
        self._send_soon()

    def lose(self, group: WorkerGroup, error: WorkerError) -> None:
        """Send nothing more to a group that has failed."""
        self.replicas = [other for other in self.replicas if other.group is not group]
        if not self._survives(group, error):
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.failure, self.replicas = self.failure or error, []
        for ticket in self._tickets.values():
            if not ticket.result.done():
                ticket.result.set_exception(self.failure)
                ticket.result.exception()  # its caller may be gone, and asyncio would log it

    def close(self) -> None:
        self.replicas = []
        for task in self._tasks:
            task.cancel()

    def busy_seconds(self) -> float:
        """The time for which each replica has had a request, summed over the replicas."""
        now = perf_counter()
        self._busy_s += (now - self._counted_at) * len(self._sent)
        self._counted_at = now
        return self._busy_s

    def _start_anew(self) -> None:
        self._homes = {}
        self._images = {s: self._images.get(s) or SentImages() for s in self.replicas}
        for images in self._images.values():
            images.age()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _send_soon(self) -> None:
        if self._unsent and self.replicas and not self._is_sending:
            self._is_sending = True
            self._start(self._send())

    async def _send(self) -> None:
        await settled(lambda: len(self._unsent))
        self._is_sending = False
        if not self.replicas:
            return
        for number in [number for number in self._unsent if self._tickets[number].result.done()]:
            self._unsent.remove(number)
            del self._tickets[number]
        requests = {number: self._tickets[number].request for number in self._unsent}
        loads = {s: sum(map(cost, self._sent.get(s, {}).values())) for s in self.replicas}
        self._unsent = set()
        self.busy_seconds()
        for replica, numbers in assign(requests, loads, self._homes).items():
            share = {number: requests[number] for number in numbers}
            self._sent.setdefault(replica, {}).update(share)
            in_full = {number for number in numbers if self._tickets[number].lacks_images}
            self._start(self._serve(replica, self._images[replica].pack(share, in_full)))

    async def _serve(self, replica: Replica, share: dict[int, Request]) -> None:
        async def collect() -> None:
            name, requests = next(self._numbers), dict(share)
            while share:
                ended = await replica.generate(name, requests, self.name)
                requests = {}
                for number, completion in ended.items():
                    del share[number]
                    self._tickets[number].lacks_images = completion is None
                    self._take_back(replica, number, completion or _NOTHING)

        await self._watched(replica, collect())
        for number in share:  # of a replica that is lost
            self._take_back(replica, number, _NOTHING)

    async def _watched(self, replica: Replica, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except WorkerError as error:
            self.lose(replica.group, error)
        except Exception as error:
            self.fail(error)

    def _take_back(self, replica: Replica, number: int, completion: Completion) -> None:
        self.busy_seconds()
        del self._sent[replica][number]
        if not self._sent[replica]:
            del self._sent[replica]
        ticket = self._tickets[number]
        ticket.add(completion)
        if completion.stop_reason is StopReason.ABORT:
            self._unsent.add(number)
            self._send_soon()
        elif not self._tickets.pop(number).result.done():
            ticket.result.set_result(ticket.so_far)
