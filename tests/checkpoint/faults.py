"""Saves that meet a kill or a full disk. They patch their process for good, so run them forked."""

import errno
import os
import signal
import sys
from pathlib import Path

import s3fs
from checkpoint.training import Script

from baton.checkpoint import CheckpointError

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}
_NEED_ROOM = {"os.mkdir", "create", "write", "fsync"}


class Fault:
    """At change number `at`: "kill", "error" once, or "full" from then on."""

    def __init__(self, kind, at):
        self.kind, self.at, self.seen = kind, at, []

    def meet(self, change):
        self.seen.append(change)
        if len(self.seen) - 1 == self.at and self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        is_full = self.kind == "full" and len(self.seen) > self.at and change in _NEED_ROOM
        if len(self.seen) - 1 == self.at or is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class _HalfWriting:
    def __init__(self, file, fault):
        self._file, self._fault = file, fault

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def write(self, data):
        if len(self._fault.seen) < 12 or self._file.tell() == 0:  # a shard has dozens of pieces
            self._file.write(data[: len(data) // 2])
            self._file.flush()
            self._fault.meet("write")
            data = data[len(data) // 2 :]
        self._file.write(data)


def _watch_disk(fault):
    def audit(event, arguments):
        if event in _CHANGES:
            fault.meet(event)
        elif event == "open" and arguments[2] & os.O_CREAT:
            fault.meet("create")

    real_open, real_fsync = Path.open, os.fsync

    def opening(path, mode="r", *arguments, **options):
        file = real_open(path, mode, *arguments, **options)
        return _HalfWriting(file, fault) if mode == "wb" else file

    Path.open, os.fsync = opening, lambda descriptor: (fault.meet("fsync"), real_fsync(descriptor))
    sys.addaudithook(audit)


def _watch_s3(fault):
    real = s3fs.S3FileSystem._call_s3

    async def calling(system, method, *arguments, **options):
        if not method.startswith(("get_", "head_", "list_")):
            fault.meet(method)
        return await real(system, method, *arguments, **options)

    s3fs.S3FileSystem._call_s3 = calling
    s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(calling)


def save_meeting(kind, at, root, step):
    """Save `Script(seed=2)` with keep=1. Returns the changes that it made, and its error."""
    script, fault, error = Script(seed=2), Fault(kind, at), None
    script.manager._description = {}
    (_watch_s3 if "://" in root else _watch_disk)(fault)
    try:
        script.save(root, step, keep=1)
    except CheckpointError as failure:
        error = str(failure)
    fault.kind, fault.at = None, None
    return list(fault.seen), error
