"""Files and folders, here or on remote storage, with the few operations that checkpoints need.

All failures are `OSError`, and only a file that is really absent gives `FileNotFoundError`.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Self

Pieces = Callable[[], Iterable[bytes | memoryview]]  # called again for each attempt
ReadInto = Callable[[int, memoryview], None]  # fills the buffer from that offset, or raises


@dataclass(frozen=True)
class StoragePath(ABC):
    """A file or folder, local or remote."""

    path: str  # absolute, or a URL

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    @abstractmethod
    def names(self) -> list[str]:
        """What the folder holds now. Nothing, if it is absent or a file."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def reading(self) -> AbstractContextManager[ReadInto]: ...

    @abstractmethod
    def write(self, pieces: Pieces) -> None:
        """Create the file and its folders. It is durable on return."""

    @abstractmethod
    def put(self, data: bytes) -> None:
        """Write a small file. It replaces an older one at a stroke, where the storage can."""

    @abstractmethod
    def remove(self) -> None:
        """A file, or a folder with all in it. It may be absent."""

    @abstractmethod
    def remove_if_empty(self) -> None:
        """A folder. It never fails."""
