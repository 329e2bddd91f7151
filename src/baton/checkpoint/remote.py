"""Any storage that fsspec reaches. Nothing here renames."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from baton.checkpoint.places import Pieces, Place, ReadInto


class RemotePlace(Place):
    def _open(self) -> tuple[Any, str]:
        system, path = fsspec.url_to_fs(self.path)
        system.invalidate_cache()
        return system, path

    def names(self) -> list[str]:
        system, path = self._open()
        try:
            found = [name.rstrip("/") for name in system.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(name) for name in found if name != path)

    def size(self) -> int:
        system, path = self._open()
        return system.size(path)

    def read(self) -> bytes:
        system, path = self._open()
        return system.cat_file(path)

    @contextmanager
    def reading(self) -> Iterator[ReadInto]:
        system, path = self._open()

        def read_into(start: int, buffer: memoryview) -> None:
            buffer[:] = system.cat_file(path, start, start + len(buffer))

        yield read_into

    def write(self, pieces: Pieces) -> None:
        system, path = self._open()
        with system.open(path, "wb") as file:
            for piece in pieces():
                file.write(piece)

    def put(self, data: bytes) -> None:
        self.write(lambda: [data])

    def remove(self) -> None:
        system, path = self._open()
        with suppress(FileNotFoundError):
            system.rm(path, recursive=True)

    def remove_if_empty(self) -> None:
        """An object store has no empty folders, and elsewhere one does no harm."""
