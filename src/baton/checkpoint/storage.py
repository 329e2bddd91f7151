"""Local storage, and the choice between that and remote storage."""

import ctypes
import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from baton.checkpoint.paths import Pieces, ReadInto, StoragePath
from baton.errors import CheckpointError
from baton.support.files import atomic_file, sync_folder

DRAFT = ".draft"


def storage_path(path: str | os.PathLike[str]) -> StoragePath:
    """The `StoragePath` for a path or a URL."""
    text = os.fspath(path).removeprefix("file://")
    if re.match(r"(s3a?|gs|gcs|hdfs):/[^/]", text):
        raise CheckpointError(
            f"{text} has one slash after its scheme, as pathlib leaves it. Give a URL as a string."
        )
    if "://" not in text:
        return LocalPath(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
    from baton.checkpoint.remote import RemotePath, driver

    driver(text)
    scheme, _, rest = text.partition("://")
    if not rest.strip("/"):
        raise CheckpointError(f"{text} names no bucket or folder. Add one.")
    return RemotePath(f"{scheme}://{re.sub('/+', '/', rest).rstrip('/')}")


class LocalPath(StoragePath):
    """A file or folder on a disk."""

    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in Path(self.path).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self) -> int:
        # Opening it, unlike stat, makes a network file system ask its server.
        with Path(self.path).open("rb") as file:
            return file.seek(0, os.SEEK_END)

    def read(self) -> bytes:
        return Path(self.path).read_bytes()

    @contextmanager
    def reading(self) -> Iterator[ReadInto]:
        with Path(self.path).open("rb") as file:

            def read_into(start: int, buffer: memoryview) -> None:
                file.seek(start)
                if file.readinto(buffer) != len(buffer):
                    raise OSError(f"{self} ends too early")

            yield read_into

    def write(self, pieces: Pieces) -> None:
        path = Path(self.path)
        _make_folder(path.parent)
        with path.open("wb") as file:
            for piece in pieces():
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)

    def put(self, data: bytes) -> None:
        path = Path(self.path)
        _make_folder(path.parent)
        with atomic_file(path, "wb", DRAFT) as file:
            file.write(data)
            sync_folder(path.parent)  # all that a manifest names is durable before it

    def remove(self) -> None:
        path = Path(self.path)
        with suppress(FileNotFoundError, NotADirectoryError):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.path).rmdir()


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


class DiskReservation:
    """Disk space that is set aside for the next checkpoint, so that nothing else can take it.

    It is a file without a name, which goes with the process.
    """

    def __init__(self, place: StoragePath) -> None:
        self._place, self._size = place, 0
        self._file: IO[bytes] | None = None

    def hold(self, size: int) -> bool:
        """Hold `size` bytes, or return False if the disk is known to lack the room."""
        if size <= self._size or sys.platform != "linux" or not isinstance(self._place, LocalPath):
            return True
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._place.path)  # noqa: SIM115
            # Where the file system cannot do this, os.posix_fallocate would write every block.
            fallocate, whole = ctypes.CDLL(None, use_errno=True).fallocate, ctypes.c_int64
            if fallocate(self._file.fileno(), 0, whole(0), whole(size)):
                self._file.truncate(self._size)  # a call that fails may keep what it got
                raise OSError(ctypes.get_errno(), "")
        except OSError as error:
            return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        self._size = size
        return True

    def release(self) -> None:
        if self._file:
            self._file.truncate(0)  # a forked process may have it open too
            self._file.close()
        self._file, self._size = None, 0
