"""Keep the base64 images of a text file on disk while the rest of it is parsed."""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from baton.images.reading import BASE64_START
from baton.images.spool import Extent, Spool

# JSON may write a slash as \/. A run never ends within that, as a lone backslash is no part of it.
_START = BASE64_START.replace("/9j/", r"\\?/9j\\?/").encode()
_RUN = re.compile(rb"""["',;|\t](?=%b)((?:[A-Za-z0-9+/]++|\\/)++)""" % _START)
_CHUNK_BYTES = 2**20
_LEAST = 1024
_EDGE = 32  # more than it takes to know a run's start


class Stash:
    """Any reader can parse the text with its marks, and `restored` gives a row as it was."""

    def __init__(self) -> None:
        self._spool, self._mark = Spool(), f"qz{secrets.token_hex(8)}"
        self._extents: list[Extent] = []
        self._held = b""

    def __bool__(self) -> bool:
        return bool(self._extents)

    def chunks(self, read: Callable[[int], bytes]) -> Iterator[bytes]:
        """The file's bytes, with marks."""
        while chunk := read(max(_CHUNK_BYTES, len(self._held))):
            yield self._marked(chunk)
        yield self._marked(b"")

    def _marked(self, chunk: bytes) -> bytes:
        data, pieces, done = self._held + chunk, [], 0
        end = max(len(data) - _EDGE, 0) if chunk else len(data)
        for run in _RUN.finditer(data):
            if run.end() > end:  # it may go on
                end = min(run.start(), end)
                break
            if len(run[1]) >= _LEAST:
                pieces += [data[done : run.start(1)], f"{self._mark}{len(self._extents)}q".encode()]
                self._extents.append(self._spool.add(run[1]))
                done = run.end()
        self._held = data[end:]
        return b"".join([*pieces, data[done:end]])

    def restored(self, value: Any, is_json: bool) -> Any:
        def text(mark: re.Match[str]) -> str:
            run = self._extents[int(mark[1])].read().decode()
            return run.replace("\\/", "/") if is_json else run

        if isinstance(value, dict):
            return {self.restored(k, is_json): self.restored(v, is_json) for k, v in value.items()}
        if isinstance(value, list):
            return [self.restored(each, is_json) for each in value]
        is_marked = isinstance(value, str) and self._mark in value
        return re.sub(rf"{self._mark}(\d+)q", text, value) if is_marked else value
