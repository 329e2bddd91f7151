"""Files that a kill or a power cut leaves whole, and folders that other users cannot open."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


@contextmanager
def atomic_file(path: Path, mode: str = "w", suffix: str = ".partial") -> Iterator[IO[Any]]:
    """Open a draft that replaces `path` when the block ends. A kill leaves the old or the new."""
    draft = path.with_name(f".{path.name}{suffix}")  # the next call replaces a killed one's
    try:
        with draft.open(mode, encoding=None if "b" in mode else "utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Flush a folder's entries. Without this, a power cut can take a synced file's name away."""
    with suppress(OSError):  # some network file systems cannot, and need not
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def private_folder(path: Path) -> Path:
    """Create a folder that only this user can open, or close the one that is there.

    One that another user owns is an OSError.
    """
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != os.geteuid():
        raise PermissionError(f"{path} belongs to another user")
    path.chmod(0o700)
    return path
