"""Give a command its workers, and start them again when one is lost."""

import itertools
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from baton.controller.runtime import open_runtime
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
    cluster, lost = plan.config.cluster, None
    # The cluster outlives each set of workers. Ray replaces SIGTERM's handler as it starts.
    with open_runtime(cluster.runtime, address=cluster.address), signals.handled():
        for restart in itertools.count(1):
            try:
                with start_crew(plan) as crew:
                    return complete(attempt(crew))
            except ClusterError as error:
                if lost is None:
                    raise
                raise TrainingError(f"{lost}\nThe trainers cannot start again. {error}") from None
            except WorkerError as error:
                if signals.stop.is_asked:
                    logger.warning("The workers ended before they could save. %s", error)
                    raise signals.ending() from None
                if not error.is_loss or restart > cluster.max_restarts:
                    if isinstance(error.cause, BatonError):  # the same as on the local runtime
                        raise type(error.cause)(str(error)) from None
                    raise
                lost = error
            logger.warning(
                "%s\nStarting the trainers again (%d of cluster.max_restarts=%d).",
                *(lost, restart, cluster.max_restarts),
            )
            before_restart()
