"""Bytes that wait on disk, in one temporary file. It has no name, so a kill leaves nothing."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from typing import IO

from baton.errors import DataError


class Spool:
    """Any thread may use it. Its file lasts from the first `add` while anything refers to it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, data: bytes) -> "Extent":
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                start, left = self._file.tell(), memoryview(data)
                while left:
                    left = left[self._file.write(left) :]
        except OSError as error:
            raise DataError(
                f"Cannot keep the data's images in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with room for them."
            ) from None
        return Extent(self, start, len(data))

    def read(self, start: int, size: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), size, start)


@dataclass(frozen=True, slots=True)
class Extent:
    """Some of a spool's bytes."""

    spool: Spool
    start: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.start, self.size)
