"""Runs users' tools, plain or async, with a deadline and away from the driver's event loop."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any

from baton.support.aio import BackgroundLoop, Job, SerialThread, is_done_within
from baton.support.retry import is_outage
from baton.tools.base import ToolError, describe, timed_out

logger = logging.getLogger(__name__)
_GRACE_S = 2.0  # for a cancelled coroutine to end, or a busy loop to answer

Then = Callable[[Any], Any]


class ToolExecutor:
    """Runs plain functions on threads, and async ones on a loop that is replaced if one blocks."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._loops: list[BackgroundLoop] = []
        self._blocked: set[BackgroundLoop] = set()
        self._lock = threading.Lock()
        self._cleaning: set[Future[Any]] = set()

    def close(self) -> None:
        wait(self._cleaning.copy(), self.timeout_s)
        for loop in self._loops:
            loop.close(0 if loop in self._blocked else _GRACE_S)

    @property
    def _loop(self) -> BackgroundLoop:
        with self._lock:
            if not self._loops or self._loops[-1] in self._blocked:
                self._loops.append(BackgroundLoop())
            return self._loops[-1]

    async def call(
        self, job: Job, then: Then, thread: SerialThread | None = None, *, interrupt: bool = True
    ) -> Any:
        """Return `then(job())`. Raise ToolError, or ConnectionError after an outage.

        `then` runs under the same deadline, since printing a result runs the user's code too.
        """
        deadline = time.monotonic() + self.timeout_s
        if inspect.iscoroutinefunction(job):
            return await self._on_loop(job, then, deadline)

        def work() -> Any:
            try:
                value = job()
                return value if inspect.isawaitable(value) else then(value)
            except BaseException as error:
                raise _translated(error) from error

        worker = thread or SerialThread()
        future = worker.submit(work)
        if not thread:
            worker.close()
        try:
            if not await is_done_within(future, self.timeout_s):
                raise timed_out(self.timeout_s)
        finally:
            if not future.cancel() and not future.done() and interrupt:
                # A caller that was cancelled still leaves the job all of its time.
                timer = threading.Timer(deadline - time.monotonic(), worker.interrupt, [future])
                timer.daemon = True
                timer.start()
                future.add_done_callback(lambda _: timer.cancel())
        value = future.result()
        if inspect.isawaitable(value):  # a plain decorator around an async function
            return await self._on_loop(lambda: value, then, deadline)
        return value

    async def _on_loop(self, job: Job, then: Then, deadline: float) -> Any:
        home = self._loop
        task, is_wanted = None, True

        async def work() -> Any:
            nonlocal task
            task = asyncio.current_task()
            try:
                return then(await job()) if is_wanted else None
            except BaseException as error:  # SystemExit would stop the loop
                if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                    raise
                raise _translated(error) from error

        future = home.submit(work())
        try:
            if await is_done_within(future, deadline - time.monotonic()):
                return future.result()
        finally:
            is_wanted = False
            future.cancel()
        # An async function that blocks stops all the others, through no fault of their models.
        had_begun = task is not None
        is_blocker = had_begun and home.running_task is task
        if (await self._answers(home) and had_begun) or is_blocker:
            raise timed_out(self.timeout_s)
        raise ConnectionError("an async tool blocked the others")

    async def clean_up(self, job: Job, what: str, thread: SerialThread | None = None) -> None:
        """Run `job` to its end, even if the caller is cancelled or gives up. Log a failure."""

        async def finish(value: Awaitable[Any]) -> None:
            try:
                await value
            except SystemExit as error:
                raise _translated(error) from error

        def work() -> None:
            try:
                if inspect.isawaitable(value := job()):
                    self._loop.submit(finish(value)).result()
            except BaseException as error:
                logger.warning("%s failed: %s", what, describe(error))

        thread = thread or SerialThread()
        future = thread.submit(work)
        thread.close()
        self._cleaning.add(future)
        future.add_done_callback(self._cleaning.discard)
        if not await is_done_within(future, self.timeout_s):
            logger.warning("%s has not ended within tools.timeout_s, %g s.", what, self.timeout_s)

    async def _answers(self, loop: BackgroundLoop) -> bool:
        if loop in self._blocked:
            return False
        answers = await is_done_within(loop.submit(asyncio.sleep(0)), _GRACE_S)
        if not answers and loop not in self._blocked:
            self._blocked.add(loop)
            logger.warning(
                "An async tool blocks its event loop, which holds up the other async tools. Write "
                "it with def, or move the slow part into asyncio.to_thread."
            )
        return answers


def _translated(error: BaseException) -> Exception:
    if isinstance(error, ToolError):
        return ToolError(error.kind, str(error))
    if is_outage(error):
        return ConnectionError(describe(error).removeprefix("ConnectionError: "))
    return ToolError("errors", describe(error))
