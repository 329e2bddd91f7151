"""Threads and event loops on the side, and helpers for asyncio tasks.

Each thread is a daemon and belongs to no pool: one that hangs is left behind, holds up no other
call, and does not keep the process alive.
"""

import asyncio
import ctypes
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Job = Callable[[], Any]


class _Interrupt(BaseException):
    """Passes through a job's `except Exception`."""


def raise_in_thread(thread_id: int, error: type[BaseException] | None) -> None:
    """Raise `error` at that thread's next line of Python. None withdraws one that is pending."""
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    send(ctypes.c_ulong(thread_id), error and ctypes.py_object(error))
    if sys.version_info >= (3, 12):
        return
    # Python 3.11 keeps one flag set for all threads until any of them has had such an exception,
    # and a blocked thread may never have its own. Under a profiler or debugger, the next call of a
    # Python function then spins for ever. So this thread takes one, with no such call on the way
    # (as `suppress` would be). The other sets the flag again when it runs.
    try:  # noqa: SIM105
        send(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Interrupt))
    except _Interrupt:
        pass


class SerialThread:
    """A thread that runs its jobs in order."""

    def __init__(self, name: str = "baton-thread") -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Any]] | None] = queue.SimpleQueue()
        self._alive = threading.Lock()  # held, the thread cannot end and pass its id on
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, timeout_s: float = 0.0) -> None:
        """Let the thread end after the jobs that it has, and wait `timeout_s` for that."""
        self._jobs.put(None)
        if timeout_s:
            self._thread.join(timeout_s)

    def interrupt(self, future: Future[Any]) -> None:
        """Raise in the job of `future`, at its next line of Python. The thread is of no more use.

        An endless loop that was merely left behind would take turns at the interpreter lock with
        the sampler for the rest of the run.
        """
        with self._alive:
            if future.running():
                raise_in_thread(self._thread.ident or 0, _Interrupt)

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


def in_thread(job: Callable[[], T], name: str = "baton-thread") -> Future[T]:
    """Run `job` on a thread of its own."""
    thread = SerialThread(name)
    future = thread.submit(job)
    thread.close()
    return future


class _NoPool(ThreadPoolExecutor):
    """A thread for each job of `asyncio.to_thread`. A loop takes no other class as its executor."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_thread(partial(fn, *args, **kwargs))


class BackgroundLoop:
    """An event loop on a thread. It outlives its callers' loops, so clients and locks may too."""

    def __init__(self, name: str = "baton-loop") -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_NoPool())
        self._loop.set_exception_handler(_unless_interrupted)
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    @property
    def running_task(self) -> asyncio.Task[Any] | None:
        return asyncio.current_task(self._loop)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from another loop. Cancelling the caller cancels it."""
        return await asyncio.wrap_future(self.submit(work))

    def run_sync(self, work: Coroutine[Any, Any, T], timeout_s: float | None = None) -> T:
        """Block until `work` ends. Ctrl-C or the time-out cancels it."""
        future = self.submit(work)
        try:
            return future.result(timeout_s)
        finally:
            future.cancel()

    def close(self, timeout_s: float = 5.0) -> None:
        """Cancel what still runs, and give it `timeout_s` to clean up."""

        def cancel() -> None:
            tasks = asyncio.all_tasks()
            for task in tasks:
                task.cancel()
            ended = asyncio.gather(*tasks, return_exceptions=True)
            ended.add_done_callback(lambda _: self._loop.stop())

        with suppress(RuntimeError):  # it has been closed, or stopped by a coroutine
            self._loop.call_soon_threadsafe(cancel)
        self._thread.join(timeout_s)

    def _work(self) -> None:
        self._loop.run_forever()
        self._loop.close()


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also where a loop is already running, as in a notebook."""
    if asyncio._get_running_loop() is None:
        # Not asyncio.run, which would put off Ctrl-C until an update or a download has ended.
        with asyncio.Runner() as events:
            events.get_loop().set_exception_handler(_unless_interrupted)
            return events.get_loop().run_until_complete(work)
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def serve() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(serve).result()
        except (KeyboardInterrupt, SystemExit):
            with suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(task.cancel)
            raise


def _unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """What a signal or `raise_in_thread` happened to hit would print its traceback."""
    if isinstance(context.get("exception"), Exception | None):
        loop.default_exception_handler(context)


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """`asyncio.gather`, except that one failure cancels the rest and lets them clean up.

    Unlike a `TaskGroup`, it raises that failure itself and not a group.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            # A second time would cut its cleaning short.
            if not (isinstance(task, asyncio.Task) and task.cancelling()):
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def settled(count: Callable[[], int]) -> None:
    """Let other tasks run, until a pass of the event loop leaves `count()` as it is."""
    before = -1
    while before != (before := count()):
        await asyncio.sleep(0)


def discard(future: asyncio.Future[Any]) -> None:
    """Cancel a task or future. If it has failed already, keep asyncio from logging that."""
    if not future.cancel() and not future.cancelled():
        future.exception()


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
