"""Disk space that is set aside for the next checkpoint, so that nothing else can take it."""

import ctypes
import errno
import sys
import tempfile
from typing import IO

from baton.checkpoint.places import LocalPlace, Place


class Reserve:
    """It is a file without a name, which goes with the process. Without room, there is none."""

    def __init__(self, place: Place) -> None:
        self._place, self._size = place, 0
        self._file: IO[bytes] | None = None

    def hold(self, size: int) -> bool:
        """False if the disk lacks the room. Where that cannot be known, it is taken to have it."""
        if size <= self._size or sys.platform != "linux" or not isinstance(self._place, LocalPlace):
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
