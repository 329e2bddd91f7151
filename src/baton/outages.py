"""Tell a service that is down from a call that is wrong. Only the second is the model's doing."""

import errno
import socket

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


def is_outage(error: BaseException) -> bool:
    """Look at `error` and at what caused it. `raise ... from None` hides the cause."""
    waiting, seen = [error], set()
    while waiting:
        error = waiting.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if _says_so(error):
            return True
        if isinstance(error, BaseExceptionGroup):
            waiting.extend(error.exceptions)
        if cause := error.__cause__ if error.__suppress_context__ else error.__context__:
            waiting.append(cause)
    return False


def _says_so(error: BaseException) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, BrokenPipeError):  # as when a response's program ends before its input
        return False
    if names & _CLIENT_ERRORS or isinstance(error, socket.gaierror):
        return True
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None and names & {"HTTPError", "ClientResponseError"}:  # urllib, aiohttp
        status = getattr(error, "status", None)
    return status in _STATUSES
