"""Run reward calls in worker processes, and kill those that run too long.

Each worker has a thread that feeds it and keeps its clock. Scoring therefore goes on, and
time-outs stay true, while generation blocks the event loop.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from baton.config.pickling import dumps
from baton.errors import ConfigError, RewardError
from baton.records import Score
from baton.rewards.calls import LoadedReward, RewardCall, RewardTask, Signature
from baton.rewards.process import Worker, WorkerLost

LOAD_TIMEOUT_S = 300.0
MAX_OVERLAP = 64  # async calls at a time in one worker
_TICKS = 20


@dataclass(slots=True)
class _Job:
    pickled: bytes
    rows: int
    overlaps: bool
    future: Future[list[Score]] = field(default_factory=Future)

    def finish(self, scores: list[Score]) -> None:
        with suppress(InvalidStateError):  # its caller has cancelled it
            self.future.set_result(scores)

    def fail(self, score: Score) -> None:
        self.finish([score] * self.rows)


class RewardPool:
    def __init__(
        self,
        targets: Sequence[str | Callable[..., Any]],
        kwargs: dict[str, Any],
        folder: Path,
        size: int,
        timeout_s: float,
    ) -> None:
        try:
            pickled = [dumps(target) for target in targets], dumps(kwargs)
        except Exception as error:
            raise RewardError(
                f"reward.function or reward.kwargs cannot be sent to a worker: {error}. Create "
                "that object inside the function, name the function as file.py:name, or set "
                "reward.workers=0."
            ) from error
        self._setup = ([str(folder / entry) for entry in sys.path], *pickled)
        self._folder = folder
        self._timeout_s = timeout_s
        self._signatures: Future[list[Signature]] = Future()
        self._changed = threading.Condition()  # guards the three fields below
        self._queue: deque[_Job] = deque()
        self._workers: set[Worker] = set()
        self._stopped: str | None = None  # why no more calls can run
        self._threads = [
            threading.Thread(target=self._tend, name="baton-reward", daemon=True)
            for _ in range(size)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop("The reward workers have been shut down.")
        for thread in self._threads:
            if thread.is_alive():
                thread.join(timeout=10)

    def signatures(self) -> list[Signature]:
        """Wait for the first worker to load the functions."""
        return self._signatures.result()

    async def loaded(self) -> None:
        if not self._signatures.done():
            await asyncio.shield(asyncio.wrap_future(self._signatures))

    def submit(self, tasks: Sequence[RewardTask]) -> list[Future[list[Score]]]:
        jobs = []
        for task in tasks:
            job = _Job(b"", task.rows, self.signatures()[task.function].is_async)
            try:
                job.pickled = dumps(tuple(task))
            except Exception as error:
                job.fail(Score.outage(f"Its arguments cannot be sent to a worker: {error}."))
            jobs.append(job)
        self._enqueue(jobs)
        return [job.future for job in jobs]

    async def run(self, tasks: Sequence[RewardTask]) -> list[list[Score]]:
        return await asyncio.gather(*map(asyncio.wrap_future, self.submit(tasks)))

    def _enqueue(self, jobs: Sequence[_Job]) -> None:
        with self._changed:
            self._queue.extend(jobs)
            while self._stopped is not None and self._queue:
                self._queue.popleft().fail(Score.outage(self._stopped))
            self._changed.notify_all()

    def _stop(self, cause: str) -> None:
        with self._changed:
            self._stopped = self._stopped or cause
            if not self._signatures.done():
                self._signatures.set_exception(RewardError(cause))
            for worker in self._workers:
                worker.kill()
            self._enqueue([])

    def _tend(self) -> None:
        """Keep one worker running until the pool stops."""
        try:
            while self._stopped is None:
                worker = Worker(self._folder)
                try:
                    with self._changed:
                        if self._stopped is not None:
                            return
                        self._workers.add(worker)
                    self._load(worker)
                    while (jobs := self._take(worker)) and self._run(worker, jobs):
                        pass
                finally:
                    with self._changed:
                        self._workers.discard(worker)
                    worker.close()
        except RewardError as error:
            self._stop(str(error))
        except Exception as error:  # nobody must be left waiting for this thread
            self._stop(f"A reward worker could not be run: {error!r}.")

    def _load(self, worker: Worker) -> None:
        try:
            worker.send(self._setup)
            kind, value = worker.receive(LOAD_TIMEOUT_S)
        except (TimeoutError, WorkerLost) as error:
            what = str(error) or f"had not finished after {LOAD_TIMEOUT_S:g} s"
            raise RewardError(
                f"The worker that was importing reward.function {what}. Look at what the file "
                "does when it is imported; reward.workers=0 loads it in this process."
            ) from None
        if kind == "refused":
            raise RewardError(value)
        with self._changed:
            if not self._signatures.done():
                self._signatures.set_result([Signature(*each) for each in value])

    def _take(self, worker: Worker) -> list[_Job]:
        """Wait for one plain call or several async ones. Return none if the worker is to end."""
        with self._changed:
            while self._stopped is None and worker.is_alive:
                if not self._queue:
                    self._changed.wait()
                elif not (first := self._queue.popleft()).future.done():
                    jobs = [first]
                    while first.overlaps and self._queue and len(jobs) < MAX_OVERLAP:
                        if not self._queue[0].overlaps:
                            break
                        jobs.append(self._queue.popleft())
                    return [job for job in jobs if job is first or not job.future.done()]
            return []

    def _run(self, worker: Worker, jobs: list[_Job]) -> bool:
        """Run `jobs` together, and say whether the worker can be used again."""
        # Overlapping calls are timed in ticks of the worker's event loop, so that the time for
        # which one of them blocks that loop is not charged to the others.
        tick_s = self._timeout_s / _TICKS if len(jobs) > 1 else None
        unfinished, ticks, has_started = dict(enumerate(jobs)), 0, False
        cause = (
            f"It was killed after {self._timeout_s:g} s. If it needs longer, raise "
            "reward.timeout_s."
        )
        try:
            worker.send(([job.pickled for job in jobs], tick_s))
            worker.receive(LOAD_TIMEOUT_S)
            has_started = True
            while unfinished and ticks < _TICKS:
                kind, value = worker.receive(self._timeout_s)
                if kind == "tick":
                    ticks += 1
                else:
                    place, scores = value
                    unfinished.pop(place).finish([Score(*score) for score in scores])
        except (TimeoutError, WorkerLost) as error:
            if len(jobs) > 1:  # any of them may be to blame, so each runs again alone
                for job in unfinished.values():
                    job.overlaps = False
                self._enqueue(list(unfinished.values()))
                return False
            if isinstance(error, WorkerLost):
                cause = f"Its process {error}."
        except Exception as error:
            cause = f"Its worker's reply could not be read: {error!r}."
        if unfinished:
            worker.kill()
        is_responses = has_started and self._stopped is None
        for job in unfinished.values():
            job.fail(Score.failure(cause) if is_responses else Score.outage(cause))
        return not unfinished


class Inline:
    """Stands in for `Pool` when reward.workers is 0."""

    def __init__(self, targets: Sequence[str | Callable[..., Any]], kwargs: dict[str, Any]) -> None:
        self._targets = targets
        self._kwargs = kwargs

    def start(self) -> None:
        pass

    def close(self) -> None:
        pass

    def signatures(self) -> list[Signature]:
        return [function.signature for function in self._functions]

    async def loaded(self) -> None:
        pass

    def submit(self, tasks: Sequence[RewardTask]) -> list[Future[list[Score]]]:
        """For plain functions only."""
        futures: list[Future[list[Score]]] = [Future() for _ in tasks]
        for future, task in zip(futures, tasks, strict=True):
            future.set_result(self._start(task).scores())
        return futures

    async def run(self, tasks: Sequence[RewardTask]) -> list[list[Score]]:
        results = []
        for task in tasks:
            call = self._start(task)
            if call.is_pending:
                await call.finish()
            results.append(call.scores())
        return results

    @cached_property
    def _functions(self) -> list[LoadedReward]:
        try:
            return [LoadedReward(target, self._kwargs) for target in self._targets]
        except ConfigError as error:
            raise RewardError(str(error)) from error

    def _start(self, task: RewardTask) -> RewardCall:
        # A function in a worker changes only its own copy of the row, and so does one here.
        return self._functions[task.function].start(deepcopy(task.arguments), task.rows)
