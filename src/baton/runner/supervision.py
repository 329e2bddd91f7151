"""Give a command its workers, and start them again when one is lost."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from baton.controller.runtime import ClusterLostError, Runtime, open_runtime
from baton.errors import BatonError, ClusterError, TrainingError, WorkerError
from baton.runner.crew import Crew, start_crew
from baton.runner.events import complete
from baton.runner.plan import Plan
from baton.runner.signals import Signals

logger = logging.getLogger(__name__)


def supervise(
    plan: Plan,
    signals: Signals,
    attempt: Callable[[Crew], Coroutine[Any, Any, None]],
    before_restart: Callable[[], None] = lambda: None,
) -> None:
    try:
        _supervise(plan, signals, attempt, before_restart)
    except ClusterLostError as error:
        raise TrainingError(
            f"{error} The same command goes on from the last checkpoint, if there is one."
        ) from None


def _supervise(
    plan: Plan,
    signals: Signals,
    attempt: Callable[[Crew], Coroutine[Any, Any, None]],
    before_restart: Callable[[], None],
) -> None:
    cluster, lost = plan.config.cluster, None
    # The cluster outlives each set of workers. Ray replaces SIGTERM's handler as it starts.
    with open_runtime(cluster.runtime, address=cluster.address) as runtime, signals.handled():
        for restart in itertools.count(1):
            try:
                with start_crew(plan) as crew:
                    return complete(_until_lost(runtime, attempt(crew)))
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
