"""Measures a compressed file or an archive by unpacking it, while holding none of it."""

import gzip
import lzma
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.data.allowance import Allowance
from baton.data.rows import MAX_ROW_CHARS, too_large

GZIP, ZIP = b"\x1f\x8b", b"PK\x03\x04"

_ARROW_CODECS = {b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_XZ = b"\xfd7zXZ\x00"
_CHUNK_BYTES = 2**22
_SEPARATORS = b"\n\r,;\t|[{"  # each may begin a value, which takes far more memory than its text
_LONGEST_VALUE = 12 * MAX_ROW_CHARS  # in bytes: JSON may write a character as two escapes


def measure_packed(name: str, path: Path, allowance: Allowance, stop: float = math.inf) -> int:
    """The unpacked size, or some size beyond `stop`. A file that is not compressed has 0."""
    size = values = rows = unbroken = 0
    has_quotes = False
    for chunk in _chunks(path):
        separators = len(chunk) - len(chunk.translate(None, _SEPARATORS))
        size, values = size + len(chunk), values + separators
        if size > stop:
            return size
        has_quotes = has_quotes or b'"' in chunk  # from then on, a row may have many lines
        rows += chunk.count(b"\n{" if has_quotes else b"\n")  # the readers count them exactly
        allowance.check(name, bytes=size, values=values, rows=rows)
        if (unbroken := 0 if separators else unbroken + len(chunk)) > _LONGEST_VALUE:
            raise too_large(name)
    allowance.take(name, bytes=size, values=values)
    return size


def _chunks(path: Path) -> Iterator[bytes]:
    """By the first bytes, as the `datasets` library chooses. A size in a header may be false."""
    with path.open("rb") as file:
        start = file.read(len(_XZ))
    if start.startswith(GZIP):
        yield from _read(gzip.GzipFile(path))
    elif start == _XZ:
        with lzma.open(path) as stream:
            yield from _read(stream)
    elif start.startswith(ZIP):
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                yield from _read(archive.open(member))
    elif codec := next((c for magic, c in _ARROW_CODECS.items() if start.startswith(magic)), None):
        import pyarrow

        yield from _read(pyarrow.input_stream(path, compression=codec))


def _read(stream: Any) -> Iterator[bytes]:
    with stream:
        while chunk := stream.read(_CHUNK_BYTES):
            yield chunk
