"""Disk space that is set aside for the next checkpoint, so that nothing else can take it."""

import ctypes
import sys
import tempfile
from contextlib import suppress
from typing import IO

from baton.checkpoint.places import LocalPlace, Place


class Reserve:
    """It is a file without a name, which goes with the process. Without room, there is none."""

    def __init__(self, place: Place) -> None:
        self._place, self._size = place, 0
        self._file: IO[bytes] | None = None

    def hold(self, size: int) -> None:
        if size <= self._size or sys.platform != "linux" or not isinstance(self._place, LocalPlace):
            return
        with suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(dir=self._place.path)  # noqa: SIM115
            # Where the file system cannot do this, os.posix_fallocate would write every block.
            fallocate, whole = ctypes.CDLL(None).fallocate, ctypes.c_int64
            if fallocate(self._file.fileno(), 0, whole(0), whole(size)):
                self._file.truncate(self._size)  # a call that fails may keep what it got
            else:
                self._size = size

    def release(self) -> None:
        if self._file:
            self._file.truncate(0)  # a forked process may have it open too
            self._file.close()
        self._file, self._size = None, 0
