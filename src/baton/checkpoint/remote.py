"""Remote storage through fsspec. Nothing here renames, globs or trusts a cached listing.

Each request has a deadline, and one that may yet succeed is repeated.
"""

import errno
import logging
import os
import posixpath
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self, TypeVar

import fsspec

from baton.checkpoint.paths import Pieces, ReadInto, StoragePath
from baton.errors import CheckpointError
from baton.support.aio import in_thread
from baton.support.plugins import extra_command
from baton.support.retry import causes, http_status, report_progress, retry

logger = logging.getLogger(__name__)

T = TypeVar("T")

PART_BYTES = 2**26  # S3 takes 10,000 parts, which makes 625 GiB
READ_AHEAD_BYTES = 2**23
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
DEADLINE_S = 300.0  # for one request, which carries at most one part of a file
PAUSES_S: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60)
# S3 answers 200 before it commits an upload, so that can be a failure too.
_PASSING_STATUSES = {200, 408, 429, 500, 502, 503, 504}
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


class RemotePath(StoragePath):
    """A file or folder in a bucket, or on a remote file system such as HDFS."""

    @property
    def parent(self) -> Self:
        if self.path in (self._root, self._root[:-1]):
            return self
        above = self.path.rpartition("/")[0]
        return replace(self, path=self._root if above.endswith("://") else above)

    def names(self) -> list[str]:
        return sorted(self._entries())

    def size(self) -> int:
        return self._ask("find", lambda system, path: system.info(path)["size"])

    def read(self) -> bytes:
        return self._ask("read", lambda system, path: system.cat_file(path))

    @contextmanager
    def reading(self) -> Iterator[ReadInto]:
        first, held = 0, b""

        def read_into(start: int, buffer: memoryview) -> None:
            nonlocal first, held
            if buffer and not first <= start <= first + len(held) - len(buffer):
                size = max(len(buffer), READ_AHEAD_BYTES)
                first, held = start, self._ask("read", partial(self._read_range, start, size))
                if len(held) < len(buffer):
                    raise OSError(f"{self} ends too early")
            buffer[:] = memoryview(held)[start - first :][: len(buffer)]

        yield read_into

    def write(self, pieces: Pieces) -> None:
        self._make_folder()
        _retrying(f"write {self}", partial(self._upload, pieces))

    def put(self, data: bytes) -> None:
        self._make_folder()
        self._ask("write", lambda system, path: system.pipe_file(path, data))

    def remove(self) -> None:
        entries = self._entries()
        for name, is_folder in entries.items():
            if is_folder:
                (self / name).remove()
            else:
                (self / name)._remove_file()
        if not self._bucket:
            self._remove_entry()
        elif not entries and self.parent != self:
            self._remove_file()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            # Arrow's rmdir takes a folder's contents with it.
            if not self._bucket and not self._entries():
                self._ask("remove", lambda system, path: system.rmdir(path))

    @property
    def _root(self) -> str:
        scheme, _, rest = self.path.partition("://")
        return f"{scheme}://{rest.partition('/')[0]}/"

    @property
    def _inner_path(self) -> str:
        """The driver parses only the root, as it would take a "?" in a name for a query."""
        start = driver(self.path)._strip_protocol(self._root).rstrip("/")
        return f"{start}/{self.path[len(self._root) :]}".rstrip("/") or "/"

    @property
    def _bucket(self) -> str:
        """Empty on a file system, which has a root and real folders in its place."""
        return self._inner_path.partition("/")[0]

    @property
    def _system(self) -> Any:
        return _connect(self._root, os.getpid())

    def _ask(self, verb: str, request: Callable[[Any, str], T]) -> T:
        def attempt() -> T:
            try:
                return request(self._system, self._inner_path)
            except FileNotFoundError:
                self._check_root()
                raise

        return _retrying(f"{verb} {self}", partial(_in_time, attempt))

    def _check_root(self) -> None:
        """Drivers also say "not found" of a missing bucket, and of a name node that is down."""
        try:
            self._system.info(self._bucket or "/")
        except FileNotFoundError:
            if not self._bucket:
                raise ConnectionError("the file system does not answer") from None
            cause = f"There is no bucket {self._bucket}. Create it, or correct the path"
            raise OSError(errno.ENXIO, cause) from None
        except OSError as error:
            if _kind_of(error) is not PermissionError:  # one may be allowed a prefix alone
                raise

    def _entries(self) -> dict[str, bool]:
        """Whether each is a folder."""
        try:
            found = self._ask("list", lambda system, path: system.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        kinds = {entry["name"].rstrip("/"): entry["type"] for entry in found}
        kinds.pop(self._inner_path.rstrip("/"), None)
        return {posixpath.basename(name): kind == "directory" for name, kind in kinds.items()}

    def _read_range(self, start: int, size: int, system: Any, path: str) -> bytes:
        if self._bucket:
            return system.cat_file(path, start=start, end=start + size)
        with system.open(path, "rb") as file:  # Arrow's cat_file fails on a range from 0
            file.seek(start)
            return file.read(size)

    def _make_folder(self) -> None:
        if not self._bucket:  # there, this would create the bucket
            self.parent._ask("create", lambda system, path: system.makedirs(path, exist_ok=True))

    def _upload(self, pieces: Pieces) -> None:
        file = None
        try:
            file = _in_time(
                lambda: self._system.open(self._inner_path, "wb", block_size=PART_BYTES)
            )
            for piece in pieces():
                _in_time(partial(file.write, piece))
            _in_time(file.close)
        except BaseException as error:
            if file is not None:
                with suppress(Exception):  # the first error says more
                    _in_time(partial(self._discard, file))
            if isinstance(error, FileNotFoundError):
                _in_time(self._check_root)
                raise ConnectionError("the storage has lost the upload") from error
            raise

    def _discard(self, file: Any) -> None:
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            file.closed = True  # or it commits what it has when it is collected
            file.discard()
        else:
            with suppress(OSError):
                file.close()
            self._system.rm_file(self._inner_path)

    def _remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self._ask("remove", lambda system, path: system.rm_file(path))

    def _remove_entry(self) -> None:
        def request(system: Any, path: str) -> None:
            (system.rmdir if system.info(path)["type"] == "directory" else system.rm_file)(path)

        with suppress(FileNotFoundError, NotADirectoryError):
            self._ask("remove", request)


def driver(url: str) -> Any:
    """fsspec's class for this kind of storage."""
    scheme = url.partition("://")[0]
    try:
        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise CheckpointError(
            f"No driver knows the scheme of {url}. Use a folder, s3://, gs:// or hdfs://, or "
            f"install a package that gives fsspec {scheme}://."
        ) from None
    except ImportError as error:
        fix = f"Run: {extra_command(_EXTRAS[scheme])}" if scheme in _EXTRAS else error
        raise CheckpointError(f"The driver for {url} is not installed. {fix}") from error


@cache
def _connect(root: str, process: int) -> Any:
    """A forked `process` cannot use its parent's connections."""
    kind = driver(root)
    try:
        options = kind._get_kwargs_from_urls(root)
        return kind(**options, use_listings_cache=False, skip_instance_cache=True)
    except OSError as error:
        if "libhdfs" not in str(error) and "libjvm" not in str(error):
            raise
        raise CheckpointError(
            f"The driver for {root} cannot start: {error}. Install Java and Hadoop, and set "
            "JAVA_HOME, HADOOP_HOME and CLASSPATH=$(hadoop classpath --glob)."
        ) from error


def _in_time(request: Callable[[], T]) -> T:
    """No driver can be interrupted, so a request that is late is left behind on its thread."""
    result = in_thread(request, "baton-storage")
    if not wait([result], DEADLINE_S).done:
        raise TimeoutError(f"no answer within {DEADLINE_S:g} s")
    return result.result()


def _retrying(task: str, attempt: Callable[[], T]) -> T:
    """Whatever the driver raises becomes an `OSError` that names `task`."""

    def explained(error: Exception) -> str:
        return f"{task}: {str(error) or type(error).__name__}"

    def warn(error: Exception, pause_s: float) -> None:
        logger.warning("Failed to %s. Trying again in %.1f s.", explained(error), pause_s)
        report_progress()

    try:
        return retry(attempt, PAUSES_S, _may_pass, warn)
    except CheckpointError:
        raise
    except Exception as error:
        raise _kind_of(error)(f"failed to {explained(error)}") from error


def _kind_of(error: Exception) -> type[OSError]:
    for kind in (FileNotFoundError, NotADirectoryError, PermissionError):
        if isinstance(error, kind):
            return kind
    return PermissionError if str(error).startswith("Forbidden") else OSError  # as gcsfs refuses


def _may_pass(error: Exception) -> bool:
    """Unlike in `is_outage`, an HTTP status is final, since s3fs gives EIO for many refusals."""
    if isinstance(error, CheckpointError) or _kind_of(error) is not OSError:
        return False
    for cause in causes(error):
        if status := http_status(cause):
            return status in _PASSING_STATUSES
        if _PASSING_TYPES & {kind.__name__ for kind in type(cause).__mro__}:
            return True
    # libhdfs gives 255, or no number at all, for any Java exception that it does not know.
    unexplained = type(error) is OSError and error.errno in (None, 255)
    return unexplained or getattr(error, "errno", None) in _PASSING_ERRNOS
