"""Requests to remote storage: each has a deadline, and one that may yet succeed is repeated."""

import errno
import logging
import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from threading import Thread
from time import sleep
from typing import TypeVar

from baton.controller import Worker
from baton.errors import CheckpointError

logger = logging.getLogger(__name__)

T = TypeVar("T")

DEADLINE_S = 300.0  # for one request, which carries at most one part of a file
PAUSES_S: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60)
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EHOSTUNREACH, errno.ENETUNREACH}
# By name, as botocore, aiohttp and requests each have their own, and may not be installed.
_PASSING_TYPES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
}
_jitter = random.Random()  # the global generator is part of a run's state


def in_time(request: Callable[[], T]) -> T:
    """No driver can be interrupted, so a request that is late is left behind on its thread."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, name="baton-storage", daemon=True).start()
    if not wait([result], DEADLINE_S).done:
        raise TimeoutError(f"no answer within {DEADLINE_S:g} s")
    return result.result()


def retrying(task: str, attempt: Callable[[], T]) -> T:
    """Whatever the driver raises becomes an `OSError` that names `task`."""
    pauses = iter(PAUSES_S)
    while True:
        try:
            return attempt()
        except CheckpointError:
            raise
        except Exception as error:
            cause = str(error) or type(error).__name__
            pause = next(pauses, None) if _may_pass(error) else None
            if pause is None:
                raise _kind_of(error)(f"failed to {task}: {cause}") from error
            pause *= _jitter.uniform(0.75, 1.25)  # so that the ranks do not return together
            logger.warning("Failed to %s: %s. Trying again in %.1f s.", task, cause, pause)
        Worker.report_progress()
        sleep(pause)


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or str(error).startswith("Forbidden")  # gcsfs


def _kind_of(error: BaseException) -> type[OSError]:
    for kind in (FileNotFoundError, NotADirectoryError):
        if isinstance(error, kind):
            return kind
    return PermissionError if is_refusal(error) else OSError


def _may_pass(error: BaseException) -> bool:
    if is_refusal(error):
        return False
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    for cause in _causes(error):
        if status := _http_status(cause):
            # S3 answers 200 before it commits an upload, so that can be a failure too.
            return status in _PASSING_STATUSES or status == 200
        if _PASSING_TYPES & {kind.__name__ for kind in type(cause).__mro__}:
            return True
    # libhdfs gives 255, or no number at all, for any Java exception that it does not know.
    unexplained = type(error) is OSError and error.errno in (None, 255)
    return unexplained or getattr(error, "errno", None) in _PASSING_ERRNOS


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _http_status(error: BaseException) -> int | None:
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "code", None)  # gcsfs
    return status if isinstance(status, int) else None
