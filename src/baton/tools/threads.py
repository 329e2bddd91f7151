"""Threads for users' code, away from the run's event loop, where it may hang without harm.

Each is a daemon and belongs to no pool: one that hangs is left behind, holds up no other call,
and does not keep the process alive.
"""

import asyncio
import ctypes
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

Job = Callable[[], Any]
_CLOSE_S = 5.0


class _Interrupt(BaseException):
    """Passes through a tool's `except Exception`."""


class Lane:
    """A thread that runs its jobs in order."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Any]] | None] = queue.SimpleQueue()
        self._alive = threading.Lock()  # held, the thread cannot end and pass its id on
        self._thread = threading.Thread(target=self._work, name="baton-lane", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def end(self) -> None:
        """Let the thread end after the jobs that it has."""
        self._jobs.put(None)

    def interrupt(self, future: Future[Any]) -> None:
        """Raise in the job of `future`, at its next line of Python. The lane is of no more use.

        An endless loop that was merely left behind would take turns at the interpreter lock with
        the sampler for the rest of the run.
        """
        with self._alive:
            if future.running():
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Interrupt))

    def _work(self) -> None:
        with suppress(_Interrupt):
            for job, future in iter(self._jobs.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        value = job()
                    except BaseException as error:
                        future.set_exception(error)
                    else:
                        future.set_result(value)
            with self._alive:
                pass


def _in_own_thread(job: Job) -> Future[Any]:
    lane = Lane()
    future = lane.submit(job)
    lane.end()
    return future


class _NoPool(ThreadPoolExecutor):
    """A thread for each job of `asyncio.to_thread`. A loop takes no other class as its executor."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _in_own_thread(partial(fn, *args, **kwargs))


class Loop:
    """An event loop in a thread. It outlives a run's own loops, so clients and locks may too."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_NoPool())
        self.is_blocked = False
        self._thread = threading.Thread(target=self._work, name="baton-loop", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    @property
    def running_task(self) -> asyncio.Task[Any] | None:
        return asyncio.current_task(self._loop)

    def close(self, timeout_s: float) -> None:
        """Cancel what still runs, and give it `timeout_s` to clean up."""

        def cancel() -> None:
            tasks = asyncio.all_tasks()
            for task in tasks:
                task.cancel()
            ended = asyncio.gather(*tasks, return_exceptions=True)
            ended.add_done_callback(lambda _: self._loop.stop())

        self._loop.call_soon_threadsafe(cancel)
        self._thread.join(0 if self.is_blocked else timeout_s)


class Aside:
    """Runs agents that reach the model over HTTP, away from the loop that has to answer them."""

    def __init__(self) -> None:
        self._loop: Loop | None = None

    async def call(self, job: Job) -> Any:
        return await asyncio.wrap_future(_in_own_thread(job))

    async def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """On one loop for all, so that agents may share a client or a semaphore."""
        self._loop = self._loop or Loop()
        return await asyncio.wrap_future(self._loop.submit(work))

    def close(self) -> None:
        if self._loop:
            with suppress(RuntimeError):  # an agent has stopped it
                self._loop.close(_CLOSE_S)


async def is_done_within(future: Future[Any], timeout_s: float) -> bool:
    """Wait for another thread's future. Giving up leaves it running."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the waiter's loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await done.wait()
    return future.done()  # a result that came while the waiter's loop was busy still counts
