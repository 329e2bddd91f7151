"""Give a command its workers, start them again when one is lost, and handle signals."""

import asyncio
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from baton.controller.resources import ClusterLostError
from baton.controller.runtime import Runtime, open_runtime
from baton.errors import BatonError, ClusterError, TrainingError, WorkerError
from baton.loops.loop import Stop
from baton.plan import Plan
from baton.support.aio import run_sync
from baton.workers.worker_set import WorkerSet, start_workers

logger = logging.getLogger(__name__)


class Signals:
    """Turns SIGTERM and Ctrl-C into a request to save and stop."""

    def __init__(self) -> None:
        self.stop = Stop()
        self._first: int | None = None
        self._is_deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Outside `deferred`, either signal ends the run at once, with its clean-up."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (None, signal.SIG_IGN):
                        stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def ending(self) -> BaseException:
        """What the signal would have done: a shell sees the status 130 or 143."""
        if self._first == signal.SIGTERM:
            return SystemExit(128 + signal.SIGTERM)
        return KeyboardInterrupt()

    def _handle(self, number: int, _: object) -> None:
        if self._first is not None:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return  # schedulers repeat SIGTERM
        self._first = number
        if not self._is_deferring:
            raise self.ending()
        self.stop.ask()
        with suppress(OSError):  # not print, which the signal may have interrupted
            os.write(2, b"Saving and stopping. Ctrl-C now exits at once, without saving.\n")


def supervise(
    plan: Plan,
    signals: Signals,
    attempt: Callable[[WorkerSet], Coroutine[Any, Any, None]],
    before_restart: Callable[[], None] = lambda: None,
) -> None:
    """Run `attempt` on a set of workers, and on a new set as often as the config allows."""
    try:
        _supervise(plan, signals, attempt, before_restart)
    except ClusterLostError as error:
        raise TrainingError(
            f"{error} The same command goes on from the last checkpoint, if there is one."
        ) from None


def _supervise(
    plan: Plan,
    signals: Signals,
    attempt: Callable[[WorkerSet], Coroutine[Any, Any, None]],
    before_restart: Callable[[], None],
) -> None:
    cluster, lost = plan.config.cluster, None
    # The cluster outlives each set of workers. Ray replaces SIGTERM's handler as it starts.
    with open_runtime(cluster.runtime, address=cluster.address) as runtime, signals.handled():
        for restart in itertools.count(1):
            try:
                with start_workers(plan) as workers:
                    return run_sync(_until_lost(runtime, attempt(workers)))
            except ClusterError as error:
                if lost is None or isinstance(error, ClusterLostError):
                    raise
                raise TrainingError(f"{lost}\nThe trainers cannot start again. {error}") from None
            except WorkerError as error:
                if signals.stop.is_asked:
                    logger.warning("The workers ended before they could save. %s", error)
                    raise signals.ending() from None
                if runtime.is_lost or not error.is_loss or restart > cluster.max_restarts:
                    if isinstance(error.cause, BatonError):  # the same as on the local runtime
                        raise type(error.cause)(str(error)) from None
                    raise
                lost = error
            logger.warning(
                "%s\nStarting the trainers again (%d of cluster.max_restarts=%d).",
                *(lost, restart, cluster.max_restarts),
            )
            before_restart()


async def _until_lost(runtime: Runtime, work: Coroutine[Any, Any, None]) -> None:
    """`work` may wait for a judge or a tool, and not call a worker before Ray ends the process."""

    async def watch(task: asyncio.Task[Any] | None) -> None:
        while not runtime.is_lost:
            await asyncio.sleep(1)
        assert task
        task.cancel()  # the runtime names the loss as it closes

    watching = asyncio.create_task(watch(asyncio.current_task()))
    try:
        await work
    finally:
        watching.cancel()
