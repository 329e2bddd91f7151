"""Run reward calls in worker processes, which are killed if they run too long, or in the driver.

Each worker has a thread that feeds it and keeps its clock. Scoring therefore goes on, and
time-outs stay true, while a user's agent blocks the event loop or a restart replaces it.
"""

import asyncio
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from time import monotonic

from baton.config import RewardConfig
from baton.config.pickling import dumps
from baton.errors import ConfigError, RewardError
from baton.records import Score
from baton.rewards.builtin.execution import CODE_TIMEOUTS
from baton.rewards.calls import Arguments, LoadedReward, RewardTask, Target
from baton.support.aio import SerialThread
from baton.support.plugins import Parameters
from baton.support.process import Child, ChildLost
from baton.support.verl_modules import standing_in_for_verl

IN_WORKER = "BATON_REWARD_WORKER"  # set in a worker's environment
_PROGRAM = "import sys; sys.path[:] = {!r}; from baton.rewards.calls import serve; serve()"
_LOAD_TIMEOUT_S = 300.0
_MAX_OVERLAP = 64  # async calls at a time in one worker
_TICKS = 20
# A quick call costs less than its messages, so after one a worker gets several at a time.
_QUICK_S, _MAX_IN_TURN = 0.02, 16


class _PendingCall(Future[list[Score]]):
    """A pickled task, and the future of its scores. If it `overlaps`, others run beside it."""

    def __init__(self, task: RewardTask, overlaps: bool) -> None:
        super().__init__()
        self._rows, self.function, self.overlaps = task.rows, task.function, overlaps
        self.is_alone = False  # it has been sent with others, and one of them is to blame
        try:
            self.pickled = dumps(tuple(task))
        except Exception as error:
            self.fail(Score.outage(f"Its arguments cannot be sent to a worker: {error}."))

    def goes_with(self, other: "_PendingCall") -> bool:
        if self.is_alone or other.is_alone:
            return False
        return other.overlaps if self.overlaps else other.function == self.function

    def finish(self, scores: list[Score]) -> None:
        with suppress(InvalidStateError):  # its caller has cancelled it
            self.set_result(scores)

    def fail(self, score: Score) -> None:
        self.finish([score] * self._rows)


