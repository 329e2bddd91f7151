"""Retries with back-off, which errors deserve them, waits with a deadline, and the heartbeat."""

import errno
import random
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
IsTransient = Callable[[Exception], bool]
OnRetry = Callable[[Exception, float], float | None]

# By name, so that none of these clients need be installed. A time-out while reading is not here:
# the service was reached, and the model may have asked it for an endless loop.
_CLIENT_ERRORS = {
    "ConnectionError",  # Python, requests, redis
    "ConnectTimeout",  # httpx
    "NetworkError",
    "PoolTimeout",
    "ProxyError",
    "RemoteProtocolError",
    "ChunkedEncodingError",  # requests
    "NewConnectionError",  # urllib3
    "ClientOSError",  # aiohttp
    "ConnectionTimeoutError",
    "ServerDisconnectedError",
}
_STATUSES = (429, 502, 503, 504, 529)
# The last two are this machine running out of files.
_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE)

_jitter = random.Random()  # the global generator is part of a run's state
_progress_at = time.monotonic()  # one for the process, which colocated roles share


def is_outage(error: BaseException) -> bool:
    """Whether `error`, or one of its causes, says that a service is down and not the call wrong."""
    for cause in causes(error):
        if isinstance(cause, BrokenPipeError):  # as when a response's program ends before its input
            continue
        if any(kind.__name__ in _CLIENT_ERRORS for kind in type(cause).__mro__):
            return True
        if isinstance(cause, socket.gaierror) or http_status(cause) in _STATUSES:
            return True
        if isinstance(cause, OSError) and cause.errno in _ERRNOS:
            return True
    return False


def causes(error: BaseException) -> Iterator[BaseException]:
    """`error` and all that led to it, outermost first. `raise ... from None` hides the rest."""
    found = [error]
    for each in found:
        yield each
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for cause in (*inner, each.__cause__ if each.__suppress_context__ else each.__context__):
            if cause is not None and all(cause is not seen for seen in found):
                found.append(cause)


def http_status(error: BaseException) -> int | None:
    """The status in an HTTP client's error."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None)
    names = {kind.__name__ for kind in type(error).__mro__}
    if status is None and names & {"HTTPError", "ClientResponseError", "HttpError"}:
        # urllib and aiohttp have the first, and gcsfs the second.
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def backoff(first_s: float, longest_s: float, retries: int) -> Iterator[float]:
    """Pauses that double, one for each retry."""
    for _ in range(retries):
        yield min(first_s, longest_s)
        first_s = min(2 * first_s, longest_s)


def retry(
    attempt: Callable[[], T], pauses: Iterable[float], is_transient: IsTransient, on_retry: OnRetry
) -> T:
    """Repeat `attempt` after each of `pauses`, while its error is transient. Raise the last error.

    `on_retry(error, pause_s)` is called before each pause, and may return another length for it.
    """
    left = iter(pauses)
    while True:
        try:
            return attempt()
        except Exception as error:
            if (pause_s := _pause_after(error, left, is_transient, on_retry)) is None:
                raise
        time.sleep(pause_s)


async def retry_async(
    attempt: Callable[[], Awaitable[T]],
    pauses: Iterable[float],
    is_transient: IsTransient,
    on_retry: OnRetry,
) -> T:
    """`retry` for a coroutine function."""
    import asyncio  # here, as it adds half to the memory of a reward worker

    left = iter(pauses)
    while True:
        try:
            return await attempt()
        except Exception as error:
            if (pause_s := _pause_after(error, left, is_transient, on_retry)) is None:
                raise
        await asyncio.sleep(pause_s)


def _pause_after(
    error: Exception, pauses: Iterator[float], is_transient: IsTransient, on_retry: OnRetry
) -> float | None:
    if not is_transient(error) or (pause_s := next(pauses, None)) is None:
        return None
    pause_s *= _jitter.uniform(0.75, 1.25)  # so that callers do not all return together
    chosen_s = on_retry(error, pause_s)
    return pause_s if chosen_s is None else chosen_s


def wait_until(
    condition: Callable[[], T | None], timeout_s: float, what: str, interval_s: float = 0.1
) -> T:
    """Poll `condition`, and return its first true value. `what` is the TimeoutError's message."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(interval_s)
    return value


def report_progress() -> None:
    """Restart the driver's stall deadline. Any thread may call it, as often as it likes."""
    global _progress_at
    _progress_at = time.monotonic()


def seconds_since_progress() -> float:
    return time.monotonic() - _progress_at