class RewardPool:
    """Worker processes that run reward calls. They start at once, in `folder`, until `close`."""

    def __init__(self, targets: Sequence[Target], config: RewardConfig, folder: Path) -> None:
        try:
            self._setup = [dumps(target) for target in targets], dumps(config.kwargs)
        except Exception as error:
            raise RewardError(
                f"reward.function or reward.kwargs cannot be sent to a worker: {error}. Create "
                "that object inside the function, name the function as file.py:name, or set "
                "reward.workers=0."
            ) from error
        self._program = "-c", _PROGRAM.format([str(folder / entry) for entry in sys.path])
        self._folder = folder
        # `code` keeps its own clock, which stands while a program waits for a core.
        self._timeouts_s = [
            config.timeout_s * (CODE_TIMEOUTS if t == "code" else 1) for t in targets
        ]
        self._signatures: Future[list[Parameters]] = Future()
        self._changed = threading.Condition()  # guards the three fields below
        self._queue: deque[_PendingCall] = deque()
        self._workers: dict[SerialThread, Child] = {}
        self._stopped: str | None = None  # why no more calls can run
        self.may_hold_models = False  # known once `signatures` has returned
        size = config.workers or default_size()
        self._threads = [SerialThread("baton-reward") for _ in range(size)]
        for thread in self._threads:
            thread.submit(partial(self._keep_worker, thread))

    def close(self) -> None:
        self._stop("The reward workers have been shut down.")
        for thread in self._threads:
            thread.close(timeout_s=10)

    def signatures(self) -> list[Parameters]:
        """Wait for the first worker to load the functions."""
        return self._signatures.result()

    async def loaded(self) -> None:
        if not self._signatures.done():
            await asyncio.shield(asyncio.wrap_future(self._signatures))

    async def run(self, tasks: Sequence[RewardTask]) -> list[list[Score]]:
        calls = [_PendingCall(task, self.signatures()[task.function].is_async) for task in tasks]
        self._enqueue(calls)
        try:
            for call in reversed(calls):  # so the loop is seldom woken more than once
                if not call.done():
                    await asyncio.wrap_future(call)
        finally:
            for call in calls:
                call.cancel()
        return [call.result() for call in calls]

    def _enqueue(self, calls: Sequence[_PendingCall]) -> None:
        with self._changed:
            self._queue.extend(calls)
            while self._stopped is not None and self._queue:
                self._queue.popleft().fail(Score.outage(self._stopped))
            self._changed.notify_all()

    def _stop(self, cause: str) -> None:
        with self._changed:
            self._stopped = self._stopped or cause
            if not self._signatures.done():
                self._signatures.set_exception(RewardError(cause))
            for worker in self._workers.values():
                worker.kill()
            self._enqueue([])

    def _keep_worker(self, thread: SerialThread) -> None:
        """Keep one worker running and fed, until the pool stops."""
        try:
            while self._stopped is None:
                worker = Child(self._program, cwd=self._folder, env=os.environ | {IN_WORKER: "1"})
                with closing(worker):
                    with self._changed:
                        if self._stopped is not None:
                            return
                        self._workers[thread] = worker
                    self._load(worker)
                    self._feed(worker)
        except RewardError as error:
            self._stop(str(error))
        except Exception as error:  # nobody must be left waiting for this thread
            self._stop(f"A reward worker could not be run: {error!r}.")

    def _load(self, worker: Child) -> None:
        try:
            reply = worker.call(self._setup, _LOAD_TIMEOUT_S)
        except (TimeoutError, ChildLost) as error:
            what = str(error) or f"had not finished after {_LOAD_TIMEOUT_S:g} s"
            raise RewardError(
                f"The worker that was importing reward.function {what}. Look at what the file "
                "does when it is imported; reward.workers=0 loads it in this process."
            ) from None
        if isinstance(reply, str):
            raise RewardError(reply)
        with self._changed:
            if not self._signatures.done():
                signatures, self.may_hold_models = reply
                self._signatures.set_result(signatures)

    def _feed(self, worker: Child) -> None:
        quick: set[int] = set()  # the functions whose latest calls were
        while calls := self._take(worker, quick):
            began = monotonic()
            if not self._run(worker, calls):
                return
            is_quick = monotonic() - began < _QUICK_S * len(calls)
            (quick.add if is_quick else quick.discard)(calls[0].function)

    def _take(self, worker: Child, quick: set[int]) -> list[_PendingCall]:
        """Wait for async calls, or a function's plain ones. Return none if the worker is to end."""
        queue = self._queue
        with self._changed:
            while self._stopped is None and worker.is_alive:
                if not queue:
                    self._changed.wait()
                    continue
                share = min(len(queue) // len(self._threads), _MAX_IN_TURN)
                calls = [first := queue.popleft()]
                most = _MAX_OVERLAP if first.overlaps else share * (first.function in quick)
                while queue and len(calls) < most and first.goes_with(queue[0]):
                    calls.append(queue.popleft())
                if calls := [call for call in calls if not call.done()]:
                    return calls
            return []

    def _run(self, worker: Child, calls: list[_PendingCall]) -> bool:
        """Run `calls` together or in turn, and say whether the worker can be used again."""
        # Overlapping calls are timed in ticks of the worker's event loop, so that the time for
        # which one of them blocks that loop is not charged to the others.
        overlap = len(calls) > 1 and calls[0].overlaps
        timeout_s = self._timeouts_s[calls[0].function]
        tick_s = timeout_s / _TICKS if overlap else None
        unfinished, ticks, has_started = dict(enumerate(calls)), 0, False
        cause = f"It was killed after {timeout_s:g} s. If it needs longer, raise reward.timeout_s."
        try:
            worker.call(([call.pickled for call in calls], tick_s), _LOAD_TIMEOUT_S)
            has_started = True
            while unfinished and ticks < _TICKS:
                if scored := worker.receive(timeout_s):
                    place, scores = scored
                    unfinished.pop(place).finish(scores)
                else:
                    ticks += 1
        except (TimeoutError, ChildLost) as error:
            if overlap or (len(calls) > 1 and not has_started):
                for call in unfinished.values():  # any may be to blame, so each runs again alone
                    call.is_alone = True
                self._enqueue(list(unfinished.values()))
                return False
            if isinstance(error, ChildLost):
                cause = f"Its process {error}."
        except Exception as error:
            cause = f"Its worker's reply could not be read: {error!r}."
        if unfinished:
            worker.kill()
        if not overlap:  # only the first has had its turn
            self._enqueue([unfinished.pop(place) for place in list(unfinished)[1:]])
        is_responses = has_started and self._stopped is None
        for call in unfinished.values():
            call.fail(Score.failure(cause) if is_responses else Score.outage(cause))
        return not unfinished


class InlineRewards:
    """Stands in for `RewardPool` if reward.workers is 0. A debugger works; nothing times out."""

    def __init__(self, targets: Sequence[Target], kwargs: Arguments) -> None:
        self._targets, self._kwargs = targets, kwargs
        self.may_hold_models = True  # as this process has torch
        self._stack = ExitStack()
        self._stack.enter_context(standing_in_for_verl())

    def close(self) -> None:
        self._stack.close()

    def signatures(self) -> list[Parameters]:
        return [function.signature for function in self._functions]

    async def loaded(self) -> None:
        pass

    async def run(self, tasks: Sequence[RewardTask]) -> list[list[Score]]:
        results = []
        for function, arguments, rows in tasks:
            # A function in a worker changes only its own copy of the row, and so does one here.
            call = self._functions[function].start(deepcopy(arguments), rows)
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


def default_size(pools: int = 1) -> int:
    """The workers in each of a node's `pools`: at least two, so that a hung call stops not all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) // 2 // pools, 2), 8)
